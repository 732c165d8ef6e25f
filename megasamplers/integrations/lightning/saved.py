"""Where a run stands, and how to find that in a checkpoint, whoever wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from megasamplers._lightning_parts import small_parts
from megasamplers._values import choice, flag, listed, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.lightning.loop import calls_in, takes_iterator
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of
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
class Epoch:
    """For a Trainer that keeps its own settings: its epoch in progress, at the last optimizer step."""

    start: int  # consumed_samples when it began,
    position: int  # and now. That may lie inside one of the sampler's steps.
    loads: int = 0  # The batches that each rank has had in it.
    calls: int = 0  # Of `training_step`, in it,
    total_calls: int = 0  # and in the whole run.
    steps_agree: bool = True  # Whether each optimizer step so far was one of the sampler's.
    doubt: str = ""  # Why the position may be wrong.


@dataclass
class Saved:
    """What a checkpoint holds. Older ones have no place, and may have a count in place of the sampler's state."""

    sampler: Mapping[str, Any] | None = None
    place: Place | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # For the schedulers and callbacks that `owed` will run.
    began: int = 0  # The count at the run's first step.
    counts: list[int] | None = None  # Others that a model may give with this checkpoint, and mean no change by.
    epoch: Epoch | None = None
    count: int | None = None
    global_step: int = 0  # With a count, as is the next.
    calls: int = 0  # Of `training_step`, on each rank.
    given: int = 0  # What the model has told its sampler, at this start.

    def state_dict(self) -> dict[str, Any]:
        if self.place is None:
            return {}
        state = {"sampler": self.sampler, **asdict(self.place), "metrics": self.metrics}
        return state | {"began": self.began, "counts": self.counts, "followed": self.epoch and asdict(self.epoch)}

    @property
    def has_position(self) -> bool:
        return self.sampler is not None or self.count is not None

    @property
    def position(self) -> int:
        return self.epoch.position if self.epoch else read_count(self.sampler) if self.sampler else self.count or 0

    def take_given(self, given: int, resumes: bool, sizes: Sequence[int] = ()) -> None:
        """Takes note of the model's own `consumed_samples`, or raises if that contradicts the checkpoint."""
        if not self.has_position:
            self.began, self.count = (0, given or None) if resumes else (given, None)
        elif given:
            known = [self.position, self.began, *(self.counts or ()), read_count(self.sampler) if self.sampler else 0]
            known += [size * (self.place.steps if self.place else self.global_step) for size in sizes if self.sampler]
            # A model may read its count from a file's name, which Lightning's logs round to float32.
            same = given in known or float(np.float32(self.position)) == given or self.count == float(np.float32(given))
            left_in_config = self.sampler is not None and self.counts is None and given < self.position
            if not (same or left_in_config):
                raise StateMismatchError(
                    f"The sampler was given consumed_samples={given}, but the checkpoint is at {self.position}.\nGive "
                    "it the checkpoint's count, or 0. To pass over data, use skip_steps, and to go back, an earlier "
                    "checkpoint."
                )
        self.given = given or self.given

    def go_on_with(self, sampler: Sampler) -> None:
        """Keeps the Trainer's progress, and takes the position of a new sampler."""
        self.sampler, self.began = sampler.state_dict(), control_of(sampler).step_start
        self.epoch = Epoch(self.began, self.began, total_calls=self.epoch.total_calls if self.epoch else 0)
        self.place = self.place and Place(self.place.steps, self.place.epoch + ("epoch_end" in self.place.owed))

    def move(self, trainer: Any, sampler: Sampler, strict: bool, step_size: int | None = None) -> None:
        """Moves the sampler to the checkpoint. `step_size` is the Trainer's, if that may not be the sampler's."""
        if self.sampler is not None:
            sampler.load_state_dict(self.sampler, strict)
        elif self.count is not None:
            sampler.consumed_samples = self._unrounded(self.count, sampler, step_size)
            self._check_layout(trainer, sampler)
        elif trainer.global_step:
            raise StateMismatchError(
                f"The Trainer is at step {trainer.global_step}, but its checkpoint has no sampler state and no "
                "consumed_samples, stored or in its name, so the data would start again.\n"
                "Give the sampler consumed_samples, or put consumed_samples=N in the file's name."
            )

    def _unrounded(self, count: int, sampler: Sampler, step_size: int | None) -> int:
        """Lightning logs in float32, so a count above 2^24 in a file's name is rounded. The step number restores it."""
        if count <= 2**24 or control_of(sampler).plan.has_past:
            return count
        sampler.consumed_samples = 0  # Its steps must not count from the rounded number.
        expected = control_of(sampler).plan.steps.after(self.global_step), self.global_step * (step_size or 0)
        return next((exact for exact in expected if float(np.float32(exact)) == count), count)

    def _check_layout(self, trainer: Any, sampler: Sampler) -> None:
        """A count can't show that the ranks have changed, but Lightning's count of each rank's batches can."""
        layout, before = control_of(sampler).plan.layout, self.calls and sampler.consumed_samples / self.calls
        comparable = before and not (layout.whole_steps or takes_iterator(trainer))
        if comparable and control_of(sampler).plan.guesses_layout and not 0.8 < before / layout.round < 1.25:
            raise StateMismatchError(
                f"The checkpoint has only a count. Its ranks together loaded about {before:.0f} samples at a time, and "
                f"today's load {layout.round}, so {type(sampler).__name__} would have another order.\nGive it "
                "original_data_parallel_size and original_micro_batch_size: those that the run began with."
            )


