"""Plain text and JSON for the commands that inspect a run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megasamplers.runs.run import Report

_MOST_ROWS = 40  # In text. JSON has them all.


def emit(report: Report, as_json: bool, as_lines: Callable[[Report], Iterable[str]]) -> None:
    print(json.dumps(report) if as_json else "\n".join(as_lines(report)))


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def section(title: str, header: Sequence[str], rows: Sequence[Iterable[object]]) -> Iterator[str]:
    yield f"{title}:"
    yield from table(header, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS:,} more: --json lists them all."


def span_cells(part: Report) -> dict[str, str]:
    """Which tokens of a document a row holds, and which of those the config excludes."""
    excluded = " ".join(f"{start}:{stop}" for start, stop in part.get("excluded", ()))
    return {"span": "{start}:{stop}".format(**part), "excluded": excluded}


def printable(value: object) -> str:
    """A source's name comes from a file, and must not be able to steer the terminal."""
    text = str(value)
    return text if text.isprintable() else ascii(text)
