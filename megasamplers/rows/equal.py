"""What all rows of one length share: their keys, and Megatron's masks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch.utils.data import Dataset

from megasamplers._values import flag, optional_whole, whole
from megasamplers.documents.shard_file import Ranges, ShardFile
from megasamplers.documents.store import Piece, Text
from megasamplers.errors import SamplerConfigError
from megasamplers.rows.apart import kept_apart

MASKS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask")
OPTIONS = ("seed", "eod_token", *MASKS, "pad_token", "inter_document_masking")


class EqualRows(Dataset[dict[str, torch.Tensor]]):
    """Each epoch is a stream of inputs, which is cut into rows. ChunkedDataset describes the options."""

    file: ShardFile
    collate_fn = None
    """None, because torch's own will do."""

    def __init__(
        self,
        seq_length: int,
        seed: int,
        eod_token: int | None,
        eod_mask_loss: bool,
        reset_position_ids: bool,
        reset_attention_mask: bool,
        create_attention_mask: bool,
        pad_token: int | None,
        inter_document_masking: bool = False,
    ) -> None:
        self.seq_length, self.seed = whole("seq_length", seq_length, 1, 2**30), whole("seed", seed, 0, 2**64 - 1)
        self.eod_token = optional_whole("eod_token", eod_token)
        self.eod_mask_loss = flag("eod_mask_loss", eod_mask_loss)
        self.reset_position_ids = flag("reset_position_ids", reset_position_ids)
        self.reset_attention_mask = flag("reset_attention_mask", reset_attention_mask)
        self.create_attention_mask = flag("create_attention_mask", create_attention_mask)
        self.inter_document_masking = flag("inter_document_masking", inter_document_masking)
        for name in MASKS[:3]:
            if getattr(self, name) and eod_token is None:
                raise SamplerConfigError(f"{name}=True needs eod_token. Set it to the token that ends a document.")
        self.pad_token = optional_whole("pad_token", pad_token, -(2**31))
        if self.pad_token is not None and self.pad_token == self.eod_token:
            raise SamplerConfigError(
                f"pad_token={self.pad_token} is also eod_token, so the end of every document would be replaced by 0.\n"
                "Leave pad_token out. eod_mask_loss=True takes the loss off what follows that token, padding too."
            )

    def __getitem__(self, index: int | None) -> dict[str, torch.Tensor]:
        """Megatron pads a batch with the index None, which gives a row with no loss."""
        row = self.get_in_epoch(0 if index is None else index, 0)
        if index is None:
            row["loss_mask"].zero_()
        return row

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def stretches(self, ranges: Ranges, epoch: int) -> list[list[Piece]]:
        """Those ranges of an epoch's stream, as stretches of text. Each ends with a token that is only a label."""
        raise NotImplementedError

    def places(self, start: int, stop: int, epoch: int) -> list[tuple[int, int]]:
        """Ranges of an epoch's stream that hold all of those tokens of the file, as inputs and as labels."""
        raise NotImplementedError

    def row_from(self, ranges: Ranges, epoch: int) -> dict[str, torch.Tensor]:
        """The row with those inputs, however many they are. Each stretch begins a document."""
        (text, targets, weights), seams, ends = self.text_of(ranges, epoch)
        row = self._row(text, targets, weights, self._padding(text), seams)
        return kept_apart(row, ends + self._marked_ends(row)) if self.inter_document_masking else row

    def text_of(self, ranges: Ranges, epoch: int) -> tuple[Text, list[int], list[int]]:
        """All the reading for that row: its text, its seams, and if it keeps documents apart where those end."""
        stretches = self.stretches(ranges, epoch)
        if len(stretches) == 1 and not self.inter_document_masking:
            return self._read(stretches[0]), [], []
        inputs = (sum(stop - start for _, start, stop, _ in stretch) - 1 for stretch in stretches[:-1])
        seams, ends = [*accumulate(inputs)], list[int]()
        for seam, stretch in zip([0, *seams], stretches, strict=True) if self.inter_document_masking else ():
            ends += accumulate(self._lengths_in(stretch)[:-1], initial=seam)  # The last length may count a label.
        return self._read([*chain(*stretches)]), seams, ends

    def _marked_ends(self, row: dict[str, torch.Tensor]) -> list[int]:
        """Those of documents that only the tokens show."""
        return []

    def size_of(self, ranges: Ranges, epoch: int) -> tuple[int, int]:
        """For that row, the sum of the lengths that attention spans, and the sum of their squares."""
        lengths = [sum(stop - start for start, stop in ranges)]
        if self.reset_attention_mask:
            lengths = [length for stretch in self.stretches(ranges, epoch) for length in self._lengths_in(stretch)]
        return sum(lengths), sum(length**2 for length in lengths)

    def _lengths_in(self, stretch: list[Piece]) -> list[int]:
        *lengths, last = (stop - start for _, start, stop, _ in stretch)
        return [*lengths, last - 1]

    def _read(self, pieces: list[Piece]) -> Text:
        tokens, weights = self.file.read([(offset, offset + stop - start) for _, start, stop, offset in pieces])
        return Text(tokens, tokens, weights)

    def _padding(self, text: np.ndarray) -> np.ndarray | None:
        if self.pad_token is not None:
            return (text < 0) | (text == self.pad_token)
        return text < 0 if text[text.argmin()] < 0 else None  # argmin is several times as fast as min.

    def _row(
        self,
        text: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        padding: np.ndarray | None,
        seams: Sequence[int] = (),
    ) -> dict[str, torch.Tensor]:
        """The arrays hold stretches of tokens, each followed by its last label. The row takes them over.

        `seams` says at which of the row's inputs each stretch after the first begins.
        """
        inputs: slice | np.ndarray = _BUT_LAST
        following: slice | np.ndarray = _BUT_FIRST
        if seams:
            inputs = np.delete(np.arange(len(text) - 1), np.add(seams, np.arange(len(seams))))
            following = inputs + 1
        tokens, labels = text[inputs], targets[following].copy()
        ones, positions = _plain_row(len(tokens))
        loss_mask = ones.copy() if weights is None else weights[following]
        if self.eod_mask_loss:
            loss_mask[tokens == self.eod_token] = 0
        begins = self._begins(tokens, seams) if self.reset_position_ids or self.reset_attention_mask else positions
        if padding is not None:
            tokens[padding[inputs]] = labels[padding[following]] = loss_mask[padding[following]] = 0
        row = {
            "tokens": torch.from_numpy(tokens),
            "labels": torch.from_numpy(labels),
            "loss_mask": torch.from_numpy(loss_mask),
            "position_ids": torch.from_numpy(positions - begins if self.reset_position_ids else positions.copy()),
        }
        if self.create_attention_mask:
            hidden = positions > positions[:, None]
            if self.reset_attention_mask:
                hidden |= positions < begins[:, None]
            row["attention_mask"] = torch.from_numpy(hidden[None])
        return row

    def _begins(self, tokens: np.ndarray, seams: Sequence[int]) -> np.ndarray:
        """For each token, the latest seam or place after an eod_token."""
        begins, after = np.zeros(len(tokens), np.int64), np.flatnonzero(tokens[:-1] == self.eod_token) + 1
        begins[after] = after
        if seams:
            begins[list(seams)] = seams
        return np.maximum.accumulate(begins)


_BUT_LAST, _BUT_FIRST = slice(-1), slice(1, None)


def turned(ranges: Ranges, offset: int, ring: int) -> list[tuple[int, int]]:
    """Each range, that much further round a ring. One that passes the ring's end becomes two."""
    found = []
    for low, high in ranges:
        start = (low + offset) % ring
        stop = start + high - low
        found += [(start, stop)] if stop <= ring else [(start, ring), (0, stop - ring)]
    return found


@functools.lru_cache(8)
def _plain_row(seq_length: int) -> tuple[np.ndarray, np.ndarray]:
    """A loss mask and positions to copy. Thousands of sources share them."""
    return np.ones(seq_length, np.float32), np.arange(seq_length, dtype=np.int64)