def step_sizes(trainer: Any, plan: Plan) -> list[int]:
    """What a model may multiply its steps by. It then leaves short steps out of account, and means no skip by that."""
    return [plan.steps.stages[-1][1], plan.layout.round * trainer.accumulate_grad_batches]


def read_own(state: Any) -> Saved:
    try:
        read_count(state["sampler"])
        progress = {name: whole(name, state[name]) for name in ("steps", "epoch", "epoch_steps")}
        owed = [choice("owed", task, AFTER_STEP + AFTER_EPOCH) for task in listed("owed", state["owed"])]
        metrics = {str(name): float(value) for name, value in state["metrics"].items()}
        counts = state.get("counts") and [whole("counts", count) for count in state["counts"]]
        if epoch := state.get("followed"):
            numbers = (whole(name, epoch[name]) for name in ("start", "position", "loads", "calls", "total_calls"))
            epoch = Epoch(*numbers, flag("steps_agree", epoch["steps_agree"]), str(epoch["doubt"]))  # type: ignore[call-arg, arg-type]
        began = whole("began", state.get("began", 0))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise StateMismatchError(f"SamplerCheckpoint's state in the checkpoint is damaged: {error!r}") from None
    return Saved(state["sampler"], Place(**progress, owed=owed), metrics, began, counts, epoch)


def read_older(checkpoint: Mapping[str, Any], loader_states: list[Any], path: Any) -> Saved:
    """From a run without the callback: the loader's state as Lightning saved it, a stored count, or the file's name."""
    if len(loader_states) == 1 and {"order", "consumed_samples"} <= {*loader_states[0]}:
        return Saved(loader_states[0])
    parts = small_parts(checkpoint)
    holders = [parts, *(value for value in parts.values() if isinstance(value, Mapping))]
    counts = {whole("consumed_samples", each["consumed_samples"]) for each in holders if "consumed_samples" in each}
    if len(counts) > 1:
        raise SamplerConfigError(f"The checkpoint stores consumed_samples as {shown(sorted(counts))}. Keep one.")
    if not counts and (match := _COUNT_IN_NAME.search(os.path.basename(os.path.normpath(str(path))))):
        counts = {whole("consumed_samples in the checkpoint's name", match[1])}
    return Saved(
        count=min(counts, default=None) or None,  # Lightning puts 0 in a name for what was never logged.
        global_step=checkpoint.get("global_step", 0),
        calls=calls_in(checkpoint),
    )
