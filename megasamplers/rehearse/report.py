"""How an interrupted run differs from an unbroken one."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from megasamplers.rehearse.ledger import early_repeats
from megasamplers.rehearse.records import Row, Step

if TYPE_CHECKING:
    from megasamplers.rehearse.scenario import Leg, Scenario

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


def tokens_beyond(run: Sequence[Step], other: Sequence[Step]) -> int:
    """The tokens in rows that reached the model more often in `run`. A row with one other token is another row."""
    mine, theirs = (Counter(Row(*sample) for step in steps for sample in step.samples) for steps in (run, other))
    return sum(row.tokens * uses for row, uses in (mine - theirs).items())


@dataclass(frozen=True)
class Report:
    scenario: Scenario
    checkpoint_step: int
    unbroken: list[Step]
    interrupted: list[Step]
    differences: Differences

    @cached_property
    def corpus_counts(self) -> dict[str, int]:
        if not self.scenario.mix:
            return {}
        return {
            "tokens_repeated": tokens_beyond(self.interrupted, self.unbroken),
            "tokens_missed": tokens_beyond(self.unbroken, self.interrupted),
            "early_repeats": early_repeats(self.interrupted, self.scenario.mix),
        }

    @property
    def agree(self) -> bool:
        return self.differences.within(self.scenario.tolerance) and not any(self.corpus_counts.values())

    def as_json(self) -> str:
        scenario, found, job = self.scenario, self.differences, self.scenario.killed.job
        fields: dict[str, Any] = {
            "agree": self.agree,
            "samples_repeated": found.samples_repeated,
            "samples_missed": found.samples_missed,
            **self.corpus_counts,
            "steps_that_differ": len(found.differing_steps),
            "first_step_that_differs": min(found.differing_steps, default=None),
            "weight_difference": found.weight_difference,
            "tolerance": scenario.tolerance,
            "sampler": job.sampler["name"],
            **({"edit": scenario.mix.edit} if scenario.mix else {}),
            "data": scenario.data,
            "samples": scenario.samples,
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
        counts = self.corpus_counts or {key: getattr(found, key) for key in ("samples_repeated", "samples_missed")}
        rows = [
            *self._set_up(),
            ("unbroken", f"steps 1-{len(self.unbroken)} {_layout(scenario.unbroken)}"),
            ("killed", f"steps 1-{job.hold_after_step} {_layout(scenario.killed)}"),
            ("resumed", f"steps {self.checkpoint_step + 1}-{job.steps} {_layout(scenario.resumed)}, from {source}"),
            ("loss", f"from {self.unbroken[0].loss:.4f} to {ends}"),
            ("", ""),
            *((key.replace("_", " "), count) for key, count in counts.items()),
            ("steps that differ", f"{len(found.differing_steps)}{first}"),
            ("weight difference", f"{found.weight_difference:.1e} (tolerance {scenario.tolerance:g})"),
        ]
        return "\n".join([*(f"{label:<19}{value}".rstrip() for label, value in rows), "", self._verdict()])

    def _set_up(self) -> list[tuple[str, str]]:
        scenario, job, mix = self.scenario, self.scenario.killed.job, self.scenario.mix
        if not mix:
            return [
                ("data", f"{scenario.data}: {scenario.samples} samples of {job.corpus['seq_length']} bytes"),
                ("sampler", f"{job.sampler['name']}, for {_counted(scenario.epochs, 'epoch')}"),
            ]
        rows = "packed rows of up to" if "packing" in job.corpus else "rows of"
        tokens = sum(Row(*sample).tokens for step in self.unbroken for sample in step.samples)
        return [
            ("data", f"{scenario.data}: {scenario.samples:,} {rows} {job.corpus['seq_length']} tokens"),
            ("sampler", f"corpus, {job.sampler['layout'] or 'mixed'}, for {tokens:,} tokens"),
            *([("edit", f"{mix.edit}, after step {self.checkpoint_step}")] if mix.edit else []),
        ]

    def _verdict(self) -> str:
        killed, resumed = self.scenario.killed, self.scenario.resumed
        if self.agree:
            return "The runs agree."
        if self.differences.within(self.scenario.tolerance):
            return "The runs are the same, but a source repeated tokens before it had given all the others."
        if not self.differences.differing_steps:
            return "The runs differ: every step had the same samples, but the weights are not within the tolerance."
        if not resumed.job.bare_count or "micro_batch_size" not in killed.job.sampler:
            return "The runs differ."
        if self.scenario.mix:
            return "The runs differ. A count doesn't say how far each source had got. Save the loader's state."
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
