"""Turns `skip_steps` and `skip_samples` into cuts in an order."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from megasamplers._values import listed, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import SkippingOrder, as_skipping
from megasamplers.orders.positions import checked_ranges
from megasamplers.sampling.steps import Steps


class Skips:
    """`skip_samples` holds half-open ranges of positions. `skip_steps` holds step numbers and inclusive ranges of them.

    Both count in the run as it would be without skips. After a restart the trainer's log no longer counts that way, so
    `skip_steps` may also map the number of each restart to a list, which counts with the earlier ones cut out.
    """

    def __init__(self, skip_steps: Any = None, skip_samples: Any = None) -> None:
        ranges = [] if skip_samples is None else listed("skip_samples", skip_samples)
        if len(ranges) == 2 and not any(_is_list(item) or "-" in shown(item) for item in ranges):
            raise SamplerConfigError(f"skip_samples={shown(ranges)} must be a list of ranges, like [[start, stop]].")
        self._positions = checked_ranges("skip_samples", [_ends("skip_samples", item) for item in ranges])
        self._by_restart = isinstance(skip_steps, Mapping)
        self._restarts = _restarts(skip_steps) if self._by_restart else [_step_ranges(skip_steps)]

    def __bool__(self) -> bool:
        return bool(self._positions or any(self._restarts))

    @property
    def by_step(self) -> bool:
        return any(self._restarts)

    def cut(self, order: Order, steps: Steps, saved_steps: Steps | None, position: Callable[[int], int] = int) -> Order:
        """Where the positions that a step number stands for are in doubt, this asks for the positions themselves.

        If the steps count something other than samples, `position` says where each of those begins in `order`.
        """
        if not self:
            return order
        cuts = self._cuts(steps, position)
        if cuts and self._by_restart and self._positions:
            raise SamplerConfigError(
                "skip_samples can't be used with a mapping in skip_steps, because either may have come first.\n"
                f"Use skip_samples alone. Counted by itself, the mapping stands for {cuts}."
            )
        if saved_steps and cuts != (saved := self._cuts(saved_steps, position)):
            raise SamplerConfigError(
                f"skip_steps stands for the positions {saved} with the batch sizes so far, but for {cuts} with the new "
                "ones.\nRemove it, and add the positions that you mean to skip_samples."
            )
        return SkippingOrder(order, [*self._positions, *cuts])

    def renumbered(self, order: Order, saved: Order) -> bool:
        """Whether a plain list has a new step after an earlier skip, which has moved that step in the trainer's log."""
        earlier = as_skipping(saved).ranges
        if self._by_restart or not (earlier and self.by_step):
            return False
        known, moved = SkippingOrder(SequentialOrder(1), [*earlier, *self._positions]), earlier[0][1]
        cuts = as_skipping(order).ranges
        return any(known.after_cuts(max(start, moved)) < known.after_cuts(stop) for start, stop in cuts)

    def _cuts(self, steps: Steps, position: Callable[[int], int]) -> list[list[int]]:
        lists = [[(steps.span(first)[0], steps.span(last)[1]) for first, last in ranges] for ranges in self._restarts]
        return [[position(start), position(stop)] for start, stop in _composed(lists or [[]]).ranges]


def _composed(lists: list[list[tuple[int, int]]]) -> SkippingOrder:
    """Each list cut from what the earlier ones leave. By halves, or every restart would copy all cuts so far."""
    if len(lists) == 1:
        return SkippingOrder(SequentialOrder(1), lists[0])  # Any order will do for composing the ranges.
    middle = len(lists) // 2
    return SkippingOrder(_composed(lists[:middle]), _composed(lists[middle:]).ranges)


def _restarts(lists: Mapping[Any, Any]) -> list[list[tuple[int, int]]]:
    """By number and not as written, because tools that save a config may sort its keys."""
    numbered = {int(key): steps for key, steps in lists.items() if re.fullmatch(r"\s*[0-9]{1,18}\s*", str(key))}
    if len(numbered) < len(lists) or not all(map(_is_list, numbered.values())):
        raise SamplerConfigError(
            f"skip_steps={shown(lists)} must map the number of each restart to a list, like {{1: [412], 2: [520]}}."
        )
    return [_step_ranges(numbered[restart]) for restart in sorted(numbered)]


def _step_ranges(value: Any) -> list[tuple[int, int]]:
    if value is None:
        return []
    if isinstance(value, str) and "[" not in value and re.search(r"(?<!\d)\d{1,3},\d{3}(?!\d)", value):
        raise SamplerConfigError(
            f"skip_steps={shown(value)} may be one number or several. Leave out the commas, or add brackets."
        )
    ranges = []
    for item in listed("skip_steps", value) if _is_list(value) or isinstance(value, str) else [value]:
        ends = _ends("skip_steps", item) if _is_list(item) or re.search(r"\d\s*-", shown(item)) else [item, item]
        first = whole("skip_steps", ends[0], 1)
        ranges.append((first, whole(f"the end of the range from {first} in skip_steps", ends[-1], first)))
    return ranges


def _ends(name: str, item: Any) -> Sequence[Any]:
    if isinstance(item, range) and item.step == 1 and item:
        return item
    ends = item.split("-") if isinstance(item, str) else listed(name, item) if _is_list(item) else []
    if len(ends) != 2 or isinstance(item, range):
        raise SamplerConfigError(f"{name} holds {shown(item)}, which is not a range like [100, 200] or 100-200.")
    return ends


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
