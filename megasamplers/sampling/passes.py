"""The iterator that a sampler hands out."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from megasamplers._values import flag


@dataclass(eq=False)
class Span:
    """The positions that a pass covers. They are settled when its first batch is asked for."""

    start: int = 0
    stop: int | None = None  # None before that, and for a pass that never ends.


class Pass(chain):
    """A generator with the state that torchdata's StatefulDataLoader looks for on an iterator.

    Without it, a loader restored at the end of a pass would prefetch from the next pass and then throw that away. The
    base class forwards `next` at the speed of C.
    """

    _batches: Generator[Any, None, None]
    _finished: Callable[[], bool]

    def __new__(cls, batches: Generator[Any, None, None], finished: Callable[[], bool]) -> Pass:
        self = super().__new__(cls, batches)
        self._batches, self._finished = batches, finished
        return self

    def close(self) -> None:
        self._batches.close()

    def state_dict(self) -> dict[str, bool]:
        return {"finished": self._finished()}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        if flag("finished", state["finished"]):
            self.close()
            self._finished = lambda: True
