"""One opened file of tokens, in any format. All tokens on disk are read through this."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from megasamplers._values import cached, whole
from megasamplers.documents import formats
from megasamplers.documents.formats import IDX_HEADER, Layout
from megasamplers.documents.storage import AnyFile, Glimpse, RemoteFile, file_from
from megasamplers.errors import SamplerConfigError

Ranges = Sequence[tuple[int, int]]

_END = 1024  # Tokens at each end by which a shard is known. Saved state depends on it.


@dataclasses.dataclass(frozen=True)
class ShardFile:
    """A file of tokens. It holds no table, so thousands are cheap to keep and to send.

    `head` and `tail` are digests of the values of its first and last 1,024 tokens, after a "=" if those are all one
    token. `documents` is 0 if it has no table of them. What Megatron calls a sequence is a document here.
    """

    name: str
    tokens: int
    head: str
    tail: str
    data: AnyFile = dataclasses.field(compare=False, repr=False)
    layout: Layout = dataclasses.field(compare=False, repr=False)
    excluded: tuple[tuple[int, int], ...] = ()  # In order, and apart.
    stand_in: int = 0

    @classmethod
    def of(cls, name: str, data: Glimpse, layout: Layout) -> ShardFile:
        dtype, size = np.dtype(layout.dtype), data.file.size
        tokens = (size - layout.start) // dtype.itemsize
        length = min(tokens, _END) * dtype.itemsize
        head, tail = (_digest(np.frombuffer(data.read(at, at + length), dtype)) for at in (layout.start, size - length))
        return cls(name, tokens, head, tail, data.file, layout)

    def as_json(self) -> list[Any]:
        """For another process of the same job. It has paths and dates, so it is nothing to save or to compare."""
        files = [file and file.as_json() for file in (self.data, self.layout.table, self.layout.loss)]
        excluded = [list(pair) for pair in self.excluded]
        return [self.name, self.tokens, self.head, self.tail, files, list(self.layout[:-2]), excluded, self.stand_in]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> ShardFile:
        name, tokens, head, tail, files, layout, excluded, stand_in = values
        data, table, loss = (file and file_from(file) for file in files)
        layout = Layout._make([*layout, table, loss])
        return cls(name, tokens, head, tail, data, layout, tuple(map(tuple, excluded)), stand_in)

    @property
    def documents(self) -> int:
        return self.layout.documents

    @property
    def is_remote(self) -> bool:
        return isinstance(self.data, RemoteFile)

    @cached
    def dtype(self) -> np.dtype:
        return np.dtype(self.layout.dtype)

    def excluding(self, ranges: Ranges, token: int) -> ShardFile:
        """A copy that also gives `token`, with no loss, in place of each token in those half-open ranges."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted((int(start), int(stop)) for start, stop in (*self.excluded, *ranges)):
            if not 0 <= start <= stop <= self.tokens:
                raise SamplerConfigError(
                    f"Tokens {start}:{stop} can't be excluded from {self.name}. Give a range within 0:{self.tokens}."
                )
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            elif start < stop:
                merged.append((start, stop))
        return dataclasses.replace(self, excluded=tuple(merged), stand_in=whole("token", token))

    def stored(self, ranges: Ranges) -> np.ndarray:
        """The tokens in those ranges as the file has them, end to end and read-only."""
        dtype, at = self.dtype, self.layout.start
        width = dtype.itemsize
        return np.frombuffer(self.data.read([(at + start * width, at + stop * width) for start, stop in ranges]), dtype)

    def read(self, ranges: Ranges) -> tuple[np.ndarray, np.ndarray | None]:
        """The tokens to train on, as new int64, and each one's weight as a label. None is all ones."""
        tokens, weights = self.stored(ranges).astype(np.int64), None
        if self.layout.loss:
            weights = (np.frombuffer(self.layout.loss.read(ranges), np.uint8) != 0).astype(np.float32)
        at = 0
        for start, stop in ranges if self.excluded else ():
            which = bisect_right(self.excluded, start, key=itemgetter(1))
            while which < len(self.excluded) and self.excluded[which][0] < stop:
                low, high = self.excluded[which]
                here = slice(at + max(low, start) - start, at + min(high, stop) - start)
                weights = np.ones(len(tokens), np.float32) if weights is None else weights
                tokens[here], weights[here], which = self.stand_in, 0, which + 1
            at += stop - start
        return tokens, weights

    def edge(self, document: int) -> int:
        """A document's first token. `edge(documents)` is `tokens`."""
        return self.edges_of([whole(f"a document of {self.name}", document, 0, self.documents)])[0]

    def edges_of(self, documents: Sequence[int]) -> list[int]:
        """`edge` of each, in one call to the storage. Neighbours share a read."""
        edges = {0: 0, self.documents: self.tokens}
        if wanted := {*documents} - edges.keys():
            inner, (at, unit) = sorted(wanted), self._starts
            runs = [n for n in inner if n - 1 not in wanted], [n + 1 for n in inner if n + 1 not in wanted]
            starts, inside = np.divmod(self._table("<i8", at, [*zip(*runs, strict=True)]), unit)
            edges.update(zip(inner, found := starts.tolist(), strict=True))
            if inside.any() or min(found) < 0 or max(found) > self.tokens:
                raise self.damaged("an offset lies outside the tokens, or inside one")
        return [edges[document] for document in documents]

    @property
    def _starts(self) -> tuple[int, int]:
        """The byte at which the table has, or would have, the first document's start, and the units in a token."""
        if self.layout.format == "megatron":
            return IDX_HEADER.size + 4 * self.documents, self.dtype.itemsize
        return -8, 1

    def edges(self, first: int, last: int) -> np.ndarray:
        """`edge` of each document from `first` to `last`, both included."""
        (at, unit), edges = self._starts, np.full(last - first + 1, self.tokens, np.int64)
        low = max(first, 1)
        starts = self._table("<i8", at, [(low, max(min(last + 1, self.documents), low))])
        edges[: low - first], edges[low - first :][: len(starts)] = 0, starts // unit
        if (starts % unit).any() or edges[0] < 0 or edges[-1] > self.tokens or (edges[1:] < edges[:-1]).any():
            raise self.damaged(f"the offsets from document {first} on don't ascend through the tokens")
        return edges

    def lengths(self, ranges: Ranges) -> np.ndarray:
        """Those of the documents in each half-open range, as int32."""
        if self.layout.format == "megatron":
            return self._table("<i4", IDX_HEADER.size, ranges)
        lengths = np.concatenate([np.diff(self.edges(*pair)) for pair in ranges])
        whole(f"the length of a document of {self.name}", int(lengths.max(initial=0)), 0, 2**31 - 1)
        return lengths.astype(np.int32)

    def groups(self, first: int, count: int) -> np.ndarray:
        """Up to `count` entries of Megatron's table that says at which sequence each group begins."""
        stop = min(first + count, self.layout.groups)
        return self._table("<i8", IDX_HEADER.size + 12 * self.documents, [(first, stop)])

    def document_at(self, token: int) -> int:
        """The document that holds a token."""
        token = whole(f"a token of {self.name}", token, 0, self.tokens - 1)
        if not self.documents:
            raise self._no_table()
        return bisect_right(range(self.documents), token, 1, key=self.edge) - 1

    def damaged(self, reason: str) -> SamplerConfigError:
        return formats.damaged((self.layout.table or self.data).path, reason)

    def _table(self, dtype: str, at: int, ranges: Ranges) -> np.ndarray:
        if self.layout.table is None:
            raise self._no_table()
        width = int(dtype[-1])
        ranges = [(at + start * width, at + stop * width) for start, stop in ranges]
        return np.frombuffer(self.layout.table.read(ranges), dtype)

    def _no_table(self) -> SamplerConfigError:
        return SamplerConfigError(f"{self.name} has no table of documents. Name a range of its tokens instead.")


def _digest(tokens: np.ndarray) -> str:
    # Megatron allows floats, and a damaged header may claim them.
    with np.errstate(invalid="ignore") if tokens.dtype.kind == "f" else contextlib.nullcontext():
        values = tokens.astype("<i8").tobytes()
    repeated = len(values) > 0 and values == values[:8] * len(tokens)
    return "=" * repeated + hashlib.sha256(values).hexdigest()[:12]
