"""Whole documents, packed into rows."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from megasamplers import kernels
from megasamplers._values import checked_index, choice, flag, whole
from megasamplers.documents.in_memory import store_of
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.sentences import joined
from megasamplers.documents.store import Store
from megasamplers.errors import SamplerConfigError
from megasamplers.kernels import twin
from megasamplers.orders.base import digest
from megasamplers.orders.keyed import derive_one
from megasamplers.rows.best_fit import BestFit, rows_needed
from megasamplers.rows.formats import FORMATS, Row, collate_packed

_PIECE = 2**16  # Lengths looked at together: few enough for the temporaries to stay in the processor's cache.
_LARGE = 2**20  # Documents from which on the tables are made at once, so that forked workers share them.


class PackedDataset(Dataset[dict[str, Any]]):
    """Whole documents in rows of at most `max_length` tokens, packed by best-fit-decreasing.

    Every epoch has the same number of rows and each document once. Documents of equal length trade places from epoch
    to epoch. Rows are sorted by what they hold, so use a sampler that shuffles. `collate_fn` lays a micro-batch end to
    end as one row, in which neither attention nor a label crosses from one document to the next.

    Args:
        documents: As for ChunkedDataset, with their prompt masks. One that was packed before keeps the edges in its
            `seq_lengths` or `position_ids`. The sentences of a file from `--split-sentences` are joined again.
        max_length: The most tokens in a row.
        lengths: Each document's length, for documents that would otherwise have to be read to find it.
        seed: Chooses which documents of equal length go where.
        format: "megatron" for what PackedSeqParams needs, or "transformers" for `model(**batch)`.
        oversized: What to do with a longer document: "raise", "split", "truncate" or "skip".
        multiple: Each document is padded to a multiple of this, as context parallelism needs.
        pad_token: The token that does so.
        document_range: `(first, stop)`, to use only those documents. They keep their numbers. In a file of sentences it
            counts those, as IndexedDocuments does, and a document goes where its last sentence does.
        join_sentences: With False, each sentence of such a file is packed by itself. Version 0.2 did that, and a run
            that resumes from its state keeps those rows.

    Raises:
        SamplerConfigError: For a bad argument, a document that is too long, or damaged documents.

    >>> rows = PackedDataset([[1, 2, 3], [4, 5, 6, 7], [8, 9]], max_length=6, format="transformers")
    >>> [row["input_ids"].tolist() for row in rows], rows[1]["labels"].tolist()
    ([[1, 2, 3], [4, 5, 6, 7, 8, 9]], [-100, 5, 6, 7, -100, 9])
    """

    collate_fn = staticmethod(collate_packed)
    """Lays a micro-batch end to end as one row of shape `(1, tokens)`. A ResumableLoader uses it by itself."""

    def __init__(
        self,
        documents: Any,
        max_length: int,
        *,
        lengths: Any = None,
        seed: int = 0,
        format: str = "megatron",
        oversized: str = "raise",
        multiple: int = 1,
        pad_token: int = 0,
        document_range: tuple[int, int] | None = None,
        join_sentences: bool = True,
    ) -> None:
        self.max_length, self.seed = whole("max_length", max_length, 1, 2**24), whole("seed", seed, 0, 2**64 - 1)
        self.format, self.pad_token = choice("format", format, FORMATS), whole("pad_token", pad_token)
        self.oversized = choice("oversized", oversized, ("raise", "split", "truncate", "skip"))
        self.multiple = whole("multiple", multiple, 1, self.max_length)
        self._room = self.max_length - self.max_length % self.multiple
        self.documents, self._given = documents, store_of(documents, lengths)
        self._given_range = first, stop = self._given.checked_range(document_range)
        if self.multiple > 1 and "seq_lengths" in self._given.columns():
            raise self._no_room_for_padding()
        if flag("join_sentences", join_sentences) and (store := joined(self._given)):
            self._pack(store, store.holding(first), store.holding(stop))
        else:
            self._pack(self._given, first, stop)

    def as_saved(self, fingerprint: Mapping[str, Any]) -> PackedDataset | None:
        """The rows of version 0.2, which packed each sentence by itself, if `fingerprint` is theirs. Otherwise None."""
        if self.store is self._given or not isinstance(fingerprint, Mapping):
            return None
        options, earlier = fingerprint.get("options"), copy.copy(self)
        if fingerprint.get("data") != self._given.fingerprint or not isinstance(options, Mapping):
            return None
        if "joined" in options or options.get("split") != list(self._given_range):
            return None
        if options.get("oversized") == "raise":  # Every sentence fitted. Whole documents may since have needed more.
            earlier.oversized = "raise"
        try:
            earlier._pack(self._given, *self._given_range)  # noqa: SLF001
        except SamplerConfigError:
            return None
        return earlier if earlier.fingerprint["options"] == options else None

    def _pack(self, store: Store, first: int, stop: int) -> None:
        self.store, self.document_range = store, (first, stop)
        whole("the number of documents", stop - first, 0, 2**32 - 1)

        counts, self.num_tokens = np.zeros(self._room // self.multiple + 1, np.int64), 0
        too_long = [np.empty((2, 0), np.uint32)]  # Their places in the range, and their lengths.
        unseen = self.store.offset(stop) - self.store.offset(first)
        for start, given, kept in self._lengths():
            unseen -= int(given.sum())
            histogram = np.bincount(self._size_of(kept))
            counts[: len(histogram)] += histogram
            longer = np.flatnonzero(given > self._room)
            too_long.append(np.array([longer + (start - first), given[longer]], np.uint32))
            self.num_tokens += int((given if self.oversized == "split" else kept).sum())
        if unseen:
            raise self.store.damaged("its lengths don't add up to what its offsets say")
        self._set_too_long(*np.concatenate(too_long, axis=1))

        # The documents from the largest size down, and where each size begins among them. Those of size 0 come last.
        self._sizes = np.flatnonzero(counts[1:])[::-1] + 1
        self._begins = np.concatenate([[0], np.cumsum(counts[self._sizes])])
        self._made: tuple[BestFit, np.ndarray] | None = None
        # Of thousands of files, many may be idle. But from a store, each worker would fetch the lengths again.
        can_wait = isinstance(store, IndexedStore) and stop - first < _LARGE and not store.is_remote
        self._packed_rows = rows_needed(*self._histogram()) if can_wait else self._tables()[0].rows

    def _histogram(self) -> tuple[list[int], list[int], int]:
        return self._sizes.tolist(), np.diff(self._begins).tolist(), self._room // self.multiple

    def _tables(self) -> tuple[BestFit, np.ndarray]:
        """The rows' slots, and the document in each before an epoch shuffles them."""
        if self._made is None:
            (first, stop), places = self.document_range, np.full(self._room // self.multiple + 1, self._begins[-1])
            table, places[self._sizes] = np.empty(stop - first, "u4"), self._begins[:-1]
            for start, _, kept in self._lengths():
                kernels.place_by_key(self._size_of(kept), places, table, start - first)
            if places[0] != len(table) or not np.array_equal(places[self._sizes], self._begins[1:]):
                raise self.store.damaged("its lengths have changed since they were first read")
            self._made = BestFit(*self._histogram()), table
        return self._made

    def _lengths(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """In pieces: the first document's number, the lengths, and how much of each shares a row with others."""
        first, stop = self.document_range
        for start in range(first, stop, _PIECE):
            given = self.store.lengths(start, min(start + _PIECE, stop)).astype(np.int64)
            if given.min() < 0:
                raise self.store.damaged(f"document {start + given.argmin()} has a negative length")
            yield start, given, self._kept(given) if given.max() > self._room else given

    def _kept(self, lengths: np.ndarray) -> np.ndarray:
        rest = {"split": (lengths - 1) % self._room + 1, "truncate": self._room}.get(self.oversized, 0)
        return np.where(lengths > self._room, rest, lengths)

    def _size_of(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.multiple == 1 else (lengths + self.multiple - 1) // self.multiple

    def _set_too_long(self, too_long: np.ndarray, lengths: np.ndarray) -> None:
        """A split document fills some rows by itself. Those come first, and its last piece is packed like any other."""
        numbers = too_long + np.int64(self.document_range[0])
        if len(numbers) and self.oversized == "raise":
            raise SamplerConfigError(
                f"{len(numbers):,} documents of {self.store.name} are longer than the {self._room:,} tokens that fit a "
                f"row. The first is number {numbers[0]}, with {lengths[0]:,}.\nRaise max_length, "
                'or set oversized to "split", "truncate" or "skip".'
                + " A run that packed their sentences one by one keeps its rows under any of the three."
                * (self.store is not self._given)
            )
        self._split = numbers if self.oversized == "split" else numbers[:0].copy()
        own_rows = (lengths[: len(self._split)].astype(np.int64) - 1) // self._room
        self._split_begins = np.concatenate([[0], np.cumsum(own_rows)])
        self._own_rows = int(self._split_begins[-1])

    def __len__(self) -> int:
        return self._own_rows + self._packed_rows

    def __getitem__(self, index: int | None) -> dict[str, Any]:
        """Megatron pads a batch with the index None, which gives a row with no loss."""
        row = self._row(0 if index is None else index, 0)
        if index is None:
            row.weights[:] = 0
        return FORMATS[self.format](row)

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, Any]:
        """Row `index` as it is in that epoch."""
        return FORMATS[self.format](self._row(index, epoch))

    def _row(self, index: int, epoch: int) -> Row:
        spans = self.spans(index, epoch)
        sizes = [stop - start + (start - stop) % self.multiple for _, start, stop in spans]
        (tokens, targets, weights), lengths = self.store.parts(spans)
        weights = np.ones(len(tokens), np.float32) if weights is None else weights
        if sum(sizes) > len(tokens):
            real = np.array([stop - start for _, start, stop in spans])
            ends = np.repeat(real.cumsum(), sizes - real)
            tokens, targets = np.insert(tokens, ends, self.pad_token), np.insert(targets, ends, self.pad_token)
            weights = np.insert(weights, ends, 0)
        if self.multiple > 1 and len(lengths) > len(spans):
            raise self._no_room_for_padding()
        padded = lengths if self.multiple == 1 else sizes
        weights[list(accumulate(padded[:-1], initial=0))] = 0
        if tokens[tokens.argmin()] < 0:  # Padding in the data, for which the embedding has no place.
            padding = tokens < 0
            tokens[padding] = targets[padding] = weights[padding] = 0
        return Row(tokens, targets, weights, lengths, padded)

    def _no_room_for_padding(self) -> SamplerConfigError:
        return SamplerConfigError(
            f"The documents ({self._given.name}) are packed already, and have no room to pad each one inside them to "
            f"multiple={self.multiple}.\nGive them as they were before packing. To go on with a run that took each for "
            "one document, remove their seq_lengths and position_ids."
        )

    def spans(self, index: int, epoch: int = 0) -> list[tuple[int, int, int]]:
        """The row's tokens, in order and without padding, as `(document, start, stop)`."""
        row, epoch = checked_index(index, len(self)), whole("epoch", epoch)
        if row < self._own_rows:
            which = bisect_right(self._split_begins, row) - 1
            start = (row - int(self._split_begins[which])) * self._room
            return [(int(self._split[which]), start, start + self._room)]
        places, (fit, table) = [], self._tables()
        for size, slots in fit.slots_of(row - self._own_rows):
            begin, count, key = self._equals(bisect_right(self._begins, slots.start) - 1, size, epoch)
            places.append(begin + kernels.feistel(np.arange(slots.start - begin, slots.stop - begin), count, key))
        documents = np.sort(table[np.concatenate(places)]) + np.int64(self.document_range[0])
        lengths = self.store.lengths_of(documents).astype(np.int64)
        kept = self._kept(lengths)
        stops = lengths if self.oversized == "split" else kept
        return list(zip(documents.tolist(), (stops - kept).tolist(), stops.tolist(), strict=True))

    def _equals(self, which: int, size: int, epoch: int) -> tuple[int, int, np.ndarray]:
        """Where the documents of one size begin, their number, and the key that shuffles them in this epoch."""
        begin, end = self._begins[which : which + 2].tolist()
        return begin, end - begin, np.array([derive_one(self.seed, epoch, size)], np.uint64)

    def find(self, document: int, epoch: int = 0) -> list[int]:
        """The rows that hold part of a document in that epoch."""
        document, epoch, (first, stop) = whole("document", document), whole("epoch", epoch), self.document_range
        if not first <= document < stop:
            return []
        lengths = self.store.lengths(document, document + 1).astype(np.int64)
        if not (size := int(self._size_of(self._kept(lengths))[0])):
            return []
        begin, count, key = self._equals(int(np.argmax(self._sizes == size)), size, epoch)
        fit, table = self._tables()
        place = np.searchsorted(table[begin : begin + count], np.array([document - first], np.uint32))
        last = self._own_rows + fit.row_of(begin + int(twin.feistel(place, count, key, inverse=True)[0]))
        which = int(np.searchsorted(self._split, document))
        own = range(*self._split_begins[which : which + 2]) if lengths[0] > self._room and self._own_rows else ()
        return [*own, last]

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of its documents' padded lengths, and the sum of their squares."""
        sizes = self._tables()[0].totals(np.maximum(indices - self._own_rows, 0)) * [self.multiple, self.multiple**2]
        sizes[indices < self._own_rows] = self._room, self._room**2
        return sizes

    @property
    def fill(self) -> float:
        """The share of `len(self) x max_length` that is tokens of documents."""
        return self.num_tokens / max(len(self) * self.max_length, 1)

    @property
    def extent(self) -> tuple[Store, tuple[int, int]]:
        """The documents as they were given, and the range of them that it uses."""
        return self._given, self._given_range

    @property
    def fingerprint(self) -> dict[str, Any]:
        """A sample of the data, and the options that decide which tokens a row holds."""
        options = {"packing": "best_fit", "max_length": self.max_length, "seed": self.seed, "multiple": self.multiple}
        options |= {"oversized": self.oversized, "split": list(self._given_range)}
        options["histogram"] = digest(np.concatenate([self._sizes, self._begins]))
        if self.store is not self._given:
            options["joined"] = self.store.documents
        return {"data": self._given.fingerprint, "options": options}

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows of up to {self.max_length:,} tokens, {self.fill:.2%} full"
        return f"PackedDataset({self.store.name}: {rows}, seed={self.seed})"
