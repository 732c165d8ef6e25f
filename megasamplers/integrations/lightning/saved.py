"""Where a run stands, and how to find that in a checkpoint, whoever wrote it."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from megasamplers._values import choice, listed, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.lightning.setup import epoch_lengths
from megasamplers.sampling.sampler import Sampler, cursor_of
from megasamplers.sampling.state import read_count

# What Lightning does after an optimizer step, in order. A checkpoint can be saved before any of them.
AFTER_STEP = ("validation", "step_end")
AFTER_EPOCH = ("epoch_end", "epoch_schedulers")

_COUNT_IN_NAME = re.compile(r"consumed_samples=(\d+(?:\.\d+)?(?:e\+?\d+)?)")


@dataclass
class Place:
    """The Trainer's progress in steps, which unlike batches mean the same on any number of processes."""

    steps: int = 0
    epoch: int = 0
    epoch_steps: int = 0
    owed: list[str] = field(default_factory=list)


@dataclass
class Saved:
    """What a checkpoint holds. Older ones have no place, and may have a count in place of the sampler's state."""

    sampler: Mapping[str, Any] | None = None
    place: Place | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # For the schedulers and callbacks that `owed` will run.
    count: int | None = None
    global_step: int = 0  # With a count.

    def state_dict(self) -> dict[str, Any]:
        if self.place is None:
            return {}
        return {"sampler": self.sampler, **asdict(self.place), "metrics": self.metrics}

    @property
    def has_position(self) -> bool:
        return self.sampler is not None or self.count is not None

    def move(self, sampler: Sampler, strict: bool) -> None:
        if self.sampler is not None:
            sampler.load_state_dict(self.sampler, strict)
        elif self.count is not None:
            sampler.consumed_samples = _unrounded(self.count, sampler, self.global_step)

    def restore(self, trainer: Any, sampler: Sampler, strict: bool) -> Place:
        """Moves the sampler to where the checkpoint was saved, and says where the Trainer then stands."""
        if self.has_position:
            self.move(sampler, strict)
        elif not trainer.global_step:
            if cursor_of(sampler, planned=False).last_pass and (count := cursor_of(sampler).step_start):
                warnings.warn(
                    f"Training starts at consumed_samples={count}, because the loader has been read, as by a Tuner. "
                    "To train on those samples, build a new loader or set its consumed_samples.",
                    stacklevel=2,
                )
            return Place()
        elif not sampler.consumed_samples:
            raise StateMismatchError(
                f"The Trainer is at step {trainer.global_step}, but its checkpoint has no sampler state and no "
                "consumed_samples, stored or in its name, so the data would start again.\n"
                "Give the sampler consumed_samples, or put consumed_samples=N in the file's name."
            )
        return self.place or _place_of(trainer, sampler)


def read_own(state: Any) -> Saved:
    try:
        read_count(state["sampler"])
        counts = {name: whole(name, state[name]) for name in ("steps", "epoch", "epoch_steps")}
        owed = [choice("owed", task, AFTER_STEP + AFTER_EPOCH) for task in listed("owed", state["owed"])]
        metrics = {str(name): float(value) for name, value in state["metrics"].items()}
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise StateMismatchError(f"SamplerCheckpoint's state in the checkpoint is damaged: {error!r}") from None
    return Saved(state["sampler"], Place(**counts, owed=owed), metrics)


def read_older(checkpoint: Mapping[str, Any], loader_states: list[Any], path: Any) -> Saved:
    """From a run without the callback: the loader's state as Lightning saved it, a stored count, or the file's name."""
    if len(loader_states) == 1 and {"order", "consumed_samples"} <= {*loader_states[0]}:
        return Saved(loader_states[0])
    # A data module's state is stored under its class's name. Hyperparameters hold the count that a run began with.
    nested = (value for key, value in checkpoint.items() if "hyper_parameters" not in key)
    holders = [checkpoint, *(value for value in nested if isinstance(value, Mapping))]
    counts = {whole("consumed_samples", each["consumed_samples"]) for each in holders if "consumed_samples" in each}
    if len(counts) > 1:
        raise SamplerConfigError(f"The checkpoint stores consumed_samples as {shown(sorted(counts))}. Keep one.")
    if not counts and (match := _COUNT_IN_NAME.search(os.path.basename(os.path.normpath(str(path))))):
        counts = {whole("consumed_samples in the checkpoint's name", match[1])}
    return Saved(count=min(counts, default=None), global_step=checkpoint.get("global_step", 0))


def _unrounded(count: int, sampler: Sampler, global_step: int) -> int:
    """Lightning logs in float32, so a count above 2^24 in a file's name is rounded. The step number restores it."""
    expected = cursor_of(sampler).plan.steps.after(global_step)
    if count in (expected, int(np.float32(expected))):
        return expected
    warnings.warn(
        f"The checkpoint has consumed_samples={count}, but its {global_step} steps make {expected} at the sampler's "
        f"batch sizes. Going on from {count}, which is right if the run's global batch size was another.",
        stacklevel=2,
    )
    return count


def _place_of(trainer: Any, sampler: Sampler) -> Place:
    place = Place(trainer.global_step, 0, cursor_of(sampler).plan.steps.count(sampler.consumed_samples))
    for length in epoch_lengths(trainer, sampler, 0):
        if length is None or place.epoch_steps < length:
            break
        place.epoch, place.epoch_steps = place.epoch + 1, place.epoch_steps - length
    return place
