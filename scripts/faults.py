#!/usr/bin/env python
"""Kills a training run at random moments, resumes it on a random layout each time, and checks what it loaded.

With --sampler=corpus there is no model, and restarts also edit shards, lengths and weights, and skip steps.
The seed fixes the layouts and the plan for each kill. Where in a step a kill lands is up to the machine.
Exit status: 0 if nothing was repeated or missed, else 1.
"""

from __future__ import annotations

import argparse
import multiprocessing.queues
import multiprocessing.synchronize  # noqa: F401  With the one above, what a rank would import to start a worker.
import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from faulting.corpus import check_corpus
from faulting.runs import TOLERANCE, Layout, RestartedRun

from megasamplers import build_dataloader
from megasamplers.rehearse.corpus import read_corpus
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.launch import RunFailedError, workspace
from megasamplers.rehearse.report import compare
from megasamplers.rehearse.settings import Data
from megasamplers.rehearse.trainer import save_atomically

SAMPLES, GLOBAL_BATCH, STEPS_IN_TWO_EPOCHS = 252, 24, 21  # An epoch is 10.5 steps, so steps straddle epochs.


def prepare_to_fork(folder: Path) -> None:
    """All this is for its imports, which take longer than a whole launch."""
    loader = build_dataloader(range(2), {"name": "shuffled", "micro_batch_size": 1})
    list(loader.global_batches(steps=1))
    save_atomically(loader.state_dict(), folder / "trial.pt")
    loader.load_state_dict(torch.load(folder / "trial.pt", weights_only=True))


def check_samples(options: argparse.Namespace, folder: Path, sleep: Callable[[float], None]) -> bool:
    _, corpus = read_corpus(Data(max_samples=SAMPLES, seq_length=32))
    sampler = {"name": options.sampler, "global_batch_size": GLOBAL_BATCH, "multiprocessing_context": "fork"}
    job = Job(corpus, sampler, steps=2**40, checkpoint_every=STEPS_IN_TWO_EPOCHS, bare_count=options.bare_count)
    rng, run = random.Random(options.seed), RestartedRun(job, folder / "interrupted", sleep)
    for kill in range(1, options.kills + 1):
        layout = Layout.draw(rng)
        moment = run.kill_once(layout, rng, in_write=kill % 3 == 0)
        print(f"kill {kill}: {layout}, {moment}; the checkpoint is of step {len(run.steps)}", flush=True)

    epochs = 2 * (len(run.steps) // STEPS_IN_TWO_EPOCHS + 1)
    steps = epochs // 2 * STEPS_IN_TWO_EPOCHS
    weights = run.finish(layout := Layout.draw(rng), steps)
    unbroken = RestartedRun(job, folder / "unbroken", sleep)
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
    parser.add_argument("--sampler", default="random", choices=("random", "vision", "shuffled", "corpus"))
    parser.add_argument("--bare-count", action="store_true", help="resume from consumed_samples alone, to see it fail")
    parser.add_argument("--jobs", type=int, default=2, help="runs of a corpus at once (default: 2)")
    options = parser.parse_args()
    if min(options.kills, options.jobs) < 1:
        parser.error("--kills and --jobs must be at least 1.")
    try:
        with workspace() as (folder, sleep):
            prepare_to_fork(folder)
            check = check_corpus if options.sampler == "corpus" else check_samples
            return 0 if check(options, folder, sleep) else 1
    except RunFailedError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
