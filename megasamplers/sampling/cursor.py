"""Where a run stands in its plan."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from megasamplers._values import MAX_SAMPLES
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.plan import Pass, Plan, Start
from megasamplers.sampling.protocols import Identity
from megasamplers.sampling.state import write_state

T = TypeVar("T")
Counted = TypeVar("Counted", bound=tuple[Any, ...])  # It begins with consumed_samples after it.


@dataclass(eq=False)
class Cursor:
    """A plan and a count. Only `move` and `walk` change the count."""

    start: Start
    endless: bool = False
    plan: Plan = None  # type: ignore[assignment]  # Until the ranks are known.
    count: int = 0  # After the last batch that was handed out.
    received: int | None = None  # After the last that has arrived, where something reads the sampler ahead.
    given: int | None = 0  # The count at the last move, until a trainer's adapter has taken note of it.
    last_pass: Pass | None = None  # Since the last move.
    running: Pass | None = None
    handed_out: bool = False
    vouched_for: int = 0  # The furthest that a pass had got at the last move, or any count once state was loaded.
    amended: list[int] = field(
        default_factory=list
    )  # The positions from which the plan has changed since the last move.
    dataset_version: Any = None  # Changes when loaded state gives the dataset other rows, which workers don't have.
    data: Identity | None = None  # Once a loader has said which dataset it is.

    @property
    def from_zero(self) -> bool:
        return self.start is Start.ZERO

    @property
    def consumed_samples(self) -> int:
        return self.count if self.received is None else self.received

    @property
    def past(self) -> Plan | None:
        """The plan, if it holds history that the settings and a count would not give again."""
        return self.plan if self.plan.has_past else None

    @property
    def step_start(self) -> int:
        """The end of the last complete step, which is where a restart goes on."""
        return 0 if self.from_zero else self.plan.steps.floor(self.consumed_samples)

    def move(self, count: int, plan: Plan | None = None) -> None:
        """Goes to `count`, and ends any pass."""
        self.vouched_for = max(self.vouched_for, self.count if self.last_pass else 0)
        self.count, self.plan, self.running, self.last_pass = count, plan or self.plan, None, None
        self.amended, self.given, self.received = [], count, None

    def amend(self, plan: Plan, position: int) -> None:
        """Changes what comes from `position` on, and lets a running pass go on."""
        self.plan = plan
        self.amended.append(position)

    def following(self, this: Pass, source: Callable[[Plan, Pass], Iterator[Counted]]) -> Iterator[Counted]:
        """The batches of `source`, each from the plan in force when it is asked for."""
        count, plan = this.start, None
        while plan is not self.plan:
            plan = self.plan
            for batch in source(plan, Pass(plan.steps.floor(count), this.stop)):
                if batch[0] > count:
                    count = batch[0]
                    yield batch
                    if plan is not self.plan:
                        break

    def end_pass(self) -> None:
        self.running = None

    def next_pass(self) -> Pass:
        if self.plan.refusal:
            raise SamplerConfigError(self.plan.refusal)
        start, last = self.step_start, self.last_pass
        if self.start is Start.UNFINISHED_PASS and last and last.stop != self.consumed_samples:
            start = last.start
        if start == 0:  # Early sizes wait until now: loaded state might have put them in the past.
            self.plan.layout.check_steps(self.plan.steps, 0)
        return Pass(start, MAX_SAMPLES if self.endless else self.plan.pass_stop(start))

    def walk(self, begin: Callable[[], tuple[Pass, Iterator[tuple[int, T]]]]) -> Generator[T, None, None]:
        """Hands on the batches of a pass, and counts each as it does, so what a loader has prefetched never counts.

        The pass begins when its first batch is asked for, so `iter()` alone changes nothing.
        """
        this, batches = begin()
        if self.plan.needs_state and not self.last_pass and this.start > self.vouched_for:
            raise SamplerConfigError(f"consumed_samples={this.start} {self.plan.needs_state}")
        self.count, self.running, self.last_pass, self.handed_out = this.start, this, this, True
        self.received = None
        if self.plan.warnings:
            batches = self._with_warnings(batches)
        try:
            for self.count, batch in batches:
                yield batch
                if self.running is not this:
                    return
        finally:
            if self.running is this:
                self.end_pass()

    def _with_warnings(self, batches: Iterator[tuple[int, T]]) -> Iterator[tuple[int, T]]:
        for count, batch in batches:
            due = self.plan.warnings
            for _, message in due[bisect_left(due, (self.count,)) : bisect_left(due, (count,))]:
                warnings.warn(message, stacklevel=1)
            yield count, batch

    @property
    def plan_to_save(self) -> Plan:
        return replace(self.plan, data=self.data.fingerprint) if self.data else self.plan

    def state(self, position: int | None = None, reached: int = 0) -> dict[str, Any]:
        """The state at `position`, or else after the last complete step."""
        return write_state(self.plan_to_save, self.step_start if position is None else position, reached)

    def check_data(self, past: Plan | None, count: int) -> Plan | None:
        """Raises, or returns the plan to go on from: `past`, unless the dataset has fitted that to itself."""
        if self.data and past and past.data is not None:
            return self.data.check(past.data, past, count) or past
        return past
