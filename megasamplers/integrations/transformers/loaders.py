"""The Trainer's loaders, from its arguments and the sampler's config."""

from __future__ import annotations

import sys
import warnings
from typing import Any

from torch.utils.data import IterableDataset, default_collate
from transformers import Trainer

from megasamplers.config import build_dataloader
from megasamplers.config.samplers import keys_of, name_in
from megasamplers.config.settings import flat_settings, without_group_defaults
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.accelerate import data_parallel_place
from megasamplers.integrations.transformers.rows import TokenCollator
from megasamplers.loading.loader import ResumableLoader
from megasamplers.tokens.chunked import ChunkedDataset
from megasamplers.tokens.corpus import Corpus
from megasamplers.tokens.packed import PackedDataset

_WORKER_KEYS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def given_settings(config: Any) -> dict[str, Any]:
    settings = {"name": config} if isinstance(config, str) else flat_settings({} if config is None else config, {})
    return without_group_defaults(settings)


def can_be_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def place_of(trainer: Any) -> tuple[int, int]:
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise SamplerConfigError(
            "DeepSpeed's sequence parallelism reads the loader by itself, so SamplerTrainerMixin can't follow it.\n"
            "Use cp_size in place of sp_size."
        )
    return data_parallel_place(trainer.accelerator, trainer.get_tp_size())


def is_own(sampler_fn: Any, usual: Any) -> bool:
    """Whether a subclass has put a sampler of its own in place of the Trainer's `usual` method."""
    return sampler_fn is not None and getattr(sampler_fn, "__func__", None) is not usual


def training_loader(trainer: Any, dataset: Any, batch_size: int, sampler_fn: Any) -> ResumableLoader:
    args, settings = trainer.args, dict(trainer._sampler_settings)
    if not {"name", "dataloader_type"} & {*settings}:
        settings["name"] = "corpus" if isinstance(dataset, Corpus) or "data_path" in settings else "shuffled"
    if dataset is None and "data_path" not in settings:
        raise SamplerConfigError("There is nothing to train on. Give train_dataset, or a data_path in sampler=.")
    if dataset is not None and not can_be_indexed(dataset):
        raise SamplerConfigError(
            f"train_dataset is a {type(dataset).__name__}, but a sampler needs a dataset with len() and indices.\n"
            "Load it without streaming=True, or use the Trainer without SamplerTrainerMixin."
        )
    if is_own(sampler_fn, Trainer._get_train_sampler):
        raise SamplerConfigError(
            f"{type(trainer).__name__} orders its data by itself, in _get_train_sampler or a sampler_fn, and sampler= "
            "would replace that.\nRemove that override, or use this trainer without SamplerTrainerMixin."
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
        "micro_batch_size": batch_size,
        "global_batch_size": None if "step_batch_size_schedule" in settings else batch_size * batches,
        "batches_per_step": batches,
    }
    accepted = keys_of(name_in(settings))
    return _loader(trainer, dataset, "training", {key: defaults[key] for key in accepted & {*defaults}} | settings)


def evaluation_loader(trainer: Any, dataset: Any, description: str, batch_size: int) -> ResumableLoader:
    with warnings.catch_warnings():  # Predictions are for each row once, in order, whatever the weights.
        warnings.filterwarnings("ignore", "The corpus has weights")
        return _loader(trainer, dataset, description, {"name": "evaluation", "micro_batch_size": batch_size})


def _loader(trainer: Any, dataset: Any, description: str, settings: dict[str, Any]) -> ResumableLoader:
    if _is_table(dataset):
        dataset = trainer._remove_unused_columns(dataset, description)
    given = settings.get("collate_fn")
    if given is None and trainer.data_collator is not trainer._default_collator:
        given = trainer.data_collator
    defaults = {key: getattr(trainer.args, f"dataloader_{key}", None) for key in _WORKER_KEYS}
    rank, size = place_of(trainer)
    defaults |= {"collate_fn": given, "data_parallel_rank": rank, "data_parallel_size": size}
    loader = build_dataloader(dataset, defaults | settings)
    loader.collate_fn = _collator(trainer, loader, given, description)  # A config may have made the dataset.
    return loader


def _is_table(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _collator(trainer: Any, loader: ResumableLoader, given: Any, description: str) -> Any:
    dataset, removes = loader.dataset, trainer.args.remove_unused_columns
    sources = list(dataset.sources.values()) if isinstance(dataset, Corpus) else [dataset]
    if not all(isinstance(source, ChunkedDataset | PackedDataset) for source in sources):
        if given is None and loader.collate_fn is not default_collate:  # The dataset's own.
            return loader.collate_fn
        collator = given or trainer.data_collator
        return collator if _is_table(dataset) else trainer._get_collator_with_removed_columns(collator, description)

    trainer._set_signature_columns_if_needed()
    columns, collator = trainer._signature_columns, loader.collate_fn
    converts = "batch" if "input_ids" in columns and "tokens" not in columns else None
    chunked = [source for source in sources if isinstance(source, ChunkedDataset)]
    if converts and any(source.reset_attention_mask and not source.reset_position_ids for source in chunked):
        raise SamplerConfigError(
            "Models of transformers don't read Megatron's attention mask, so reset_attention_mask would do nothing.\n"
            "Set reset_position_ids=True, from which they keep documents apart."
        )
    if given is not None and removes and chunked:  # A collator for packed rows needs all of their keys.
        collator, converts = trainer._get_collator_with_removed_columns(given, description), converts and "rows"
    return TokenCollator(collator, converts, keeps_source="dataset_id" in columns or not removes)
