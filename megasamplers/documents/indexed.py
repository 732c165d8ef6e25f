"""The documents of a file that has a table of them, read in place.

What Megatron calls a sequence is a document here, as it is to GPTDataset. Only packing looks at the groups of them, in
sentences.py.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from megasamplers._values import checked_index, shown
from megasamplers.documents import formats, storage
from megasamplers.documents.shard_file import Ranges, ShardFile
from megasamplers.documents.shards import prefix_of
from megasamplers.documents.store import Piece, Span, Store, Text
from megasamplers.errors import SamplerConfigError


class IndexedDocuments:
    """The documents in a pair of files from Megatron's `preprocess_data.py` or `IndexedDatasetBuilder`.

    `len()` counts them, `[i]` gives one's tokens as an array, and `lengths` has all their lengths. Tokens are read
    only when they are asked for. It pickles as its path. In a file from `--split-sentences`, each
    sentence counts as a document, as it does in Megatron's IndexedDataset.

    Args:
        prefix: The path without `.bin` or `.idx`, or the path of either file.

    Raises:
        SamplerConfigError: If a file is missing or of another kind, or the two don't match. The message names it.

    Example::

        documents = IndexedDocuments("data/web_text_document")
        text = tokenizer.decode(documents[0])
    """

    def __init__(self, prefix: str | os.PathLike[str] | ShardFile) -> None:
        self.store = IndexedStore(prefix)
        self.prefix = self.store.name

    @cached_property
    def lengths(self) -> np.ndarray:
        """The tokens in each document."""
        return self.store.lengths()

    def __len__(self) -> int:
        return self.store.documents

    def __getitem__(self, index: int) -> np.ndarray:
        return self.store.record(checked_index(index, len(self), "document"))["input_ids"].copy()  # To be writable.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prefix,)

    def __repr__(self) -> str:
        return f"IndexedDocuments({self.prefix!r}: {len(self):,} documents, {self.store.tokens:,} tokens)"


class IndexedStore(Store):
    def __init__(self, source: ShardFile | str | os.PathLike[str]) -> None:
        self.file = file = source if isinstance(source, ShardFile) else _open_pair(source)
        if file.layout.table is None:
            raise SamplerConfigError(
                f"{file.name} has no table of documents. Packing needs edges, and so does shuffling documents.\nUse "
                "Megatron's .bin/.idx pairs or datatrove's .ds with its .index, or train on it without packing."
            )
        self.name, self.documents, self.tokens = file.name, file.documents, file.tokens
        self.is_remote = file.is_remote

    def damaged(self, reason: str) -> SamplerConfigError:
        return self.file.damaged(reason)

    def lengths(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        return self.file.lengths([(first, self.documents if stop is None else stop)])

    def lengths_of(self, documents: np.ndarray) -> np.ndarray:
        return self.file.lengths([(document, document + 1) for document in documents.tolist()])

    def offset(self, document: int) -> int:
        return self.file.edge(document)

    def read(self, pieces: list[Piece]) -> Text:
        tokens, weights = self.file.read([(offset, offset + stop - start) for _, start, stop, offset in pieces])
        return Text(tokens, tokens, weights)

    def record(self, document: int) -> Mapping[str, Any]:
        return {"input_ids": self.file.stored(self.extents([(document, document + 1)]))}

    def parts(self, spans: list[Span]) -> tuple[Text, list[int]]:
        return self.parts_within([(document, document + 1) for document, _, _ in spans], spans)

    def parts_within(self, groups: Ranges, spans: list[Span]) -> tuple[Text, list[int]]:
        """The same, where each span counts from the start of a range of documents."""
        extents = zip(self.extents(groups), spans, strict=True)
        tokens, weights = self.file.read([(begin + start, begin + stop) for (begin, _), (_, start, stop) in extents])
        return Text(tokens, tokens, weights), [stop - start for _, start, stop in spans]

    def extents(self, groups: Ranges) -> Ranges:
        """The tokens of each range of documents."""
        edges = self.file.edges_of([document for group in groups for document in group])
        extents, at = list(zip(edges[::2], edges[1::2], strict=True)), 0
        sums = list(accumulate(self.file.lengths(groups).tolist(), initial=0))
        for (first, stop), (begin, end) in zip(groups, extents, strict=True):
            if begin > end or end - begin != sums[at + stop - first] - sums[at]:
                raise self.damaged(f"the length and the offsets of document {first} disagree")
            at += stop - first
        return extents

    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterator[np.ndarray]:
        yield self.file.lengths([(first, min(first + lengths, self.documents)) for first in firsts])
        yield self.file.stored([(start, min(start + tokens, self.tokens)) for start in self.file.edges_of(firsts)])


def _open_pair(prefix: str | os.PathLike[str]) -> ShardFile:
    if not isinstance(prefix, str | os.PathLike) or "\0" in str(prefix):
        raise SamplerConfigError(f"prefix={shown(prefix)} must be the path of a .bin/.idx pair.")
    name = storage.located(prefix_of(os.fspath(prefix)))
    if missing := [path for path in (f"{name}.idx", f"{name}.bin") if not storage.exists(path)]:
        raise SamplerConfigError(
            f"Can't read {missing[0]}: No such file or directory.\nGive the path that a .bin and an .idx file share, "
            "such as data/web_text_document."
        )
    data = storage.glimpse(f"{name}.bin")
    return ShardFile.of(name, data, formats.megatron(data))
