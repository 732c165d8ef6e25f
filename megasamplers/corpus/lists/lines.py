"""Turns the lines of a list of sources into words: as a table if each line has one source, or else word by word."""

from __future__ import annotations

import contextlib
import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any

from megasamplers._values import number, shown
from megasamplers.corpus.lists.paths import TOKEN_SUFFIXES, is_pair, is_shards, require_source
from megasamplers.errors import SamplerConfigError

NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
MOST_WORDS = 2**20  # Enough for three parts with the most sources, each with a weight and a range.
_PLAIN, _CLASS = r"[^\s,;\[\]]", r"""\[[^\s,;\[\]'"/]+\]"""  # Brackets enclose a list, unless a word touches them.
_WORDS = re.compile(rf""""[^"]*"|'[^']*'|\w+:(?=\[)|(?:(?:{_CLASS}){{1,8}}(?![#\\]))?{_PLAIN}+(?:{_CLASS}{_PLAIN}*)*""")
_AMOUNT = re.compile(r"[-+~(]?[\d.][-+\d\s.,%_'\u2019eE]*[kKMBGT]?\)?")  # Maybe a weight, however it is spelled.
_MOST_WORDS_IN_A_PATH = 12
# What a line may hold before a label.
_BEFORE_A_LABEL = (["weight", "path"], ["weight", "share", "path"])
_HEADINGS = {
    **dict.fromkeys(("path", "paths", "prefix", "file", "folder", "data_path", "data path"), "path"),
    **dict.fromkeys(("label", "name", "domain", "group"), "label"),
    "weight": "weight",
}

Word = tuple[str, Any]  # "weight", "share", "path", "label" or "part", and its value.
Line = tuple[int, str]  # Its number, and its text without the comment.


def weight(value: Any) -> Word:
    return "weight", float(number("a weight in data_path", value))


def is_number(value: Any) -> bool:
    return re.fullmatch(NUMBER, str(value).strip()) is not None


def check_length(text: str) -> None:
    """Every word costs a look at the disk, so count first."""
    if len(text) > MOST_WORDS and next(islice(re.finditer(r"[^\s,;]+", text), MOST_WORDS, None), None):
        raise SamplerConfigError(f"data_path has over {MOST_WORDS:,} words. Name folders or patterns, not each file.")


def words_in_lines(text: str) -> Iterator[Word]:
    lines = [(place, _uncommented(line)) for place, line in enumerate(text.splitlines(), 1)]
    lines = [(place, line) for place, line in lines if _WORDS.search(line) and not re.match(r'"?sep=.\W*$', line)]
    if len(lines) < 2:
        for line in lines:
            yield from _words_in_line(line[1])
        return
    separator = next((mark for mark in "\t;," if mark in lines[-1][1]), None)
    start, header = _heading(lines, separator)
    if table := _table(lines[start:], separator, header):
        yield from table
        return
    for line in lines[start:]:
        with _naming(line):
            if header == ["label", "path"] or header == ["path", "label"]:  # Or a number would pass for a weight.
                raise SamplerConfigError("the rows don't all fit the header. Give each one path and one label.")
            if header and len(header) > 3 and ":" not in line[1]:
                raise SamplerConfigError("there are too many columns. Keep only the weight, the path and the label.")
            yield from _words_in_line(line[1])


@contextlib.contextmanager
def _naming(line: Line) -> Iterator[None]:
    try:
        yield
    except SamplerConfigError as error:
        raise SamplerConfigError(f"Line {line[0]}, {shown(line[1])}: {error}") from None


def _uncommented(line: str) -> str:
    starts = (word.start() for word in _WORDS.finditer(line) if word[0].startswith("#"))
    return (line[: next(starts, None)] if "#" in line else line).strip()


def _cells(line: str, separator: str | None) -> list[str]:
    cells = line.split(separator) if separator else _spaced_cells(line)
    if separator and '"' in line:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [text for cell in cells if (text := cell.strip().strip("\"'"))]


def _spaced_cells(line: str) -> list[str]:
    cells: list[str] = []
    words, place = list(re.finditer(r""""[^"]*"|'[^']*'|\S+""", line)), 0
    while place < len(words) and len(cells) < 8:  # More than a table has.
        stop, path = _longest_path(line, words, place, pairs_only=False)
        cells.append(path or words[place][0])
        place = stop
    return cells


def _is_path(cell: str) -> bool:
    """Whether it can't be a label. A folder's bare name can."""
    return "/" in cell or "*" in cell or cell.endswith(TOKEN_SUFFIXES) or is_pair(cell)


def _heading(lines: list[Line], separator: str | None) -> tuple[int, list[str] | None]:
    """How many lines are titles and headers, and the kinds of the columns if a header names them.

    A mistyped source must never pass for a title, so a title has to lack something that the rows have.
    """
    last = _cells(lines[-1][1], separator)
    weighted, start = any(map(_AMOUNT.fullmatch, last)), 0
    for place, (_, line) in enumerate(lines[:-1][:10]):
        cells, words = _cells(line, separator), re.findall(r"""[^\s,;\[\]"']+""", line)
        ends = words if len(words) == 2 else words[:1]  # Where a weight would stand. A longer title may hold a year.
        if any(map(_is_path, cells + words)) or any(map(_AMOUNT.fullmatch, cells + ends)):
            break
        kinds = [_HEADINGS.get(cell.lower(), "other") for cell in cells]
        if kinds.count("path") == 1 and len(cells) == len(last) and not all(map(is_shards, cells)):
            return place + 1, kinds
        if any(map(is_shards, cells + words)) or re.match(r"\W*(\w+:\W*$|[\d.]+:|(?i:train|valid|test)\S*:)", line):
            break
        if start == place and (weighted or (separator and len(cells) == 1 < len(last))):
            start += 1
    return start, None


