"""What each rank runs: the trainer, with its steps recorded."""

from __future__ import annotations

import functools
import os
import signal
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.records import Step, append_step
from megasamplers.rehearse.sources import open_dataset
from megasamplers.rehearse.trainer import train


def run_rank(job: Job, folder: Path, checkpoint: Path, rank: int, ranks: int) -> None:
    """Joins the other ranks, trains, and records each step in `folder`."""
    os.chdir(job.directory)
    parts = [(part, open_dataset(part.corpus)) for part in (job.before, job) if part]

    def record(dataset: Any, batch: GlobalBatch, loss: float) -> None:
        samples = [
            row
            for micro_batch, padding in zip(batch, batch.is_padding, strict=True)
            for row, is_padding in zip(dataset.rows_in(micro_batch), padding, strict=True)
            if not is_padding
        ]
        append_step(folder, rank, Step(batch.step, samples, loss))
        dist.barrier()  # Or a checkpoint could hold a step that some rank has yet to record.
        while batch.step == job.hold_after_step:
            signal.pause()

    # A worker's tensor (the padding mark) would cross through a socket in TMPDIR, whose path may be too long for one.
    ForkingPickler.register(torch.Tensor, lambda tensor: (torch.from_numpy, (tensor.numpy(),)))
    # The usual TCP store would listen on every interface.
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    for part, data in parts:
        train(part, data, checkpoint, functools.partial(record, data))
        dist.barrier()
    dist.destroy_process_group()
