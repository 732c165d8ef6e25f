"""Order, steps and layout together: all that it takes to say what any rank loads at any position."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from megasamplers.orders import Order
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.steps import Steps, ceil_div

Batches = Iterator[tuple[int, list[int]]]  # Each batch, with consumed_samples once every rank has had its own.
Layouts = tuple[tuple[int, Layout], ...]  # Each with the position that it holds from.

_CHUNK = 8192  # The most indices worked out at once. Chunks start small, so that the first batch comes at once.


@dataclass(frozen=True)
class Plan:
    """Immutable, and the same on every rank."""

    order: Order
    steps: Steps
    layouts: Layouts  # The last is today's.
    epoch_end: str  # "full": every step is whole. "padded" or "short": how the last step of an epoch ends.

    @property
    def layout(self) -> Layout:
        return self.layouts[-1][1]

    def pass_epoch(self, start: int) -> int:
        """The epoch that a pass from `start` belongs to: the one in which its first step ends."""
        return self.order.epoch_at(self.steps.ceil(start + 1) - 1)

    def pass_stop(self, start: int) -> int:
        return self.steps.floor(self.order.epoch_start(self.pass_epoch(start) + 1))

    def count_batches(self, start: int, stop: int) -> int:
        """How many batches each rank gets in a pass over `[start, stop)`."""
        if self.layout.whole_steps:
            return self.steps.count(stop) - self.steps.count(start)
        return ceil_div(stop - start, self.layout.round)

    def ever_starves_a_rank(self, start: int, micro_batches: bool = False) -> bool:
        """Whether this pass or the next, which is like all later ones, ends with nothing for the last rank."""
        if self.epoch_end != "short":
            return False
        layout, first = self.layout, self.pass_stop(self.steps.floor(start))
        tails = [stop - self.steps.floor(stop - 1) for stop in (first, self.pass_stop(first))]
        if micro_batches or not layout.whole_steps:
            tails = [tail % layout.round for tail in tails]
        return any(0 < tail <= layout.share(layout.data_parallel_size - 1)[0] for tail in tails)

    def positions(self, share: range, start: int, stop: int) -> np.ndarray:
        """The positions in `[start, stop)` that go to the rank with this share of each round."""
        positions = np.add.outer(np.arange(start, stop, self.layout.round), share).ravel()
        return positions[positions < stop]

    def batches(self, share: range, start: int, stop: int) -> Batches:
        return chain.from_iterable(self._chunks(share, start, stop))

    def _chunks(self, share: range, start: int, stop: int) -> Iterator[Batches]:
        # Nothing here runs per batch: a chunk is one flat list, which zip and map cut up as it is read.
        for position, run_stop, size in self.steps.runs(start, stop):
            span = size if self.layout.whole_steps else self.layout.round  # The positions that one batch stands for.
            width = span // self.layout.round * len(share)
            count, pattern = 1, np.empty(0, np.int64)
            while count := min(count, (run_stop - position) // span):
                if len(pattern) != count * width:
                    pattern = self.positions(share, 0, count * span)
                flat = iter(self.order._take(pattern + position).tolist())
                ends = range(position + span, position + (count + 1) * span, span)
                yield zip(ends, map(list, zip(*[flat] * width)))  # noqa: B905  A strict zip is slower.
                position, count = ends[-1], min(count * 16, ceil_div(_CHUNK, width))
            if position < run_stop:
                yield iter([(run_stop, self.order.take(self.positions(share, position, run_stop)).tolist())])


def layouts_after(layouts: Layouts, count: int, layout: Layout) -> Layouts:
    """`layouts` before `count`, and `layout` from there on."""
    earlier = tuple(entry for entry in layouts if entry[0] < count)
    return earlier if earlier and earlier[-1][1] == layout else (*earlier, (count if earlier else 0, layout))
