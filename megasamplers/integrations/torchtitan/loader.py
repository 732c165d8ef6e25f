"""A corpus's loaders in the form that torchtitan builds, reads and saves."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader

from megasamplers._values import choice, flag
from megasamplers.config import build_dataloader
from megasamplers.config.launch import RESTART_KEYS, TrainerSizes, without_sizes
from megasamplers.datasets.padded import IGNORED
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.checkpoint import LoaderState
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import WORKER_OPTIONS
from megasamplers.sampling.sampler import logger

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]
_NOT_OURS = ("consumed_samples", "data_parallel_rank", "part")


def use_corpus(config: Any, settings: Mapping[str, Any]) -> None:
    """Replaces both loaders in a trainer's config."""
    choice("name", settings.get("name", "corpus"), ("corpus",))
    if given := [key for key in _NOT_OURS if settings.get(key)]:
        raise SamplerConfigError(f"Under torchtitan, the trainer and its checkpoint decide {given[0]}. Remove the key.")
    excluded = config.checkpoint.exclude_from_loading
    if "dataloader" in excluded and "train_state" not in excluded:
        raise SamplerConfigError(
            "--checkpoint.exclude_from_loading has dataloader, so a run would resume with its first tokens again.\n"
            "Remove it: this loader's state loads on any number of ranks, and with an edited mix."
        )
    workers = {key: getattr(config.dataloader, key, None) for key in WORKER_OPTIONS}
    job = _Job(config, {"name": "corpus", **workers, **settings})
    config.dataloader, config.validator.dataloader = Training.Config(_job=job), Validation.Config(_job=job)


class _Job:
    """What the two loaders share."""

    held_out: ResumableLoader

    def __init__(self, config: Any, settings: dict[str, Any]) -> None:
        self.strict = flag("strict", settings.get("strict", True))
        self._config, self._settings = config, {key: settings[key] for key in settings if key not in RESTART_KEYS}

    def start(self, rank: int, ranks: int, micro_batch_size: int, eos: int | None) -> ResumableLoader:
        """Builds both, so that a fault in the held-out part shows before any training. Returns the training's."""
        training = self._config.training
        one_pass = training.local_batch_size * ranks  # Through the model, or through its pipeline.
        step = training.global_batch_size if training.global_batch_size > 0 else one_pass
        sizes = TrainerSizes(training.seq_len, micro_batch_size, ranks, step)
        keys = _with_documents_apart(without_sizes(self._settings, sizes, "torchtitan"), eos) | sizes._asdict()
        keys |= {"data_parallel_rank": rank, "collate_fn": functools.partial(_batch, training.seq_len)}
        loader = build_dataloader(None, keys)
        if self._config.validator.enable:
            self.held_out = build_dataloader(None, keys, part="valid", global_batch_size=one_pass)
        if not rank and keys.get("reset_position_ids"):
            logger.info("The corpus has %s. Token %s ends a document.", loader.dataset.names, keys["eod_token"])
        return loader


def _with_documents_apart(keys: dict[str, Any], eos: int | None) -> dict[str, Any]:
    """As with torchtitan's own loader, no attention and no label crosses from one document to the next."""
    if choice("packing", keys.get("packing", "chunk"), ("chunk", "best_fit")) == "best_fit":
        return ({"eod_token": eos} if keys.get("exclude") else {}) | keys | {"format": "megatron"}
    resets = {flag(key, keys[key]) for key in ("reset_position_ids", "reset_attention_mask") if key in keys}
    if len(resets) > 1:
        raise SamplerConfigError(
            "torchtitan's attention follows the positions, so reset_position_ids and reset_attention_mask can't "
            "differ. Remove one of the two."
        )
    defaults = {"eod_token": eos, "eod_mask_loss": True, "reset_position_ids": False not in resets}
    return defaults | keys | {"create_attention_mask": False}


def _batch(seq_length: int, rows: list[dict[str, Any]]) -> Batch:
    """A packed row may be short. What fills it is a document of its own, with no loss."""
    tokens = torch.zeros(len(rows), seq_length, dtype=torch.int64)
    positions, labels = torch.empty_like(tokens), torch.full_like(tokens, IGNORED)
    for number, row in enumerate(rows):
        end = len(row["tokens"])
        tokens[number, :end] = row["tokens"]
        labels[number, :end] = row["labels"].masked_fill(row["loss_mask"] == 0, IGNORED)
        positions[number] = torch.cat([row["position_ids"], torch.arange(seq_length - end)])
    return {"input": tokens, "positions": positions}, labels


class Training(LoaderState, BaseDataLoader):
    """Its state is one value, the same on every rank. It counts whole steps, and torchtitan saves only between them."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        _job: _Job = field(repr=False)  # torchtitan leaves such a name out of its logs, and settings may hold secrets.

    def __init__(
        self, config: Any, *, dp_rank: int, dp_world_size: int, local_batch_size: int, tokenizer: Any, **_: Any
    ) -> None:
        job = config._job
        super().__init__(job.start(dp_rank, dp_world_size, local_batch_size, tokenizer.eos_id), strict=job.strict)

    def __iter__(self) -> Iterator[Batch]:
        return (batch for step in self.loader.global_batches() for batch in step.micro_batches)


class Validation(LoaderState, BaseDataLoader):
    """torchtitan builds one for each validation. All read the same rows, each once at most, and equally many a rank."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        _job: _Job = field(repr=False)
        infinite: bool = False  # torchtitan sets it so that no rank ends early. Our padding sees to that.

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__(config._job.held_out)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.loader)
