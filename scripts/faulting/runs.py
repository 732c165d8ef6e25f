"""A training run that is launched and killed again and again."""

from __future__ import annotations

import contextlib
import io
import random
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from megasamplers.rehearse.job import Job
from megasamplers.rehearse.launch import Launch, RunFailedError
from megasamplers.rehearse.rank import run_rank
from megasamplers.rehearse.records import Step, count_steps, read_steps

# Every layout's round divides 12, so no order drops a sample.
LAYOUTS = [(ranks, size) for ranks in (1, 2, 3, 4) for size in (1, 2, 3, 4, 6) if 12 % (ranks * size) == 0]
TOLERANCE = 1e-9
PATIENCE = 300  # Seconds for any one launch.


@dataclass(frozen=True)
class Layout:
    ranks: int
    micro_batch_size: int
    num_workers: int

    @classmethod
    def draw(cls, rng: random.Random) -> Layout:
        return cls(*rng.choice(LAYOUTS), rng.randint(0, 2))

    @classmethod
    def draw_mostly_small(cls, rng: random.Random) -> Layout:
        """Most of a kill's cost is for starting processes. Any layout may come, but those with many do so less."""
        layouts = [cls(ranks, size, workers) for ranks, size in LAYOUTS for workers in (0, 1, 2)]
        return rng.choices(layouts, [one.micro_batch_size**2 / one.ranks**3 / 20**one.num_workers for one in layouts])[
            0
        ]

    def __str__(self) -> str:
        return f"ranks={self.ranks} micro_batch_size={self.micro_batch_size} num_workers={self.num_workers}"


class RestartedRun:
    """One training run, through all its launches."""

    def __init__(self, job: Job, folder: Path, sleep: Callable[[float], None]) -> None:
        folder.mkdir()
        self.job, self.folder, self.sleep, self.checkpoint = job, folder, sleep, folder / "checkpoint.pt"
        self.steps: list[Step] = []  # Those that the checkpoint holds.
        self.first_layout: Layout | None = None  # NVIDIA's shuffles depend on it.

    def kill_once(self, layout: Layout, rng: random.Random, in_write: bool) -> str:
        """Goes on until a random moment, and says what that was."""
        steps, delay, share = rng.randint(0, 7), rng.uniform(0, 0.05), rng.random()
        job = replace(self.job, checkpoint_every=rng.randint(1, 3))
        stall = (1 + steps % 3, share) if in_write else None
        with self._launch(job, layout, stall) as (folder, launch):
            if stall:
                self._wait(launch, (folder / "stalled").exists)
                return f"{share:.0%} into checkpoint write {stall[0]}"
            self._wait(launch, lambda: count_steps(folder, layout.ranks) >= steps)
            self.sleep(delay)
            return f"{delay * 1000:.0f} ms after {steps} steps"

    def finish(self, layout: Layout, steps: int) -> dict[str, torch.Tensor]:
        """Goes on to the end, and returns the weights."""
        with self._launch(replace(self.job, steps=steps), layout, None) as (_, launch):
            self._wait(launch, launch.finished)
        return torch.load(self.checkpoint, weights_only=True)["model"]

    @contextlib.contextmanager
    def _launch(self, job: Job, layout: Layout, stall: tuple[int, float] | None) -> Iterator[tuple[Path, Launch]]:
        """The ranks get SIGKILL at the end of the block."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        sizes = {"micro_batch_size": layout.micro_batch_size, "num_workers": layout.num_workers}
        job = replace(job, sampler=job.sampler | sizes)

        def main(rank: int) -> None:
            if stall:
                stall_in_write(*stall, marker=folder / "stalled")
            run_rank(job, folder, self.checkpoint, rank, layout.ranks)

        with Launch(main, layout.ranks, folder) as launch:
            try:
                yield folder, launch
            except RunFailedError as error:
                raise RunFailedError(f"{error} with {layout}:\n{launch.output()}") from None
        saved = torch.load(self.checkpoint, weights_only=True)["step"] if self.checkpoint.exists() else 0
        if saved and not self.first_layout:  # A run that dies before its first checkpoint begins anew.
            self.first_layout = layout
        self.steps += read_steps(folder, layout.ranks)[: saved - len(self.steps)]
        shutil.rmtree(folder, ignore_errors=True)

    def _wait(self, launch: Launch, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if launch.failure():
                raise RunFailedError("A rank failed")
            if time.monotonic() > deadline:
                raise RunFailedError("The ranks hang")
            self.sleep(0.015)


def stall_in_write(write: int, share: float, marker: Path) -> None:
    """Makes this process's checkpoint write of that number stop part-way. Chance alone would seldom hit one."""
    save, writes = torch.save, iter(range(1, write + 1))

    def stalling(state: Any, file: BinaryIO) -> None:
        if next(writes) < write:
            return save(state, file)
        save(state, whole := io.BytesIO())
        file.write(whole.getvalue()[: int(share * whole.tell())])
        file.flush()
        marker.touch()
        while True:
            signal.pause()

    torch.save = stalling
