"""Ranks that only load and save. A rehearsal's `Launch`, with its model and process group, costs several times more."""

from __future__ import annotations

import contextlib
import json
import logging
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from faulting.runs import PATIENCE, Layout
from megasamplers import build_dataloader
from megasamplers.rehearse.launch import RunFailedError

Rows = list[list[int]]  # The tokens of one step, in order. A micro-batch of packed rows is one long row.


@dataclass(frozen=True)
class Kill:
    steps: int  # It comes this many steps into the launch,
    delay: float  # and so many seconds later,
    written: float | None = None  # or as soon as this share of the next checkpoint is written.

    @classmethod
    def draw(cls, rng: random.Random, in_write: bool) -> Kill:
        if in_write:
            return cls(rng.randint(1, 6), PATIENCE, rng.random())
        steps = rng.randint(0, 5)
        return cls(steps, rng.uniform(0, 0.004 if steps else 0.05))


@dataclass(frozen=True)
class Loaders:
    config: dict[str, Any]
    layout: Layout
    checkpoint: Path
    checkpoint_every: int
    bare_count: bool

    def run_until(self, kill: Kill, sleep: Callable[[float], None]) -> list[Rows]:
        """The steps that every rank loaded. As at an all-reduce, none goes on or saves until all have the step."""
        steps: list[Rows] = []
        with self._started(kill) as pipes:
            deadline, shares = time.monotonic() + (PATIENCE if kill.steps else kill.delay), {}
            while (left := deadline - time.monotonic()) > 0:
                sleep(0)
                for pipe in wait(pipes, min(left, 0.1)):
                    if (share := pipe.recv()) is None:
                        return steps
                    shares[pipe] = share
                if len(shares) == len(pipes):
                    rounds = zip(*map(shares.pop, pipes), strict=True)
                    steps.append([row for one in rounds for micro_batch in one for row in micro_batch])
                    for pipe in pipes:
                        pipe.send(None)
                    if len(steps) == kill.steps:
                        deadline = time.monotonic() + kill.delay
        if len(steps) < kill.steps or kill.written is not None:
            raise RunFailedError("The ranks hang")
        return steps

    @contextlib.contextmanager
    def _started(self, kill: Kill) -> Iterator[list[Connection]]:
        """At the end of the block the ranks and their workers get SIGKILL."""
        context, ranks, pipes = multiprocessing.get_context("fork"), [], []
        try:
            for rank in range(self.layout.ranks):
                ours, theirs = context.Pipe()
                pipes.append(ours)
                with theirs:
                    (process := context.Process(target=self._rank, args=(rank, theirs, pipes, kill))).start()
                ranks.append(process)
                os.setpgid(process.pid, process.pid)
            yield pipes
        except (EOFError, ConnectionError):
            wait([process.sentinel for process in ranks], 10)  # For its traceback.
            raise RunFailedError("A rank failed") from None
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError):  # It has failed.
                    os.killpg(process.pid, signal.SIGKILL)
            for process in ranks:
                wait([process.sentinel])  # Its workers hold this pipe open too.
                process.join()

    def _rank(self, rank: int, pipe: Connection, parents_ends: list[Connection], kill: Kill) -> None:
        os.setpgid(0, 0)  # Here too, so that no worker is started before it.
        for end in parents_ends:  # Then a rank ends if its parent dies.
            end.close()
        logging.disable(logging.WARNING)
        # A worker's tensor would cross through a socket in TMPDIR, whose path may be too long for one.
        ForkingPickler.register(torch.Tensor, lambda tensor: (torch.from_numpy, (tensor.numpy(),)))
        for number, (step, loader) in enumerate(self.steps_of(rank), 1):
            pipe.send([micro_batch["tokens"].tolist() for micro_batch in step])
            pipe.recv()
            if rank == 0 and number % self.checkpoint_every == 0:
                text = json.dumps({"step": step.step, "loader": loader.state_dict()})
                partial = self.checkpoint.with_suffix(".partial")
                if kill.written is not None and number >= kill.steps:  # Chance alone would seldom hit a write.
                    partial.write_text(text[: int(kill.written * len(text))])
                    pipe.send(None)
                    pipe.recv()
                partial.write_text(text)
                partial.replace(self.checkpoint)

    def steps_of(self, rank: int) -> Iterator[tuple[Any, Any]]:
        keys = {"data_parallel_rank": rank, "data_parallel_size": self.layout.ranks, "multiprocessing_context": "fork"}
        keys |= {"micro_batch_size": self.layout.micro_batch_size, "num_workers": self.layout.num_workers}
        state = self.saved()["loader"]
        if state and self.bare_count:
            keys, state = keys | {"consumed_samples": state["consumed_samples"], "unedited": True}, None
        loader = build_dataloader(None, self.config, **keys)
        if state:
            loader.load_state_dict(state)
        return ((step, loader) for step in loader.global_batches())

    def saved(self) -> dict[str, Any]:
        return json.loads(self.checkpoint.read_text()) if self.checkpoint.exists() else {"step": 0, "loader": None}
