"""A plain PyTorch training loop that resumes exactly, on any number of ranks. It is meant to be copied."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from megasamplers import build_dataloader, check_ranks_agree
from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.model import ByteModel


def train(job: Job, dataset: Any, checkpoint: Path, on_step: Callable[[GlobalBatch, float], None]) -> None:
    """Trains up to `job.steps`, from `checkpoint` if there is one. Call it on every rank of the process group."""
    torch.manual_seed(0)
    model = ByteModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = build_dataloader(dataset, job.sampler, collate_fn=dataset.collate_fn)

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        if job.bare_count:  # Here to show what goes wrong. Leave this branch out of a trainer of your own.
            count = saved["loader"]["consumed_samples"]
            loader = build_dataloader(dataset, job.sampler, collate_fn=dataset.collate_fn, consumed_samples=count)
        else:
            loader.load_state_dict(saved["loader"])
    check_ranks_agree(loader)

    parallel_model = DistributedDataParallel(model)
    for batch in loader.global_batches(steps=job.steps):
        loss = accumulate_gradients(parallel_model, batch)
        optimizer.step()
        optimizer.zero_grad()
        on_step(batch, loss)
        # The loader's state is the same on every rank, so one copy serves any later layout.
        if dist.get_rank() == 0 and (batch.step % job.checkpoint_every == 0 or batch.step == job.steps):
            parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
            save_atomically(
                {"step": batch.step} | {name: part.state_dict() for name, part in parts.items()}, checkpoint
            )


def accumulate_gradients(model: DistributedDataParallel, batch: GlobalBatch) -> float:
    """Leaves the gradient of the mean loss over the whole step's tokens, and returns that loss.

    A mean of each micro-batch's own mean would weigh a token by its neighbours, and so change with the layout.
    """
    tokens = batch.loss_tokens()
    total = torch.zeros((), dtype=torch.float64)
    for number, micro_batch in enumerate(batch, 1):
        with contextlib.nullcontext() if number == batch.num_microbatches else model.no_sync():
            loss = model(micro_batch) / tokens
            (loss * dist.get_world_size()).backward()  # DDP averages over the ranks, and these are parts of a sum.
        total += loss.detach()
    dist.all_reduce(total)
    return total.item()


def save_atomically(state: dict[str, Any], path: Path) -> None:
    """Whenever the process dies, `path` holds the old checkpoint or the new one, whole."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
