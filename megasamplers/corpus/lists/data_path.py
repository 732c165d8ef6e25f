"""Reads a list of sources in the ways that people write one down for Megatron and NeMo."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megasamplers._files import parse_tree, read_text
from megasamplers._values import MAX_BYTES, choice, listed, shown
from megasamplers.corpus.lists.lines import MOST_WORDS, Word, check_length, is_number, weight, words_in_lines
from megasamplers.corpus.lists.paths import is_list, is_pair, is_shards, require_source, source_named
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.split import PARTS, split_ranges
from megasamplers.remote.access import survey

_BRIDGES_PAIR = re.compile(r"[(\[]\s*\[(.*)\]\s*,\s*(?:None|null|\[([^\[\]]*)\])[\s,]*[)\]]", re.DOTALL)


class Entry(NamedTuple):
    prefix: str  # A local .bin/.idx prefix, or the name of a source of shards.
    weight: float | None = None
    share: tuple[float, float] | None = None  # The documents to use, as fractions of all.
    label: str | None = None
    paths: tuple[str, ...] = ()  # What to list for a source of shards, as it was typed.
    dtypes: tuple[str | None, ...] = ()  # For each of those, if any has one.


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
    words = list(_words(data_path, may_be_file=True))
    # StarCoder's VALID_name: groups. Alone, a group of any name may be trained on.
    has_groups = part != "train" or len({value for kind, value in words if kind == "part"}) > 1
    for kind, value in words:
        if kind == "part":
            name = re.sub(r"^(valid|test)_.+", r"\1", value) if has_groups else value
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
    return entries if len(sections) > 1 or only in ("valid", "test") else in_part(entries, split, part)


def in_part(entries: list[Entry], split: Any, part: str) -> list[Entry]:
    if split is None and part == "train":
        return entries
    if split is None:
        raise SamplerConfigError(f'part={part}, but nothing says which documents that is. Set split, like "969,30,1".')
    if (share := split_ranges(split).get(part)) is None:
        raise NoSuchPartError(f"split={shown(split)} gives the part {part} no documents.")
    return [entry._replace(share=share) for entry in entries]


def _entries(words: list[Word]) -> list[Entry]:
    kinds = [kind for kind, _ in words]
    if kinds == ["path", "weight"] * (len(kinds) // 2):  # As in a mapping.
        return [_entry(path, weight=given) for (_, path), (_, given) in zip(words[::2], words[1::2], strict=True)]
    entries: list[Entry] = []
    waiting: dict[str, Any] = {}
    for kind, value in words:
        if kind in waiting:
            raise SamplerConfigError(
                f"data_path has {waiting[kind]} and then {value}, with no path between. Write a weight before each "
                "path, with a point for decimals: 0.3 data/web."
            )
        if kind == "path":
            entries.append(_entry(value, **waiting))
            waiting = {}
        elif kind == "label":
            entries[-1] = entries[-1]._replace(label=value)
        else:
            waiting[kind] = value
    if waiting:
        raise SamplerConfigError(f"data_path ends in {next(iter(waiting.values()))}, with no path after it.")
    bare = [entry.prefix for entry in entries if entry.weight is None]
    if 0 < len(bare) < len(entries):
        require_source(bare[0])
        raise SamplerConfigError(f"data_path gives {bare[0]} no weight. Give every source one, or none.")
    return _joined(entries) if bare else entries


def _entry(path: str, **fields: Any) -> Entry:
    name, paths = source_named(path)
    return Entry(name, paths=paths, **fields)


def _joined(entries: list[Entry]) -> list[Entry]:
    """Without weights, the lines with one label are one source."""
    groups: dict[str | int, list[Entry]] = {}
    for place, entry in enumerate(entries):
        groups.setdefault(entry.label or place, []).append(entry)
    return [
        Entry(key, paths=tuple(entry.prefix for entry in group)) if isinstance(key, str) else group[0]
        for key, group in groups.items()
    ]


def _words(value: Any, may_be_file: bool, in_list: bool = False) -> Iterator[Word]:
    if isinstance(value, str | os.PathLike):
        yield from _words_in_text(os.fspath(value), may_be_file)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(item, str | int | float) and is_number(item):
                yield from (("path", str(key).strip()), weight(item))
            elif key in ("data_path", "data_prefix") and len(value) == 1:
                yield from _words(item, may_be_file)
            elif str(key).lower() in (*PARTS, "validation"):
                yield from (("part", part_named(key)), *(() if item is None else _words(item, may_be_file)))
            elif is_pair(str(key)) or "/" in str(key) or (is_shards(str(key)) and not isinstance(item, Mapping)):
                raise SamplerConfigError(f"data_path gives {key} the weight {shown(item)}, which is not a number.")
            else:
                raise SamplerConfigError(
                    f"data_path has the key {shown(key)}, which is not a source with a weight. If this is a trainer's "
                    "whole config, give only its list of sources, like [0.7, data/web, 0.3, data/code]."
                )
    elif isinstance(value, int | float | np.number):
        yield weight(value)
    elif len(items := listed("data_path", value)) > MOST_WORDS:
        raise SamplerConfigError(f"data_path has over {MOST_WORDS:,} items. Name folders or patterns, not each file.")
    elif not in_list and _is_bridges_pair(items):  # A list of such pairs has one for each part, and must not be merged.
        yield from _weighted([word for path in items[0] for word in _words(path, may_be_file)], items[1])
    else:
        for item in items:
            yield from _words(item, may_be_file, in_list=True)


def _is_bridges_pair(items: Sequence[Any]) -> bool:
    """Megatron-Bridge's `([paths], [weights])`, or `([paths], None)`."""
    if len(items) != 2 or isinstance(items[0], str) or not isinstance(items[0], Sequence):
        return False
    paths, weights = items
    has_weights = isinstance(weights, Sequence) and not isinstance(weights, str) and len(weights) > 0
    are_paths = all(isinstance(path, str | os.PathLike) and not is_number(path) for path in paths)
    return are_paths and (weights is None or (has_weights and all(map(is_number, weights))))


