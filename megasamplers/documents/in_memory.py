"""Documents in any form that people have them in."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.documents.indexed import IndexedDocuments, IndexedStore
from megasamplers.documents.records import COLUMNS, inner_lengths, text_in
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.store import Piece, Span, Store, Text
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.budget.order import checked_lengths

_QUIET_UP_TO = 50_000
_BLOCK = 1024  # Documents for each offset that is kept.


def store_of(documents: Any, lengths: Any = None) -> Store:
    """`lengths`, if given, has to be the documents' own."""
    if isinstance(documents, IndexedDocuments):
        store: Store = documents.store
    elif isinstance(documents, ShardFile | str | os.PathLike):
        store = IndexedStore(documents)
    elif os.path.isfile(f"{getattr(documents, 'path_prefix', '')}.bin") and hasattr(documents, "sequence_lengths"):
        store = IndexedStore(documents.path_prefix)  # megatron-core's IndexedDataset.
    else:
        return SequenceStore(documents, lengths)
    if lengths is not None and not np.array_equal(lengths, store.lengths()):
        raise SamplerConfigError(f"lengths differs from the lengths in {store.name}.idx. Leave it out.")
    return store


class SequenceStore(Store):
    """Anything that can be indexed, and gives tokens or a dict with `input_ids`."""

    def __init__(self, documents: Any, lengths: Any) -> None:
        self.name = f"a {type(documents).__name__}"
        if isinstance(documents, Mapping) or not (hasattr(documents, "__getitem__") and hasattr(documents, "__len__")):
            raise SamplerConfigError(
                f"documents is {self.name}, which can't be indexed by number. Give an IndexedDocuments, one split of a "
                "Hugging Face dataset, or a list of token arrays."
            )
        self._documents, self.documents = documents, len(documents)
        # A transform may make other tokens than the table holds.
        in_arrow = hasattr(documents, "with_format") and documents.format["type"] != "custom"
        if in_arrow:
            if "input_ids" not in documents.column_names:
                raise self.damaged(f"it has no column input_ids, only {documents.column_names}. Tokenise it first")
            columns = [name for name in COLUMNS if name in documents.column_names]
            self._documents = documents.select_columns(columns).with_format("numpy")
        for name in ("lengths", "sequence_lengths"):
            lengths = getattr(documents, name, None) if lengths is None else lengths
        if lengths is None:
            lengths = self._lengths_in_arrow() if in_arrow else self._measured()
        is_array = isinstance(lengths, np.ndarray) and lengths.ndim == 1 and lengths.dtype.kind in "iu"
        self._lengths: np.ndarray = lengths if is_array else checked_lengths("lengths", lengths)  # Not a copy.
        if len(self._lengths) != self.documents:
            raise SamplerConfigError(f"lengths has {len(self._lengths)} entries for {self.documents} documents.")
        for bound in (self._lengths.min(initial=0), self._lengths.max(initial=0)):
            whole("a document's length", int(bound), 0, 2**31 - 1)
        self.tokens = int(self._lengths.sum(dtype=np.int64))

    def _lengths_in_arrow(self) -> np.ndarray:
        from pyarrow import compute, types

        tables = self._documents.select_columns(["input_ids"]).with_format("arrow").iter(batch_size=2**16)
        lengths = [np.empty(0, np.int32)]
        for column in (table["input_ids"] for table in tables):
            if column.null_count or not types.is_nested(column.type):
                raise self.damaged("input_ids must be a list of tokens in every row")
            lengths.append(compute.list_value_length(column).to_numpy())
        return np.concatenate(lengths)

    def _measured(self) -> np.ndarray:
        numbers: Any = range(self.documents)
        if self.documents > _QUIET_UP_TO:
            from rich.console import Console
            from rich.progress import track

            numbers = track(
                numbers, "Measuring documents (give lengths to skip this)", console=Console(file=sys.stderr)
            )
        return np.fromiter((len(self._fetch(number)["input_ids"]) for number in numbers), np.int32, self.documents)

    def _fetch(self, document: int) -> Mapping[str, Any]:
        given = self._documents[document]
        record = given if isinstance(given, Mapping) else {"input_ids": given}
        tokens = record.get("input_ids")
        if isinstance(tokens, str) or not hasattr(tokens, "__len__") or getattr(tokens, "ndim", 1) != 1:
            raise self.damaged(f"document {document} is {shown(given)}, and not tokens or a dict with input_ids")
        return record

    def record(self, document: int) -> Mapping[str, Any]:
        record = self._fetch(document)
        tokens = np.asarray(record["input_ids"])
        if tokens.shape != (self._lengths[document],) or tokens.dtype.kind not in "iuf":
            raise self.damaged(f"document {document} is not {self._lengths[document]} tokens: it is {shown(tokens)}")
        if record.get("attention_mask") is not None and not np.asarray(record["attention_mask"]).all():
            raise self.damaged(f"document {document} is padded, by its attention_mask. Tokenise with padding=False")
        return {**record, "input_ids": tokens}

    def offset(self, document: int) -> int:
        if document in (0, self.documents):
            return self.tokens if document else 0
        block = document // _BLOCK
        return int(self._block_starts[block] + self._lengths[block * _BLOCK : document].sum(dtype=np.int64))

    def columns(self) -> set[str]:
        return set(self._fetch(0)) if self.documents else set()

    def lengths(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        return self._lengths[first:stop]

    @cached_property
    def _block_starts(self) -> np.ndarray:
        blocks = self._lengths[: self.documents - self.documents % _BLOCK].reshape(-1, _BLOCK)
        return np.append(0, blocks.sum(axis=1, dtype=np.int64).cumsum())

    def read(self, pieces: list[Piece]) -> Text:
        return _joined([text_in(self, number, self.record(number), start, stop) for number, start, stop, _ in pieces])

    def parts(self, spans: list[Span]) -> tuple[Text, list[int]]:
        places = [(self, document, self.record(document), start, stop) for document, start, stop in spans]
        text = _joined([text_in(*place) for place in places])
        return text, [length for place in places for length in inner_lengths(*place)]

    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterator[np.ndarray]:
        yield from (self._lengths[first : first + lengths] for first in firsts)
        for first in firsts:
            document, left = first, tokens
            while left and document < self.documents:
                part = self.record(document)["input_ids"][:left]
                yield part
                document, left = document + 1, left - len(part)


def _joined(parts: list[Text]) -> Text:
    tokens = np.concatenate([part.tokens for part in parts], dtype=np.int64, casting="unsafe")
    if all(part.weights is None for part in parts):
        return Text(tokens, tokens, None)
    targets = np.concatenate([part.targets for part in parts], dtype=np.int64, casting="unsafe")
    weights = [np.ones(len(part.tokens)) if part.weights is None else part.weights for part in parts]
    return Text(tokens, targets, np.concatenate(weights, dtype=np.float32))
