"""What a checkpoint says about the data, and what the job's skips come to after it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from megasamplers.config.megatron import Job, cuts, read_record
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.megatron_data.calculator import global_calculator
from megasamplers.orders.base import as_skipping
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.state import read_plan
from megasamplers.sampling.steps import Steps


@dataclass(frozen=True)
class Saved:
    """Our record, or else only the job that stock Megatron ran."""

    record: Any = None
    job: Job | None = None
    has_ranks: bool = True  # Whether the job's data-parallel size is known, and not a guess.

    def steps(self) -> Steps | None:
        if self.record is None:
            return self.job.past_steps()[0] if self.job and self.job["consumed_train_samples"] else None
        return plan.steps if (plan := self._plan()) else None

    def skipped(self, samples: int) -> int:
        """How much further into its data a run of that length got because of the skips that it had then."""
        return as_skipping(plan.order).reached(samples) - samples if (plan := self._plan()) else 0

    def _plan(self) -> Plan | None:
        with contextlib.suppress(StateMismatchError):  # The load will report it.
            return None if self.record is None else read_plan(read_record(self.record).state)
        return None


def live_sizes(job: Job) -> BatchSchedule:
    return job.sizes(ramps=hasattr(global_calculator(), "start_global_batch_size"))


def reads_in_order(job: Job, settings: dict[str, Any]) -> bool:
    return settings.get("name", job["dataloader_type"]) in ("single", "sequential")


def skipped_samples(job: Job, settings: dict[str, Any], saved: Saved) -> int:
    """How much further into its data the whole run gets because of its skips."""
    if not {"skip_steps", "skip_samples"} & settings.keys():
        return 0
    if job["phase_transition_iterations"]:
        raise SamplerConfigError(
            "Each phase counts its samples from 0, so a skip would hit all of them.\nUse Megatron's "
            "--iterations-to-skip, or name=corpus, which counts through all phases."
        )
    past = saved.steps() if job.position else None
    steps = (past or Steps()).continued(job.position if past else 0, live_sizes(job).thresholds)
    return as_skipping(cuts(settings, steps)).reached(job.samples) - job.samples