def _weighted(paths: list[Word], weights: Sequence[Any] | None) -> list[Word]:
    if weights is None:
        return paths
    if len(paths) != len(weights):
        raise SamplerConfigError(f"data_path has {len(paths)} paths and {len(weights)} weights. Give each path one.")
    return [word for path, given in zip(paths, weights, strict=True) for word in (weight(given), path)]


def _words_in_text(text: str, may_be_file: bool) -> Iterator[Word]:
    if len(text) > MAX_BYTES or "\0" in text:
        raise SamplerConfigError(f"data_path={shown(text)} is not text, or is longer than the limit of 16 MiB.")
    check_length(text)
    lines, text = text, text.strip()
    if is_number(text):
        yield weight(text)
    elif is_pair(text):
        yield "path", text
    elif may_be_file and is_list(text):
        yield from _words_in_file(text)
    elif is_shards(text):
        yield "path", text
    elif re.match(r"""\{(?!\w+\})|["']\{.*\}["']$""", text):
        yield from _words(parse_tree(text.strip("\"'"), "data_path"), may_be_file)
    elif (pair := _BRIDGES_PAIR.fullmatch(text)) and (pair[2] is None or _are_weights(pair[2])):
        yield from _weighted(list(words_in_lines(pair[1].replace("\n", " "))), pair[2] and listed("data_path", pair[2]))
    else:
        yield from words_in_lines(lines)


def _are_weights(text: str) -> bool:
    return {*map(is_number, listed("data_path", text))} == {True}


def _words_in_file(path: str) -> Iterator[Word]:
    try:
        check_length(text := read_text(path))
        text = survey().access.taking_secrets(text)
        if path.lower().endswith((".json", ".yaml", ".yml")):
            yield from _words(parse_tree(text, path, path.lower().endswith(".json")) or "", may_be_file=False)
        else:
            yield from _words_in_text(text, may_be_file=False)
    except SamplerConfigError as error:
        raise SamplerConfigError(f"In {path}, read as a list of sources: {error}") from None
