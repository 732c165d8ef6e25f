"""The engine's two seams: what it asks of a dataset's identity, and what an adapter may do to a sampler."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from megasamplers.sampling.plan import Pass, Plan, Start


class Identity(Protocol):
    """What a dataset is, and the rule for which saved data a run can go on from over it."""

    fingerprint: Any  # JSON types, which state holds. With None there is nothing to hold.

    def check(self, saved: Any, past: Plan, count: int) -> Plan | None:
        """Raises unless a run that has followed `past` up to `count`, over the data `saved`, can go on here.

        It may return `past` fitted to today's data.
        """

    def as_saved(self, saved: Any) -> contextlib.AbstractContextManager[int | None]:
        """Gives the dataset the rows that an earlier release gave it, and their number. An error inside undoes that."""
        return contextlib.nullcontext()


class Control(Protocol):
    """A sampler as a trainer's adapter sees it, through `control_of`. To load state or to seek, use the sampler."""

    plan: Plan
    start: Start  # Where a pass begins.
    endless: bool
    data: Identity | None
    count: int  # After the last batch that was handed out.
    given: int | None  # The count at the last move. An adapter that has taken note of it sets it to None.
    running: Pass | None
    last_pass: Pass | None  # Since the last move.

    @property
    def from_zero(self) -> bool:
        """Whether it is an evaluation's, with no position to resume."""

    @property
    def consumed_samples(self) -> int: ...

    @property
    def step_start(self) -> int:
        """The end of the last complete step."""

    @property
    def plan_to_save(self) -> Plan: ...

    def next_pass(self) -> Pass: ...

    def state(self, position: int | None = None, reached: int = 0) -> dict[str, Any]:
        """The state at a position that the trainer has reached, which may be behind the sampler."""

    def move(self, count: int) -> None:
        """Goes there in the same plan, and ends any pass."""
