"""What a loader and its sampler must do to get along with the frameworks that probe them."""

from __future__ import annotations

import contextlib
import json
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from pathlib import Path
from types import FrameType
from typing import Any

from megasamplers._values import flag, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.sampling.cursor import Cursor, Pass
from megasamplers.sampling.sampler import cursor_of

# Lightning passes these, at values that mean nothing, when it copies a loader.
_NEUTRAL = {"batch_size": [1], "shuffle": [None, False], "sampler": [None], "drop_last": [False], "in_order": [True]}
_USE_PREPARE = "Use a ResumableLoader with megasamplers.integrations.accelerate.prepare(accelerator, loader)."
_USE_MIXIN = (
    "Use class MyTrainer(SamplerTrainerMixin, Trainer), from megasamplers.integrations.transformers, and leave "
    "accelerator.prepare out."
)
_PLAIN_TRAINER = f"A plain Trainer ends early with this loader, resumes wrongly and evaluates on padding.\n{_USE_MIXIN}"


def unwrapped(batch_sampler: Any) -> Any:
    """Lightning's `predict` builds a loader again, around a wrapper of its sampler."""
    return getattr(batch_sampler, "_batch_sampler", batch_sampler)


def without_neutral(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:  # type: ignore[operator]
            raise SamplerConfigError(f"{name}={shown(value)} can't be used: the sampler decides that. Leave it out.")
    return {name: value for name, value in options.items() if name not in _NEUTRAL}


def forget_recorded_arguments(loader: Any) -> None:
    """`predict` would repeat the arguments that it recorded, and give batch_sampler twice. Now it reads attributes."""
    if "batch_sampler" in vars(loader).get("__pl_saved_arg_names", ()):
        del vars(loader)["__pl_saved_args"]


# The rest answers callers that have no other way of making themselves known than their frames.


def caller_in(module: str, function: str | None = None, within: int = 100) -> FrameType | None:
    """The nearest such frame above that of the function that asks, at most `within` up."""
    frame = sys._getframe(1).f_back
    while frame and within:
        if frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name):
            return frame
        frame, within = frame.f_back, within - 1
    return None


def answer_probe(loader: Any, name: str) -> None:
    """For an attribute that a loader lacks. Accelerate asks for this one before it puts a plain loader in its place."""
    if name != "_is_accelerate_prepared" or not caller_in("accelerate.accelerator", within=2):
        return
    if caller_in("transformers.trainer"):
        raise SamplerConfigError(_PLAIN_TRAINER)
    if loader.batch_sampler.data_parallel_size > 1:
        raise SamplerConfigError(
            f"accelerator.prepare would split this loader's batches among the ranks a second time.\n{_USE_PREPARE}"
        )
    plan = cursor_of(loader.batch_sampler).plan
    if plan.epoch_end == "padded" and plan.order.epoch_start(1) > plan.order.total_samples:
        raise SamplerConfigError(f"accelerator.prepare would take this loader's padding for samples.\n{_USE_PREPARE}")
    loader.read_ahead_by = "Accelerate"


def check_delivered(loader: Any) -> None:
    """The loader that Accelerate has put in this one's place moves the sampler before it delivers a batch."""
    cursor = cursor_of(loader.batch_sampler)
    if loader.read_ahead_by == "Accelerate" and cursor.running and not cursor.from_zero:
        raise SamplerConfigError(
            f"After accelerator.prepare, state from inside a pass is ahead of training.\n{_USE_PREPARE}"
        )


def check_prepared(sampler: Any) -> None:
    """In each of its modes, Accelerate looks for attributes that the sampler lacks as it prepares a plain loader."""
    if not (frame := caller_in("accelerate.data_loader", "prepare_data_loader", within=3)):
        return
    given, trainer = frame.f_locals, caller_in("transformers.trainer", "_inner_training_loop")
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


def refuse_plain_trainer() -> None:
    """Hugging Face's Trainer asks for a loader's length first of all. With the mixin, it never sees the loader."""
    if caller_in("transformers.trainer", within=3) and caller_in("transformers.trainer_utils", within=2):
        raise SamplerConfigError(_PLAIN_TRAINER)


def batch_size_for_deepspeed(sampler: Any) -> int | None:
    """Lightning's DeepSpeed strategy reads `batch_size`, but the rest of Lightning rebuilds a sampler that has one."""
    caller = sys._getframe(2)
    names = [caller.f_globals.get("__name__"), *(cls.__name__ for cls in type(caller.f_locals.get("self")).__mro__)]
    return rows_in_batch(sampler) if "deepspeed" in str(names).lower() else None


def rows_in_batch(sampler: Any) -> int:
    """DeepSpeed wants one number, for its throughput figures. A token budget has none, and says 1."""
    layout, steps = (plan := cursor_of(sampler).plan).layout, plan.steps
    return steps.stages[-1][1] // layout.data_parallel_size if layout.whole_steps else layout.micro_batch_size


