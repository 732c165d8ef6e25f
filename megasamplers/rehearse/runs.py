"""Carries a scenario out, and shows how far it is."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from megasamplers.rehearse.launch import Launch, RunFailedError
from megasamplers.rehearse.rank import run_rank
from megasamplers.rehearse.records import count_steps, read_steps
from megasamplers.rehearse.report import Report, compare
from megasamplers.rehearse.scenario import Leg, Scenario


def rehearse(scenario: Scenario, folder: Path, sleep: Callable[[float], None]) -> Report:
    """`folder` and `sleep` are a workspace's."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Without a thread that refreshes it, which might hold a lock at a fork.
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with progress, contextlib.ExitStack() as stack:

        def start(leg: Leg, checkpoint: Path, done: int = 0) -> _Watched:
            console.print(f"{leg.name} run: starting at step {done + 1} of {leg.job.steps}, ranks={leg.ranks}")
            records = folder / leg.name
            launch = Launch(lambda rank: run_rank(leg.job, records, checkpoint, rank, leg.ranks), leg.ranks, records)
            return _Watched(leg, records, stack.enter_context(launch), done, progress, scenario.timeout)

        unbroken = start(scenario.unbroken, folder / "unbroken.pt")
        killed = start(scenario.killed, folder / "interrupted.pt")
        _wait(lambda: killed.steps == scenario.killed.job.hold_after_step, [unbroken, killed], sleep)
        killed.launch.kill()
        saved_step = torch.load(folder / "interrupted.pt", weights_only=True)["step"]
        console.print(f"killed run: SIGKILL after step {killed.steps}; its last checkpoint is of step {saved_step}")
        resumed = start(scenario.resumed, folder / "interrupted.pt", saved_step)
        _wait(lambda: unbroken.finished and resumed.finished, [unbroken, resumed], sleep)

        expected, before, after = (read_steps(run.folder, run.leg.ranks) for run in (unbroken, killed, resumed))
        weights = (torch.load(folder / name, weights_only=True)["model"] for name in ("unbroken.pt", "interrupted.pt"))
        # Steps after the checkpoint died with the process, so they aren't part of the run.
        actual = before[:saved_step] + after
        return Report(scenario, saved_step, expected, actual, compare(expected, actual, *weights))


class _Watched:
    def __init__(self, leg: Leg, folder: Path, launch: Launch, done: int, progress: Progress, timeout: float) -> None:
        self.leg, self.folder, self.launch, self.steps, self.finished = leg, folder, launch, done, False
        self._done, self._progress, self._timeout, self._last_news = done, progress, timeout, time.monotonic()
        self._task = progress.add_task(leg.name, total=leg.job.steps, completed=done)

    def update(self) -> None:
        """Reads how far the ranks are, and raises if they have failed or hang."""
        ended, failure = self.launch.finished(), self.launch.failure()
        steps = self._done + count_steps(self.folder, self.leg.ranks)
        if steps != self.steps:
            self.steps, self._last_news = steps, time.monotonic()
            self._progress.update(self._task, completed=steps)
        self._progress.refresh()
        self.finished = ended and steps == self.leg.job.steps
        if failure or (ended and not self.finished):
            self._fail(f"failed after step {steps}: {failure or 'its ranks ended early'}")
        if not ended and time.monotonic() - self._last_news > self._timeout:
            self._fail(f"took no step for timeout={self._timeout:g} seconds. On a slow machine, raise timeout")

    def _fail(self, reason: str) -> None:
        self.launch.kill()
        output = self.launch.output()
        raise RunFailedError(f"The {self.leg.name} run {reason}." + (f" It printed:\n{output}" if output else ""))


def _wait(condition: Callable[[], bool], runs: list[_Watched], sleep: Callable[[float], None]) -> None:
    while not condition():
        sleep(0.1)
        for run in runs:
            run.update()
