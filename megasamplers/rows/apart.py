"""Rows of one length with the edges of their documents, as Megatron's inter-document masking wants them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from megasamplers.documents.shard_file import ShardFile

_WINDOW = 4096  # Documents whose edges are read at once.


def kept_apart(row: dict[str, torch.Tensor], ends: Iterable[int]) -> dict[str, torch.Tensor]:
    """`ends` are the places at which documents end. Its `cu_seqlens` are filled up, so that rows can be stacked."""
    size = len(row["tokens"])
    edges = np.unique(np.minimum([0, *ends, size], size))
    lengths, filled = np.diff(edges), np.full(size + 1, size, np.int32)
    filled[: len(edges)] = edges
    row.pop("attention_mask", None)
    row["position_ids"] = torch.from_numpy(np.arange(size) - np.repeat(edges[:-1], lengths))
    return row | {"cu_seqlens": torch.from_numpy(filled), "max_seqlen": torch.tensor(lengths.max(), dtype=torch.int32)}


def edges_round(file: ShardFile, start: int, stop: int) -> np.ndarray:
    """Edges of documents, from one at or before `start` to one at or after `stop`.

    It guesses their place from the documents' mean length, because bisection would take a read for each halving.
    """
    (low, begin), (high, end) = (0, 0), (file.documents, file.tokens)
    while True:
        guess = low + (start - begin) * (high - low) // (end - begin)
        first = max(guess - _WINDOW // 2, low)
        edges = file.edges(first, last := min(first + _WINDOW, high))
        if edges[0] > start:
            high, end = first, int(edges[0])
        elif edges[-1] <= start:
            low, begin = last, int(edges[-1])
        else:
            break
    while edges[-1] < stop:
        edges = np.append(edges, file.edges(last, last := min(last + _WINDOW, file.documents)))
    return edges
