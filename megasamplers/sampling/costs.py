"""What a row costs to train on, and how to give every rank the same load."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from megasamplers.errors import SamplerConfigError
from megasamplers.orders.budget.order import checked_lengths

# From indices and their epochs to two columns: the sum of each row's documents' lengths, and the sum of their squares.
RowSizes = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MOST_PAIRS = 2**19  # Looked at for swaps in one step. It keeps the search within a few milliseconds.


class Lengths:
    """The sizes of rows that are one document each."""

    def __init__(self, lengths: Any, rows: int) -> None:
        self._lengths = checked_lengths("lengths", lengths)
        if len(self._lengths) != rows:
            raise SamplerConfigError(f"lengths has {len(self._lengths)} entries, but there are {rows} samples.")

    def __call__(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return self._lengths[indices, None].astype(np.float64) ** [1, 2]


def row_sizes_of(dataset: Any, name: str = "the dataset") -> RowSizes:
    if hasattr(type(dataset), "row_sizes"):
        return dataset.row_sizes
    if (lengths := getattr(dataset, "lengths", None)) is None:
        raise SamplerConfigError(
            f"layout=balanced needs each sample's length, but {name} has no attribute lengths. Give it one, or set "
            "the key lengths."
        )
    return Lengths(lengths, len(dataset))


class Costs(NamedTuple):
    """A document of length L costs 6 x hidden_size x L in a layer's matrix products, and L^2 in its attention."""

    sizes: RowSizes
    hidden_size: int

    def of(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        sizes = self.sizes(indices, epochs).astype(np.float64)
        return 6 * self.hidden_size * sizes[:, 0] + sizes[:, 1]


def balance(costs: np.ndarray, ranks: int) -> np.ndarray:
    """A row of equally many places for each rank, from its costliest down, with loads as even as is quick to find."""
    each, order = len(costs) // ranks, np.argsort(-costs, kind="stable")
    # The costliest first, each to the rank with the least load that still has room.
    hands: list[list[int]] = [[] for _ in range(ranks)]
    waiting = [(0.0, rank) for rank in range(ranks)]
    for place, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, rank = waiting[0]
        hands[rank].append(place)
        if len(hands[rank]) < each:
            heapq.heapreplace(waiting, (load + cost, rank))
        else:
            heapq.heappop(waiting)
    dealt = np.array(hands)
    _swap_down(dealt, costs)
    return np.take_along_axis(dealt, np.argsort(-costs[dealt], axis=1, kind="stable"), axis=1)


def _swap_down(dealt: np.ndarray, costs: np.ndarray) -> None:
    """A rank with one long row still has to take its number of rows. Swaps give it the cheapest that there are."""
    held = costs[dealt]
    loads = held.sum(axis=1)
    floor = max(loads.mean(), costs.max())
    for _ in range(min(_MOST_PAIRS // (dealt.size * dealt.shape[1]), 64)):
        slowest = int(loads.argmax())
        if loads[slowest] <= 1.005 * floor:
            return
        gains = held[slowest, :, None, None] - held
        after = np.maximum(loads[slowest] - gains, loads[:, None] + gains)
        own, rank, other = np.unravel_index(after.argmin(), after.shape)
        if after[own, rank, other] >= loads[slowest]:
            return
        for table in (dealt, held):
            table[slowest, own], table[rank, other] = table[rank, other], table[slowest, own]
        loads[[slowest, rank]] = held[[slowest, rank]].sum(axis=1)
