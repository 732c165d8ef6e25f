"""Samples of similar length packed into batches, and the batches shuffled."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from megasamplers import kernels
from megasamplers._values import choice, flag, optional_whole, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, digest, groups, split_epochs
from megasamplers.orders.keyed import derive
from megasamplers.orders.shuffled import ShuffledOrder


class _Epoch(NamedTuple):
    number: int
    starts: np.ndarray  # The offset of each batch, in the order in which they are used, and then the epoch's size.
    shifts: np.ndarray  # What to add to an offset in that batch to get its place among the sorted samples.


class PackedOrder(Order):
    """Sorts by length, cuts by the budget and shuffles the batches. Samples of equal length trade places each epoch.

    The sorted lengths are the same in every epoch, so the cuts are too. That gives all epochs the same number of
    batches, and lets any position be reached without planning the epochs before it.
    """

    kind = "packed"
    arguments = (
        *("total_samples", "lengths_digest", "max_tokens", "max_sentences", "required_batch_size_multiple"),
        *("shuffle", "seed", "oversized"),
    )

    def __init__(
        self,
        lengths: Any,
        max_tokens: int | None,
        max_sentences: int | None,
        required_batch_size_multiple: int,
        shuffle: bool,
        seed: int,
        oversized: str,
    ) -> None:
        self.max_tokens = optional_whole("max_tokens", max_tokens, 1)
        self.max_sentences = optional_whole("max_sentences", max_sentences, 1)
        if self.max_tokens is None and self.max_sentences is None:
            raise SamplerConfigError("max_tokens and max_sentences are both None. Set at least one.")
        self.required_batch_size_multiple = whole("required_batch_size_multiple", required_batch_size_multiple, 1)
        self.shuffle, self.seed = flag("shuffle", shuffle), whole("seed", seed, 0, 2**64 - 1)
        self.oversized = choice("oversized", oversized, ("raise", "skip", "alone"))
        lengths = checked_lengths("lengths", lengths)
        self.total_samples = whole("the number of lengths", len(lengths), 1)
        self.lengths_digest = digest(lengths)

        self._sorted = np.argsort(lengths.astype(np.uint16) if lengths.max() < 2**16 else lengths, kind="stable")
        if self.oversized == "raise":
            refuse_oversized(lengths, self.max_tokens, 'Raise max_tokens, or set oversized to "skip" or "alone".')
        elif self.oversized == "skip" and self.max_tokens:
            self._sorted = self._sorted[: np.count_nonzero(lengths <= self.max_tokens)]
            if not len(self._sorted):
                raise SamplerConfigError(f"Every sample is longer than max_tokens={self.max_tokens}. Raise it.")
        ascending = lengths[self._sorted]
        ends = kernels.cut_batches(ascending, self.max_tokens, self.max_sentences, self.required_batch_size_multiple)
        self._cuts = np.concatenate([[0], ends])
        self._ties = np.concatenate([[0], np.flatnonzero(np.diff(ascending)) + 1, [len(ascending)]])
        self._epoch_size, self.num_batches = len(ascending), len(ends)
        padded = np.dot(np.diff(self._cuts), ascending[ends - 1].astype(float))
        self.padding_waste = float(1 - ascending.sum(dtype=float) / padded) if padded else 0.0
        self._planned: _Epoch | None = None
        self._arranged: tuple[int, np.ndarray] | None = None

    @property
    def shortest(self) -> int:
        return int(self._sorted[0])

    def _epoch(self, epoch: int) -> _Epoch:
        planned = self._planned
        if planned is None or planned.number != epoch:
            batches = np.arange(self.num_batches)
            if self.shuffle:
                batches = ShuffledOrder(self.num_batches, self.seed).indices_at(batches + epoch * self.num_batches)
            starts = np.concatenate([[0], np.cumsum(np.diff(self._cuts)[batches])])
            planned = self._planned = _Epoch(epoch, starts, self._cuts[batches] - starts[:-1])
        return planned

    def _samples(self, epoch: int) -> np.ndarray:
        """The samples by length, with each run of equal lengths in this epoch's order."""
        if not self.shuffle:
            return self._sorted
        arranged = self._arranged
        if arranged is None or arranged[0] != epoch:
            keys, samples = derive(~derive(self.seed, epoch), self._sorted), self._sorted.copy()
            for run in np.flatnonzero(np.diff(self._ties) > 1):
                start, stop = self._ties[run : run + 2]
                samples[start:stop] = samples[start:stop][np.argsort(keys[start:stop])]
            arranged = self._arranged = epoch, samples
        return arranged[1]

    def batch_at(self, position: int) -> int:
        """The number, counted over all epochs, of the batch that holds `position`."""
        epoch, offset = divmod(position, self._epoch_size)
        inside = int(np.searchsorted(self._epoch(epoch).starts, offset, "right")) - 1 if offset else 0
        return epoch * self.num_batches + inside

    def batch_start(self, batch: int) -> int:
        epoch, inside = divmod(batch, self.num_batches)
        return self.epoch_start(epoch) + (int(self._epoch(epoch).starts[inside]) if inside else 0)

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        epochs, offsets = split_epochs(positions, self._epoch_size)
        indices = np.empty_like(positions)
        for epoch, places in groups(epochs):
            _, starts, shifts = self._epoch(epoch)
            batches = np.searchsorted(starts, offsets[places], "right") - 1
            indices[places] = self._samples(epoch)[offsets[places] + shifts[batches]]
        return indices

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None, "_arranged": None}


def checked_lengths(name: str, lengths: Any) -> np.ndarray:
    """A contiguous int64 array, from a list, an array, a memory map or a tensor of whole numbers."""
    try:
        array = np.asarray(lengths.detach().cpu() if hasattr(lengths, "detach") else lengths)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise SamplerConfigError(f"{name}={shown(lengths)} must be a flat list or array with one number per sample.")
    if len(array):
        suspects = [array.argmin(), array.argmax()]
        if array.dtype.kind == "f":
            suspects += np.flatnonzero(array != np.floor(array))[:1].tolist()
        for index in suspects:
            whole(f"{name}[{index}]", array[index].item())
    return np.ascontiguousarray(array, np.int64)


def refuse_oversized(lengths: np.ndarray, max_tokens: int | None, remedy: str, indices: Any = None) -> None:
    if max_tokens and len(lengths) and lengths.max() > max_tokens:
        places = np.flatnonzero(lengths > max_tokens)
        first = places[:5] if indices is None else indices[places[:5]]
        raise SamplerConfigError(
            f"{len(places)} of {len(lengths)} samples are longer than max_tokens={max_tokens}. The first have indices "
            f"{first.tolist()} and lengths {lengths[places[:5]].tolist()}.\n{remedy}"
        )
