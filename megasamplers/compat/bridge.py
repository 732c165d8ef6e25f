"""The names of `megatron.bridge.data.samplers`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from megasamplers._values import all_or_nothing, choice, flag, whole
from megasamplers.compat import orderings
from megasamplers.compat.dropin import DropIn
from megasamplers.compat.megatron import (
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
    loader_for,
    refuse_skip_steps,
)
from megasamplers.datasets.seeded import MegatronRandomSeedDataset as RandomSeedDataset
from megasamplers.sampling.plan import Plan

__all__ = [
    "MegatronPretrainingBatchSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "RandomSeedDataset",
    "build_pretraining_data_loader",
]


class MegatronPretrainingBatchSampler(DropIn):
    """A rank's whole share of each step, from one shuffle of the dataset per epoch. Padding is -1.

    The other arguments and the errors are as for `megasamplers.BaseMegatronSampler`.

    Args:
        shuffle: With False, the samples come in order.
        seed: That of epoch 0. None takes this process's torch seed, and warns, because ranks may then disagree.

    >>> from megasamplers.compat import bridge
    >>> list(bridge.MegatronPretrainingBatchSampler(4, 0, 1, 4, data_parallel_rank=0, data_parallel_size=1, seed=0))
    [[0, 1, 3, 2]]
    """

    _ordering, _layout, _whole_steps = orderings.BridgeSteps, "strided", True

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        global_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool = True,
        pad_samples_to_global_batch_size: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        **extras: Any,
    ) -> None:
        self.shuffle, self._seed_was_given = flag("shuffle", shuffle), seed is not None
        self.seed = torch.initial_seed() if seed is None else whole("seed", seed, -(2**63), 2**64 - 1)
        self._configure(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, extras),
            global_batch_size=global_batch_size,
            drop_last=drop_last,
            pad=pad_samples_to_global_batch_size,
        )
        if self.shuffle and seed is None:
            warnings.warn(
                f"seed=None takes this process's torch seed ({self.seed}). Ranks with other seeds, and a restart with "
                "another, would shuffle differently and so repeat and miss samples. Pass a seed.",
                stacklevel=2,
            )

    def _load(self, count: int, past: Plan | None) -> None:
        """The saved seed wins over one that was taken from the process."""
        with all_or_nothing(self):
            if past and not self._seed_was_given:
                order = past.order
                while hasattr(order, "order"):
                    order = order.order
                vars(self)["seed"] = seed = getattr(order, "seed", self.seed)
                self._settings = replace(self._settings, ordering=replace(self._settings.ordering, seed=seed))  # type: ignore[type-var]
            super()._load(count, past)


def build_pretraining_data_loader(
    dataset: Any,
    consumed_samples: int,
    dataloader_type: str,
    micro_batch_size: int,
    num_workers: int,
    data_sharding: bool,
    worker_init_fn: Callable[[int], None] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    pin_memory: bool = True,
    persistent_workers: bool = False,
    data_parallel_rank: int | None = 0,
    data_parallel_size: int | None = 1,
    drop_last: bool | None = True,
    global_batch_size: int | None = None,
    seed: int | None = None,
    **extras: Any,
) -> Any:
    """Bridge's builder. It gives a ResumableLoader, or a plain DataLoader if some rank would get an empty batch.

    The other arguments and the errors are as for `MegatronPretrainingBatchSampler`. As in Bridge,
    `global_batch_size` and `seed` count only for "batch".

    Args:
        dataset: Anything that can be indexed. None gives None.
        dataloader_type: "single", "cyclic" or "batch". "external" gives back the dataset itself.
        data_sharding: For "cyclic", whether each rank shuffles a bucket of its own.
        num_workers: DataLoader's option.
        worker_init_fn: DataLoader's option.
        collate_fn: Likewise.
        pin_memory: Likewise.
        persistent_workers: Likewise.

    >>> loader = build_pretraining_data_loader(range(8), 4, "single", 2, 0, data_sharding=False, pin_memory=False)
    >>> [batch.tolist() for batch in loader]
    [[4, 5], [6, 7]]
    """
    if dataset is None:
        return None
    kind = choice("dataloader_type", dataloader_type, ("single", "cyclic", "batch", "external"))
    if kind == "external":
        return dataset
    drop_last = drop_last is not None and flag("drop_last", drop_last)
    sizes, ranks = (len(dataset), consumed_samples, micro_batch_size), (data_parallel_rank, data_parallel_size)
    sampler: DropIn
    if kind != "batch":
        refuse_skip_steps(extras)
    if kind == "single":
        sampler = MegatronPretrainingSampler(*sizes, *ranks, drop_last, **extras)
    elif kind == "cyclic":
        sampler = MegatronPretrainingRandomSampler(dataset, *sizes, *ranks, data_sharding, **extras)
    else:
        step: Any = global_batch_size  # The sampler says so if it is None.
        sampler = MegatronPretrainingBatchSampler(*sizes, step, *ranks, drop_last, not drop_last, seed=seed, **extras)
    return loader_for(
        dataset,
        sampler,
        num_workers=num_workers,
        pin_memory=pin_memory,
        collate_fn=collate_fn,
        persistent_workers=persistent_workers,
        worker_init_fn=worker_init_fn,
    )
