"""Batches cut by a budget of tokens, and so of many sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import mismatch
from megasamplers.orders.packed import PackedOrder
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Chunk, Plan, T, layouts_after
from megasamplers.sampling.sampler import Sampler
from megasamplers.sampling.steps import Steps


class _PackedSteps(Steps):
    """Steps whose stages count in batches, seen from outside as positions among the samples."""

    def __init__(self, order: PackedOrder, steps: Steps) -> None:
        super().__init__(steps.stages, steps.cut)
        self.order, self.in_batches = order, steps

    def count(self, position: int) -> int:
        return self.in_batches.count(self.order.batch_at(position))

    def after(self, steps: int) -> int:
        return self.order.batch_start(self.in_batches.after(steps))

    def size_at(self, position: int) -> int:
        steps = self.count(position)
        first, last = self.in_batches.span(steps + 1)
        return self.order.batch_start(last) - self.order.batch_start(first)


@dataclass(frozen=True)
class PackedPlan(Plan):
    """A round gives each rank one whole batch."""

    order: PackedOrder
    steps: _PackedSteps

    @property
    def filler(self) -> int:
        return self.order.shortest  # The last sample may be one that is too long to use.

    def micro_batches_of(self, batch: list[T]) -> list[list[T]]:
        return [batch]

    def positions(self, share: range, start: int, stop: int) -> Iterator[Chunk]:
        step = self.steps.count(start)
        while start < stop:
            step, batch = step + 1, self.order.batch_at(start) + share[0]
            start = self.steps.after(step)
            yield [start], np.arange(*(min(self.order.batch_start(n), start) for n in (batch, batch + 1)))[None]

    def seat_of(self, position: int) -> tuple[int, int]:
        return self.order.batch_at(position) - self.order.batch_at(self.steps.floor(position)), 0


class BudgetSampler(Sampler):
    """Makes a plan from a PackedOrder."""

    _order: PackedOrder

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        order, epoch_end = self._order, "padded" if self._cursor.from_zero else "full"
        if past and past.epoch_end != epoch_end:
            raise mismatch("evaluation", not self._cursor.from_zero, self._cursor.from_zero)
        if past:
            order.continuing(past.order, count)
        batch = order.batch_at(count)
        if order.batch_start(batch) != count:
            raise SamplerConfigError(
                f"consumed_samples={count} lies inside a batch, so it comes from other lengths, limits or seed.\n"
                f"The nearest counts that work are {order.batch_start(batch)} and {order.batch_start(batch + 1)}."
            )
        before = Steps(
            past.steps.stages if past else [(0, ranks)], order.num_batches if self._cursor.from_zero else None
        )
        steps = _PackedSteps(order, before.continued(batch, [(0, ranks)]))
        layouts = layouts_after(past.layouts if past else (), count, Layout(1, ranks, whole_steps=True))
        return PackedPlan(order, steps, layouts, epoch_end, steps_given=False)
