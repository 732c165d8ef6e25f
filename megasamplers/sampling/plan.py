"""Order, steps and layout together: all that it takes to say what any rank loads at any position."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from megasamplers._values import number, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.sampling.costs import Costs
from megasamplers.sampling.layout import LAYOUTS, Dealing, Layout
from megasamplers.sampling.steps import Steps, ceil_div

T = TypeVar("T")
Layouts = tuple[tuple[int, Layout], ...]  # Each with the position that it holds from.
Chunk = tuple[Sequence[int], np.ndarray]  # Batches of one size: consumed_samples after each, and a row for each.

_CHUNK = 2**14  # About the most positions worked out at once. Chunks start small, for a quick first batch.


class Start(enum.Enum):
    """Where a pass begins."""

    LAST_STEP = enum.auto()  # After the last complete step.
    UNFINISHED_PASS = enum.auto()  # The same, except that a pass that was left early begins again.
    ZERO = enum.auto()  # Every pass is the first epoch, whatever was read or loaded before.


@dataclass(frozen=True, eq=False)
class Pass:
    """The positions that one `for` loop covers."""

    start: int
    stop: int


@dataclass(frozen=True)
class Plan:
    """Immutable, and the same on every rank."""

    order: Order
    steps: Steps
    layouts: Layouts  # The last is today's.
    epoch_end: str  # "full": every step is whole. "padded" or "short": how the last step of an epoch ends.
    has_past: bool = False  # Whether it holds history that the settings and a count would not give again.
    steps_given: bool = True  # False if no size was given, so that each round counts as a step.
    skips_steps: bool = False  # Whether some of its skips were given by step number.
    data: Any = None  # The fingerprint of the data that loaded state was saved over.
    costs: Costs | None = None  # For a layout that balances them.
    warnings: tuple[tuple[int, str], ...] = ()  # In order, each to be given when the run goes past its position.
    refusal: str = ""  # Why no pass may begin, unless loaded state shows that the run has always been so.
    needs_state: str = ""  # Why no batch may come from a count that neither state nor the run so far vouches for.
    guess: str = ""  # For the log: what may be wrong because the plan goes by a bare count.
    guesses_layout: bool = False  # Whether that is the ranks or the micro-batch size.
    objection: str = ""  # Why that count can't be this plan's.
    has_epochs: bool = True  # False once an epoch has changed its meaning, as when a corpus gets another source.
    chunk: int = _CHUNK

    @property
    def layout(self) -> Layout:
        return self.layouts[-1][1]

    @property
    def filler(self) -> int:
        """The real sample that a loader puts in a padding row: the one that -1 would give."""
        return self.order.total_samples - 1

    @property
    def rows_in_batch(self) -> int:
        """For a framework that wants one number, at the run's last size. A token budget has none, and says 1."""
        layout = self.layout
        return self.steps.stages[-1][1] // layout.data_parallel_size if layout.whole_steps else layout.micro_batch_size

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

    def steps_in_epochs(self, epochs: Any) -> int:
        """The steps that are complete after that many epochs, which may be a fraction."""
        if not self.has_epochs:
            raise SamplerConfigError(
                f"epochs={epochs} has no meaning now that the run's sources have changed. Count in steps instead."
            )
        whole_epochs, part = divmod(Fraction(number("epochs", epochs)), 1)
        if whole_epochs < 0:
            raise SamplerConfigError(f"epochs={epochs} is too small. It must be at least 0.")
        start, stop = (self.order.epoch_start(whole_epochs + later) for later in (0, 1))
        return self.steps.count(whole(f"consumed_samples after epochs={epochs}", start + int(part * (stop - start))))

    def batches_in_step(self, start: int | None = None) -> int:
        """How many each rank gets in a whole step of the size at `start`, or with None of the run's last size."""
        size = self.steps.stages[-1][1] if start is None else self.steps.size_at(start)
        return 1 if self.layout.whole_steps else size // self.layout.round

    def after_batches(self, start: int, count: int, dealt_by: Plan) -> int:
        """The position `count` batches after the start of a step, when they were those of an earlier plan."""
        if dealt_by.layout.whole_steps:
            return dealt_by.steps.after(dealt_by.steps.count(start) + count)
        return start + count * dealt_by.layout.round

    def ends_a_batch(self, start: int, position: int) -> bool:
        """Whether a pass from `start` ever stands at `position`."""
        inside_a_step = not (self.layout.whole_steps or (position - start) % self.layout.round)
        return inside_a_step or self.steps.floor(position) == position

    def micro_batches_of(self, batch: list[T]) -> list[list[T]]:
        """A batch's entries by micro-batch."""
        size = self.layout.micro_batch_size
        if not self.layout.whole_steps or len(batch) <= size:
            return [batch]
        return [batch[first : first + size] for first in range(0, len(batch), size)]

    def ever_starves_a_rank(self, start: int, micro_batches: bool = False) -> bool:
        """Whether this pass or the next, which is like all later ones, ends with nothing for the last rank."""
        if self.epoch_end != "short":
            return False
        layout, first = self.layout, self.pass_stop(self.steps.floor(start))
        tails = [stop - self.steps.floor(stop - 1) for stop in (first, self.pass_stop(first))]
        if micro_batches or not layout.whole_steps:
            tails = [tail % layout.round for tail in tails]
        place = self._places(np.array([layout.round - layout.micro_batch_size]), 0, 1, layout.round).item()
        return any(0 < tail <= place for tail in tails)

    def positions(self, share: range, start: int, stop: int) -> Iterator[Chunk]:
        """The batches, in the steps from `start` to `stop`, of the rank with this share of each round's seats."""
        for position, run_stop, size in self.steps.runs(start, stop):
            seats = np.add.outer(np.arange(0, size, self.layout.round), share).ravel()
            stride = size if self.layout.whole_steps else self.layout.round  # From one batch's count to the next.
            width, steps, offsets = len(seats) * stride // size, 1, seats[:0]
            most = ceil_div(
                self.chunk, size if self.layout.name == "balanced" else len(seats)
            )  # That one reads all rows.
            while steps := min(steps, (run_stop - position) // size):
                places = self._places(seats, position, steps, size)
                if places.ndim > 1 or offsets.size != steps * len(seats):
                    offsets = (np.arange(steps)[:, None] * size + places).reshape(-1, width)
                yield range(position + stride, position + steps * size + 1, stride), offsets + position
                position, steps = position + steps * size, min(steps * 16, most)
            if position < run_stop:  # An epoch's short last step.
                batches = self._places(seats, position, 1, size).reshape(-1, width) + position
                for batch, begin in zip(batches, range(position, run_stop, stride), strict=False):
                    yield [min(begin + stride, run_stop)], batch[None, batch < run_stop]

    def deals_like(self, other: Plan, start: int) -> bool:
        """Whether both, some way into the step at `start`, have dealt the same samples if they have dealt as many."""
        in_order = all(plan.layout.name in ("contiguous", "strided") for plan in (self, other))
        return in_order or (self.layout, self.steps.size_at(start)) == (other.layout, other.steps.size_at(start))

    def seat_of(self, position: int) -> tuple[int, int]:
        """The rank that loads `position`, and in which of its micro-batches of that step."""
        start = self.steps.floor(position)
        size = self.steps.size_at(start)
        seat = int(np.argmax(self._places(np.arange(size), start, 1, size) == position - start))
        return seat % self.layout.round // self.layout.micro_batch_size, seat // self.layout.round

    def _places(self, seats: np.ndarray, start: int, steps: int, size: int) -> np.ndarray:
        dealing = Dealing(self.layout, np.arange(steps) * size + start, size, self.costs_at)
        return LAYOUTS[self.layout.name](seats, dealing)

    def costs_at(self, positions: np.ndarray) -> np.ndarray:
        if self.costs is None:
            raise SamplerConfigError(
                "layout=balanced needs each sample's length. Give the sampler lengths, or a dataset that has them. "
                "Saved state has neither, so a command needs the config too."
            )
        indices, epochs = self.order.indices_at(positions.ravel()), self.order.sample_epochs(positions.ravel())
        return self.costs.of(indices, epochs).reshape(positions.shape)


def layouts_after(layouts: Layouts, count: int, layout: Layout) -> Layouts:
    """`layouts` before `count`, and `layout` from there on."""
    earlier = tuple(entry for entry in layouts if entry[0] < count)
    return earlier if earlier and earlier[-1][1] == layout else (*earlier, (count if earlier else 0, layout))
