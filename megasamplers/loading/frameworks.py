"""What a loader and its sampler must do to get along with the frameworks that probe them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

from megasamplers._values import flag, shown
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.cursor import Cursor
from megasamplers.sampling.sampler import cursor_of

# Lightning passes these, at values that mean nothing, when it copies a loader.
_NEUTRAL = {"batch_size": [1], "shuffle": [None, False], "sampler": [None], "drop_last": [False], "in_order": [True]}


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


def answer_probe(loader: Any, name: str) -> None:
    """For an attribute that a loader lacks. Accelerate asks for this one before it wraps a loader."""
    if name == "_is_accelerate_prepared" and loader.batch_sampler.data_parallel_size > 1:
        raise SamplerConfigError(
            "accelerator.prepare would split this loader's batches among the ranks a second time.\n"
            "Use megasamplers.integrations.accelerate.prepare(accelerator, loader)."
        )


# The next three answer one caller in particular, which has no other way of making itself known. Each is called from
# the method that the framework has called, so the framework's frame is two up.


def warn_plain_trainer() -> None:
    """Hugging Face's Trainer asks for a loader's length first of all. With the mixin, it never sees the loader."""
    if sys._getframe(2).f_globals.get("__name__") == "transformers.trainer_utils":
        warnings.warn(
            "A plain Trainer ends early with this loader, resumes at the wrong samples, and evaluates on padding. It "
            "needs the mixin: class MyTrainer(SamplerTrainerMixin, Trainer), from "
            "megasamplers.integrations.transformers.",
            stacklevel=3,
        )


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


class StatefulPass(chain):
    """A sampler's iterator, with the state that torchdata's StatefulDataLoader looks for on one.

    Without it, a loader restored at the end of a pass would prefetch from the next pass and then throw that away. The
    base class forwards `next` at the speed of C.
    """

    close: Callable[[], None]
    _finished: Callable[[], bool]

    @classmethod
    def over(cls, cursor: Cursor, begin: Callable[[], Generator[Any, None, None]]) -> StatefulPass:
        """The pass begins when its first batch is asked for, so that `iter()` alone changes nothing."""
        stops: list[int] = []

        def once() -> Generator[Iterator[Any], None, None]:
            with contextlib.closing(begin()) as batches:
                stops.append(cursor.next_pass().stop)
                yield batches

        source = once()
        self: Any = cls.from_iterable(source)
        self.close, self._finished = source.close, lambda: stops == [cursor.count]
        return self

    def state_dict(self) -> dict[str, bool]:
        return {"finished": self._finished()}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        if flag("finished", state["finished"]):
            self.close()
            self._finished = lambda: True
