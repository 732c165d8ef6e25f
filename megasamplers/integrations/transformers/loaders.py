"""The Trainer's loaders, from its arguments and the sampler's config."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from torch.utils.data import IterableDataset

from megasamplers.config import build_dataloader
from megasamplers.config.samplers import keys_of, name_in
from megasamplers.config.settings import flat_settings
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.accelerate import data_parallel_place
from megasamplers.loading.loader import ResumableLoader

_WORKER_KEYS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def given_settings(config: Any) -> dict[str, Any]:
    settings = {"name": config} if isinstance(config, str) else flat_settings({} if config is None else config, {})
    return {key: value for key, value in settings.items() if value is not None}


def can_be_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def place_of(trainer: Any) -> tuple[int, int]:
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise SamplerConfigError(
            "DeepSpeed's sequence parallelism reads the loader by itself, so SamplerTrainerMixin can't follow it.\n"
            "Use cp_size in place of sp_size."
        )
    return data_parallel_place(trainer.accelerator, trainer.get_tp_size())


def training_loader(trainer: Any) -> ResumableLoader:
    args, dataset, settings = trainer.args, trainer.train_dataset, dict(trainer._sampler_settings)
    if not {"name", "dataloader_type"} & {*settings}:
        settings["name"] = "shuffled"
    if not can_be_indexed(dataset):
        raise SamplerConfigError(
            f"train_dataset is a {type(dataset).__name__}, but a sampler needs a dataset with len() and indices.\n"
            "Load it without streaming=True, or use the Trainer without SamplerTrainerMixin."
        )
    if getattr(args, "group_by_length", False) or getattr(args, "train_sampling_strategy", "random") != "random":
        warnings.warn(
            "The order that TrainingArguments asks for is not used, because sampler= decides it. There, sequential "
            "keeps the dataset's order, and token_budget groups by length.",
            stacklevel=2,
        )
    if isinstance(settings.get("lengths"), str) and settings["lengths"] in getattr(dataset, "column_names", ()):
        settings["lengths"] = dataset[settings["lengths"]][:]  # The column is about to be removed.
    batches = args.gradient_accumulation_steps * place_of(trainer)[1]
    defaults = {
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "micro_batch_size": trainer._train_batch_size,
        "global_batch_size": None if "step_batch_size_schedule" in settings else trainer._train_batch_size * batches,
        "batches_per_step": batches,
    }
    accepted = keys_of(name_in(settings))
    return _loader(trainer, dataset, "training", {key: defaults[key] for key in accepted & {*defaults}} | settings)


def evaluation_loader(trainer: Any, dataset: Any, description: str, batch_size: int) -> ResumableLoader:
    return _loader(trainer, dataset, description, {"name": "evaluation", "micro_batch_size": batch_size})


def _loader(trainer: Any, dataset: Any, description: str, settings: dict[str, Any]) -> ResumableLoader:
    collator, datasets = trainer.data_collator, sys.modules.get("datasets")
    if isinstance(dataset, getattr(datasets, "Dataset", ())):
        dataset = trainer._remove_unused_columns(dataset, description)
    else:
        collator = trainer._get_collator_with_removed_columns(collator, description)
    defaults = {key: getattr(trainer.args, f"dataloader_{key}", None) for key in _WORKER_KEYS}
    rank, size = place_of(trainer)
    defaults |= {"collate_fn": collator, "data_parallel_rank": rank, "data_parallel_size": size}
    return build_dataloader(dataset, defaults | settings)
