"""Datasets laid end to end, each of which counts its own epochs."""

from __future__ import annotations

import hashlib
import json
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from megasamplers._values import checked_index
from megasamplers.corpus.account.records import Content, Recipe, Shard, Stream
from megasamplers.corpus.sharing import for_each, shared
from megasamplers.corpus.streams import rows_of
from megasamplers.datasets.identity import identity_of
from megasamplers.datasets.padded import without_loss
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.shard_file import ShardFile
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import groups
from megasamplers.rows.chunked import ChunkedDataset
from megasamplers.rows.contiguous import ContiguousRows
from megasamplers.rows.equal import EqualRows
from megasamplers.rows.packed import PackedDataset
from megasamplers.sampling.costs import RowSizes, row_sizes_of


class Shards(Dataset[Any]):
    """A source that is made of files, with a dataset for each. A Corpus also joins all its shards in one."""

    def __init__(self, datasets: Sequence[Any], names: Sequence[str]) -> None:
        self.datasets, self.names = list(datasets), list(names)
        self.starts = list(accumulate(map(len, self.datasets), initial=0))
        self._sizers: dict[int, RowSizes] = {}
        self._sampled: dict[int, Any] = {}
        self._streams: dict[Stream, EqualRows] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int | None) -> Any:
        """Megatron pads a batch with the index None, which gives a row with no loss."""
        return without_loss(self.get_in_epoch(0, 0)) if index is None else self.get_in_epoch(index, 0)

    def shard_of(self, index: int) -> tuple[int, int]:
        """A row's shard, and its index there."""
        index = checked_index(index, self.starts[-1])
        shard = bisect_right(self.starts, index) - 1
        return shard, index - self.starts[shard]

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        """Row `index` as it is in that epoch of its shard."""
        shard, index = self.shard_of(index)
        rows = self.datasets[shard]
        return rows.get_in_epoch(index, epoch) if knows_epochs(rows) else rows[index]

    def rows_of(self, stream: Stream) -> EqualRows:
        if stream not in self._streams:
            self._streams[stream] = rows_of(stream, self.datasets[stream.shard])
        return self._streams[stream]

    def file_of(self, shard: int) -> ShardFile | None:
        rows = self.datasets[shard]
        store = rows.extent[0] if type(rows) in (ChunkedDataset, PackedDataset) else None
        return rows.file if type(rows) is ContiguousRows else store.file if isinstance(store, IndexedStore) else None

    def read_ahead(self, index: int, epoch: int, recipe: Recipe | None) -> None:
        shard, row = (recipe.stream.shard, 0) if recipe else self.shard_of(index)
        if not ((file := self.file_of(shard)) and file.is_remote):
            return
        rows = self.rows_of(recipe.stream) if recipe else self.datasets[shard]
        # No tensor is made: masks may be far larger than tokens, and a thread inside torch at exit aborts the process.
        if isinstance(rows, EqualRows):
            rows.text_of(recipe.ranges if recipe else [(row * rows.seq_length, (row + 1) * rows.seq_length)], epoch)
        else:
            rows.store.parts(rows.spans(row, epoch))

    def as_prefixes(self, shards: list[int]) -> list[Any]:
        """The `data` that each would have as a prefix, or None if it can't be one. One rank reads for all."""

        def sampled(shard: int) -> Any:
            file = self.file_of(shard)
            return IndexedStore(file).fingerprint if file and file.documents else None

        if wanted := [shard for shard in shards if self.records[shard].data is None and shard not in self._sampled]:
            remote = any(file and file.is_remote for file in map(self.file_of, wanted))
            question = [self.records[shard].content for shard in wanted]
            found = shared(
                question, lambda: for_each(sampled, wanted, "Compared %d of %d shards with the saved ones.", remote)
            )
            self._sampled.update(zip(wanted, found, strict=True))
        return [self._sampled.get(shard, self.records[shard].data) for shard in shards]

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of its documents' lengths, and the sum of their squares."""
        sizes = np.empty((len(indices), 2))
        for shard, places in groups(np.searchsorted(self.starts, indices, "right") - 1):
            if shard not in self._sizers:
                self._sizers[shard] = row_sizes_of(self.datasets[shard], f"the source {self.names[shard]}")
            sizes[places] = self._sizers[shard](indices[places] - self.starts[shard], epochs[places])
        return sizes

    @cached_property
    def records(self) -> list[Shard]:
        return [record_of(rows, name) for rows, name in zip(self.datasets, self.names, strict=True)]

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The shards' contents in their order, and the options that decide which tokens a row holds."""
        digest = hashlib.sha256(json.dumps([shard[1:] for shard in self.records], sort_keys=True).encode())
        options = (self.records[0].options if self.records else None) or {}
        data = {"shards": len(self.records), "sample": digest.hexdigest()[:16]}
        return {"data": data, "options": {key: options[key] for key in options.keys() - {"split", "histogram"}}}

    @property
    def collate_fn(self) -> Any:
        """That of the datasets, if they have one."""
        own = [getattr(rows, "collate_fn", None) if knows_epochs(rows) else None for rows in self.datasets]
        if len({getattr(function, "__func__", function) for function in own}) > 1:
            raise SamplerConfigError("The sources collate their rows in different ways. Give the loader a collate_fn.")
        return own[0] if own else None

    def __repr__(self) -> str:
        return f"Shards({len(self):,} rows in {len(self.datasets):,} shards)"


def record_of(rows: Any, name: str) -> Shard:
    """A dataset without a fingerprint is known by its name and length."""
    if type(rows) is ContiguousRows:
        options = {"packing": "chunk", "seq_length": rows.seq_length, "seed": rows.seed, "shuffle": True}
        options["split"] = rows.document_range and list(rows.document_range)
        return Shard(
            name, len(rows), None, options, Content(rows.file.tokens, rows.file.head, rows.file.tail), rows.span
        )
    if type(rows) in (ChunkedDataset, PackedDataset):  # Theirs needs no check, which would add up over many sources.
        store, documents = rows.extent
        if not isinstance(store, IndexedStore):
            return Shard(name, len(rows), **rows.fingerprint, span=getattr(rows, "span", None))
        start, stop = store.file.edges_of(documents)
        content = Content(store.tokens, store.file.head, store.file.tail)
        return Shard(name, len(rows), **rows.fingerprint, content=content, span=(start, stop))
    own = identity.fingerprint if (identity := identity_of(rows)) else {"name": name}
    in_parts = isinstance(own, dict) and own.keys() == {"data", "options"}
    return Shard(name, len(rows), **(own if in_parts else {"data": own}))