def shaped_as_saved(state: dict[str, Any]) -> dict[str, Any]:
    """`torch.distributed.checkpoint.load` reads only the keys that it is shown, so it is shown those that it saved."""
    caller, nested = sys._getframe(2), False
    while caller.f_code.co_name == "state_dict" and caller.f_back:  # An object that collects the whole job's state.
        caller, nested = caller.f_back, True
    if caller.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict_loader":
        return state
    try:
        from torch.distributed.checkpoint._traverse import set_element

        saved = caller.f_locals["storage_reader"].read_metadata().planner_data.values()
        paths = [path[1:] for path in saved if path[0] == caller.f_locals["key"]]
    except (ImportError, KeyError, AttributeError, OSError) as error:
        if nested:  # LoaderState comes this way too, and needs no keys.
            return state
        raise SamplerConfigError(
            f"The loader's keys in this checkpoint can't be listed ({error!r}).\nWrap the loader in "
            "megasamplers.integrations.checkpoint.LoaderState, both to save and to load."
        ) from None
    if nested:
        holders = {path[:-1] for path in paths if path[-1:] == ("consumed_samples",)}
        holders &= {path[:-2] for path in paths if path[-2:] == ("order", "kind")}
        if len(holders) != 1:  # Nothing says which of them is this loader.
            return state
        holder = holders.pop()
        paths = [path[len(holder) :] for path in paths if path[: len(holder)] == holder]
    shape: dict[str, Any] = {}
    for path in paths:
        set_element(shape, path, None)
    # The load overwrites every value, but an object that collects state may look at the count first.
    return shape | {key: state[key] for key in {"consumed_samples"} & {*shape}} or state


def counting_arrivals(cursor: Cursor, batches: Iterator[Any]) -> Iterator[Any]:
    """For `__iter__`. Under a plain DataLoader with workers, the count is kept at what that has delivered."""
    frame = caller_in("torch.utils.data.dataloader", "_reset", within=2)
    reader = frame and frame.f_locals["self"]
    ahead = (getattr(reader, "_prefetch_factor", 0) or 0) * getattr(reader, "_num_workers", 0)
    return _ReadAhead(cursor, batches, ahead) if ahead else batches


class _ReadAhead(Iterator[Any]):
    """torch asks for `ahead` batches at once, and then for one more as it delivers each, also past the end."""

    def __init__(self, cursor: Cursor, batches: Iterator[Any], ahead: int) -> None:
        self._cursor, self._batches, self._ahead = cursor, batches, ahead
        self._pass: Pass | None = None
        self._counts: deque[int] = deque(maxlen=ahead + 1)

    def __next__(self) -> Any:
        cursor = self._cursor
        try:
            return next(self._batches)
        finally:
            self._pass = self._pass or cursor.last_pass
            if self._pass and self._pass is cursor.last_pass:  # Or else it has been moved since.
                self._counts.append(cursor.count)
                cursor.received = self._counts[0] if len(self._counts) > self._ahead else self._pass.start


class StatefulPass(chain):
    """A sampler's iterator, with the state that torchdata's StatefulDataLoader looks for on one.

    Without it, a loader restored at the end of a pass would prefetch from the next pass and then throw that away. The
    base class forwards `next` at the speed of C.
    """

    close: Callable[[], None]
    _finished: Callable[[], bool]
    _cursor: Cursor
    _skipped: list[int]  # Shared with the generator, which must not refer to this object: it has to close promptly.

    @classmethod
    def over(cls, cursor: Cursor, begin: Callable[[], Generator[Any, None, None]]) -> StatefulPass:
        """The pass begins when its first batch is asked for, so that `iter()` alone changes nothing."""
        stops: list[int] = []
        skipped: list[int] = []

        def once() -> Generator[Iterator[Any], None, None]:
            with contextlib.closing(begin()) as batches:
                stops.append(cursor.next_pass().stop)
                yield islice(batches, skipped[0], None) if skipped else batches

        source = once()
        self: Any = cls.from_iterable(source)
        self.close, self._finished = source.close, lambda: stops == [cursor.count]
        self._cursor, self._skipped = cursor, skipped
        return self

    def state_dict(self) -> dict[str, int]:
        cursor = self._cursor
        since = cursor.plan.count_batches(cursor.step_start, cursor.count) if cursor.running else 0
        return {"finished": self._finished(), "since_step": since, "round": cursor.plan.layout.round}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if flag("finished", state["finished"]):
            self.close()
            self._finished = lambda: True
            return
        # With snapshot_every_n_steps, torchdata goes on to discard the batches that came after this state. It counts
        # them from where the sampler stood, and not from the start of that step.
        frame = caller_in("torchdata.stateful_dataloader.stateful_dataloader", "__init__")
        if frame and (frame.f_locals.get("next_iter_state") or {}).get("_steps_since_snapshot") and "round" in state:
            if state["round"] != self._cursor.plan.layout.round:
                raise StateMismatchError(
                    "The StatefulDataLoader was saved between two snapshots, and counts the batches since in another "
                    "size.\nResume with the earlier ranks and micro-batch size, and set snapshot_every_n_steps=1."
                )
            self._skipped[:] = [whole("since_step", state["since_step"])]
