"""Refuses what `accelerator.prepare` and a plain Trainer would get wrong. They are known only by their probes."""

from __future__ import annotations

import json
from pathlib import Path
from types import FrameType
from typing import Any

from megasamplers._adapters import frame_of
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.sampler import Sampler, control_of

_USE_PREPARE = "Use a ResumableLoader with megasamplers.integrations.accelerate.prepare(accelerator, loader)."
_USE_MIXIN = (
    "Use class MyTrainer(SamplerTrainerMixin, Trainer), from megasamplers.integrations.transformers, and leave "
    "accelerator.prepare out."
)
_PLAIN_TRAINER = f"A plain Trainer ends early with this loader, resumes wrongly and evaluates on padding.\n{_USE_MIXIN}"


def answer_probe(caller: FrameType, loader: Any, name: str) -> None:
    """For an attribute that a loader lacks. Accelerate asks for this one before it puts a plain loader in its place."""
    if name != "_is_accelerate_prepared" or not frame_of(caller, "accelerate.accelerator", within=1):
        return
    if frame_of(caller, "transformers.trainer"):
        raise SamplerConfigError(_PLAIN_TRAINER)
    if loader.batch_sampler.data_parallel_size > 1:
        raise SamplerConfigError(
            f"accelerator.prepare would split this loader's batches among the ranks a second time.\n{_USE_PREPARE}"
        )
    plan = control_of(loader.batch_sampler).plan
    if plan.epoch_end == "padded" and plan.order.epoch_start(1) > plan.order.total_samples:
        raise SamplerConfigError(f"accelerator.prepare would take this loader's padding for samples.\n{_USE_PREPARE}")
    loader.read_ahead_by = "Accelerate"
    loader.unsavable_in_a_pass = (
        f"After accelerator.prepare, state from inside a pass is ahead of training.\n{_USE_PREPARE}"
    )


def check_prepared(caller: FrameType, sampler: Sampler, name: str) -> None:
    """In each of its modes, Accelerate looks for attributes that the sampler lacks as it prepares a plain loader."""
    frame = frame_of(caller, "accelerate.data_loader", "prepare_data_loader", within=2)
    if name not in ("sampler", "batch_size") or not frame:
        return
    given, trainer = frame.f_locals, frame_of(caller, "transformers.trainer", "_inner_training_loop")
    processes = given["state"].num_processes if given["dispatch_batches"] else given["num_processes"]
    if processes > 1 and sampler.data_parallel_size > 1:
        raise SamplerConfigError(
            f"This {type(sampler).__name__} gives each of {sampler.data_parallel_size} ranks its share, and "
            "accelerator.prepare would split that a second time, so that samples are lost.\n"
            f"{_USE_MIXIN if trainer else _USE_PREPARE} Or give the sampler data_parallel_rank=0 and "
            "data_parallel_size=1, and Accelerate alone splits."
        )
    if trainer and _skips_to_the_wrong_place(trainer.f_locals, sampler):
        raise SamplerConfigError(
            f"A plain Trainer doesn't restore the position of a {type(sampler).__name__}.\n{_USE_MIXIN} Or give the "
            "sampler its consumed_samples, and set ignore_data_skip=True."
        )


def _skips_to_the_wrong_place(loop: dict[str, Any], sampler: Any) -> bool:
    """A plain Trainer discards the batches done in its epoch, which finds the place only from 0 and in the first."""
    checkpoint = loop["resume_from_checkpoint"]
    if not checkpoint or loop["args"].ignore_data_skip or "train_dataloader" in loop:  # Any later one evaluates.
        return False
    file = Path(checkpoint, "trainer_state.json")
    return file.exists() and bool(sampler.consumed_samples or json.loads(file.read_bytes())["epoch"] >= 1)


def refuse_plain_trainer(caller: FrameType, loader: Any, _: None) -> None:
    """Hugging Face's Trainer asks for a loader's length first of all. With the mixin, it never sees the loader."""
    if frame_of(caller, "transformers.trainer", within=2) and frame_of(caller, "transformers.trainer_utils", within=1):
        raise SamplerConfigError(_PLAIN_TRAINER)
