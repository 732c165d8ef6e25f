"""From what a loader delivers to micro-batches, and from those to steps."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from megasamplers.errors import SamplerConfigError
from megasamplers.loading.batches import split_by_size
from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import cursor_of

if TYPE_CHECKING:
    from megasamplers.loading.loader import ResumableLoader


class MicroBatch(NamedTuple):
    batch: Any
    is_padding: list[bool]
    ends_step: bool


def micro_batches(loader: ResumableLoader) -> Generator[MicroBatch, None, None]:
    """Pass after pass. If anything fails, the loader goes back to the start of the step that it couldn't deliver."""
    while True:
        cursor = cursor_of(loader.batch_sampler)
        plan, start, stop = cursor.plan, cursor.step_start, 0
        check_no_rank_starves(plan, start, micro_batches=True)
        try:
            for batch in loader:
                paddings, count = plan.micro_batches_of(loader.is_padding), cursor.count
                if not start < count <= stop:  # Once for each step.
                    start, stop = plan.steps.floor(count - 1), plan.steps.ceil(count)
                parts = [batch]
                if len(paddings) > 1:  # A batch sampler's share of a step.
                    parts = split_by_size(batch, len(loader.is_padding), len(paddings[0]), loader.collate_fn)
                for part, padding in zip(parts, paddings, strict=True):
                    yield MicroBatch(part, padding, count == stop and padding is paddings[-1])
                start = stop if count == stop else start
        except (Exception, KeyboardInterrupt):
            cursor.move(start)
            raise


def global_batches(loader: ResumableLoader) -> Generator[GlobalBatch, None, None]:
    cursor, step = cursor_of(loader.batch_sampler), []
    for micro_batch in micro_batches(loader):
        step.append(micro_batch)
        if micro_batch.ends_step:
            batches, paddings, step = [part.batch for part in step], [part.is_padding for part in step], []
            yield GlobalBatch(
                batches,
                cursor.plan.steps.count(cursor.count),
                cursor.count,
                paddings,
                cursor.plan.layout.data_parallel_size,
            )


def ending(
    loader: ResumableLoader, batches: Iterator[GlobalBatch], steps: int | None, epochs: Any
) -> Iterator[GlobalBatch]:
    """`batches`, up to the run's last step. It is asked for no step that won't be delivered."""
    cursor, last = cursor_of(loader.batch_sampler), lru_cache(1)(lambda _: loader.total_steps(epochs))
    for delivered in itertools.count():
        done = delivered if cursor.from_zero else cursor.plan.steps.count(cursor.count)
        if (steps is not None and done >= steps) or (epochs is not None and done >= last(cursor.plan.steps)):
            return
        yield next(batches)


def check_no_rank_starves(plan: Plan, start: int, micro_batches: bool = False) -> None:
    if plan.ever_starves_a_rank(start, micro_batches):
        raise SamplerConfigError(
            f"With drop_last=False, the last batch of total_samples={plan.order.total_samples} leaves some rank with "
            "nothing to load.\nUse padding (pad_samples_to_global_batch_size=True, or EvaluationSampler) or "
            "drop_last=True."
        )
