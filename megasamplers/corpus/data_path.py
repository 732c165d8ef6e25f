"""Reads a list of sources in the ways that people write one down for Megatron and NeMo."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from megasamplers._files import parse_tree, read_text, read_tree
from megasamplers._values import MAX_BYTES, choice, listed, number, shown
from megasamplers.documents.indexed import prefix_of
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.split import PARTS, split_ranges

_WORDS = re.compile(r""""[^"]*"|'[^']*'|[^\s,;\[\]]+""")
_NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MOST_WORDS_IN_A_PATH = 12
# What a line may hold before a label. Two weights are a decimal comma, which has an error of its own.
_BEFORE_A_LABEL = (["weight", "prefix"], ["weight", "share", "prefix"], ["weight", "weight", "prefix"])


class Entry(NamedTuple):
    prefix: str
    weight: float | None = None
    share: tuple[float, float] | None = None  # The documents to use, as fractions of all.
    label: str | None = None


Word = tuple[str, Any]  # "weight", "share", "prefix", "label" or "part", and its value.


class NoSuchPartError(SamplerConfigError):
    """The data has no validation or test part. A trainer may do without it."""


def part_named(part: Any) -> str:
    return {"validation": "valid", "val": "valid"}.get(
        name := choice("part", part, (*PARTS, "validation", "val")), name
    )


def read_entries(data_path: Any, split: Any, part: str) -> list[Entry]:
    """The sources of one part, each with the share of its documents that belongs to that part."""
    sections: dict[str | None, list[Word]] = {}
    name = None
    for kind, value in _words(data_path, may_be_file=True):
        if kind == "part":
            name = value
        else:
            sections.setdefault(name, []).append((kind, value))
    if not sections:
        raise SamplerConfigError(f"data_path={shown(data_path)} names no source.")
    if len(sections) > 1 and not {*sections} <= {*PARTS}:
        raise SamplerConfigError(f"data_path has the sections {[*sections]}. Name each TRAIN:, VALID: or TEST:.")
    only = next(iter(sections)) if len(sections) == 1 else part
    if part not in sections and only not in (None, "train") and (only in PARTS or part != "train"):
        raise SamplerConfigError(f"part={part}, but data_path lists sources only for {', '.join(map(str, sections))}.")
    entries = _entries(sections[only])
    if split is not None and any(entry.share for entry in entries):
        raise SamplerConfigError("data_path gives ranges of documents, and so does split. Keep one of the two.")
    if len(sections) > 1 or only in ("valid", "test") or (split is None and part == "train"):
        return entries
    if split is None:
        raise SamplerConfigError(f'part={part}, but nothing says which documents that is. Set split, like "969,30,1".')
    if (share := split_ranges(split).get(part)) is None:
        raise NoSuchPartError(f"split={shown(split)} gives the part {part} no documents.")
    return [entry._replace(share=share) for entry in entries]


