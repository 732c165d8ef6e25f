#!/usr/bin/env python
"""Kills a training run at random moments, resumes it on a random layout each time, and checks what it loaded.

The seed fixes the layouts and the plan for each kill. Where in a step a kill lands is up to the machine.
Exit status: 0 if no sample was repeated or missed and the run agrees with an unbroken one, else 1.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, BinaryIO

import torch

from megasamplers.cli.rehearse.corpus import read_corpus
from megasamplers.cli.rehearse.job import Job
from megasamplers.cli.rehearse.launch import RunFailedError, loopback_interface, workspace
from megasamplers.cli.rehearse.rank import die_with, run_rank
from megasamplers.cli.rehearse.records import Step, count_steps, read_steps
from megasamplers.cli.rehearse.report import compare
from megasamplers.cli.rehearse.settings import Data

# Every layout's round divides 12, so no order drops a sample. An epoch is 10.5 steps, so steps straddle epochs.
SAMPLES, GLOBAL_BATCH, STEPS_IN_TWO_EPOCHS = 252, 24, 21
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

    def __str__(self) -> str:
        return f"ranks={self.ranks} micro_batch_size={self.micro_batch_size} num_workers={self.num_workers}"


class Run:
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
        with self._launch(job, layout, stall) as (folder, processes):
            if stall:
                self._wait(processes, (folder / "stalled").exists)
                return f"{share:.0%} into checkpoint write {stall[0]}"
            self._wait(processes, lambda: count_steps(folder, layout.ranks) >= steps)
            self.sleep(delay)
            return f"{delay * 1000:.0f} ms after {steps} steps"

    def finish(self, layout: Layout, steps: int) -> dict[str, torch.Tensor]:
        """Goes on to the end, and returns the weights."""
        with self._launch(replace(self.job, steps=steps), layout, None) as (_, processes):
            self._wait(processes, lambda: all(process.exitcode == 0 for process in processes))
        return torch.load(self.checkpoint, weights_only=True)["model"]

    @contextlib.contextmanager
    def _launch(
        self, job: Job, layout: Layout, stall: tuple[int, float] | None
    ) -> Iterator[tuple[Path, list[BaseProcess]]]:
        """The ranks are forked, so that a launch pays for no import. They get SIGKILL at the end of the block."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        sizes = {"micro_batch_size": layout.micro_batch_size, "num_workers": layout.num_workers}
        job = replace(job, sampler=job.sampler | sizes)
        lifeline, our_end = os.pipe()

        def main(rank: int) -> None:
            os.setsid()
            os.close(our_end)
            die_with(lifeline)
            with (folder / "output").open("a") as output:  # Ranks complain when a peer dies a moment before them.
                os.dup2(output.fileno(), sys.stderr.fileno())
            if stall:
                stall_in_write(*stall, marker=folder / "stalled")
            run_rank(job, folder, self.checkpoint, rank, layout.ranks)

        processes: list[BaseProcess] = []
        try:
            for rank in range(layout.ranks):
                process = multiprocessing.get_context("fork").Process(target=main, args=(rank,))
                process.start()
                processes.append(process)
            yield folder, processes
        except RunFailedError as error:
            raise RunFailedError(f"{error} with {layout}:\n{(folder / 'output').read_text()}") from None
        finally:
            os.close(our_end)
            os.close(lifeline)
            for process in processes:
                process.join()
                process.close()
        saved = torch.load(self.checkpoint, weights_only=True)["step"] if self.checkpoint.exists() else 0
        if saved and not self.first_layout:  # A run that dies before its first checkpoint begins anew.
            self.first_layout = layout
        self.steps += read_steps(folder, layout.ranks)[: saved - len(self.steps)]

    def _wait(self, processes: list[BaseProcess], condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if any(process.exitcode for process in processes):
                raise RunFailedError("A rank failed")
            if time.monotonic() > deadline:
                raise RunFailedError("The ranks hang")
            self.sleep(0.005)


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


def check(options: argparse.Namespace, folder: Path, sleep: Callable[[float], None]) -> bool:
    os.environ["GLOO_SOCKET_IFNAME"] = loopback_interface()
    tempfile.tempdir = str(folder)  # torch leaves a cache folder there.
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    torch.optim.AdamW([torch.zeros(1)]).step()  # For its imports, which take longer than a whole launch.

    _, corpus = read_corpus(Data(max_samples=SAMPLES, seq_length=32))
    sampler = {"name": options.sampler, "global_batch_size": GLOBAL_BATCH, "multiprocessing_context": "fork"}
    job = Job(corpus, sampler, steps=2**40, checkpoint_every=STEPS_IN_TWO_EPOCHS, bare_count=options.bare_count)
    rng, run = random.Random(options.seed), Run(job, folder / "interrupted", sleep)
    for kill in range(1, options.kills + 1):
        layout = Layout.draw(rng)
        moment = run.kill_once(layout, rng, in_write=kill % 3 == 0)
        print(f"kill {kill}: {layout}, {moment}; the checkpoint is of step {len(run.steps)}", flush=True)

    epochs = 2 * (len(run.steps) // STEPS_IN_TWO_EPOCHS + 1)
    steps = epochs // 2 * STEPS_IN_TWO_EPOCHS
    weights = run.finish(layout := Layout.draw(rng), steps)
    unbroken = Run(job, folder / "unbroken", sleep)
    expected_weights = unbroken.finish(run.first_layout or layout, steps)
    found = compare(unbroken.steps, run.steps, expected_weights, weights)
    # Against plain arithmetic too, in case both runs are wrong in the same way.
    uses, due = Counter(sample for step in run.steps for sample in step.samples), Counter([*range(SAMPLES)] * epochs)
    repeated, missed = (uses - due).total(), (due - uses).total()
    print(f"{options.kills} kills in {steps} steps, which are {epochs} epochs of {SAMPLES} samples")
    print(f"samples repeated   {repeated}\nsamples missed     {missed}")
    print(f"steps that differ  {len(found.differing_steps)}\nweight difference  {found.weight_difference:.1e}")
    return not repeated and not missed and found.within(TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="every third is in a checkpoint write (default: 50)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sampler", default="random", choices=("random", "vision", "shuffled"))
    parser.add_argument("--bare-count", action="store_true", help="resume from consumed_samples alone, to see it fail")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error(f"--kills={options.kills} is too small. It must be at least 1.")
    try:
        with workspace() as (folder, sleep):
            return 0 if check(options, folder, sleep) else 1
    except RunFailedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
