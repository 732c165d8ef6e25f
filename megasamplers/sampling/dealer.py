"""From a plan to what one rank loads. `_chunks` is the one place where positions become sample indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from megasamplers.sampling.plan import Plan

Indices = Iterator[tuple[int, list[int]]]  # Each batch, after consumed_samples once every rank has had its own.
Rows = tuple[tuple[int, ...], ...]

_LISTS = 256  # Made at once. With 700 alive the garbage collector wakes, and takes longer than the rest of the work.


class RankStep(NamedTuple):
    """One rank's part of one step, by micro-batch."""

    number: int  # From 1.
    positions: Rows
    micro_batches: Rows  # The sample indices. Padding is negative.
    epochs: Rows  # Each sample's own. In a blend, that of its source.

    @property
    def is_padding(self) -> list[list[bool]]:
        return [[index < 0 for index in batch] for batch in self.micro_batches]


class Batch(NamedTuple):
    """What a loader fetches at once."""

    consumed_samples: int
    indices: list[int]
    epochs: list[int]


def deal(plan: Plan, step: int, rank: int) -> RankStep:
    """What `rank` trains on in step number `step`."""
    columns: tuple[list[tuple[int, ...]], ...] = [], [], []
    for _, positions, indices in _chunks(plan, plan.layout.share(rank), *plan.steps.span(step)):
        for column, rows in zip(columns, (positions, indices, _epochs(plan, positions, indices)), strict=True):
            column += [tuple(part) for row in rows.tolist() for part in plan.micro_batches_of(row)]
    return RankStep(step, *map(tuple, columns))


def batches(plan: Plan, share: range, start: int, stop: int) -> Iterator[Batch]:
    """`deal` in bulk, for the steps from position `start` to `stop`."""
    for counts, positions, indices in _chunks(plan, share, start, stop):
        yield from map(Batch, counts, _lists(indices), _lists(_epochs(plan, positions, indices)))


def indices(plan: Plan, share: range, start: int, stop: int) -> Indices:
    """`batches` without the epochs. No Python code runs for each batch."""
    return chain.from_iterable(
        zip(counts[first : first + _LISTS], rows[first : first + _LISTS].tolist(), strict=False)
        for counts, _, rows in _chunks(plan, share, start, stop)
        for first in range(0, len(rows), _LISTS)
    )


def _chunks(plan: Plan, share: range, start: int, stop: int) -> Iterator[tuple[Sequence[int], np.ndarray, np.ndarray]]:
    for counts, positions in plan.positions(share, start, stop):
        if positions.size:
            yield counts, positions, plan.order.indices_at(positions.ravel()).reshape(positions.shape)
        else:  # An epoch has run out before this rank's turn.
            yield counts, positions, np.full((1, int(plan.epoch_end == "padded")), -1)


def _epochs(plan: Plan, positions: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return plan.order.sample_epochs(positions.ravel()).reshape(indices.shape) if positions.size else indices * 0


def _lists(rows: np.ndarray) -> Iterator[list[int]]:
    return chain.from_iterable(rows[first : first + _LISTS].tolist() for first in range(0, len(rows), _LISTS))
