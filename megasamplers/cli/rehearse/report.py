"""How an interrupted run differs from an unbroken one."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from megasamplers.cli.rehearse.records import Step

if TYPE_CHECKING:
    from megasamplers.cli.rehearse.scenario import Leg, Scenario

Weights = Mapping[str, torch.Tensor]


class Differences(NamedTuple):
    samples_repeated: int  # Uses of a sample beyond those in the unbroken run.
    samples_missed: int  # Uses in the unbroken run that the other lacks.
    differing_steps: list[int]
    weight_difference: float  # The largest, in any one weight.

    def within(self, tolerance: float) -> bool:
        same_samples = not (self.samples_repeated or self.samples_missed or self.differing_steps)
        return same_samples and self.weight_difference <= tolerance  # Never true of NaN.


def compare(
    expected: Sequence[Step], actual: Sequence[Step], expected_weights: Weights, weights: Weights
) -> Differences:
    should, did = (Counter(sample for step in run for sample in step.samples) for run in (expected, actual))
    pairs = zip_longest(*([(step.number, step.samples) for step in run] for run in (expected, actual)))
    differing = [number for number, (one, other) in enumerate(pairs, 1) if one != other]
    gaps = torch.cat([(weights[name] - tensor).abs().flatten() for name, tensor in expected_weights.items()])
    return Differences((did - should).total(), (should - did).total(), differing, gaps.max().item())


@dataclass(frozen=True)
class Report:
    scenario: Scenario
    checkpoint_step: int
    unbroken: list[Step]
    interrupted: list[Step]
    differences: Differences

    @property
    def agree(self) -> bool:
        return self.differences.within(self.scenario.tolerance)

    def as_json(self) -> str:
        scenario, found, job = self.scenario, self.differences, self.scenario.killed.job
        fields: dict[str, Any] = {
            "agree": self.agree,
            "samples_repeated": found.samples_repeated,
            "samples_missed": found.samples_missed,
            "steps_that_differ": len(found.differing_steps),
            "first_step_that_differs": min(found.differing_steps, default=None),
            "weight_difference": found.weight_difference,
            "tolerance": scenario.tolerance,
            "sampler": job.sampler["name"],
            "data": scenario.data,
            "samples": job.corpus["samples"],
            "epochs": scenario.epochs,
            "steps": len(self.unbroken),
            "ranks": scenario.killed.ranks,
            "killed_after_step": job.hold_after_step,
            "checkpoint_step": self.checkpoint_step,
            "resume_ranks": scenario.resumed.ranks,
            "bare_count": scenario.resumed.job.bare_count,
            "first_loss": self.unbroken[0].loss,
            "final_loss": self.unbroken[-1].loss,
            "resumed_final_loss": self.interrupted[-1].loss,
        }
        # JSON has no NaN.
        return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()})

    def as_text(self) -> str:
        scenario, found, job = self.scenario, self.differences, self.scenario.killed.job
        source = "consumed_samples alone" if scenario.resumed.job.bare_count else "the loader's state"
        first = f" (the first is step {found.differing_steps[0]})" if found.differing_steps else ""
        ends = f"{self.unbroken[-1].loss:.4f} unbroken, and to {self.interrupted[-1].loss:.4f} resumed"
        rows = [
            ("data", f"{scenario.data}: {job.corpus['samples']} samples of {job.corpus['seq_length']} bytes"),
            ("sampler", f"{job.sampler['name']}, for {_counted(scenario.epochs, 'epoch')}"),
            ("unbroken", f"steps 1-{len(self.unbroken)} {_layout(scenario.unbroken)}"),
            ("killed", f"steps 1-{job.hold_after_step} {_layout(scenario.killed)}"),
            ("resumed", f"steps {self.checkpoint_step + 1}-{job.steps} {_layout(scenario.resumed)}, from {source}"),
            ("loss", f"from {self.unbroken[0].loss:.4f} to {ends}"),
            ("", ""),
            ("samples repeated", found.samples_repeated),
            ("samples missed", found.samples_missed),
            ("steps that differ", f"{len(found.differing_steps)}{first}"),
            ("weight difference", f"{found.weight_difference:.1e} (tolerance {scenario.tolerance:g})"),
        ]
        return "\n".join([*(f"{label:<19}{value}".rstrip() for label, value in rows), "", self._verdict()])

    def _verdict(self) -> str:
        killed, resumed = self.scenario.killed, self.scenario.resumed
        if self.agree:
            return "The runs agree."
        if not self.differences.differing_steps:
            return "The runs differ: every step had the same samples, but the weights are not within the tolerance."
        if not resumed.job.bare_count or "micro_batch_size" not in killed.job.sampler:
            return "The runs differ."
        return (
            "The runs differ. A count doesn't say which layout the order is for. Save the loader's state, or add\n"
            f"sampler.original_data_parallel_size={killed.ranks} "
            f"sampler.original_micro_batch_size={killed.job.sampler['micro_batch_size']}"
        )


def _layout(leg: Leg) -> str:
    size = leg.job.sampler.get("micro_batch_size")
    return f"on {_counted(leg.ranks, 'rank')}" + (f" with micro-batches of {size}" if size else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
