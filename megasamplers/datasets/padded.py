"""Rows that are there only to keep the ranks equal: marked, and with no weight in the loss."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

MARK = "is_padding"
IGNORED = -100  # The label that cross_entropy leaves out.


def without_loss(sample: Any) -> Any:
    """A copy with no loss. The dataset may hand out the same objects again, so they stay untouched."""
    if isinstance(sample, Mapping):
        changes = {key: _filled(sample[key], value) for key, value in _no_loss(sample).items()}
        return _updated(sample, changes) if changes else sample
    if isinstance(sample, tuple) and "loss_mask" in getattr(sample, "_fields", ()):
        return sample._replace(loss_mask=_filled(sample.loss_mask, 0))  # type: ignore[attr-defined]
    if hasattr(sample, "loss_mask"):
        sample = copy.copy(sample)
        object.__setattr__(sample, "loss_mask", _filled(sample.loss_mask, 0))  # It may be a frozen dataclass.
    return sample


def marked(batch: Any, padding: list[bool]) -> Any:
    """A collated dict with `is_padding` added, and no loss in any mask or labels that collation itself made."""
    if isinstance(batch, list) and len(batch) == len(padding) and all(isinstance(row, Mapping) for row in batch):
        return [_updated(row, {MARK: flag}) for row, flag in zip(batch, padding, strict=True)]
    if not isinstance(batch, Mapping):
        return batch
    changes: dict[str, Any] = {MARK: torch.tensor(padding, device="cpu")}
    for key, value in _no_loss(batch).items() if any(padding) else ():
        if isinstance(batch[key], torch.Tensor | np.ndarray) and batch[key].shape[:1] == (len(padding),):
            changes[key] = copy.deepcopy(batch[key])
            changes[key][np.flatnonzero(padding)] = value
    return _updated(batch, changes)


def _no_loss(row: Mapping[Any, Any]) -> dict[str, int]:
    """Only beside `input_ids` does -100 mean no loss. Megatron looks its labels up, and a float is a target."""
    values = {"loss_mask": 0} if "loss_mask" in row else {}
    if "input_ids" in row and "labels" in row:
        label = row["labels"]
        while isinstance(label, list | tuple) and label:
            label = label[0]
        if type(label) is int or str(getattr(label, "dtype", "")).removeprefix("torch.").startswith("int"):
            values["labels"] = IGNORED
    return values


def _updated(mapping: Mapping[Any, Any], changes: dict[str, Any]) -> Any:
    result = copy.copy(mapping) if isinstance(mapping, MutableMapping) else dict(mapping)
    result.update(changes)
    return result


def _filled(values: Any, value: int) -> Any:
    if isinstance(values, torch.Tensor):
        return torch.full_like(values, value)
    if isinstance(values, np.ndarray):
        return np.full_like(values, value)
    if isinstance(values, list | tuple):
        return [_filled(item, value) for item in values]
    return values if values is None else type(values)(value)
