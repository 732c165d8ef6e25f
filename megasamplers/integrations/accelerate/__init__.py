"""Joins a ResumableLoader to an Accelerator, which would otherwise split its batches among the ranks a second time."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from megasamplers._adapters import frame_of
from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.loading.loader import ResumableLoader
from megasamplers.ranks import find_ranks, mesh_finders
from megasamplers.sampling.sampler import control_of

try:
    from accelerate import Accelerator, PartialState
    from accelerate.state import AcceleratorState
    from accelerate.utils import gather_object, recursively_apply, send_to_device
except ImportError as error:
    raise ImportError(
        'This integration needs Accelerate. Install the extra megasamplers[accelerate]: pip install ".[accelerate]"'
    ) from error

__all__ = ["prepare"]


def prepare(accelerator: Accelerator, loader: ResumableLoader) -> ResumableLoader:
    """Takes the place of `accelerator.prepare(loader)`. The result has the same position and batches as `loader`.

    It moves batches to the accelerator's device, is part of `save_state` and `load_state`, and tells `accumulate` where
    steps end. If the sampler pads, this accelerator's `gather_for_metrics` is wrapped to drop the padding.

    Args:
        accelerator: The job's. Build it before the loader.
        loader: What `build_dataloader` made.

    Raises:
        SamplerConfigError: If the sampler's ranks are not the accelerator's. From a loop, if
            `gradient_accumulation_steps` is neither 1 nor that of the sampler's steps.

    Example::

        loader = prepare(accelerator, build_dataloader(dataset, {"name": "shuffled", "micro_batch_size": 2}))
    """
    if not isinstance(loader, ResumableLoader):
        raise SamplerConfigError(f"loader={shown(loader)} must be a ResumableLoader. build_dataloader makes one.")
    loader = loader.source if isinstance(loader, _PreparedLoader) else loader
    sampler = loader.batch_sampler
    check_ranks(sampler, *data_parallel_place(accelerator))
    cursor = control_of(sampler)
    if cursor.plan.epoch_end == "padded":
        accelerator.gather_for_metrics = partial(_gather_real_rows, accelerator)
    # An evaluation has no position to save, and a resumed run may well have other evaluation sets.
    if not cursor.from_zero and not any(known is loader for known in accelerator._custom_objects):
        accelerator.register_for_checkpointing(loader)
        _tell_deepspeed(accelerator, control_of(sampler).plan.rows_in_batch)
    vars(loader)["_is_accelerate_prepared"] = True  # accelerator.prepare passes over what has this mark.
    return _PreparedLoader(accelerator, loader)


class _PreparedLoader(ResumableLoader):
    """A view of a loader. They share the sampler, and so the position."""

    def __init__(self, accelerator: Accelerator, source: ResumableLoader) -> None:
        vars(self).update(vars(source), batch_size=control_of(source.batch_sampler).plan.rows_in_batch)
        self._accelerator, self.source = accelerator, source
        self.end_of_dataloader, self.remainder = False, 0  # Accelerate reads these. 0 has it drop no rows by itself.
        self.in_padded_step = False

    @property
    def sampler(self) -> Any:  # type: ignore[override]
        if frame_of(sys._getframe(1), "accelerate.data_loader", "skip_first_batches", within=1):
            raise SamplerConfigError(
                "skip_first_batches would skip samples that were never trained on: load_state has already put this "
                "loader in its place.\nRemove that call. To seek by hand, assign loader.consumed_samples."
            )
        return self.source.sampler

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        sampler, gradient_state = self.batch_sampler, self._accelerator.gradient_state
        start = control_of(sampler).step_start
        end = control_of(sampler).next_pass().stop
        self._before_batch(start)
        self.end_of_dataloader = False
        gradient_state._add_dataloader(self)
        try:
            for batch in self.source:
                stop, self.is_padding = self.consumed_samples, self.source.is_padding
                self.end_of_dataloader = stop == end
                plan = control_of(sampler).plan  # Padding lies in a pass's last step, but in any of its batches.
                self.in_padded_step = plan.epoch_end == "padded" and plan.steps.ceil(stop) == end
                yield self._on_device(batch)
                if not self.end_of_dataloader:
                    self._before_batch(start := stop)
        finally:
            gradient_state._remove_dataloader(self)

    def global_batches(self, steps: int | None = None, epochs: float | None = None) -> Iterator[GlobalBatch]:
        return map(self._begin_step, self.source.global_batches(steps, epochs))

    def _begin_step(self, step: GlobalBatch) -> GlobalBatch:
        self._restart_accumulation()
        return replace(step, micro_batches=[self._on_device(batch) for batch in step])

    def _before_batch(self, start: int) -> None:
        plan = control_of(self.batch_sampler).plan
        if not self._sets_steps() or plan.layout.whole_steps or plan.steps.floor(start) != start:
            return
        accumulation, needed = self._accelerator.gradient_accumulation_steps, plan.batches_in_step(start)
        if accumulation not in (1, needed):  # With 1, the loop does any accumulation by itself.
            raise SamplerConfigError(
                f"gradient_accumulation_steps={accumulation}, but the step at consumed_samples={start} has {needed} "
                f"micro-batches on each rank, so checkpoints would fall inside steps.\nSet it to {needed}. If the "
                "global batch size changes, loop over global_batches() and set it to each one's num_microbatches."
            )
        self._restart_accumulation()

    def _restart_accumulation(self) -> None:
        """Accelerate syncs when its count divides, and restores a count that may be from mid-step or another layout."""
        if self._sets_steps():
            self._accelerator.step = 0

    def _sets_steps(self) -> bool:
        cursor = control_of(self.batch_sampler)
        return not cursor.from_zero and cursor.plan.steps_given

    def _on_device(self, batch: Any) -> Any:
        accelerator = self._accelerator
        if not accelerator.device_placement:
            return batch
        return send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)


def _mesh() -> Any:
    return AcceleratorState._shared_state.get("device_mesh")


mesh_finders.append(_mesh)


def data_parallel_place(accelerator: Accelerator, peers: int = 1) -> tuple[int, int]:
    """This process's data-parallel rank, and their number. Without a mesh, `peers` neighbours share each rank."""
    if _mesh() is not None:
        return find_ranks(None, None)[:2]
    peers = max(peers, getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1))
    return accelerator.process_index // peers, accelerator.num_processes // peers


