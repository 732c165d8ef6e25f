"""What torchrun starts for each rank: the trainer, with its steps recorded."""

from __future__ import annotations

import gc
import os
import signal
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megasamplers.rehearse.job import Job
from megasamplers.rehearse.records import Step, append_step

if TYPE_CHECKING:
    from megasamplers.loading.global_batch import GlobalBatch


def die_with(lifeline: int) -> None:
    """Has this process's group, and so its loader's workers, sent SIGKILL when the pipe `lifeline` closes.

    torchrun gives each rank a session of its own, which no signal to torchrun's group reaches. A pipe needs no process
    ids, and closes however its owner ends. The watcher is a process, because it has to outlive a rank that crashes.
    """
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.read(lifeline, 1)
        finally:
            os.killpg(0, signal.SIGKILL)


def run_rank(job: Job, folder: Path, checkpoint: Path, rank: int, ranks: int, dataset: Any = None) -> None:
    """Joins the other ranks, trains, and records each step in `folder`. `dataset` stands in for the job's own."""
    import torch
    import torch.distributed as dist

    from megasamplers.rehearse.sources import open_dataset
    from megasamplers.rehearse.trainer import train

    os.chdir(job.directory)
    dataset = open_dataset(job.corpus) if dataset is None else dataset

    def record(batch: GlobalBatch, loss: float) -> None:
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
    train(job, dataset, checkpoint, record)
    dist.barrier()
    dist.destroy_process_group()


def main(folder: Path, checkpoint: Path) -> None:
    die_with(sys.stdin.fileno())
    gc.disable()  # Imports are most of a rank's time here, and collecting during them finds nothing.
    import torch._dynamo  # noqa: F401  The optimizer and DDP would import it.

    gc.freeze()
    gc.enable()
    run_rank(Job.read(folder / "job.json"), folder, checkpoint, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
