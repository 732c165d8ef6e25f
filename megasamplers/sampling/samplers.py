"""Samplers whose batches have a fixed number of samples."""

from __future__ import annotations

from typing import Any

from megasamplers._values import MAX_GLOBAL_BATCH, choice, optional_whole, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import mismatch
from megasamplers.orders.fitted import fitted
from megasamplers.orders.saved import continuing
from megasamplers.sampling.engine import Sampler, derived
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan, layouts_after
from megasamplers.sampling.schedule import BatchSchedule, as_schedule, checked_size
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps, ceil_div

ORIGINALS = ("original_data_parallel_size", "original_micro_batch_size", "original_global_batch_size")


class FixedSizeSampler(Sampler):
    """Makes a plan from an order, a schedule and a layout, each of which a subclass may choose."""

    micro_batch_size: int

    _settings: tuple[str, ...] = ("total_samples", "micro_batch_size", "global_batch_size")
    _strided = False
    _whole_steps = False
    _size: BatchSchedule | int | None = None
    _original_size: BatchSchedule | int | None = None
    _original_ranks: int | None = None
    _original_micro_batch_size: int | None = None
    _skips = Skips()

    def _order_for(self, layout: Layout, count: int) -> Order:
        raise NotImplementedError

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
        # With a ramp-up, NVIDIA's global_batch_size is the size at its end.
        unchanged = self._original_size in (None, schedule._thresholds[-1][1])
        return schedule if unchanged else as_schedule(self._original_size)  # type: ignore[arg-type]

    def _set_originals(self, ranks: Any, micro_batch_size: Any, global_batch_size: Any) -> None:
        self._original_ranks = optional_whole(ORIGINALS[0], ranks, 1, MAX_GLOBAL_BATCH)
        self._original_micro_batch_size = optional_whole(ORIGINALS[1], micro_batch_size, 1, MAX_GLOBAL_BATCH)
        self._original_size = checked_size(ORIGINALS[2], global_batch_size)

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        layout = Layout(whole("micro_batch_size", self.micro_batch_size, 1), ranks, self._strided, self._whole_steps)
        whole("micro_batch_size x data_parallel_size", layout.round, 1, MAX_GLOBAL_BATCH)
        epoch_end = self._epoch_end()
        if self._skips and epoch_end != "full":
            raise SamplerConfigError("skip_steps and skip_samples need whole steps. Set drop_last=True.")
        if past and past.epoch_end != epoch_end:
            raise mismatch("how an epoch ends (drop_last and padding)", past.epoch_end, epoch_end)

        size, thresholds = self._original_size, self._schedule(layout)._thresholds
        if len(thresholds) > 1 and isinstance(size, int) and size != thresholds[-1][1]:
            raise SamplerConfigError(
                f"original_global_batch_size={size} is unclear beside a schedule.\nWrite '0:{size}' if the run began "
                "with that size and no schedule, or else give the schedule that it began with."
            )

        cut = whole("total_samples", self.total_samples, 1) if epoch_end == "short" else None
        before = past.steps if past else Steps(cut=cut).continued(0, self._original_schedule(layout)._thresholds)
        steps = Steps(before.stages, cut).continued(count, thresholds)
        # Sizes in the past need not suit today's layout. A sampler at 0 may be about to load state that puts the
        # early sizes of a ramp-up in the past, so those wait for its first pass.
        layout.check_steps(steps, count if count or past else steps.stages[-1][0])

        order = self._skips.cut(self._order_for(layout, count), steps, past.steps if past and count else None)
        if past and order is not past.order:
            order = continuing(order, past.order, count)
        if self._built and order == self._built.order:
            order = self._built.order  # It may have a permutation in hand.
        layouts = past.layouts if past else ((0, self._original(layout)),)
        return Plan(order, steps, layouts_after(layouts, count, layout), epoch_end)

    @property
    def global_batch_size(self) -> Any:
        """The size of the step in progress, or else of the next. Assigning it ends the pass and keeps the order."""
        return self._size if isinstance(self._size, int) else self._plan().steps.size_at(self.consumed_samples)

    @global_batch_size.setter
    def global_batch_size(self, size: BatchSchedule | int | None) -> None:
        before, self._size = self._size, checked_size("global_batch_size", size)
        if self._built and self.consumed_samples and before not in (None, self._size):
            self._has_past = True  # The steps so far had the old size, also if this object has handed out none.
        vars(self)["global_batch_size"] = as_schedule(self._size).size_at(self.consumed_samples) if self._size else None

    def update_global_batch_size(self, new_global_batch_size: BatchSchedule | int) -> None:
        """Ends the running pass, and goes on from the last complete step in the same order with the new size."""
        plan, before = self._plan(), dict(vars(self))
        try:
            self.global_batch_size = new_global_batch_size
            self._begin_at(before["_ranks"], plan.steps.floor(self.consumed_samples), plan)
        except SamplerConfigError:
            vars(self).update(before)
            raise

    micro_batch_times_data_parallel_size = derived[int](lambda self: self.micro_batch_size * self.data_parallel_size)


class PretrainingSampler(FixedSizeSampler):
    """Yields this rank's micro-batches of `order`, in whole steps. It is a DataLoader's `batch_sampler`.

    `layout` is "contiguous" or "strided". The default is strided for NVIDIA's two shuffles and otherwise contiguous.
    The `original_*` sizes number the steps before a bare count. They have no effect on the order.

    >>> list(PretrainingSampler(SequentialOrder(10), micro_batch_size=2, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        order: Order,
        *,
        micro_batch_size: int,
        global_batch_size: BatchSchedule | int | None = None,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        consumed_samples: int = 0,
        group: Any = None,
        layout: str | None = None,
        original_data_parallel_size: int | None = None,
        original_micro_batch_size: int | None = None,
        original_global_batch_size: BatchSchedule | int | None = None,
        skip_steps: Any = None,
        skip_samples: Any = None,
    ) -> None:
        if not isinstance(order, Order) or order._pads:
            raise SamplerConfigError(f"order={shown(order)} must be an order, such as ShuffledOrder(total_samples).")
        self._order, self.total_samples = order, order.total_samples
        self._strided = choice("layout", layout, ("contiguous", "strided")) == "strided" if layout else order._strided
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        self._set_originals(original_data_parallel_size, original_micro_batch_size, original_global_batch_size)
        self._skips = Skips(skip_steps, skip_samples)
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _order_for(self, layout: Layout, count: int) -> Order:
        return self._order


class EvaluationSampler(FixedSizeSampler):
    """Every sample once and in order, from 0 on every pass. The last step is filled with -1, so ranks stay equal.

    A ResumableLoader turns each -1 into a real sample that is marked as padding.

    >>> list(EvaluationSampler(5, micro_batch_size=2, data_parallel_rank=0, data_parallel_size=2))
    [[0, 1], [4, -1]]
    """

    _from_zero = True

    def __init__(
        self,
        total_samples: int,
        *,
        micro_batch_size: int,
        global_batch_size: int | None = None,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        consumed_samples: int = 0,
        group: Any = None,
    ) -> None:
        self.total_samples = whole("total_samples", total_samples, 1)
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        if isinstance(self._size, BatchSchedule):
            raise SamplerConfigError(f"global_batch_size={self._size} is a schedule. Give evaluation one size.")
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _epoch_end(self) -> str:
        return "padded"

    def _order_for(self, layout: Layout, count: int) -> Order:
        size, total = self._schedule(layout).size_at(0), self.total_samples
        return fitted(SequentialOrder(total), total, [(0, ceil_div(total, size) * size)])
