"""An order with ranges cut out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from megasamplers._values import listed, pairs, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders.base import Order, mismatch

Ranges = tuple[tuple[int, int], ...]


class SkippingOrder(Order):
    """What `order.skipping` returns. Cuts of cuts are flattened, so `ranges` always counts in the uncut `order`."""

    kind = "skipping"
    arguments = ("order", "ranges")

    def __init__(self, order: Order, ranges: Iterable[Sequence[int]]) -> None:
        cuts = checked_ranges("ranges", ranges)
        if isinstance(order, SkippingOrder):
            cuts = [*order.ranges, *((order.uncut(start), order.reached(stop)) for start, stop in cuts)]
            order = order.order
        self.order: Order = order
        self.ranges: Ranges = _merged(cuts)
        self.total_samples, self.strided, self.pads = order.total_samples, order.strided, order.pads
        self._removed = [0, *accumulate(stop - start for start, stop in self.ranges)]
        self._seams = [start - removed for (start, _), removed in zip(self.ranges, self._removed, strict=False)]
        whole("the number of skipped samples", self._removed[-1], 0, 2**62 - 1)

    def uncut(self, position: int) -> int:
        """Where `position` was before the cuts."""
        return position + self._removed[bisect_right(self._seams, position)]

    def reached(self, position: int) -> int:
        """How far the uncut order has got. A cut that begins exactly here has touched nothing, and may still change."""
        return self.uncut(position - 1) + 1 if position else 0

    def after_cuts(self, position: int) -> int:
        """How many positions below `position` of the uncut order are left."""
        begun = bisect_right(self.ranges, position, key=lambda cut: cut[0])
        return max(position, self.ranges[begun - 1][1] if begun else 0) - self._removed[begun]

    def epoch_at(self, position: int) -> int:
        return self.order.epoch_at(self.uncut(position))

    def epoch_start(self, epoch: int) -> int:
        return self.after_cuts(self.order.epoch_start(epoch))

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        return self.order.indices_at(self._all_uncut(positions))

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        return self.order.sample_epochs(self._all_uncut(positions))

    def _all_uncut(self, positions: np.ndarray) -> np.ndarray:
        return positions + np.array(self._removed)[np.searchsorted(self._seams, positions, "right")]

    def position_of(self, index: int, epoch: int) -> int | None:
        position = self.order.position_of(index, epoch)
        return (
            None if position is None or self.uncut(self.after_cuts(position)) != position else self.after_cuts(position)
        )

    def continuing(self, saved: Order, position: int) -> Order:
        earlier = as_skipping(saved)
        reached = earlier.reached(position)
        were, are = ([cut for cut in order.ranges if cut[0] < reached] for order in (earlier, self))
        if were != are:
            raise mismatch(f"the ranges skipped before position {position}", were, are)
        order = self.order.continuing(earlier.order, reached)
        for start, stop in self.ranges:
            if start >= reached and not order.mixes_alike(earlier.order, start, stop):
                raise StateMismatchError(
                    f"The mix was edited before a skip that is still to come, so positions {start} to {stop} would "
                    "hold other samples than those that were to be left out.\nPut the new weights in changes, from "
                    f"position {stop} on. Or train past the skip, save a checkpoint, and edit the mix then."
                )
        return order.skipping(self.ranges)


def as_skipping(order: Order) -> SkippingOrder:
    """`order` with its cuts, which may be none, apart from the order that they are cut from."""
    return order if isinstance(order, SkippingOrder) else SkippingOrder(order, ())


def checked_ranges(name: str, ranges: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    """The ranges that aren't empty, as pairs of integers."""
    ends = [(cut.start, cut.stop) if isinstance(cut, range) and cut.step == 1 else cut for cut in listed(name, ranges)]
    result = [(whole(name, start), whole(name, stop)) for start, stop in pairs(name, ends)]
    for start, stop in result:
        if stop < start:
            raise SamplerConfigError(f"{name} holds ({start}, {stop}), which ends before it starts. Swap the two.")
    return [(start, stop) for start, stop in result if start < stop]


def _merged(cuts: list[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(cuts):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)