def _entries(words: list[Word]) -> list[Entry]:
    kinds = [kind for kind, _ in words]
    if kinds == ["prefix", "weight"] * (len(kinds) // 2):  # As in a mapping.
        return [Entry(prefix, weight) for (_, prefix), (_, weight) in zip(words[::2], words[1::2], strict=True)]
    entries: list[Entry] = []
    waiting: dict[str, Any] = {}
    for kind, value in words:
        if kind in waiting:
            raise SamplerConfigError(
                f"data_path has {waiting[kind]} and then {value}, with no path between. Write a weight before each "
                "path, with a point for decimals: 0.3 data/web."
            )
        if kind == "prefix":
            entries.append(Entry(value, **waiting))
            waiting = {}
        elif kind == "label":
            entries[-1] = entries[-1]._replace(label=value)
        else:
            waiting[kind] = value
    if waiting:
        raise SamplerConfigError(f"data_path ends in {next(iter(waiting.values()))}, with no path after it.")
    bare = [entry.prefix for entry in entries if entry.weight is None]
    if 0 < len(bare) < len(entries):
        _require_pair(bare[0])
        raise SamplerConfigError(f"data_path gives {bare[0]} no weight. Give every source one, or none.")
    return entries


def _words(value: Any, may_be_file: bool) -> Iterator[Word]:
    if isinstance(value, str | os.PathLike):
        yield from _words_in_text(os.fspath(value), may_be_file)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(item, str | int | float) and re.fullmatch(_NUMBER, str(item).strip()):
                yield from (("prefix", _prefix(str(key).strip())), _weight(item))
            elif key in ("data_path", "data_prefix") and len(value) == 1:
                yield from _words(item, may_be_file)
            elif str(key).lower() in (*PARTS, "validation"):
                yield from (("part", part_named(key)), *(() if item is None else _words(item, may_be_file)))
            else:
                raise SamplerConfigError(f"data_path gives {key} the weight {shown(item)}, which is not a number.")
    elif isinstance(value, int | float | np.number):
        yield _weight(value)
    else:
        for item in listed("data_path", value):
            yield from _words(item, may_be_file)


def _words_in_text(text: str, may_be_file: bool) -> Iterator[Word]:
    if len(text) > MAX_BYTES or "\0" in text:
        raise SamplerConfigError(f"data_path={shown(text)} is not text, or is longer than the limit of 16 MiB.")
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        yield _weight(text)
    elif _is_pair(text):
        yield "prefix", _prefix(text)
    elif may_be_file and os.path.isfile(os.path.expanduser(text)):
        try:
            is_tree = text.lower().endswith((".json", ".yaml", ".yml"))
            yield from _words(read_tree(text) or "" if is_tree else read_text(text), may_be_file=False)
        except SamplerConfigError as error:
            raise SamplerConfigError(f"In {text}: {error}") from None
    elif text.startswith("{"):
        yield from _words(parse_tree(text, "data_path"), may_be_file)
    else:
        for line in text.splitlines():
            yield from _words_in_line(line)


def _words_in_line(line: str) -> Iterator[Word]:
    """Only the files themselves can show whether a space is part of a path."""
    words = list(_WORDS.finditer(line))
    comment = next((place for place, word in enumerate(words) if word[0].startswith("#")), len(words))
    words, place = words[:comment], 0
    kinds: list[str] = []  # Of the first few words.
    while place < len(words):
        word, stop = words[place][0], place + 1
        found: list[Word]
        may_be_label = kinds in _BEFORE_A_LABEL and stop == len(words)
        if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'" and not may_be_label:
            found = list(_words_in_text(word[1:-1], may_be_file=False))
        elif re.fullmatch(_NUMBER, word):
            found = [_weight(word)]
        elif ends := re.fullmatch(f"({_NUMBER}):({_NUMBER})", word):
            if not 0 <= float(ends[1]) < float(ends[2]) <= 1:
                raise SamplerConfigError(f"data_path has the range {word}. It must ascend within 0:1, like 0:0.969.")
            found = [("share", (float(ends[1]), float(ends[2])))]
        elif re.fullmatch(r"\w+:", word):
            found = [("part", {"validation": "valid"}.get(word[:-1].lower(), word[:-1].lower()))]
        elif word == "\\":  # From a shell script.
            found = []
        else:
            stop, path = _longest_path(line, words, place)
            if path is None and not (may_be_label and "/" not in word):
                rest = (end for end in range(place + 1, len(words)) if re.match(r"[/~]|[\d.]+$", words[end][0]))
                _require_pair(line[words[place].start() : words[next(rest, len(words)) - 1].end()])
            label = unicodedata.normalize("NFC", word.strip("\"'"))  # Two spellings of an accent are one label.
            found = [("label", label) if path is None else ("prefix", _prefix(path))]
        yield from found
        place, kinds = stop, kinds + [kind for kind, _ in found] if len(kinds) < 4 else kinds


def _longest_path(line: str, words: list[re.Match[str]], place: int) -> tuple[int, str | None]:
    best: tuple[int, str | None] = place + 1, None
    for last in range(place, min(place + _MOST_WORDS_IN_A_PATH, len(words))):
        if last > place and words[last][0].startswith("/"):
            break
        if _is_pair(path := line[words[place].start() : words[last].end()].strip("\"'")):
            best = last + 1, path
    return best


def _weight(value: Any) -> Word:
    return "weight", float(number("a weight in data_path", value))


def _prefix(path: str) -> str:
    return path[: len(path) - len(os.path.expanduser(path)) + len(prefix_of(os.path.expanduser(path)))]


def _is_pair(path: str) -> bool:
    """Half a pair counts, so that the error can name the other half."""
    prefix = prefix_of(os.path.expanduser(path))
    return os.path.exists(f"{prefix}.idx") or os.path.exists(f"{prefix}.bin")


def _require_pair(path: str) -> None:
    if not _is_pair(path):
        raise SamplerConfigError(
            f"data_path names {shown(path)}, but there is no {repr(_prefix(path)[:300])[1:-1]}.idx, and no .bin beside "
            "it.\nGive the path that the two share. A weight may come before it, and then a one-word label after it: "
            "0.3 data/web_text_document web."
        )
