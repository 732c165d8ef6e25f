"""Samplers whose batches have a fixed number of samples."""

from __future__ import annotations

from typing import Any

from megasamplers._values import MAX_GLOBAL_BATCH, optional_whole, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.base import mismatch
from megasamplers.orders.saved import continuing
from megasamplers.sampling.costs import Costs
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan, layouts_after
from megasamplers.sampling.sampler import Sampler
from megasamplers.sampling.schedule import BatchSchedule, as_schedule, checked_size
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps

ORIGINALS = ("original_data_parallel_size", "original_micro_batch_size", "original_global_batch_size")


class FixedSizeSampler(Sampler):
    """Makes a plan from an order, a schedule and a layout, each of which a subclass may choose."""

    micro_batch_size: int

    _layout = "contiguous"
    _whole_steps = False
    _size: BatchSchedule | int | None = None
    _original_size: BatchSchedule | int | None = None
    _original_ranks: int | None = None
    _original_micro_batch_size: int | None = None
    _skips = Skips()
    _costs: Costs | None = None

    def _order_for(self, layout: Layout, count: int) -> Order:
        raise NotImplementedError

    def _order_after(self, layout: Layout, steps: Steps, count: int, past: Plan | None) -> Order:
        """For an order that is built on the saved one."""
        return self._order_for(layout, count)

    def _epoch_end(self) -> str:
        return "full"

    def _schedule(self, layout: Layout) -> BatchSchedule:
        return as_schedule(self._size or layout.round)

    def _original(self, layout: Layout) -> Layout:
        """The layout that the run began with, as far as the arguments say."""
        return layout._replace(
            micro_batch_size=self._original_micro_batch_size or layout.micro_batch_size,
            data_parallel_size=self._original_ranks or layout.data_parallel_size,
        )

    def _original_schedule(self, layout: Layout) -> BatchSchedule:
        """The sizes of the steps before a bare count."""
        schedule = self._schedule(self._original(layout))
        # Beside a ramp-up, one number stands for the size at its end.
        unchanged = self._original_size in (None, schedule.thresholds[-1][1])
        return schedule if unchanged else as_schedule(self._original_size)  # type: ignore[arg-type]

    def _set_originals(self, ranks: Any, micro_batch_size: Any, global_batch_size: Any) -> None:
        self._original_ranks = optional_whole(ORIGINALS[0], ranks, 1, MAX_GLOBAL_BATCH)
        self._original_micro_batch_size = optional_whole(ORIGINALS[1], micro_batch_size, 1, MAX_GLOBAL_BATCH)
        self._original_size = checked_size(ORIGINALS[2], global_batch_size)

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        layout = Layout(whole("micro_batch_size", self.micro_batch_size, 1), ranks, self._layout, self._whole_steps)
        whole("micro_batch_size x data_parallel_size", layout.round, 1, MAX_GLOBAL_BATCH)
        epoch_end = self._epoch_end()
        if past and past.epoch_end != epoch_end:
            raise mismatch("how an epoch ends", past.epoch_end, epoch_end)

        size, thresholds = self._original_size, self._schedule(layout).thresholds
        if len(thresholds) > 1 and isinstance(size, int) and size != thresholds[-1][1]:
            raise SamplerConfigError(
                f"original_global_batch_size={size} is unclear beside a schedule.\nWrite '0:{size}' if the run began "
                "with that size and no schedule, or else give the schedule that it began with."
            )

        cut = whole("total_samples", self.total_samples, 1) if epoch_end == "short" else None
        before = past.steps if past else Steps(cut=cut).continued(0, self._original_schedule(layout).thresholds)
        steps = Steps(before.stages, cut).continued(count, thresholds)
        # Sizes in the past need not suit today's layout. A sampler at 0 may be about to load state that puts the
        # early sizes of a ramp-up in the past, so those wait for its first pass.
        layout.check_steps(steps, count if count or past else steps.stages[-1][0])

        order = self._skips.cut(
            self._order_after(layout, steps, count, past), steps, past.steps if past and count else None
        )
        if past and order is not past.order:
            order = continuing(order, past.order, count)
            self._skips.check_added(order, past.order)
        if self._cursor.plan and order == self._cursor.plan.order:
            order = self._cursor.plan.order  # It may have a permutation in hand.
        layouts = past.layouts if past else ((0, self._original(layout)),)
        return Plan(
            order,
            steps,
            layouts_after(layouts, count, layout),
            epoch_end,
            steps_given=self._size is not None,
            skips_steps=self._skips.by_step,
            costs=self._costs,
        )


def yield_whole_steps(sampler: FixedSizeSampler) -> None:
    """Makes each batch of a new sampler the rank's share of a step, for an adapter whose trainer wants that."""
    sampler._whole_steps = True  # noqa: SLF001
    sampler._seek(0)  # noqa: SLF001
