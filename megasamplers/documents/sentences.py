"""Whole documents from a file of Megatron's `--split-sentences`, in which each sentence is a sequence of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.store import Piece, Span, Store, Text
from megasamplers.errors import SamplerConfigError

_PIECE, _SAMPLE = 2**18, 1024  # Edges that are read together.


def joined(store: Store) -> JoinedStore | None:
    """None unless some document has several sequences."""
    if not isinstance(store, IndexedStore):
        return None
    file, count = store.file, store.file.layout.groups
    if count <= 2:  # Some writers end no document, or one at the very end.
        return None
    if count == store.documents + 1:  # One each, unless empty documents happen to make up for the longer ones.
        pieces: Iterable[np.ndarray] = [file.groups(max(count - _SAMPLE, 0) // 2, _SAMPLE)]
    else:
        pieces = (file.groups(first, _PIECE + 1) for first in range(0, count, _PIECE))
    return JoinedStore(store) if any((np.diff(edges) > 1).any() for edges in pieces) else None


class JoinedStore(Store):
    """The tokens of `sequences`, in the documents that its index groups them into."""

    def __init__(self, sequences: IndexedStore) -> None:
        self._sequences, self.name, self.tokens = sequences, sequences.name, sequences.tokens
        edges, count = sequences.file.groups(0, sequences.file.layout.groups), sequences.documents
        if edges[0] or edges[-1] > count or (edges[1:] < edges[:-1]).any():
            raise self.damaged("its table of documents doesn't count up through its sequences")
        self._edges = np.concatenate([edges, np.arange(edges[-1] + 1, count + 1)])  # Those in no document stand alone.
        self.documents = len(self._edges) - 1
        self._lengths = np.empty(self.documents, np.int32)
        for first in range(0, self.documents, _PIECE):
            part = self._edges[first : first + _PIECE + 1]
            lengths = np.diff(sequences.file.edges(int(part[0]), int(part[-1]))[part - part[0]])
            whole(f"the length of a document of {self.name}", int(lengths.max()), 0, 2**31 - 1)
            self._lengths[first : first + _PIECE] = lengths

    def holding(self, sequence: int) -> int:
        """The number of that sequence's document."""
        return int(np.searchsorted(self._edges, sequence, "right")) - 1

    def lengths(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        return self._lengths[first:stop]

    def offset(self, document: int) -> int:
        return self._sequences.offset(int(self._edges[document]))

    def read(self, pieces: list[Piece]) -> Text:
        return self._sequences.read(pieces)

    def record(self, document: int) -> Mapping[str, Any]:
        return {"input_ids": self._sequences.file.stored(self._sequences.extents([self._group(document)]))}

    def parts(self, spans: list[Span]) -> tuple[Text, list[int]]:
        return self._sequences.parts_within([self._group(document) for document, _, _ in spans], spans)

    def _group(self, document: int) -> tuple[int, int]:
        return self._edges.item(document), self._edges.item(document + 1)

    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterable[np.ndarray]:
        return self._sequences.samples(self._edges[firsts].tolist(), lengths, tokens)

    def damaged(self, reason: str) -> SamplerConfigError:
        return self._sequences.damaged(reason)
