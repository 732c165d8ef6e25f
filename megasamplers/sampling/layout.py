"""How the ranks share out the samples of a step.

A step's seats are dealt in rounds: the first `micro_batch_size` to rank 0, the next to rank 1, and so on. A layout is a
permutation that says which of the step's places each seat gets. It decides who loads a sample, and never when.
To add one, write a function like those below and name it in `LAYOUTS`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megasamplers.errors import SamplerConfigError
from megasamplers.orders.keyed import derive, permute
from megasamplers.sampling.costs import balance
from megasamplers.sampling.steps import Steps


class Layout(NamedTuple):
    micro_batch_size: int
    data_parallel_size: int
    name: str = "contiguous"
    whole_steps: bool = False  # Whether a batch is the rank's share of a step, and not one micro-batch.

    @property
    def round(self) -> int:
        return self.micro_batch_size * self.data_parallel_size

    def share(self, rank: int) -> range:
        """The seats in each round that belong to `rank`."""
        return range(rank * self.micro_batch_size, (rank + 1) * self.micro_batch_size)

    def check_steps(self, steps: Steps, start: int) -> None:
        for _, _, size in steps.runs(start, 2**63):
            self.check_divides(size)

    def check_divides(self, size: int, name: str = "global_batch_size") -> None:
        if size % self.round:
            below = size - size % self.round
            nearest = f"sizes that work are {below} and" if below else "size that works is"
            raise SamplerConfigError(
                f"{name}={size} is not a multiple of micro_batch_size x data_parallel_size = {self.micro_batch_size} x "
                f"{self.data_parallel_size} = {self.round}.\nThe nearest {nearest} {below + self.round}."
            )


class Dealing(NamedTuple):
    """Steps of one size that are about to be dealt."""

    layout: Layout
    starts: np.ndarray
    size: int
    costs_at: Callable[[np.ndarray], np.ndarray]  # Of the rows at some positions.


def contiguous(seats: np.ndarray, steps: Dealing) -> np.ndarray:
    """With 2 ranks and micro-batches of 2, a round's places go to ranks 0 0 1 1."""
    return seats


def strided(seats: np.ndarray, steps: Dealing) -> np.ndarray:
    """They go to ranks 0 1 0 1."""
    inside = seats % steps.layout.round
    rank, row = np.divmod(inside, steps.layout.micro_batch_size)
    return seats - inside + row * steps.layout.data_parallel_size + rank


def mixed(seats: np.ndarray, steps: Dealing) -> np.ndarray:
    """Another shuffle in each step. A blend's sources take regular turns, which would tie each rank to some of them."""
    keys = np.repeat(derive(0, steps.starts), len(seats))
    return permute(np.tile(seats, len(steps.starts)), steps.size, keys).reshape(-1, len(seats))


def balanced(seats: np.ndarray, steps: Dealing) -> np.ndarray:
    """Rows go where they make the ranks' costs even. A rank's costliest go to different micro-batches."""
    ranks, places = steps.layout.data_parallel_size, []
    for costs in steps.costs_at(steps.starts[:, None] + np.arange(steps.size)):
        by_rank_row_and_round = balance(costs, ranks).reshape(ranks, steps.layout.micro_batch_size, -1)
        places.append(by_rank_row_and_round.transpose(2, 0, 1).ravel()[seats])
    return np.array(places)


# Each gives the place of every seat: one row if that is the same in all steps, and otherwise a row for each step.
LAYOUTS: dict[str, Callable[[np.ndarray, Dealing], np.ndarray]] = {
    "contiguous": contiguous,
    "strided": strided,
    "mixed": mixed,
    "balanced": balanced,
}
