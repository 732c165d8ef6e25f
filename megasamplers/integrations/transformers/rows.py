"""Batches as the models of transformers take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from megasamplers.datasets.padded import IGNORED, MARK
from megasamplers.errors import SamplerConfigError

_MEGATRONS = ("tokens", "loss_mask", "attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen")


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

    def __call__(self, rows: list[Any]) -> Any:
        has_documents = any("cu_seq_lens_q" in row or "cu_seqlens" in row or _restarts(row) for row in rows)
        batch = self.collate([_converted(row) for row in rows] if self.converts == "rows" else rows)
        if not isinstance(batch, MutableMapping):
            return batch
        if self.converts == "batch":
            batch = _converted(batch)
        if not self.keeps_source:
            batch.pop("dataset_id", None)
        if has_documents and self.converts:
            _keep_documents_apart(batch)
        return batch


def _restarts(row: Mapping[str, Any]) -> bool:
    return bool((row["position_ids"][1:] == 0).any())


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
