"""torchdata's StatefulDataLoader, which looks for state on a sampler's iterator."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from megasamplers._adapters import frame_of
from megasamplers._values import flag, whole
from megasamplers.errors import StateMismatchError
from megasamplers.sampling.sampler import Sampler, control_of


class StatefulPass(Iterator[Any]):
    """Without it, a loader restored at the end of a pass would prefetch from the next pass and then throw that away."""

    def __init__(self, caller: FrameType, sampler: Sampler, batches: Generator[Any, None, None]) -> None:
        self._control, self.close = control_of(sampler, planned=False), batches.close
        self._batches: Iterator[Any] = batches
        self._finished = False

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._finished = (this := self._control.last_pass) is not None and self._control.count == this.stop
        return batch

    def state_dict(self) -> dict[str, int]:
        control = self._control
        since = control.plan.count_batches(control.step_start, control.count) if control.running else 0
        return {"finished": self._finished, "since_step": since, "round": control.plan.layout.round}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if flag("finished", state["finished"]):
            self.close()
            self._finished = True
            return
        # With snapshot_every_n_steps, torchdata goes on to discard the batches that came after this state. It counts
        # them from where the sampler stood, and not from the start of that step.
        frame = frame_of(sys._getframe(), "torchdata.stateful_dataloader.stateful_dataloader", "__init__")
        if frame and (frame.f_locals.get("next_iter_state") or {}).get("_steps_since_snapshot") and "round" in state:
            if state["round"] != self._control.plan.layout.round:
                raise StateMismatchError(
                    "The StatefulDataLoader was saved between two snapshots, and counts the batches since in another "
                    "size.\nResume with the earlier ranks and micro-batch size, and set snapshot_every_n_steps=1."
                )
            self._batches = islice(self._batches, whole("since_step", state["since_step"]), None)
