"""Plain text and JSON for the commands that inspect a run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from megasamplers.orders import BlendedOrder, Order
from megasamplers.runs.rebuild import layers

_MOST_ROWS = 40  # In text. JSON has them all.


def emit(report: dict[str, Any], as_json: bool, as_lines: Callable[[dict[str, Any]], Iterable[str]]) -> None:
    print(json.dumps(report) if as_json else "\n".join(as_lines(report)))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def section(title: str, header: Sequence[str], rows: list[Any]) -> Iterator[str]:
    yield f"{title}:"
    yield from table(header, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        yield f"  and {len(rows) - _MOST_ROWS:,} more: --json lists them all."


def printable(value: Any) -> str:
    """A source's name comes from a file, and must not be able to steer the terminal."""
    text = str(value)
    return text if text.isprintable() else ascii(text)


def blend_of(order: Order) -> BlendedOrder | None:
    core = layers(order)[1]
    return core if isinstance(core, BlendedOrder) else None


def source_name(blend: BlendedOrder, source: int) -> str:
    return blend.names[source] if blend.names else str(source)


def origin(blend: BlendedOrder | None, index: int) -> dict[str, Any]:
    """Which source a blend's index belongs to, and its index there."""
    if blend is None:
        return {}
    source = blend.source_of(index)
    return {"source": source_name(blend, source), "source_index": index - blend.offsets[source]}
