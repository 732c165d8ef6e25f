"""Batches as the models of transformers take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from megasamplers.corpus.dataset import Corpus
from megasamplers.datasets.padded import IGNORED, MARK
from megasamplers.errors import SamplerConfigError
from megasamplers.rows.equal import EqualRows
from megasamplers.rows.packed import PackedDataset

_MEGATRONS = ("tokens", "loss_mask", "attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")


def shards_of(dataset: Any) -> list[Any]:
    return dataset.shards.datasets if isinstance(dataset, Corpus) else [dataset]


def holds_documents(dataset: Any) -> bool:
    """Whether its rows may hold several documents that have to be kept apart."""
    return any(
        isinstance(shard, PackedDataset) or (isinstance(shard, EqualRows) and shard.reset_position_ids)
        for shard in shards_of(dataset)
    )


def for_the_model(batch: Any) -> Any:
    """The Trainer hands every key to the model."""
    if isinstance(batch, MutableMapping):
        batch.pop(MARK, None)
    return batch


@dataclass(frozen=True)
class TokenCollator:
    """Collates chunked or packed rows with `collate`, and sees to it that the model reads them rightly."""

    collate: Callable[[list[Any]], Any]
    converts: str | None  # Megatron's format is converted in the "rows", in the "batch", or not at all.
    keeps_source: bool
    has_documents: bool
    flattens: str | None  # Chunked rows become one "always", where that is "cheap", or not at all.

    def __call__(self, rows: list[Any]) -> Any:
        batch = self.collate([_converted(row) for row in rows] if self.converts == "rows" else rows)
        if not isinstance(batch, MutableMapping):
            return batch
        if self.converts == "batch":
            batch = _converted(batch)
        if not self.keeps_source:
            batch.pop("dataset_id", None)
        if self.has_documents and self.converts:
            _keep_documents_apart(batch)
            if self.flattens == "always" or (self.flattens == "cheap" and _is_cheap_to_flatten(batch)):
                return flat(batch)
        return batch


def flat(batch: Mapping[str, Any]) -> Any:
    """Rows end to end, as packed rows are. Flash attention finds no edges in a batch of several rows."""
    if "attention_mask" in batch or "cu_seq_lens_q" in batch:
        return batch
    shape, positions = batch["input_ids"].shape, batch["position_ids"].flatten()
    edges = torch.cat([(positions == 0).nonzero()[:, 0], positions.new_tensor([len(positions)])]).int()
    result = {key: reshaped(value, shape, (1, len(positions))) for key, value in batch.items()}
    for side in "qk":
        result |= {f"cu_seq_lens_{side}": edges, f"max_length_{side}": int(edges.diff().max())}
    return result


def reshaped(value: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """Changes the first two dimensions of a tensor that has an entry for each token, and leaves anything else."""
    return value.reshape(*new, *value.shape[2:]) if torch.is_tensor(value) and value.shape[:2] == old else value


def _is_cheap_to_flatten(batch: Mapping[str, Any]) -> bool:
    """Eager and sdpa attention score every pair of a row's tokens. A value for each row needs its rows, too."""
    rows, length = batch["input_ids"].shape
    return rows * (rows - 1) * length**2 <= 2**22 and "dataset_id" not in batch


def _converted(rows: Any) -> Any:
    """Megatron's labels are shifted already, and these models would shift them again. A row's last one is lost."""
    if "tokens" not in rows or "loss_mask" not in rows:
        return rows
    targets = rows["labels"].masked_fill(rows["loss_mask"] == 0, IGNORED).roll(1, dims=-1)
    others = {key: value for key, value in rows.items() if key not in _MEGATRONS}
    return others | {"input_ids": rows["tokens"], "labels": targets.masked_fill(rows["position_ids"] == 0, IGNORED)}


def _keep_documents_apart(batch: MutableMapping[str, Any]) -> None:
    """Models find the edges of documents in `position_ids`, but only with no cache and no mask."""
    mask = batch.get("attention_mask")
    if getattr(mask, "ndim", 0) == 4:  # The collator has done it by itself.
        return
    if "position_ids" not in batch or (mask is not None and not torch.as_tensor(mask).all()):
        raise SamplerConfigError(
            "The data collator has dropped position_ids or padded the rows, so their documents would attend to each "
            "other.\nLeave data_collator out: these rows bring their own."
        )
    batch.pop("attention_mask", None)
    batch["use_cache"] = False
