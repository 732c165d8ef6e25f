"""What rows need from documents, wherever those are kept."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import cached, listed, shown, whole
from megasamplers.errors import SamplerConfigError

Span = tuple[int, int, int]  # A document, and a start and a stop in it.
Piece = tuple[int, int, int, int]  # A document, a start and a stop in it, and that start's offset in the whole stream.

# Saved fingerprints depend on these: how many places are sampled, and how many lengths and tokens at each.
_PLACES, _LENGTHS, _TOKENS = 8, 256, 2048


class Text(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray  # What should be predicted at each token's place, from those before it.
    weights: np.ndarray | None  # Of that in the loss. None is all ones.


class Store(abc.ABC):
    """Documents that lie end to end in one stream of tokens."""

    name: str
    documents: int
    tokens: int
    is_remote = False

    @abc.abstractmethod
    def lengths(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        """Those of all documents, or of a range of them."""

    def lengths_of(self, documents: np.ndarray) -> np.ndarray:
        return self.lengths()[documents]

    @abc.abstractmethod
    def offset(self, document: int) -> int:
        """Where a document starts in the stream. `offset(documents)` is `tokens`."""

    @abc.abstractmethod
    def read(self, pieces: list[Piece]) -> Text:
        """The pieces, joined in new arrays. Tokens and targets are int64, and may be one array."""

    @abc.abstractmethod
    def record(self, document: int) -> Mapping[str, Any]:
        """A document's `input_ids`, and whatever else it has, as they are stored."""

    @abc.abstractmethod
    def parts(self, spans: list[Span]) -> tuple[Text, list[int]]:
        """The spans as `read` joins them, and their documents' lengths: several for one that was packed before."""

    @abc.abstractmethod
    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterable[np.ndarray]:
        """Up to that many lengths from each of those documents on, and then the same for tokens."""

    def damaged(self, reason: str) -> SamplerConfigError:
        return SamplerConfigError(f"The documents ({self.name}) can't be used: {reason}.")

    def columns(self) -> set[str]:
        return {"input_ids"}

    @cached
    def fingerprint(self) -> dict[str, Any]:
        """The counts and a fixed sample, so its cost doesn't grow with the data. Neither path nor dtype counts."""
        firsts = sorted({(self.documents - 1) * place // (_PLACES - 1) for place in range(_PLACES)})
        digest = hashlib.sha256()
        for part in self.samples(firsts, _LENGTHS, _TOKENS) if self.documents else ():
            digest.update(part.astype("<i4").data)
        return {"documents": self.documents, "tokens": self.tokens, "sample": digest.hexdigest()[:16]}

    def checked_range(self, document_range: Any) -> tuple[int, int]:
        if document_range is None:
            return 0, self.documents
        ends = listed("document_range", document_range)
        if len(ends) != 2:
            raise SamplerConfigError(f"document_range={shown(document_range)} must be a pair: (first, stop).")
        first = whole("the start of document_range", ends[0], 0, self.documents)
        return first, whole("the end of document_range", ends[1], first, self.documents)
