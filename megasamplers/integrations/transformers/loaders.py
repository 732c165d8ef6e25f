"""The Trainer's loaders, from its arguments and the sampler's config."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import IterableDataset, default_collate
from transformers import Trainer

from megasamplers._values import is_a
from megasamplers.config import build_dataloader
from megasamplers.config.keys import FILE_KEYS, NAMES, Kind
from megasamplers.config.samplers import keys_of, name_in, sampler_from
from megasamplers.corpus.dataset import Corpus
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.accelerate import data_parallel_place
from megasamplers.integrations.transformers.edges import takes
from megasamplers.integrations.transformers.rows import TokenCollator, holds_documents, shards_of
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import WORKER_OPTIONS, options_in
from megasamplers.orders import SequentialOrder
from megasamplers.rows.equal import EqualRows
from megasamplers.rows.packed import PackedDataset
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.samplers import PretrainingSampler

# The sequential strategy trains on every sample. NVIDIA's sampler of that name leaves out the same ones in every epoch.
_IN_ORDER = Kind(
    PretrainingSampler,
    {key: spec for key, spec in NAMES["sequential"].keys.items() if key in keys_of("shuffled")},
    SequentialOrder,
)
_HONOURED_BY = {"sequential": ("sequential", "batch"), "group_by_length": ("token_budget",)}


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
    if dataset is None and FILE_KEYS.isdisjoint(settings):
        raise SamplerConfigError("There is nothing to train on. Give train_dataset, or sources in sampler=.")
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
    order = _order(args, settings, dataset, trainer._saved_order)
    settings |= order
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
    settings = {key: defaults[key] for key in accepted & {*defaults}} | settings
    return loader_for(trainer, dataset, "training", settings, _IN_ORDER if order.get("name") == "sequential" else None)


def _order(args: Any, settings: dict[str, Any], dataset: Any, saved: str | None) -> dict[str, str]:
    """The name that `sampler=` leaves out. `saved` is the kind of order in the checkpoint that the run goes on from."""
    strategy = "group_by_length" if getattr(args, "group_by_length", False) else None
    strategy = strategy or getattr(args, "train_sampling_strategy", "random")
    named = name_in(settings) if {"name", "dataloader_type"} & {*settings} else None
    names_files = not FILE_KEYS.isdisjoint(settings)
    usual = {} if named else {"name": "corpus" if isinstance(dataset, Corpus) or names_files else "shuffled"}
    if strategy == "random" or named in _HONOURED_BY.get(strategy, ()):
        return usual
    in_order = strategy == "sequential" and not named
    is_mix = names_files or (isinstance(dataset, Corpus) and dataset.weights)
    if in_order and saved in (None, "sequential") and not is_mix:
        return {"name": "sequential"}
    if saved is None and (strategy != "sequential" or in_order):
        raise SamplerConfigError(
            f"TrainingArguments asks for the order {strategy}, which the sampler {named or usual['name']} doesn't give."
            "\nRemove that setting. To batch samples of like length, use sampler={'name': 'token_budget', "
            "'max_tokens': ..., 'lengths': ...}."
        )
    reason = f"sampler= names {named}" if named else "the run keeps the order that its checkpoint has"
    warnings.warn(f"The order {strategy} of TrainingArguments is not used, because {reason}.", stacklevel=2)
    return usual


def loader_for(
    trainer: Any, dataset: Any, description: str, settings: dict[str, Any], kind: Kind | None = None
) -> ResumableLoader:
    if is_a(dataset, "datasets", "Dataset"):
        dataset = trainer._remove_unused_columns(dataset, description)
    given = settings.get("collate_fn")
    if given is None and trainer.data_collator is not trainer._default_collator:
        given = trainer.data_collator
    defaults = {key: getattr(trainer.args, f"dataloader_{key}", None) for key in WORKER_OPTIONS}
    rank, size = place_of(trainer)
    defaults |= {"collate_fn": given, "data_parallel_rank": rank, "data_parallel_size": size}
    settings = defaults | settings
    if kind is None:
        loader = build_dataloader(dataset, settings)
    else:
        loader = ResumableLoader(dataset, sampler_from(settings, dataset, kind), **options_in(settings))
    loader.collate_fn = _collator(trainer, loader, given, description)  # A config may have made the dataset.
    return loader


def _collator(trainer: Any, loader: ResumableLoader, given: Any, description: str) -> Any:
    dataset, removes = loader.dataset, trainer.args.remove_unused_columns
    shards = shards_of(dataset)
    if not all(isinstance(shard, EqualRows | PackedDataset) for shard in shards):
        if given is None and loader.collate_fn is not default_collate:  # The dataset's own.
            return loader.collate_fn
        collator, is_table = given or trainer.data_collator, is_a(dataset, "datasets", "Dataset")
        return collator if is_table else trainer._get_collator_with_removed_columns(collator, description)

    trainer._set_signature_columns_if_needed()
    columns, collator = trainer._signature_columns, loader.collate_fn
    converts = "batch" if "input_ids" in columns and "tokens" not in columns else None
    chunked = [shard for shard in shards if isinstance(shard, EqualRows)]
    if converts and any(shard.reset_attention_mask and not shard.reset_position_ids for shard in chunked):
        raise SamplerConfigError(
            "Models of transformers don't read Megatron's attention mask, so reset_attention_mask would do nothing.\n"
            "Set reset_position_ids=True, from which they keep documents apart."
        )
    if given is not None and removes and chunked:  # A collator for packed rows needs all of their keys.
        collator, converts = trainer._get_collator_with_removed_columns(given, description), converts and "rows"
    flattens = _flattens(trainer, loader) if chunked else None
    return TokenCollator(collator, converts, "dataset_id" in columns or not removes, holds_documents(dataset), flattens)


def _flattens(trainer: Any, loader: ResumableLoader) -> str | None:
    """Eager and sdpa attention find the edges in any batch, so they keep their rows where those are of use."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if not takes(model, "cu_seq_lens_q"):
        return None
    if getattr(getattr(model, "config", None), "_attn_implementation", None) not in ("eager", "sdpa", None):
        return "always"
    return None if control_of(loader.batch_sampler).from_zero or trainer.args.n_gpu > 1 else "cheap"
