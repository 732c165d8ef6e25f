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
        scout, before = scout_at(count), count
        for batch in scout:
            due = next(planned)
            while due.consumed_samples < min(scout.consumed_samples, this.stop):
                due = next(planned)
            count, indices = due.consumed_samples, [-1 if index is None else index for index in batch]
            epochs = due.epochs if len(due.epochs) == len(indices) else (due.epochs or [0])[:1] * len(indices)
            yield Batch(count, indices, epochs)
            if count == this.stop:
                return
        if count == before:
            raise SamplerConfigError(
                f"{type(scout).__name__}.__iter__ yields nothing at consumed_samples={count}. Under a "
                "ResumableLoader it has to go on to the next epoch from there."
            )
