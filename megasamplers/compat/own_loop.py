"""Feeds a loader from a subclass that has an `__iter__` of its own, as subclasses of NVIDIA's samplers do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.cursor import Pass
from megasamplers.sampling.dealer import Batch
from megasamplers.sampling.plan import Plan


def batches_from_own_loop(
    scout_at: Callable[[int], Any], plan: Plan, this: Pass, planned: Iterator[Batch]
) -> Iterator[Batch]:
    """The loop decides the indices, and each of its batches stands for one of `planned`.

    It runs on a copy of the sampler, which may or may not keep its count.
    """
    count = this.start
    while True:
        scout, first = scout_at(count), count
        loop, counted, surplus = iter(scout), count, 0
        for batch in loop:
            due = next(planned)
            while due.consumed_samples < min(scout.consumed_samples, this.stop):
                due = next(planned)
            # A loop may add to its count after a yield, or once a step, but its count mustn't fall ever further behind.
            stalled, counted = first < scout.consumed_samples == counted, scout.consumed_samples
            behind, surplus = stalled and counted < due.consumed_samples, surplus + len(batch) - len(due.indices)
            if behind and count - counted >= plan.steps.size_at(count):
                raise _miscounted(scout, "more")
            count = due.consumed_samples
            if count == this.stop and counted < count and (behind or surplus < 0) and next(loop, None) is not None:
                raise _miscounted(scout, "more")
            indices = [-1 if index is None else index for index in batch]
            yield Batch(count, indices, _epochs(indices, due))
            if count == this.stop:
                return
        if count == first:
            raise SamplerConfigError(
                f"{type(scout).__name__}.__iter__ yields nothing at consumed_samples={count}. Under a "
                "ResumableLoader it has to go on to the next epoch from there."
            )
        if surplus > 0 and scout.consumed_samples < count:  # To go on from `count` would repeat what it has given.
            raise _miscounted(scout, "fewer")


def _epochs(indices: list[int], due: Batch) -> list[int]:
    if len(indices) == len(due.indices) and (indices == due.indices or sorted(indices) != sorted(due.indices)):
        return due.epochs
    by_index = dict(zip(due.indices, due.epochs, strict=True))  # The loop has sorted or filtered the batch.
    return [by_index.get(index, due.epochs[0] if due.epochs else 0) for index in indices]


def _miscounted(scout: Any, how: str) -> SamplerConfigError:
    return SamplerConfigError(
        f"{type(scout).__name__}.__iter__ yields {how} batches than its sizes make, so a ResumableLoader would lose or "
        "repeat samples.\nYield one batch for each micro-batch, or for each step of a batch sampler. To get batches of "
        "another size, change micro_batch_size."
    )
