"""The loaders that a Trainer is given."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader

from megasamplers._lightning_parts import sampler_of
from megasamplers.datasets.identity import introduce
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import options_of
from megasamplers.sampling.sampler import Sampler, control_of, has_own_loop


def flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        parts = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [loader for part in parts for loader in flattened(part)]
    return [] if loaders is None else [loaders]


def training_loaders(trainer: Any) -> list[Any]:
    return flattened(trainer.train_dataloader)


def resumable(loader: Any, even_if_it_differs: bool) -> Any:
    """A ResumableLoader in place of a plain DataLoader, whose workers would run the sampler ahead of training.

    The two differ for padding, which some datasets spot by its index, for a dataset of another length than the sampler
    says, and for a subclass's own `__iter__`.
    """
    sampler, dataset = sampler_of(loader), loader.dataset
    if isinstance(loader, ResumableLoader):
        return loader
    cursor = control_of(sampler)
    alike = cursor.plan.epoch_end == "full" and not has_own_loop(sampler) and getattr(loader, "in_order", True)
    alike = alike and isinstance(dataset, Sized) and len(dataset) == sampler.total_samples
    if type(loader) is not DataLoader or loader.batch_sampler is None or not (alike or even_if_it_differs):
        introduce(sampler, dataset)
        return loader
    start, loader = cursor.start, ResumableLoader(dataset, sampler, **options_of(loader))
    cursor.start = start  # NVIDIA's sequential samplers begin a pass that was cut short again.
    return loader


def passes_batches_on(loader: Any) -> bool:
    """Whether it is known to yield each of its sampler's batches in turn, however far it reads ahead."""
    module = getattr(type(loader).__iter__, "__module__", "")
    return module.startswith(("torch.", "torchdata.")) and getattr(loader, "in_order", True)


def samplers_in(loaders: Any) -> list[Sampler]:
    return [loader.batch_sampler for loader in flattened(loaders) if isinstance(loader, ResumableLoader)]


def rewind(loaders: Any) -> None:
    """A training sampler goes on where it stopped, so that each validation would see other samples."""
    for sampler in samplers_in(loaders):
        if not control_of(sampler, planned=False).from_zero:
            sampler.consumed_samples = 0
