"""What the classes with NVIDIA's names share. Each is one of the two families here, with a few choices made."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from megasamplers._values import flag, suggestion, whole
from megasamplers.compat.assignable import SIZES, AssignableSizes, derived, ignores_the_plan
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import BucketedOrder, Order, RandpermOrder, SequentialOrder
from megasamplers.orders.base import mismatch
from megasamplers.orders.fitted import FittedOrder, fitted
from megasamplers.ranks import Ranks
from megasamplers.sampling.cursor import Pass, Start
from megasamplers.sampling.fixed_size import ORIGINALS
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.schedule import BatchSchedule, ramped
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps

EXTRAS = (*ORIGINALS, "group", "skip_steps", "skip_samples")  # Keywords that every drop-in takes beyond NVIDIA's.


class DropIn(AssignableSizes):
    drop_last = True
    """Whether an epoch leaves out the samples that don't fill its last step."""
    pad_samples_to_global_batch_size = False
    """Whether, without `drop_last`, that step is filled with padding."""

    _settings = (*SIZES, "drop_last", "pad_samples_to_global_batch_size", "seed", "shuffle", "data_sharding")
    _rampup: BatchSchedule | None = None
    _warned = False

    def _configure(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        rank: int | None,
        size: int | None,
        extras: dict[str, Any],
        *,
        global_batch_size: Any = None,
        drop_last: Any = True,
        pad: Any = False,
        rampup_batch_size: Any = None,
    ) -> None:
        for name in extras.keys() - EXTRAS:
            raise TypeError(f"{type(self).__name__} takes no argument {name!r}.{suggestion(name, EXTRAS)}")
        self.total_samples = whole("total_samples", total_samples, 1)
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        self.drop_last = drop_last is not None and flag("drop_last", drop_last)
        self.pad_samples_to_global_batch_size = pad is not None and flag("pad_samples_to_global_batch_size", pad)
        if self._size is None and (self._whole_steps or self.pad_samples_to_global_batch_size):
            need = type(self).__name__ if self._whole_steps else "pad_samples_to_global_batch_size=True"
            raise SamplerConfigError(f"global_batch_size=None, but {need} needs one. Set it.")
        if rampup_batch_size is not None and self._size is not None:
            self._rampup = ramped(rampup_batch_size, self._size)
        self._set_originals(*(extras.get(name) for name in ORIGINALS))
        self._skips = Skips(extras.get("skip_steps"), extras.get("skip_samples"))
        self._start(consumed_samples, rank, size, extras.get("group"))

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        super()._start(count, rank, size, group)
        cursor = self._cursor
        if cursor.plan and not cursor.from_zero and cursor.plan.ever_starves_a_rank(cursor.count):
            warnings.warn(
                f"With drop_last=False, the last batch of total_samples={self.total_samples} leaves some rank an empty "
                "batch. Use padding (pad_samples_to_global_batch_size=True, or EvaluationSampler) or drop_last=True.",
                stacklevel=4,
            )

    def _epoch_end(self) -> str:
        return "full" if self.drop_last else "padded" if self.pad_samples_to_global_batch_size else "short"

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        if self._skips and not self.drop_last:
            raise SamplerConfigError("skip_steps and skip_samples need whole steps. Set drop_last=True.")
        if past and past.epoch_end != self._epoch_end():
            raise mismatch("how an epoch ends (drop_last and padding)", past.epoch_end, self._epoch_end())
        return super()._make_plan(ranks, count, past)

    def _schedule(self, layout: Layout) -> BatchSchedule:
        return self._rampup or super()._schedule(layout)

    @property
    def _has_originals(self) -> bool:
        return bool(self._original_ranks or self._original_micro_batch_size or self._original_size)

    def _final_original_size(self, layout: Layout) -> int:
        return self._original_schedule(layout).thresholds[-1][1]

    def _check_start(self, plan: Plan, ranks: Ranks, count: int, may_refuse: bool) -> None:
        if ignores_the_plan(self) and self._skips:
            raise SamplerConfigError(
                f"{type(self).__name__} has an __iter__ of its own, which would know nothing of skips.\nHave it take "
                "its indices from super().__iter__()."
            )
        if ignores_the_plan(self) and plan.layouts[1:]:
            raise StateMismatchError(
                f"{type(self).__name__} has an __iter__ of its own, which knows nothing of the run's earlier ranks and "
                "micro-batch size, and may repeat and miss samples.\nHave it take its indices from super().__iter__(). "
                "If its order doesn't depend on those sizes, resume from consumed_samples alone."
            )
        told = plan.has_past or self._has_originals
        self._cursor.guesses_layout = self._depends_on_layout(plan, count) and not told
        if self._cursor.guesses_layout and not (ranks.rank or self._warned):
            self._warned = True
            logger.warning(
                "%s resumes from consumed_samples=%d alone, and its order depends on the layout. If the run began with "
                "other sizes, samples will be repeated and missed, unless its saved state is loaded next, as Lightning "
                "and NeMo do. Without state, give %s.",
                *(type(self).__name__, count, ", ".join(ORIGINALS)),
            )

    def _depends_on_layout(self, plan: Plan, count: int) -> bool:
        """Where only the length of an epoch comes from the batch size, the first epoch is safe."""
        return plan.epoch_end != "short" and plan.order.epoch_at(count) > 0

    def _seek(self, count: int, may_refuse: bool = True) -> None:
        if not (self._cursor.plan and self._has_own_loop):
            return super()._seek(count)
        # A subclass with a loop of its own adds to the count as it goes. That is progress, and no new starting point.
        cursor = self._planned()
        if 0 < count - cursor.count <= cursor.plan.steps.size_at(cursor.count):
            cursor.move(count)
        else:
            super()._seek(count, may_refuse=False)

    def _require_samples(self, needed: int, what: str) -> None:
        if self.total_samples < needed:
            raise SamplerConfigError(
                f"total_samples={self.total_samples} is fewer than {what} of {needed}, so an epoch would be empty.\n"
                "Use smaller batches, or ShuffledOrder (name: shuffled), whose steps run on across epochs."
            )

    @property
    def global_batch_size(self) -> Any:
        """As it was given, which may be None. For a schedule, the size of the step in progress."""
        return self._size and super().global_batch_size

    @global_batch_size.setter
    def global_batch_size(self, size: Any) -> None:
        AssignableSizes.global_batch_size.fset(self, size)  # type: ignore[attr-defined]
        self._rampup = None

    # Private in NVIDIA's classes, but their subclasses read them.
    _global_batch_size = derived[int](lambda self: self.global_batch_size)
    _num_micro_batches = derived[int](lambda self: self.global_batch_size // self.micro_batch_times_data_parallel_size)
    _global_batch_size_on_this_data_parallel_rank = derived[int](
        lambda self: self.global_batch_size // self.data_parallel_size
    )


class SequentialDropIn(DropIn):
    """Samples in order. Each epoch ends on a step boundary, so that the next starts clean at sample 0."""

    _passes_start = Start.UNFINISHED_PASS

    def _order_for(self, layout: Layout, count: int) -> Order:
        order = SequentialOrder(self.total_samples)
        if self._epoch_end() == "short":
            return order
        schedule = self._original_schedule(layout)
        steps, sizes = schedule.steps, schedule.thresholds
        if not self._has_originals:
            # Steps are counted from `count`. With one size its remainder never changes, so it says where they began.
            steps = steps.continued(count % sizes[0][1] if len(sizes) == 1 else count, sizes)
        return fitted(order, order.total_samples, self._epoch_lengths(steps, 0, 0))

    def _epoch_lengths(self, steps: Steps, epoch: int, start: int) -> list[tuple[int, int]]:
        """From `epoch` on, which begins at `start`. Epochs that lie within one stage of `steps` are all alike."""
        lengths = []
        for _, stage_stop, _ in steps.runs(start, 2**64):
            while start < min(stage_stop, 2**63):
                end = start + self.total_samples
                if self.drop_last:
                    self._require_samples(steps.size_at(start), "one global batch")
                length = (steps.floor(end) if self.drop_last else steps.ceil(end)) - start
                alike = max((stage_stop - end) // length, 1) if steps.floor(start) == start else 1
                lengths.append((epoch, length))
                epoch, start = epoch + alike, start + alike * length
        return lengths

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        plan = super()._make_plan(ranks, count, past)
        if plan.epoch_end != "padded":
            return plan
        # Padding holds no data, so it can follow a new batch size without moving a sample, and stay in the last step.
        order, epoch = plan.order, plan.order.epoch_at(count)
        if count >= order.epoch_start(epoch) + self.total_samples:
            return plan
        lengths = order.lengths if isinstance(order, FittedOrder) else ((0, self.total_samples),)
        refit = self._epoch_lengths(plan.steps, epoch, order.epoch_start(epoch))
        kept = [run for run in lengths if run[0] < epoch]
        return replace(plan, order=fitted(SequentialOrder(self.total_samples), self.total_samples, kept + refit))

    def _require_samples_left(self) -> None:
        if self.consumed_samples >= self.total_samples:
            raise SamplerConfigError(
                f"There are no samples left to consume: consumed_samples={self.consumed_samples}, and "
                f"total_samples={self.total_samples}.\nTo go on in a later epoch, load the sampler's saved state."
            )

    def _share(self, plan: Plan) -> range:
        # NVIDIA's micro-batch loop asks get_start_end_idx, so an override has to count.
        return (
            super()._share(plan) if self._whole_steps or self._layout == "strided" else range(*self.get_start_end_idx())
        )

    def get_start_end_idx(self) -> tuple[int, int]:
        """This rank's slice of a round, or for a batch sampler a slice of a step as long as its share."""
        batch_sampler = self._whole_steps and self._layout == "strided"
        width = self._global_batch_size_on_this_data_parallel_rank if batch_sampler else self.micro_batch_size
        return self.data_parallel_rank * width, (self.data_parallel_rank + 1) * width


class RandomDropIn(DropIn):
    """NVIDIA's shuffles. The order is made for the layout that the run began with, and then kept."""

    dataset: Any = None
    """The dataset that the sampler was given, or None. If it is a RandomSeedDataset, each pass sets its epoch."""
    data_sharding = True
    """Whether each rank shuffles a bucket of its own."""
    seed = 0
    """The seed of epoch 0. Each later epoch adds 1."""

    _layout = "strided"
    _passes_start = Start.LAST_STEP

    last_batch_size = derived[int](lambda self: self.total_samples % self.micro_batch_times_data_parallel_size)
    """The samples that don't fill a round: `total_samples % (micro_batch_size x data_parallel_size)`."""

    def _set_shuffle(self, seed: int, data_sharding: bool = True) -> None:
        self.seed, self.data_sharding = whole("seed", seed, -(2**63), 2**64 - 1), flag("data_sharding", data_sharding)

    def _order_for(self, layout: Layout, count: int) -> Order:
        if self.pad_samples_to_global_batch_size or (not self.drop_last and layout.round > 1):
            raise SamplerConfigError(
                f"{type(self).__name__} can't pad, and takes drop_last=False only when micro_batch_size x "
                f"data_parallel_size is 1 (it is {layout.round}).\nSet drop_last=True and "
                "pad_samples_to_global_batch_size=False, or use ShuffledOrder (name: shuffled), which drops nothing."
            )
        original, total = self._original(layout), self.total_samples
        self._require_samples(original.round, "one round (micro_batch_size x data_parallel_size)")
        if self.data_sharding:
            order: Order = BucketedOrder(total - total % original.round, original.data_parallel_size, self.seed)
        else:
            order = RandpermOrder(total - total % self._unsharded_multiple(original), self.seed)
        return fitted(order, total, [(0, total - total % self._epoch_multiple(layout))])

    def _unsharded_multiple(self, original: Layout) -> int:
        return original.round

    def _epoch_multiple(self, layout: Layout) -> int:
        return self._original(layout).round

    def _check_start(self, plan: Plan, ranks: Ranks, count: int, may_refuse: bool) -> None:
        unknown = not (plan.has_past or self._original_ranks or self._original_micro_batch_size)
        if may_refuse and unknown and count % plan.layout.round:
            raise SamplerConfigError(
                f"consumed_samples={count} is not a multiple of micro_batch_size x data_parallel_size = "
                f"{self.micro_batch_size} x {ranks.size}, so the run began with another layout and another order.\n"
                "Load its saved state, or give original_data_parallel_size and original_micro_batch_size."
            )
        super()._check_start(plan, ranks, count, may_refuse)

    def _depends_on_layout(self, plan: Plan, count: int) -> bool:
        return count > 0

    def _pass_begins(self, plan: Plan, this: Pass) -> None:
        self.epoch = plan.pass_epoch(this.start)
        # By name, so that NVIDIA's own wrapper is told as well.
        if any(cls.__name__ == "RandomSeedDataset" for cls in type(self.dataset).__mro__):
            self.dataset.set_epoch(self.epoch)
