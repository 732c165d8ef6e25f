"""Rows of equal length, cut from documents that lie end to end. Released rows depend on every constant here."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

import numpy as np
import torch

from megasamplers import kernels
from megasamplers._values import checked_index, flag, whole
from megasamplers.documents.in_memory import store_of
from megasamplers.documents.shard_file import Ranges
from megasamplers.documents.store import Piece, Store, Text
from megasamplers.orders.keyed import derive_one
from megasamplers.rows.equal import EqualRows, turned

# Documents trade places only inside groups of this many. The groups' edges in the stream then never move, and the index
# already holds them, so a row needs no table. A short last group joins the one before.
_GROUP = 1024


class ChunkedDataset(EqualRows):
    """The rows of Megatron's GPTDataset, with no index to build. They don't depend on the length of the run.

    With T tokens there are `(T - 1) // seq_length` rows in every epoch. Each is a dict of `tokens`, `labels`,
    `loss_mask` and `position_ids`. Its last label is the next row's first token.

    Args:
        documents: An IndexedDocuments or its prefix, megatron-core's IndexedDataset, a Hugging Face dataset, or a
            sequence of token arrays or of dicts with `input_ids`. A document's prompt mask is kept: `labels` of -100,
            or zeros in `loss_mask`, `completion_mask` or `assistant_masks`.
        seq_length: The tokens in a row.
        seed: Chooses each epoch's order of documents.
        shuffle: Whether each epoch gives documents other neighbours, from nearby in the file, and so other cuts.
        eod_token: The token that ends a document. The next three need it, and mean what they do in Megatron.
        eod_mask_loss: No loss for what follows that token.
        reset_position_ids: Positions start again after it.
        reset_attention_mask: `attention_mask` stops at it.
        create_attention_mask: Adds `attention_mask`, in which True means hidden.
        pad_token: Padding in the data. As in Megatron, it has no loss and is replaced by 0. So is any negative token.
        document_range: `(first, stop)`, to use only those documents. They keep their numbers.
        lengths: Each document's length, for documents that would otherwise have to be read to find it.
        inter_document_masking: Adds `cu_seqlens` and `max_seqlen`, and starts positions again at each document.

    Raises:
        SamplerConfigError: For a bad argument, or damaged documents.

    >>> rows = ChunkedDataset([[1, 2, 3], [4, 5, 6, 7]], seq_length=3, shuffle=False)
    >>> len(rows), rows[1]["tokens"].tolist(), rows[1]["labels"].tolist(), rows.spans(0)
    (2, [4, 5, 6], [5, 6, 7], [(0, 0, 3), (1, 0, 1)])
    """

    def __init__(
        self,
        documents: Any,
        seq_length: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        eod_token: int | None = None,
        eod_mask_loss: bool = False,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        create_attention_mask: bool = False,
        pad_token: int | None = None,
        document_range: tuple[int, int] | None = None,
        lengths: Any = None,
        inter_document_masking: bool = False,
    ) -> None:
        masks = eod_mask_loss, reset_position_ids, reset_attention_mask, create_attention_mask
        super().__init__(seq_length, seed, eod_token, *masks, pad_token, inter_document_masking)
        self.shuffle = flag("shuffle", shuffle)
        self.documents, self.store = documents, store_of(documents, lengths)
        self.document_range = first, stop = self.store.checked_range(document_range)
        self._begin, self._end = self.store.offset(first), self.store.offset(stop)
        self.num_tokens, self._groups = self._end - self._begin, max((stop - first) // _GROUP, 1)
        if not 0 <= self._begin <= self._end <= self.store.tokens:
            raise self.store.damaged(f"the offsets of documents {first} and {stop} lie outside the tokens")
        self.span = self._begin, self._end
        self._group_starts: np.ndarray | None = None

    def __len__(self) -> int:
        return max(self.num_tokens - 1, 0) // self.seq_length

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, torch.Tensor]:
        """Row `index` as it is in that epoch."""
        if self.inter_document_masking:
            start = checked_index(index, len(self)) * self.seq_length
            return self.row_from([(start, start + self.seq_length)], epoch)
        text, targets, weights = self.store.read(self._pieces(index, epoch))
        return self._row(text, targets, weights, self._padding(text))

    def spans(self, index: int, epoch: int = 0) -> list[tuple[int, int, int]]:
        """The row's `seq_length + 1` tokens, in order, as `(document, start, stop)`."""
        return [piece[:3] for piece in self._pieces(index, whole("epoch", epoch))]

    def find(self, document: int, epoch: int = 0) -> list[int]:
        """The rows that hold part of a document in that epoch, if only as their last label."""
        start, stop = (
            at - self._shift(epoch) for at in self._place(whole("document", document), whole("epoch", epoch))
        )
        last = min((stop - 1) // self.seq_length, len(self) - 1)
        return list(range(max((start - 1) // self.seq_length, 0), last + 1)) if start < stop else []

    def stretches(self, ranges: Ranges, epoch: int) -> list[list[Piece]]:
        ranges = turned(ranges, self._shift(epoch), self.num_tokens - 1)
        return [self._from(start, stop - start + 1, epoch) for start, stop in ranges]

    def places(self, start: int, stop: int, epoch: int) -> list[tuple[int, int]]:
        every, ring = range(self.store.documents), self.num_tokens - 1
        first, last = (bisect_right(every, token, 1, key=self.store.offset) - 1 for token in (start, stop - 1))
        found = (self._place(document, epoch) for document in range(first, last + 1))
        return turned([(max(a - 1, 0), min(b, ring)) for a, b in found if a < b], -self._shift(epoch), ring)

    def _place(self, document: int, epoch: int) -> tuple[int, int]:
        """Its tokens, among all in that epoch's order."""
        first, stop = self.document_range
        if first <= document < stop:
            offset, pieces = self._cut_group(min((document - first) // _GROUP, self._groups - 1), epoch, None, 2**62)
            for number, _, length, _ in pieces:
                if number == document:
                    return offset - self._begin, offset - self._begin + length
                offset += length
        return 0, 0

    def _read(self, pieces: list[Piece]) -> Text:
        return self.store.read(pieces)

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of the lengths that attention spans, and the sum of their squares."""
        if not self.reset_attention_mask:
            return np.broadcast_to([self.seq_length, self.seq_length**2], (len(indices), 2))
        rows = map(self._pieces, indices.tolist(), epochs.tolist())
        return np.array([(self.seq_length, sum((stop - start) ** 2 for _, start, stop, _ in row)) for row in rows])

    def size_of(self, ranges: Ranges, epoch: int) -> tuple[int, int]:
        """With the last label, as in `row_sizes`, so that a row costs the same whether or not it has a recipe."""
        if not self.reset_attention_mask:
            return super().size_of(ranges, epoch)
        lengths = [stop - start for stretch in self.stretches(ranges, epoch) for _, start, stop, _ in stretch]
        return sum(stop - start for start, stop in ranges), sum(length**2 for length in lengths)

    @property
    def extent(self) -> tuple[Store, tuple[int, int]]:
        """The documents as they were given, and the range of them that it uses."""
        return self.store, self.document_range

    @property
    def fingerprint(self) -> dict[str, Any]:
        """A sample of the data, and the options that decide which tokens a row holds."""
        options = {"packing": "chunk", "seq_length": self.seq_length, "seed": self.seed, "shuffle": self.shuffle}
        return {"data": self.store.fingerprint, "options": options | {"split": list(self.document_range)}}

    def _shift(self, epoch: int) -> int:
        """A lone document has nothing to trade places with, so it leaves out its head and its tail in turn."""
        alone = self.shuffle and self.document_range[1] - self.document_range[0] == 1
        return (self.num_tokens - 1) % self.seq_length if alone and epoch % 2 else 0

    def _pieces(self, index: int, epoch: int) -> list[Piece]:
        start = self._shift(epoch) + checked_index(index, len(self)) * self.seq_length
        return self._from(start, self.seq_length + 1, epoch)

    def _from(self, start: int, wanted: int, epoch: int) -> list[Piece]:
        offset = self._begin + start
        group = bisect_right(range(self._groups), offset, 1, key=self._group_start) - 1
        pieces: list[Piece] = []
        while wanted:
            more = self._cut_group(group, epoch, offset, wanted)[1]
            pieces += more
            found = sum([stop - start for _, start, stop, _ in more])
            group, offset, wanted = group + 1, offset + found, wanted - found
        return pieces

    def _group_start(self, group: int) -> int:
        """Kept once it is read, since every row's search passes through the same few."""
        if group in (0, self._groups):
            return self._end if group else self._begin
        if self.store.is_remote:  # The file keeps them, so that a thread that reads ahead notes all that a row needs.
            return self.store.offset(self.document_range[0] + group * _GROUP)
        if self._group_starts is None:
            self._group_starts = np.zeros(self._groups, np.int64)
        if not (start := self._group_starts.item(group)):
            start = self._group_starts[group] = self.store.offset(self.document_range[0] + group * _GROUP)
        return start

    def _cut_group(self, group: int, epoch: int, offset: int | None, wanted: int) -> tuple[int, list[Piece]]:
        """Where a group begins in the stream, and up to `wanted` of its tokens from `offset`, or else from there."""
        first = self.document_range[0] + group * _GROUP
        stop = first + _GROUP if group < self._groups - 1 else self.document_range[1]
        begin, end, pieces = self._group_start(group), self._group_start(group + 1), None
        skip, key = (
            0 if offset is None else offset - begin,
            derive_one(self.seed, epoch, group) if self.shuffle else None,
        )
        if self._begin <= begin <= begin + skip <= end <= self._end:
            pieces = kernels.cut_group(self.store.lengths(first, stop), key, first, begin, end, skip, wanted)
        if pieces is None:
            raise self.store.damaged(f"the lengths and the offsets of documents {first} to {stop - 1} disagree")
        return begin, pieces

    def __repr__(self) -> str:
        return f"ChunkedDataset({self.store.name}: {len(self):,} rows of {self.seq_length:,} tokens, seed={self.seed})"
