"""A packed row and a batch of them, as Megatron and as transformers want them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from megasamplers.datasets.padded import IGNORED


class Row(NamedTuple):
    """Documents end to end, each padded to its multiple."""

    tokens: np.ndarray
    targets: np.ndarray  # What should be predicted at each token's place, from those before it.
    weights: np.ndarray  # Of that in the loss: 0 at a document's first token, in a prompt and in padding.
    lengths: list[int]
    padded_lengths: list[int]

    @property
    def positions(self) -> np.ndarray:
        counting = np.arange(max(self.padded_lengths))
        return np.concatenate([counting[:length] for length in self.padded_lengths])


def megatron_row(row: Row) -> dict[str, Any]:
    # A label with no loss is still looked up, so it has to be a token: the row's own, and never the next document's.
    weights = np.append(row.weights[1:], np.float32(0))
    labels, edges = np.append(row.targets[1:], 0), _edges(row.padded_lengths)
    labels[edges[1:] - 1] = row.tokens[edges[1:] - 1]
    arrays = {
        "tokens": row.tokens,
        "labels": labels,
        "loss_mask": weights,
        "position_ids": row.positions,
        "cu_seqlens": _edges(row.lengths),
        "cu_seqlens_padded": edges,
    }
    return _tensors(arrays) | {"max_seqlen": max(row.padded_lengths)}


def transformers_row(row: Row) -> dict[str, Any]:
    arrays = {"input_ids": row.tokens, "labels": np.where(row.weights != 0, row.targets, IGNORED)}
    arrays |= {"position_ids": row.positions} | {f"cu_seq_lens_{side}": _edges(row.padded_lengths) for side in "qk"}
    # Without flash attention, a model that keeps a cache lets documents attend to each other.
    return _tensors(arrays) | {f"max_length_{side}": max(row.padded_lengths) for side in "qk"} | {"use_cache": False}


FORMATS: dict[str, Callable[[Row], dict[str, Any]]] = {"megatron": megatron_row, "transformers": transformers_row}


def collate_packed(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Lays a micro-batch's rows end to end, as one row of shape (1, tokens)."""
    batch: dict[str, Any] = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        if key.startswith("cu_seq"):
            lengths = torch.cat([values[0][:1], *(edges.diff() for edges in values)])
            batch[key] = lengths.cumsum(0, dtype=torch.int32)
        elif key.startswith("max_") or key == "use_cache":
            batch[key] = max(values)
        elif getattr(values[0], "ndim", 0):
            batch[key] = torch.cat(values)[None]
        else:  # Such as a corpus's dataset_id, which has one value for each row.
            batch[key] = torch.utils.data.default_collate(values)
    return batch


def _edges(lengths: list[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
