"""The rows of a GPTDataset, for a run that goes on with what stock Megatron has left of a file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers.documents import storage
from megasamplers.documents.shard_file import Ranges, ShardFile
from megasamplers.documents.store import Piece
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.cache import TABLES, header_of
from megasamplers.megatron_data.tables import Source
from megasamplers.rows.equal import EqualRows


class MegatronRows(EqualRows):
    """Its stream is that dataset's rows, in the dataset's own order.

    `tables` is what the names of its tables begin with. They are read as they are needed, because in memory they would
    take 18 GB for a trillion tokens. Without it they are built in memory.
    """

    def __init__(self, file: ShardFile, source: Source, tables: str | None, **options: Any) -> None:
        super().__init__(source.seq_length, **options)
        self.file, self._source, self._start = file, source, tables

    @cached_property
    def _tables(self) -> Sequence[Any]:
        if self._start is None:
            return self._source.tables(self.file.lengths([(0, self.file.documents)]))
        return [_Table(self._start + name) for name in TABLES]

    def stretches(self, ranges: Ranges, epoch: int) -> list[list[Piece]]:
        length = self.seq_length
        rows = ((row, start, stop) for start, stop in ranges for row in range(start // length, -(-stop // length)))
        return [self._pieces(n, max(start - n * length, 0), min(stop - n * length, length)) for n, start, stop in rows]

    def _pieces(self, row: int, start: int, last: int) -> list[Piece]:
        """Those tokens of a row, with the last."""
        documents, starts, order = self._tables
        place = int(order[row : row + 1][0])
        (first, at), (final, end) = starts[place : place + 2].tolist()
        numbers = documents[first : final + 1].tolist()
        edges = self.file.edges_of([edge for number in numbers for edge in (number, number + 1)])
        if sum(edges[1:-1:2]) - sum(edges[:-2:2]) + end - at != self.seq_length:
            raise SamplerConfigError(
                f"Megatron's tables {self._start}* were not built for {self.file.name} as it is now. Delete them."
            )
        pieces = []
        for number, begin, finish in zip(numbers, edges[::2], edges[1::2], strict=True):
            if (low := max(at + start, 0)) < (high := min(at + last + 1, finish - begin)):
                pieces.append((number, low, high, begin + low))
            at -= finish - begin
        return pieces

    def places(self, start: int, stop: int, epoch: int) -> list[tuple[int, int]]:
        documents, starts, order = (table[:] for table in self._tables)
        first, last = self.file.document_at(start), self.file.document_at(stop - 1)
        places, rows = np.flatnonzero((first <= documents) & (documents <= last)), np.zeros(len(order) + 2, np.int64)
        np.add.at(rows, np.maximum(np.searchsorted(starts[:, 0], places) - 1, 0), 1)
        np.add.at(rows, np.searchsorted(starts[:, 0], places, "right"), -1)
        found = np.flatnonzero(rows.cumsum()[order]).tolist()
        return [(row * self.seq_length, (row + 1) * self.seq_length) for row in found]


class _Table:
    """A saved array that can be sliced. A map would hold a descriptor, and there may be thousands."""

    def __init__(self, path: str) -> None:
        seen = storage.glimpse(path)
        (self._rows, *self._shape), self._dtype = header_of(header := io.BytesIO(seen.first))
        self._file, self._start = seen.file, header.tell()
        self._width = self._dtype.itemsize * (self._shape[0] if self._shape else 1)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self._rows)
        data = self._file.read([(self._start + start * self._width, self._start + stop * self._width)])
        return np.frombuffer(data, self._dtype).reshape(-1, *self._shape)
