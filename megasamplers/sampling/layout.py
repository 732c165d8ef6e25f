"""How the ranks share out the samples of a step."""

from __future__ import annotations

from typing import NamedTuple

from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.steps import Steps


class Layout(NamedTuple):
    """A step is dealt in rounds, one micro-batch to each rank. The layout decides who loads a sample, and never when.

    For 2 ranks and micro-batches of 2, a round goes to ranks 0 0 1 1, or if `strided` to 0 1 0 1.
    """

    micro_batch_size: int
    data_parallel_size: int
    strided: bool = False
    whole_steps: bool = False  # Whether a batch is the rank's share of a step, and not one micro-batch.

    @property
    def round(self) -> int:
        return self.micro_batch_size * self.data_parallel_size

    def share(self, rank: int) -> range:
        """The places in each round that belong to `rank`."""
        if self.strided:
            return range(rank, self.round, self.data_parallel_size)
        return range(rank * self.micro_batch_size, (rank + 1) * self.micro_batch_size)

    def rank_at(self, place: int) -> int:
        """The rank that loads the sample at this place in a step."""
        return place % self.data_parallel_size if self.strided else place % self.round // self.micro_batch_size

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
