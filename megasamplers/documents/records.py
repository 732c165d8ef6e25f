"""What a document says beside its tokens: which of them have a loss, and where the documents inside it begin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from megasamplers.documents.store import Store, Text

MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # The last two are TRL's names for it.
COLUMNS = ("input_ids", "attention_mask", "labels", *MASKS, "seq_lengths", "position_ids")


def text_in(store: Store, document: int, record: Mapping[str, Any], start: int, stop: int) -> Text:
    """That part of a document. It may share memory with the record."""
    tokens = targets = record["input_ids"]
    weights = None
    for name in ("labels", *MASKS):
        if record.get(name) is None:
            continue
        values = np.asarray(record[name])
        if values.shape != tokens.shape:
            raise store.damaged(f"{name} of document {document} doesn't have one value for each token")
        if name == "labels":
            targets, values = np.where(values < 0, tokens, values), values >= 0
            if _are_shifted(tokens, targets, values):
                raise store.damaged(
                    f"the labels of document {document} are shifted already, and would be shifted again. Give each "
                    "token its own label, or remove labels"
                )
        weights = values[start:stop].astype(np.float32) * (1 if weights is None else weights)
    return Text(tokens[start:stop], targets[start:stop], weights)


def _are_shifted(tokens: np.ndarray, targets: np.ndarray, has_loss: np.ndarray) -> bool:
    other = np.count_nonzero(targets != tokens) > 2  # One or two may equal the next token by chance.
    return bool(other and (targets[:-1] == tokens[1:])[has_loss[:-1]].all())


def inner_lengths(store: Store, document: int, record: Mapping[str, Any], start: int, stop: int) -> list[int]:
    """The lengths of the documents in that part of a record, which is more than one if it was packed before."""
    if record.get("seq_lengths") is not None:  # From TRL's pack_dataset.
        lengths = np.asarray(record["seq_lengths"], np.int64).ravel()
        if lengths.sum() != len(record["input_ids"]) or (lengths < 0).any():
            raise store.damaged(f"seq_lengths of document {document} doesn't add up to its tokens. Pack it again")
        edges = np.cumsum(lengths)
    elif record.get("position_ids") is not None and np.shape(record["position_ids"]) == record["input_ids"].shape:
        edges = np.flatnonzero(np.asarray(record["position_ids"]) == 0)
    else:
        return [stop - start]
    return np.diff(np.unique([start, *edges.clip(start, stop), stop])).tolist()
