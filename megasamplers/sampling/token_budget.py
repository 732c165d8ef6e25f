"""Batches cut by a budget of tokens, and so of many sizes. Steps are counted in batches, and positions in samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from megasamplers._values import MAX_GLOBAL_BATCH, flag, optional_whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import SkippingOrder, as_skipping
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.saved import continuing
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Chunk, Plan, Start, T, layouts_after
from megasamplers.sampling.settings import Given, Settings
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps, ceil_div


class _Batches:
    """Translates between positions and the numbers of batches, both with the skipped batches cut out."""

    def __init__(self, packed: BudgetOrder, order: Order) -> None:
        self.packed, self._positions, uncut = packed, as_skipping(order), packed.batches
        skipped = [[uncut.at(end) for end in ends] for ends in self._positions.ranges]
        for (start, stop), (first, last) in zip(self._positions.ranges, skipped, strict=True):
            covering = [uncut.start(first), uncut.start(last + (uncut.start(last) < stop))]
            if covering != [start, stop]:
                raise SamplerConfigError(
                    f"skip_samples cuts out {[start, stop]}, but a token budget can skip only whole batches.\n"
                    f"The batches that it touches are {covering}. `megasamplers show` prints the range of a step."
                )
        self._numbers = SkippingOrder(SequentialOrder(1), skipped)  # Any order will do for the arithmetic.

    def at(self, position: int) -> int:
        return self._numbers.after_cuts(self.packed.batches.at(self._positions.uncut(position)))

    def start(self, batch: int) -> int:
        return self._positions.after_cuts(self.packed.batches.start(self._numbers.uncut(batch)))


class _BudgetSteps(Steps):
    """Steps whose stages count in batches, seen from outside as positions among the samples."""

    def __init__(self, batches: _Batches, steps: Steps) -> None:
        super().__init__(steps.stages, steps.cut)
        self.batches, self.in_batches = batches, steps

    def count(self, position: int) -> int:
        return self.in_batches.count(self.batches.at(position))

    def after(self, steps: int) -> int:
        return self.batches.start(self.in_batches.after(steps))

    def size_at(self, position: int) -> int:
        first, last = self.in_batches.span(self.count(position) + 1)
        return self.batches.start(last) - self.batches.start(first)


@dataclass(frozen=True)
class BudgetPlan(Plan):
    """A round gives each rank one whole batch. A step is one round, or else `batches_per_step` batches."""

    steps: _BudgetSteps

    @property
    def filler(self) -> int:
        return self.steps.batches.packed.shortest  # The last sample may be one that is too long to use.

    def count_batches(self, start: int, stop: int) -> int:
        return ceil_div(self.steps.batches.at(stop) - self.steps.batches.at(start), self.layout.round)

    def batches_in_step(self, start: int | None = None) -> int:
        return self.steps.stages[-1][1] // self.layout.round  # No schedule changes it.

    def after_batches(self, start: int, count: int, dealt_by: Plan) -> int:
        return self.steps.batches.start(self.steps.batches.at(start) + count * dealt_by.layout.round)

    def ends_a_batch(self, start: int, position: int) -> bool:
        return self.after_batches(start, self.count_batches(start, position), self) == position

    def micro_batches_of(self, batch: list[T]) -> list[list[T]]:
        return [batch]

    def positions(self, share: range, start: int, stop: int) -> Iterator[Chunk]:
        batches, ranks = self.steps.batches, self.layout.round
        first = batches.at(start)
        while start < stop:
            # An evaluation's last round may run out before this rank's turn.
            own, following, start = (min(batches.start(first + n), stop) for n in (share.start, share.stop, ranks))
            yield [start], np.arange(own, following)[None]
            first += ranks

    def seat_of(self, position: int) -> tuple[int, int]:
        before = self.steps.batches.at(position) - self.steps.batches.at(self.steps.floor(position))
        return before % self.layout.round, before // self.layout.round


def budget_settings(
    order: BudgetOrder, endless: bool, evaluation: bool, batches_per_step: Any, skips: Skips
) -> Settings:
    endless, evaluation = flag("endless", endless), flag("evaluation", evaluation)
    if endless and evaluation:
        raise SamplerConfigError("endless and evaluation are both set, but an evaluation has to end. Choose one.")
    if skips and evaluation:
        raise SamplerConfigError("An evaluation uses every sample. Remove skip_steps and skip_samples from it.")
    size = optional_whole("batches_per_step", batches_per_step, 1, MAX_GLOBAL_BATCH)
    end, start = ("padded", Start.ZERO) if evaluation else ("full", Start.LAST_STEP)
    return Settings(Given(order), None, size, epoch_end=end, passes_start=start, endless=endless, skips=skips)


def plan_by_budget(settings: Settings, ranks: int, count: int, past: Plan | None) -> Plan:
    """The part of `make_plan` for an order that has its own batches."""
    packed, skips = cast(BudgetOrder, cast(Given, settings.ordering).given), settings.skips
    given, size = settings.step_size is not None, cast(int, settings.step_size or ranks)
    if size % ranks:
        below = size - size % ranks
        raise SamplerConfigError(
            f"batches_per_step={size} is not a multiple of data_parallel_size={ranks}.\nUse a number of ranks that "
            f"divides it, or set it to {f'{below} or ' if below else ''}{below + ranks}."
        )
    cut = packed.batches.count if settings.epoch_end == "padded" else None
    before = Steps(past.steps.stages if past and count else [(0, size)], cut)
    order = skips.cut(packed, before, None, packed.batches.start)
    batches = _Batches(packed, order)
    if past:
        continuing(order, past.order, count)
    batch = batches.at(count)
    if batches.start(batch) != count:
        raise SamplerConfigError(
            f"consumed_samples={count} lies inside a batch, so it comes from other lengths, limits or seed.\n"
            f"The nearest counts that work are {batches.start(batch)} and {batches.start(batch + 1)}."
        )
    steps = before.continued(batch, [(0, size)])
    skips.cut(packed, steps, before, packed.batches.start)  # Only to refuse new steps that would move a skip.
    if count and not given and (earlier := before.size_at(batch - 1)) != ranks:
        raise StateMismatchError(
            f"The batches in a step would go from {earlier} to {ranks}, one for each rank, and so to about "
            f"{ranks / earlier:.3g} times the tokens.\nTo keep the steps, set batches_per_step={earlier} on a number "
            f"of ranks that divides it. To accept this, set it to {ranks}."
        )
    layouts = layouts_after(past.layouts if past else (), count, Layout(1, ranks, whole_steps=not given))
    return BudgetPlan(order, _BudgetSteps(batches, steps), layouts, settings.epoch_end, steps_given=given)
