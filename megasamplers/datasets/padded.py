"""Rows that are there only to keep the ranks equal: marked, and with no weight in the loss."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

MARK = "is_padding"


def without_loss(sample: Any) -> Any:
    """A copy with any `loss_mask` zeroed. The dataset may hand out the same objects again, so they stay untouched."""
    if isinstance(sample, Mapping):
        return _updated(sample, {"loss_mask": _zeros_like(sample["loss_mask"])}) if "loss_mask" in sample else sample
    if isinstance(sample, tuple) and "loss_mask" in getattr(sample, "_fields", ()):
        return sample._replace(loss_mask=_zeros_like(sample.loss_mask))  # type: ignore[attr-defined]
    if hasattr(sample, "loss_mask"):
        sample = copy.copy(sample)
        object.__setattr__(sample, "loss_mask", _zeros_like(sample.loss_mask))  # It may be a frozen dataclass.
    return sample


def marked(batch: Any, padding: list[bool]) -> Any:
    """A collated dict with `is_padding` added, and zeros in any `loss_mask` that the collate function made itself."""
    if isinstance(batch, list) and len(batch) == len(padding) and all(isinstance(row, Mapping) for row in batch):
        return [_updated(row, {MARK: flag}) for row, flag in zip(batch, padding, strict=True)]
    if not isinstance(batch, Mapping):
        return batch
    changes = {MARK: torch.tensor(padding, device="cpu")}
    mask = batch.get("loss_mask")
    if any(padding) and isinstance(mask, torch.Tensor | np.ndarray) and mask.shape[:1] == (len(padding),):
        changes["loss_mask"] = mask.clone() if isinstance(mask, torch.Tensor) else mask.copy()  # type: ignore[assignment]
        changes["loss_mask"][np.flatnonzero(padding)] = 0
    return _updated(batch, changes)


def _updated(mapping: Mapping[Any, Any], changes: dict[str, Any]) -> Any:
    result = copy.copy(mapping) if isinstance(mapping, MutableMapping) else dict(mapping)
    result.update(changes)
    return result


def _zeros_like(mask: Any) -> Any:
    if isinstance(mask, torch.Tensor):
        return torch.zeros_like(mask)
    if isinstance(mask, np.ndarray):
        return np.zeros_like(mask)
    return [_zeros_like(item) for item in mask] if isinstance(mask, list | tuple) else mask and type(mask)(0)
