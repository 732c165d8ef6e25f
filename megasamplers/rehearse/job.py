"""What one launch of the trainer is to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    corpus: dict[str, Any]  # What `open_dataset` takes.
    sampler: dict[str, Any]  # The config for build_dataloader.
    steps: int  # In the whole run, with those before a resume.
    checkpoint_every: int
    bare_count: bool = False  # Whether to resume from consumed_samples alone.
    hold_after_step: int | None = None  # Where to wait for the kill, so that a fast run can't outrun it.
    directory: str = "."  # Where the corpus's relative paths begin.
    before: Job | None = None  # What the same processes train first. Its last checkpoint is where this job begins.
