"""Turns `skip_steps` and `skip_samples` into cuts in an order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from megasamplers._values import listed, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.skipping import SkippingOrder, checked_ranges
from megasamplers.sampling.steps import Steps


class Skips:
    """`skip_samples` holds half-open ranges of positions. `skip_steps` holds step numbers and inclusive ranges of them.

    Both count in the run as it would be without skips. After a restart the trainer's log no longer counts that way, so
    `skip_steps` may also map labels to such lists. Each list then counts in the run with those before it cut out.
    """

    def __init__(self, skip_steps: Any = None, skip_samples: Any = None) -> None:
        ranges = [] if skip_samples is None else listed("skip_samples", skip_samples)
        if len(ranges) == 2 and not any(_is_list(item) or "-" in shown(item) for item in ranges):
            raise SamplerConfigError(f"skip_samples={shown(ranges)} must be a list of ranges, like [[start, stop]].")
        self._positions = checked_ranges("skip_samples", [_ends("skip_samples", item) for item in ranges])
        self._steps = [] if isinstance(skip_steps, Mapping) else _step_ranges(skip_steps)
        self._restarts = list(map(_step_ranges, skip_steps.values())) if isinstance(skip_steps, Mapping) else []

    def __bool__(self) -> bool:
        return bool(self._positions or self._steps or any(self._restarts))

    def cut(self, order: Order, steps: Steps) -> Order:
        def positions(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
            return [(steps.span(first)[0], steps.span(last)[1]) for first, last in ranges]

        if not self:
            return order
        order = SkippingOrder(order, self._positions + positions(self._steps))
        for ranges in self._restarts:
            order = order.skipping(positions(ranges))
        return order


def _step_ranges(value: Any) -> list[tuple[int, int]]:
    if value is None:
        return []
    ranges = []
    for item in listed("skip_steps", value) if _is_list(value) or isinstance(value, str) else [value]:
        ends = _ends("skip_steps", item) if _is_list(item) or re.search(r"\d\s*-", shown(item)) else [item, item]
        first = whole("skip_steps", ends[0], 1)
        ranges.append((first, whole(f"the end of the range from {first} in skip_steps", ends[1], first)))
    return ranges


def _ends(name: str, item: Any) -> list[Any]:
    ends = item.split("-") if isinstance(item, str) else listed(name, item) if _is_list(item) else []
    if len(ends) != 2:
        raise SamplerConfigError(f"{name} holds {shown(item)}, which is not a range like [100, 200] or 100-200.")
    return ends


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
