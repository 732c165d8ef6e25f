"""NVIDIA's orders. They depend on the batch sizes and the ranks, so each is made for those that the run began with."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BucketedOrder, Order, RandpermOrder, SequentialOrder
from megasamplers.orders.fitted import FittedOrder, fitted
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.settings import ORIGINALS, Ordering, Settings, Situation
from megasamplers.sampling.steps import Steps, ceil_div

_GUESS = (
    "and its order depends on the layout. If the run began with other sizes, samples will be repeated and missed, "
    f"unless its saved state is loaded next, as Lightning and NeMo do. Without state, give {', '.join(ORIGINALS)}."
)


@dataclass(frozen=True)
class Nvidia(Ordering):
    total: int
    name: str  # The sampler's, for errors.
    seed: int = 0
    data_sharding: bool = True
    shuffle: bool = True
    pad_samples_to_global_batch_size: bool = False
    ramps_up: bool = False  # Whether the schedule came from `rampup_batch_size`.

    @property
    def total_samples(self) -> int:
        return self.total

    def resized(self, total_samples: int) -> Nvidia:
        return replace(self, total=total_samples)

    def adjusted(self, settings: Settings, ranks: int, count: int, past: Plan | None) -> Settings:
        if settings.skips and settings.epoch_end != "full":
            raise SamplerConfigError("skip_steps and skip_samples need whole steps. Set drop_last=True.")
        round_ = (settings.micro_batch_size or 1) * ranks
        steps = getattr(settings.step_size, "steps", None) if self.ramps_up else None
        if not (steps and any(size % round_ for _, _, size in steps.runs(count, 2**63))):
            return settings
        # NeMo allows this, because nodes get added as a ramp-up goes on. The micro-batches are still well defined.
        warnings.warn(
            "rampup_batch_size leads to sizes that are no multiple of micro_batch_size x data_parallel_size = "
            f"{round_}. Each round counts as a step instead, in state_dict() and global_batches() too.",
            stacklevel=2,
        )
        return replace(settings, step_size=round_)

    def finished(self, plan: Plan, at: Situation) -> Plan:
        if at.past or any(at.settings.original) or not self._depends_on_layout(plan, at.count):
            return plan
        return replace(plan, guess=_GUESS, guesses_layout=True)

    def _depends_on_layout(self, plan: Plan, count: int) -> bool:
        """Where only the length of an epoch comes from the batch size, the first epoch is safe."""
        return plan.epoch_end != "short" and plan.order.epoch_at(count) > 0

    def _require_samples(self, needed: int, what: str) -> None:
        if self.total < needed:
            raise SamplerConfigError(
                f"total_samples={self.total} is fewer than {what} of {needed}, so an epoch would be empty.\n"
                "Use smaller batches, or ShuffledOrder (name: shuffled), whose steps run on across epochs."
            )


def first_step_size(at: Situation) -> int:
    """The global batch size that the run began with, after any ramp-up."""
    return at.settings.original_schedule(at.layout).thresholds[-1][1]


class InOrder(Nvidia):
    """Each epoch ends on a step boundary, so that the next starts clean at sample 0."""

    def order(self, at: Situation) -> Order:
        if at.settings.epoch_end == "short":
            return SequentialOrder(self.total)
        schedule = at.settings.original_schedule(at.layout)
        steps, sizes = schedule.steps, schedule.thresholds
        if not any(at.settings.original):
            # Steps are counted from the count. With one size its remainder never changes, so it says where they began.
            steps = steps.continued(at.count % sizes[0][1] if len(sizes) == 1 else at.count, sizes)
        return self._fitted([], steps, 0, 0, drop_last=at.settings.epoch_end == "full")

    def finished(self, plan: Plan, at: Situation) -> Plan:
        order, epoch = plan.order, plan.order.epoch_at(at.count)
        # Padding holds no data, so it can follow a new batch size without moving a sample, and stay in the last step.
        if plan.epoch_end == "padded" and at.count < order.epoch_start(epoch) + self.total:
            lengths = order.lengths if isinstance(order, FittedOrder) else ((0, self.total),)
            kept = [run for run in lengths if run[0] < epoch]
            plan = replace(plan, order=self._fitted(kept, plan.steps, epoch, order.epoch_start(epoch), False))
        return super().finished(plan, at)

    def _fitted(self, lengths: list[tuple[int, int]], steps: Steps, epoch: int, start: int, drop_last: bool) -> Order:
        """With `lengths` before `epoch`, which begins at `start`. Epochs within one stage of `steps` are all alike."""
        for _, stage_stop, _ in steps.runs(start, 2**64):
            while start < min(stage_stop, 2**63):
                end = start + self.total
                if drop_last:
                    self._require_samples(steps.size_at(start), "one global batch")
                length = (steps.floor(end) if drop_last else steps.ceil(end)) - start
                alike = max((stage_stop - end) // length, 1) if steps.floor(start) == start else 1
                lengths.append((epoch, length))
                epoch, start = epoch + alike, start + alike * length
        return fitted(SequentialOrder(self.total), self.total, lengths)


class Shuffled(Nvidia):
    """NeMo's shuffle: a bucket for each rank, or without `data_sharding` one permutation."""

    def order(self, at: Situation) -> Order:
        if self.pad_samples_to_global_batch_size or (at.settings.epoch_end == "short" and at.layout.round > 1):
            raise SamplerConfigError(
                f"{self.name} can't pad, and takes drop_last=False only when micro_batch_size x data_parallel_size is "
                f"1 (it is {at.layout.round}).\nSet drop_last=True and pad_samples_to_global_batch_size=False, or use "
                "ShuffledOrder (name: shuffled), which drops nothing."
            )
        original, total = at.settings.original_layout(at.layout), self.total
        self._require_samples(original.round, "one round (micro_batch_size x data_parallel_size)")
        if self.data_sharding:
            order: Order = BucketedOrder(total - total % original.round, original.data_parallel_size, self.seed)
        else:
            order = RandpermOrder(total - total % self._unsharded_multiple(at), self.seed)
        return fitted(order, total, [(0, total - total % self._epoch_multiple(at))])

    def _epoch_multiple(self, at: Situation) -> int:
        return at.settings.original_layout(at.layout).round

    _unsharded_multiple = _epoch_multiple

    def finished(self, plan: Plan, at: Situation) -> Plan:
        if at.count % at.layout.round and not (at.past or any(at.settings.original[:2])):
            plan = replace(
                plan,
                objection=f"consumed_samples={at.count} is not a multiple of micro_batch_size x data_parallel_size = "
                f"{at.layout.micro_batch_size} x {at.layout.data_parallel_size}, so the run began with another layout "
                "and another order.\nLoad its saved state, or give original_data_parallel_size and "
                "original_micro_batch_size.",
            )
        return super().finished(plan, at)

    def _depends_on_layout(self, plan: Plan, count: int) -> bool:
        return count > 0


