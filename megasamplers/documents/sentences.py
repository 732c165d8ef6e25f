"""Whole documents from a file of Megatron's `--split-sentences`, in which each sentence is a sequence of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.store import Piece, Store, Text
from megasamplers.errors import SamplerConfigError

_PIECE, _SAMPLE = 2**18, 1024  # Edges that are read together.


def joined(store: Store) -> JoinedStore | None:
    """None unless some document has several sequences."""
    if not isinstance(store, IndexedStore) or store.edges <= 2:  # Some writers end no document, or one at the very end.
        return None
    if store.edges == store.documents + 1:  # One each, unless empty documents happen to make up for the longer ones.
        pieces: Iterable[np.ndarray] = [store.read_edges(max(store.edges - _SAMPLE, 0) // 2, _SAMPLE)]
    else:
        pieces = (store.read_edges(first, _PIECE + 1) for first in range(0, store.edges, _PIECE))
    return JoinedStore(store) if any((np.diff(edges) > 1).any() for edges in pieces) else None


class JoinedStore(Store):
    """The tokens of `sequences`, in the documents that its index groups them into."""

    def __init__(self, sequences: IndexedStore) -> None:
        self._sequences, self.name, self.tokens = sequences, sequences.name, sequences.tokens
        edges, count = sequences.read_edges(0, sequences.edges), sequences.documents
        if edges[0] or edges[-1] > count or (edges[1:] < edges[:-1]).any():
            raise self.damaged("its table of documents doesn't count up through its sequences")
        self._edges = np.concatenate([edges, np.arange(edges[-1] + 1, count + 1)])  # Those in no document stand alone.
        self.documents = len(self._edges) - 1
        lengths = np.diff(self.starts()[0], append=self.tokens)
        if lengths.min() < 0:
            raise self.damaged("its offsets don't ascend")
        whole(f"the length of a document of {self.name}", int(lengths.max()), 0, 2**31 - 1)
        self._lengths = lengths.astype(np.int32)

    def holding(self, sequence: int) -> int:
        """The number of that sequence's document."""
        return int(np.searchsorted(self._edges, sequence, "right")) - 1

    def lengths(self) -> np.ndarray:
        return self._lengths

    def starts(self) -> tuple[np.ndarray, int]:
        (starts, unit), firsts = self._sequences.starts(), self._edges[:-1]
        return np.where(firsts < len(starts), starts[np.minimum(firsts, len(starts) - 1)] // unit, self.tokens), 1

    def offset(self, document: int) -> int:
        return self._sequences.offset(int(self._edges[document]))

    offset_unmapped = offset

    def read(self, pieces: list[Piece]) -> Text:
        return self._sequences.read(pieces)

    def record(self, document: int) -> Mapping[str, Any]:
        length = int(self._lengths[document])
        if self._sequences.lengths()[slice(*self._edges[document : document + 2])].sum() != length:
            raise self.damaged(f"the lengths and the offsets of document {document} disagree")
        return {"input_ids": self.read([(document, 0, length, self.offset(document))]).tokens}

    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterable[np.ndarray]:
        return self._sequences.samples(self._edges[firsts].tolist(), lengths, tokens)

    def damaged(self, reason: str) -> SamplerConfigError:
        return self._sequences.damaged(reason)
