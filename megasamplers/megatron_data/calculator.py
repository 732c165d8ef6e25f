"""Compares a training loader's steps with Megatron's micro-batch calculator, if one is live.

Megatron pulls as many micro-batches as its calculator says, and counts samples by it. If the loader's steps differ,
samples are dropped, or repeated after a resume, and nothing else would say so.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.sampler import cursor_of

T = TypeVar("T")
_OPT_OUT = "If this loader is not the one that Megatron trains on, set loader.check_calculator = False."


def checked_steps(loader: Any, steps: Iterator[T]) -> Iterator[T]:
    """`steps`, each checked before any of it is read."""
    sampler, last_start, last_stop = loader.batch_sampler, None, None
    while True:
        start = None
        if calculator := live_calculator(loader):
            start = cursor_of(sampler).step_start
            check_sizes(calculator, sampler, start)
            # A loop may update the calculator once it has the batch, so the calculator may be one step behind.
            if last_start is not None and start == last_stop:
                check_updated(calculator, start, last_start)
        step = next(steps)
        last_start, last_stop = start, sampler.consumed_samples
        yield step


def global_calculator() -> Any:
    module = sys.modules.get("megatron.core.num_microbatches_calculator")
    return getattr(module, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)


def split_of(dataset: Any) -> str | None:
    """For one of Megatron's datasets: train, valid or test."""
    return getattr(getattr(dataset, "split", getattr(dataset, "index_split", None)), "name", None)


def live_calculator(loader: Any) -> Any:
    """The calculator that `loader` has to agree with, or None. Evaluation has batch sizes of its own."""
    calculator = global_calculator()
    if calculator is None or not loader.check_calculator:
        return None
    sampler, split = loader.batch_sampler, split_of(loader.dataset)
    evaluating = cursor_of(sampler).from_zero or split in ("valid", "test") or not torch.is_grad_enabled()
    return None if evaluating or sampler.micro_batch_size is None else calculator


def check_sizes(calculator: Any, sampler: Any, start: int, with_steps: bool = True) -> None:
    """Raises unless the calculator, once updated to `start`, describes the sampler's step from there."""
    plan, updated = cursor_of(sampler).plan, _updated(calculator, start)
    size, micro_batch_size = updated.get_current_running_global_batch_size(), updated.get_micro_batch_size()
    theirs = (size, micro_batch_size, size // max(updated.get(), 1) // micro_batch_size)
    ours = (plan.steps.size_at(start) if with_steps else size, *plan.layout[:2])
    for name, their, our in zip(
        ("global_batch_size", "micro_batch_size", "data_parallel_size"), theirs, ours, strict=True
    ):
        if their != our:
            raise SamplerConfigError(
                f"At consumed_samples={start}, Megatron's micro-batch calculator has {name}={their}, but the loader "
                f"has {our}.\nGive both the same sizes, with the same ramp-up or schedule. {_OPT_OUT}"
            )


def check_updated(calculator: Any, start: int, earlier: int | None = None) -> None:
    """Raises unless the calculator is now as an update to `start`, or to `earlier`, would leave it."""
    due = [_updated(calculator, count).get() for count in (start, earlier) if count is not None]
    if calculator.get() not in due:
        raise SamplerConfigError(
            f"Megatron's micro-batch calculator says {calculator.get()} micro-batches, but the loader is at "
            f"consumed_samples={start}, where a step has {due[0]}.\nCall update_num_microbatches(consumed_samples) "
            f"for every step, and resume the loader from the same checkpoint as the trainer. {_OPT_OUT}"
        )


def _updated(calculator: Any, consumed_samples: int) -> Any:
    result = copy.copy(calculator)
    result.update(consumed_samples, consistency_check=False)
    return result
