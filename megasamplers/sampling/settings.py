"""All that a sampler is told, as one frozen value."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megasamplers._values import MAX_GLOBAL_BATCH, optional_whole
from megasamplers.orders import Order
from megasamplers.sampling.costs import Costs
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan, Start
from megasamplers.sampling.schedule import BatchSchedule, as_schedule, checked_size
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import Steps

ORIGINALS = ("original_data_parallel_size", "original_micro_batch_size", "original_global_batch_size")


class Original(NamedTuple):
    """The sizes that a run began with, as far as they were given, for a resume from a bare count."""

    data_parallel_size: int | None = None
    micro_batch_size: int | None = None
    step_size: BatchSchedule | int | None = None

    @classmethod
    def checked(cls, ranks: Any, micro_batch_size: Any, step_size: Any) -> Original:
        return cls(
            optional_whole(ORIGINALS[0], ranks, 1, MAX_GLOBAL_BATCH),
            optional_whole(ORIGINALS[1], micro_batch_size, 1, MAX_GLOBAL_BATCH),
            checked_size(ORIGINALS[2], step_size),
        )


@dataclass(frozen=True)
class Situation:
    """What is known when a plan needs its order."""

    settings: Settings
    layout: Layout
    steps: Steps
    count: int
    past: Plan | None


class Ordering:
    """How a sampler's order comes about. A subclass is a frozen dataclass, and its methods change nothing."""

    @property
    def total_samples(self) -> int:
        raise NotImplementedError

    def adjusted(self, settings: Settings, ranks: int, count: int, past: Plan | None) -> Settings:
        """The settings to plan by."""
        return settings

    def order(self, at: Situation) -> Order:
        """Without skips."""
        raise NotImplementedError

    def finished(self, plan: Plan, at: Situation) -> Plan:
        """The plan, with whatever this kind of order has to add to it."""
        return plan

    def resized(self, total_samples: int) -> Ordering:
        return self


@dataclass(frozen=True)
class Given(Ordering):
    """The usual case: an order that depends on nothing else."""

    given: Order

    @property
    def total_samples(self) -> int:
        return self.given.total_samples

    def order(self, at: Situation) -> Order:
        return self.given

    def resized(self, total_samples: int) -> Given:
        arguments = {name: getattr(self.given, name) for name in self.given.arguments}
        if "total_samples" not in arguments:
            return self
        return replace(self, given=type(self.given)(**arguments | {"total_samples": total_samples}))


@dataclass(frozen=True)
class Settings:
    ordering: Ordering
    micro_batch_size: int | None = None  # None for a token budget, whose order has its own batches.
    step_size: BatchSchedule | int | None = None  # In samples, or in a token budget's batches. None is one round.
    data_parallel_rank: int | None = None  # With None it is looked up, as is the next.
    data_parallel_size: int | None = None
    layout: str = "contiguous"
    whole_steps: bool = False  # Whether a batch is the rank's share of a step.
    epoch_end: str = "full"
    passes_start: Start = Start.LAST_STEP
    endless: bool = False
    original: Original = field(default_factory=Original)
    skips: Skips = field(default_factory=Skips)
    costs: Costs | None = None
    hidden_size: int = 4096  # For costs that come from the dataset.

    def schedule(self, layout: Layout) -> BatchSchedule:
        return as_schedule(self.step_size or layout.round)

    def original_layout(self, layout: Layout) -> Layout:
        return layout._replace(
            micro_batch_size=self.original.micro_batch_size or layout.micro_batch_size,
            data_parallel_size=self.original.data_parallel_size or layout.data_parallel_size,
        )

    def original_schedule(self, layout: Layout) -> BatchSchedule:
        """The sizes of the steps before a bare count. Beside a ramp-up, one number stands for the size at its end."""
        schedule, size = self.schedule(self.original_layout(layout)), self.original.step_size
        return schedule if size is None or size == schedule.thresholds[-1][1] else as_schedule(size)
