"""Samples of similar length packed into batches, and the batches shuffled."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers import kernels
from megasamplers._values import choice, flag, optional_whole, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, digest
from megasamplers.orders.budget.batches import ShuffledBatches
from megasamplers.orders.budget.by_length import ShuffledTies, sorted_by_length

_CHUNK = 2**18  # Samples that are cut, or searched, at once.


class BudgetOrder(Order):
    """Sorts by length, cuts by the budget and shuffles the batches. Samples of equal length trade places each epoch.

    The sorted lengths are the same in every epoch, so the cuts are too. That gives all epochs the same number of
    batches, and lets any position be reached without planning the epochs before it.
    """

    kind = "packed"
    arguments = (
        *("total_samples", "lengths_digest", "max_tokens", "max_sentences", "required_batch_size_multiple"),
        *("shuffle", "seed", "oversized"),
    )
    _ties: ShuffledTies | None = None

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
        lengths = _whole_numbers("lengths", lengths)
        self.total_samples = whole("the number of lengths", len(lengths), 1)
        self.lengths_digest = digest(lengths.astype(np.int64, copy=False))

        samples, distinct, runs = sorted_by_length(lengths)
        if self.max_tokens and distinct[-1] > self.max_tokens and self.oversized != "alone":
            if self.oversized == "raise":
                remedy = 'Raise max_tokens, or set oversized to "skip" or "alone".'
                refuse_oversized(lengths.astype(np.int64, copy=False), self.max_tokens, remedy)
            distinct = distinct[distinct <= self.max_tokens]
            if not len(distinct):
                raise SamplerConfigError(f"Every sample is longer than max_tokens={self.max_tokens}. Raise it.")
        self._distinct, self._runs = distinct, runs[: len(distinct) + 1]
        self._lay_out(samples[: self._runs[-1]], (sizes for sizes, _ in self._cut()))
        if self.shuffle:
            self._ties = ShuffledTies(self._sorted, self._runs, self.seed)

    def _lay_out(self, samples: np.ndarray, sizes: Iterator[np.ndarray]) -> None:
        self._sorted, self.batches = samples, ShuffledBatches(sizes, self.seed if self.shuffle else None)
        self._epoch_size = len(samples)

    def _cut(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The size and the longest length of each batch, from short to long, a chunk at a time."""
        start, width, total = 0, _CHUNK, int(self._runs[-1])
        while start < total:
            lengths = np.repeat(self._distinct, np.diff(self._runs.clip(start, start + width)))
            ends = kernels.cut_batches(lengths, self.max_tokens, self.max_sentences, self.required_batch_size_multiple)
            if start + width < total:
                ends = ends[:-2]  # The chunk's end cut one batch short, and rounding to a multiple may have split that.
            if len(ends):
                yield np.diff(ends, prepend=0), lengths[ends - 1]
                start += int(ends[-1])
            else:
                width *= 2

    @cached_property
    def padding_waste(self) -> float:
        padded = sum(np.dot(sizes, longest.astype(float)) for sizes, longest in self._cut())
        return float(1 - np.dot(np.diff(self._runs), self._distinct.astype(float)) / padded) if padded else 0.0

    @property
    def shortest(self) -> int:
        return int(self._sorted[0])

    @property
    def memory_bytes(self) -> int:
        """The most that its tables come to."""
        return self._sorted.nbytes + (self._ties.cache_bytes if self._ties else 0)

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        places = self.batches.places(positions)
        return self._ties.samples_at(places) if self._ties else self._sorted[places % self._epoch_size].astype(np.int64)

    def position_of(self, index: int, epoch: int) -> int | None:
        positions = range(self.epoch_start(epoch), self.epoch_start(epoch + 1))
        for first in range(0, len(positions), _CHUNK):
            found = np.flatnonzero(self.take(positions[first : first + _CHUNK]) == index)
            if len(found):
                return positions[first + int(found[0])]
        return None


def checked_lengths(name: str, lengths: Any) -> np.ndarray:
    """A contiguous int64 array, from a list, an array, a memory map or a tensor of whole numbers."""
    return np.ascontiguousarray(_whole_numbers(name, lengths), np.int64)


def _whole_numbers(name: str, lengths: Any) -> np.ndarray:
    """The same in the type that it came in, and so without a copy."""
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
    return array


def refuse_oversized(lengths: np.ndarray, max_tokens: int | None, remedy: str, indices: Any = None) -> None:
    if max_tokens and len(lengths) and lengths.max() > max_tokens:
        places = np.flatnonzero(lengths > max_tokens)
        first = places[:5] if indices is None else indices[places[:5]]
        raise SamplerConfigError(
            f"{len(places)} of {len(lengths)} samples are longer than max_tokens={max_tokens}. The first have indices "
            f"{first.tolist()} and lengths {lengths[places[:5]].tolist()}.\n{remedy}"
        )
