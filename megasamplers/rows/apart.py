"""Rows of one length with the edges of their documents, as Megatron's inter-document masking wants them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from megasamplers.documents.shard_file import Ranges, ShardFile

_WINDOW = 4096  # Documents whose edges are read at once.


def kept_apart(row: dict[str, torch.Tensor], starts: Iterable[int]) -> dict[str, torch.Tensor]:
    """`starts` are the places at which documents begin. Its `cu_seqlens` are filled up, so that rows can be stacked."""
    size = len(row["tokens"])
    edges = np.unique(np.minimum([0, *starts, size], size))
    lengths, filled = np.diff(edges), np.full(size + 1, size, np.int32)
    filled[: len(edges)] = edges
    row.pop("attention_mask", None)
    row["position_ids"] = torch.from_numpy(np.arange(size) - np.repeat(edges[:-1], lengths))
    return row | {"cu_seqlens": torch.from_numpy(filled), "max_seqlen": torch.tensor(lengths.max(), dtype=torch.int32)}


def document_starts(file: ShardFile, ranges: Ranges, tokens: torch.Tensor, eod_token: int | None) -> list[int]:
    """In the row with those inputs: at each seam, and where the file's table says, or else after each `eod_token`."""
    starts, at = [] if file.documents else (np.flatnonzero(tokens.numpy() == eod_token) + 1).tolist(), 0
    for start, stop in ranges:
        starts.append(at)
        if file.documents:
            edges = _edges_round(file, start, stop)
            starts += (edges[(start < edges) & (edges < stop)] - start + at).tolist()
        at += stop - start
    return starts


def _edges_round(file: ShardFile, start: int, stop: int) -> np.ndarray:
    """Guessing the place from the documents' mean length takes two or three reads, where bisection takes twenty."""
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
