"""Rows that are each one stretch of a shard, so that they take one read and no index."""

from __future__ import annotations

import numpy as np
import torch

from megasamplers._values import checked_index, flag, whole
from megasamplers.documents.shard_file import Ranges, ShardFile
from megasamplers.documents.store import Piece
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.keyed import derive_one
from megasamplers.rows.apart import edges_round
from megasamplers.rows.equal import EqualRows, turned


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

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, torch.Tensor]:
        """Row `index` as it is in that epoch."""
        start = checked_index(index, self._ring // self.seq_length) * self.seq_length
        at = (start + self._offset(epoch)) % self._ring
        if at + self.seq_length > self._ring or self.inter_document_masking:
            return self.row_from([(start, start + self.seq_length)], epoch)
        text, weights = self.file.read([(self.span[0] + at, self.span[0] + at + self.seq_length + 1)])  # Nearly all.
        return self._row(text, text, weights, self._padding(text))

    def stretches(self, ranges: Ranges, epoch: int) -> list[list[Piece]]:
        """The document is given as -1, since it would take a search to find."""
        ranges = turned(ranges, self._offset(epoch), self._ring)
        return [[(-1, 0, stop - start + 1, self.span[0] + start)] for start, stop in ranges]

    def places(self, start: int, stop: int, epoch: int) -> list[tuple[int, int]]:
        low, high = max(start - 1 - self.span[0], 0), min(stop - self.span[0], self._ring)
        return turned([(low, high)], -self._offset(epoch), self._ring) if start < stop and low < high else []

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of the lengths that attention spans, and the sum of their squares."""
        if not self.reset_attention_mask:
            return np.broadcast_to([self.seq_length, self.seq_length**2], (len(indices), 2))
        rows = zip((indices * self.seq_length).tolist(), epochs.tolist(), strict=True)
        return np.array([self.size_of([(at, at + self.seq_length)], epoch) for at, epoch in rows]).reshape(-1, 2)

    def _lengths_in(self, stretch: list[Piece]) -> list[int]:
        """No token is read, so without a table it counts as one document."""
        ((_, _, tokens, start),), file = stretch, self.file
        if not file.documents:
            return [tokens - 1]
        stop = start + tokens - 1
        return np.diff(np.unique(edges_round(file, start, stop).clip(start, stop))).tolist()

    def _marked_ends(self, row: dict[str, torch.Tensor]) -> list[int]:
        return [] if self.file.documents else (np.flatnonzero(row["tokens"].numpy() == self.eod_token) + 1).tolist()

    def _padding(self, text: np.ndarray) -> np.ndarray | None:
        return super()._padding(text) if self._may_be_padded else None

    def _offset(self, epoch: int) -> int:
        latest, offset = self._latest
        if epoch != latest and self.offsets:
            content = self.file.tokens, int(self.file.head[-12:], 16), int(self.file.tail[-12:], 16)
            offset = derive_one(self.seed, *content, epoch) % self._ring
            self._latest = epoch, offset
        return offset

    def __repr__(self) -> str:
        return f"ContiguousRows({self.file.name}: {len(self):,} rows of {self.seq_length:,} tokens, seed={self.seed})"
