"""From a plan to what one rank loads. Samplers, loaders and the commands all get their indices from `deal`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from megasamplers.sampling.plan import Plan

Indices = Iterator[tuple[int, list[int]]]  # Each batch, after consumed_samples once every rank has had its own.

_LISTS = 256  # Made at once. With 700 alive the garbage collector wakes, and takes longer than the rest of the work.


class Dealt(NamedTuple):
    """Batches of one size, with a row for each."""

    counts: Sequence[int]  # consumed_samples after each.
    positions: np.ndarray
    indices: np.ndarray  # Padding is negative.

    def epochs(self, plan: Plan) -> np.ndarray:
        """Each sample's own. In a blend, that of its source."""
        if not self.positions.size:
            return self.indices * 0
        return plan.order.sample_epochs(self.positions.ravel()).reshape(self.indices.shape)


class Batch(NamedTuple):
    """What a loader fetches at once."""

    consumed_samples: int
    indices: list[int]
    epochs: list[int]
    recipes: Mapping[int, Any] | None = None  # For the dataset, by index: how to make rows that it doesn't have.


def deal(plan: Plan, share: range, start: int, stop: int) -> Iterator[Dealt]:
    """The batches, in the steps from position `start` to `stop`, of the rank with this share of each round."""
    for counts, positions in plan.positions(share, start, stop):
        if positions.size:
            yield Dealt(counts, positions, plan.order.indices_at(positions.ravel()).reshape(positions.shape))
        else:  # An epoch has run out before this rank's turn.
            yield Dealt(counts, positions, np.full((1, int(plan.epoch_end == "padded")), -1))


def batches(plan: Plan, share: range, start: int, stop: int) -> Iterator[Batch]:
    """What `deal` gives, one batch at a time."""
    for dealt in deal(plan, share, start, stop):
        yield from map(Batch, dealt.counts, _lists(dealt.indices), _lists(dealt.epochs(plan)))


def indices(plan: Plan, share: range, start: int, stop: int) -> Indices:
    """The same without the epochs. No Python code runs for each batch."""
    chunks = deal(plan, share, start, stop)
    return chain.from_iterable(zip(dealt.counts, _lists(dealt.indices), strict=False) for dealt in chunks)


def _lists(rows: np.ndarray) -> Iterator[list[int]]:
    return chain.from_iterable(rows[first : first + _LISTS].tolist() for first in range(0, len(rows), _LISTS))
