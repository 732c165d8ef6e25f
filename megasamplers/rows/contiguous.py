"""Rows that are each one stretch of a shard, so that they take one read and no index."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from megasamplers._values import checked_index, flag, whole
from megasamplers.documents.shard_file import ShardFile
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.keyed import derive_one
from megasamplers.rows.apart import document_starts, kept_apart
from megasamplers.rows.equal import EqualRows


class ContiguousRows(EqualRows):
    """The rows of one shard. Nothing is read until a row is asked for.

    Of T tokens, the first T - 1 are inputs, and each has the next as its label. They are taken as a ring, which each
    epoch cuts into `(T - 1) // seq_length` rows from another offset, and so leaves out other tokens.

    Args:
        file: The shard.
        seq_length: The tokens in a row.
        span: `(start, stop)`, to use only those tokens, as inputs and as labels.
        document_range: The documents that those are, if the file has a table of them.
        seed: With the shard's content, chooses each epoch's offset.
        offsets: With False, every epoch starts at the first token.

    The other arguments, and a row's keys, are those of ChunkedDataset.
    """

    def __init__(
        self,
        file: ShardFile,
        seq_length: int,
        *,
        span: tuple[int, int] | None = None,
        document_range: tuple[int, int] | None = None,
        seed: int = 0,
        offsets: bool = True,
        eod_token: int | None = None,
        eod_mask_loss: bool = False,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        create_attention_mask: bool = False,
        pad_token: int | None = None,
        inter_document_masking: bool = False,
    ) -> None:
        masks = eod_mask_loss, reset_position_ids, reset_attention_mask, create_attention_mask
        super().__init__(seq_length, seed, eod_token, *masks, pad_token, inter_document_masking)
        if self.inter_document_masking and not file.documents and eod_token is None:
            raise SamplerConfigError(f"{file.name} has no table of documents. To keep them apart, give eod_token.")
        self.file, self.document_range, self.offsets = file, document_range, flag("offsets", offsets)
        start, stop = (0, file.tokens) if span is None else span
        start = whole("the start of span", start, 0, file.tokens)
        self.span = start, whole("the end of span", stop, start, file.tokens)
        self._ring = max(self.span[1] - start - 1, 0)
        self._latest = -1, 0  # An epoch and its offset.
        self._may_be_padded = self.pad_token is not None or file.layout.dtype[-2:] not in ("u1", "u2", "u4")

    def __len__(self) -> int:
        return self._ring // self.seq_length

    def ranges(self, index: int, epoch: int) -> list[tuple[int, int]]:
        """A row's inputs, as half-open ranges of the file's tokens: one, or two where it wraps round."""
        first, ring = self.span[0], self._ring
        start = (checked_index(index, ring // self.seq_length) * self.seq_length + self._offset(epoch)) % ring
        stop = start + self.seq_length
        if stop <= ring:
            return [(first + start, first + stop)]
        return [(first + start, first + ring), (first, first + stop - ring)]

    def row_from(self, ranges: Sequence[tuple[int, int]]) -> dict[str, torch.Tensor]:
        """The row with those inputs. Each label comes from the file, and each range begins a document."""
        first, end = self.span
        labelled = [(start, stop + 1) for start, stop in ranges if first <= start < stop < end]
        if not labelled or len(labelled) != len(ranges):
            raise SamplerConfigError(
                f"{list(ranges)} are not inputs of {self.file.name}. Give ranges within {first}:{end - 1}, none empty."
            )
        text, weights = self.file.read(labelled)
        seams = list(accumulate(stop - start for start, stop in ranges[:-1])) if len(ranges) > 1 else ()
        row = self._row(text, text, weights, self._padding(text) if self._may_be_padded else None, seams)
        if self.inter_document_masking:
            return kept_apart(row, document_starts(self.file, ranges, row["tokens"], self.eod_token))
        return row

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, torch.Tensor]:
        """Row `index` as it is in that epoch."""
        return self.row_from(self.ranges(index, epoch))

    def rows_holding(self, start: int, stop: int, epoch: int) -> list[int]:
        """The rows that hold any of those tokens in that epoch, if only as a label."""
        first, ring = self.span[0], self._ring
        low, high = max(start - 1 - first, 0), min(stop - first, ring)
        if start >= stop or low >= high:
            return []
        begin = (low - self._offset(epoch)) % ring
        end = begin + high - low
        rows = {*range(begin // self.seq_length, (min(end, ring) - 1) // self.seq_length + 1)}
        rows.update(range((end - ring - 1) // self.seq_length + 1))
        return sorted(row for row in rows if row < len(self))

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of the lengths that attention spans, and the sum of their squares."""
        if not self.reset_attention_mask:
            return np.broadcast_to([self.seq_length, self.seq_length**2], (len(indices), 2))
        rows = map(self.ranges, indices.tolist(), epochs.tolist())
        return np.array([self.size_of(row) for row in rows], np.int64).reshape(-1, 2)

    def size_of(self, ranges: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """The same for any inputs. No token is read, so without a table a range counts as one document."""
        file, lengths = self.file, [stop - start for start, stop in ranges]
        if not self.reset_attention_mask:
            lengths = [sum(lengths)]
        elif file.documents:
            edges = (file.edges(file.document_at(a), file.document_at(b - 1) + 1).clip(a, b) for a, b in ranges)
            lengths = [length for part in edges for length in np.diff(part).tolist()]
        return sum(lengths), sum(length**2 for length in lengths)

    def _offset(self, epoch: int) -> int:
        latest, offset = self._latest
        if epoch != latest and self.offsets:
            content = self.file.tokens, int(self.file.head[-12:], 16), int(self.file.tail[-12:], 16)
            offset = derive_one(self.seed, *content, epoch) % self._ring
            self._latest = epoch, offset
        return offset

    def __repr__(self) -> str:
        return f"ContiguousRows({self.file.name}: {len(self):,} rows of {self.seq_length:,} tokens, seed={self.seed})"