def check_ranks(sampler: Any, rank: int, size: int) -> None:
    if (sampler.data_parallel_rank, sampler.data_parallel_size) != (rank, size):
        raise SamplerConfigError(
            f"The sampler has data_parallel_rank={sampler.data_parallel_rank} and data_parallel_size="
            f"{sampler.data_parallel_size}, but this is process {PartialState().process_index} of an Accelerator with "
            f"{size} data-parallel ranks, where it has rank {rank}.\nLeave both as None, and build the loader after "
            "the Accelerator. If that has no device mesh, give the sampler the data-parallel group as group=."
        )


def _tell_deepspeed(accelerator: Accelerator, rows: int) -> None:
    """Accelerate would take the micro-batch size from a loader that it prepares together with the model."""
    plugin, key = getattr(accelerator.state, "deepspeed_plugin", None), "train_micro_batch_size_per_gpu"
    if plugin is not None and plugin.deepspeed_config.get(key, "auto") == "auto":
        plugin.deepspeed_config[key] = rows


def has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_real_rows(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own can only cut off the end of the last batch, and never all of it."""
    data = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    loader = accelerator.gradient_state.active_dataloader
    if not (isinstance(loader, _PreparedLoader) and loader.in_padded_step):
        return data
    by_rank = gather_object([loader.is_padding])
    by_row = [padding for rows in by_rank for padding in rows]
    if not any(by_row):
        return data

    def real(rows: Any, *paddings: list[bool]) -> Any:
        padding = next((each for each in paddings if getattr(rows, "ndim", 1) and len(each) == len(rows)), None)
        if padding is None:
            return rows
        kept = [row for row, pads in enumerate(padding) if not pads]
        return rows[kept] if isinstance(rows, torch.Tensor | np.ndarray) else [rows[row] for row in kept]

    if has_only_tensors(input_data) and not use_gather_object:  # A loss or a packed row is one entry for each rank.
        return recursively_apply(real, data, by_row, [all(rows) for rows in by_rank])
    return real(data, by_row) if isinstance(data, list | tuple | torch.Tensor | np.ndarray) else data
