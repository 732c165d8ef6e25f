"""What a loader and its sampler must do to get along with Lightning, Accelerate and torchdata, which probe them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

from megasamplers._values import flag, shown
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.cursor import Cursor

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