class Cyclic(Shuffled):
    """Megatron-LM's and Bridge's, whose unsharded permutation is a little longer."""

    def _unsharded_multiple(self, at: Situation) -> int:
        return at.settings.original_layout(at.layout).micro_batch_size


class ShuffledSteps(Shuffled):
    """NeMo's shuffle, with an epoch that leaves out what doesn't fill a global batch."""

    def _epoch_multiple(self, at: Situation) -> int:
        size, original = first_step_size(at), at.settings.original_layout(at.layout)
        if at.settings.original.step_size:
            original.check_divides(size, "original_global_batch_size")
        elif size % original.round:  # No run began like this. Loaded state will say how this one did.
            if at.count and not at.past:
                raise SamplerConfigError(
                    f"The run can't have begun with global_batch_size={size}, which is no multiple of its original "
                    f"micro_batch_size x data_parallel_size = {original.round}.\nGive original_global_batch_size, or "
                    "load its saved state."
                )
            return original.round
        if at.settings.epoch_end != "full":
            return 1
        self._require_samples(size, "one global batch")
        return size


class BridgeSteps(Nvidia):
    """One permutation of the whole dataset for each epoch, cut or padded to whole steps."""

    def order(self, at: Situation) -> Order:
        total, size = self.total, first_step_size(at)
        if at.settings.epoch_end == "full":
            self._require_samples(size, "one global batch")
        lengths = {"full": total - total % size, "padded": ceil_div(total, size) * size, "short": total}
        order = RandpermOrder(total, self.seed) if self.shuffle else SequentialOrder(total)
        return fitted(order, total, [(0, lengths[at.settings.epoch_end])])