def _table(lines: list[Line], separator: str | None, header: list[str] | None) -> list[Word] | None:
    """None unless each line has one path, and a weight or a label or both, in the same columns."""
    rows = [_cells(line, separator) for _, line in lines]
    if {*map(len, rows)} not in ({2}, {3}) or (len(rows) < 2 and not header):
        return None
    kinds = _kinds([*zip(*rows, strict=True)], header, lines[0])
    if kinds is None:
        return None
    words: list[Word] = []
    for line, row in zip(lines, rows, strict=True):
        cells = dict(zip(kinds, row, strict=True))
        if _WORDS.fullmatch(cells["path"]) is None and not is_pair(cells["path"]) and not is_shards(cells["path"]):
            return None
        with _naming(line):
            require_source(cells["path"])
            words += [_weight_in_cell(cells["weight"])] if "weight" in cells else []
        words += [("path", cells["path"]), *([_label(cells["label"])] if "label" in cells else [])]
    return words


def _kinds(columns: list[tuple[str, ...]], header: list[str] | None, first: Line) -> list[str] | None:
    kinds = []
    for place, column in enumerate(columns):
        if header and header[place] != "other":
            kinds.append(header[place])
        elif all(is_number(cell.replace(",", ".")) for cell in column):
            kinds.append("weight")
        else:
            kinds.append("path" if any(map(_is_path, dict.fromkeys(column))) else "label")
    if "path" not in kinds:
        folders = [place for place, kind in enumerate(kinds) if kind == "label" and any(map(is_shards, columns[place]))]
        if len(folders) > 1 and "weight" not in kinds:
            with _naming(first):
                raise SamplerConfigError("either column could be the label. Write the folders like ./web.")
        kinds = ["path" if [place] == folders[:1] else kind for place, kind in enumerate(kinds)]
    if kinds == ["weight", "path", "weight"] and not header and all(map(str.isdigit, columns[2])):
        kinds[2] = "label"
    if "path" not in kinds or len({*kinds}) < len(kinds):
        return None
    labels = {*columns[kinds.index("label")]} if "label" in kinds else set()
    may_be_numbers = kinds == ["weight", "path", "label"] or (header and "label" in header)
    if not may_be_numbers and any(map(_AMOUNT.fullmatch, labels)):
        return None
    return None if any(map(_is_more_than_a_label, labels)) else kinds


def _is_more_than_a_label(cell: str) -> bool:
    words = _WORDS.findall(cell)
    weighted = len(words) > 1 and is_number(words[0])
    return weighted or bool(re.search(r"[:\[\]\\]", cell)) or (len(words) > 1 and any(map(is_pair, words)))


def _weight_in_cell(cell: str) -> Word:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise SamplerConfigError(
            f"{cell} could be {cell.replace(',', '.')} or {cell.replace(',', '')}. Write the one that you mean."
        )
    return weight(pointed if is_number(pointed := cell.replace(",", ".")) else cell)


def _label(word: str) -> Word:
    return "label", unicodedata.normalize("NFC", word.strip("\"'"))  # Two spellings of an accent are one label.


def _words_in_line(line: str) -> Iterator[Word]:
    """Only the files themselves can show whether a space is part of a path."""
    words, place = list(_WORDS.finditer(line)), 0
    kinds: list[str] = []  # Of the first few words.
    while place < len(words):
        word, stop = words[place][0], place + 1
        found: list[Word]
        may_be_label = kinds in _BEFORE_A_LABEL and stop == len(words)
        if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'" and not may_be_label:
            inner = word[1:-1].strip()
            is_whole = not is_number(inner) and (is_pair(inner) or is_shards(inner))
            found = [("path", inner)] if is_whole else list(words_in_lines(inner))
        elif is_number(word):
            if stop < len(words) and is_number(words[stop][0]):
                raise SamplerConfigError(
                    f"data_path has {word} and then {words[stop][0]}, with no path between. Write a weight before each "
                    "path, with a point for decimals: 0.3 data/web."
                )
            found = [weight(word)]
        elif ends := re.fullmatch(f"({NUMBER}):({NUMBER})", word):
            if not 0 <= float(ends[1]) < float(ends[2]) <= 1:
                raise SamplerConfigError(f"data_path has the range {word}. It must ascend within 0:1, like 0:0.969.")
            found = [("share", (float(ends[1]), float(ends[2])))]
        elif re.fullmatch(r"\w+:|(?i:valid|test)_[^/]+:", word):
            found = [("part", {"validation": "valid"}.get(word[:-1].lower(), word[:-1].lower()))]
        elif word == "\\":  # From a shell script.
            found = []
        else:
            stop, path = _longest_path(line, words, place, may_be_label and "/" not in word)
            if path is None and not (may_be_label and "/" not in word):
                rest = (end for end in range(place + 1, len(words)) if re.match(r"[/~]|[\d.]+$", words[end][0]))
                require_source(line[words[place].start() : words[next(rest, len(words)) - 1].end()])
                require_source(word)
            found = [_label(word) if path is None else ("path", path)]
        yield from found
        place, kinds = stop, kinds + [kind for kind, _ in found] if len(kinds) < 4 else kinds


def _longest_path(line: str, words: list[re.Match[str]], place: int, pairs_only: bool) -> tuple[int, str | None]:
    spans = []
    for last in range(place, min(place + _MOST_WORDS_IN_A_PATH, len(words))):
        if last > place and words[last][0].startswith("/"):
            break
        spans.append((last + 1, line[words[place].start() : words[last].end()].strip("\"'")))
    tests = (is_pair,) if pairs_only else (is_pair, is_shards)
    return next((span for test in tests for span in reversed(spans) if test(span[1])), (place + 1, None))
