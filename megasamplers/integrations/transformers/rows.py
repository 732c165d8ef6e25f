"""Batches as the models of transformers take them."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from megasamplers.datasets.padded import MARK


def for_the_model(batch: Any) -> Any:
    """The Trainer hands every key to the model."""
    if isinstance(batch, MutableMapping):
        batch.pop(MARK, None)
    return batch
