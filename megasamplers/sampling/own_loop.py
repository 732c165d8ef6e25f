"""Feeds a loader from a subclass that has an `__iter__` of its own, as subclasses of NVIDIA's samplers do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.sampling.dealer import Batch
from megasamplers.sampling.plan import Pass, Plan


def check(sampler: object, ours: Callable[..., Any], plan: Plan, has_skips: bool) -> None:
    """A loop that never names another `__iter__` can't be calling `ours`, and so knows nothing of the plan."""
    if not (has_skips or plan.layouts[1:]):
        return
    loops = (vars(cls)["__iter__"] for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
    if any(
        "__iter__" not in inspect.unwrap(own).__code__.co_names for own in takewhile(lambda f: f is not ours, loops)
    ):
        kind, unknown = (SamplerConfigError, "skips") if has_skips else (StateMismatchError, "the run's earlier ranks")
        raise kind(
            f"{type(sampler).__name__} has an __iter__ of its own, which knows nothing of {unknown}, and may repeat "
            "and miss samples.\nHave it take its indices from super().__iter__(). If it has no skips, and its order "
            "doesn't depend on the ranks, you may resume from consumed_samples alone."
        )


def batches(scout_at: Callable[[int], Any], plan: Plan, this: Pass, planned: Iterator[Batch]) -> Iterator[Batch]:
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
