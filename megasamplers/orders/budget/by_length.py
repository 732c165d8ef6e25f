"""Samples sorted by length, in 4 bytes each, and those of equal length in a new order in every epoch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from megasamplers.orders.budget.batches import equal_runs, sums_before
from megasamplers.orders.budget.pieces import Arrays, Cache, Piece, read_pieces
from megasamplers.orders.keyed import derive, first_bytes

_CHUNK = 2**18  # Samples that are worked on at once, which keeps temporary arrays small.
_FEW = 2**12  # Short runs of equal lengths are sorted together, about this many samples at once.
_MANY = 2**18  # A longer run than this is not sorted whole.


def sorted_by_length(lengths: np.ndarray) -> Arrays:
    """A stable counting sort: the samples, each distinct length, and where the run of each begins and the last ends."""
    distinct = counts = np.empty(0, np.int64)
    for _, chunk in _chunks(lengths):
        found, many = equal_runs(np.sort(chunk))
        distinct, runs = np.unique(np.concatenate([distinct, found]), return_inverse=True)
        counts = np.bincount(runs, np.concatenate([counts, many])).astype(np.int64)
    samples, runs = np.empty(len(lengths), np.uint32 if len(lengths) <= 2**32 else np.int64), sums_before(counts)
    free = runs.copy()
    for first, chunk in _chunks(lengths):
        # NumPy sorts 16-bit keys in linear time.
        order = np.argsort(chunk.astype(np.uint16) if distinct[-1] < 2**16 else chunk, kind="stable")
        found, many = equal_runs(chunk[order])
        found = distinct.searchsorted(found)
        samples[np.repeat(free[found] - sums_before(many)[:-1], many) + np.arange(len(chunk))] = first + order
        free[found] += many
    return samples, distinct, runs


def _chunks(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((first, values[first : first + _CHUNK].astype(np.int64)) for first in range(0, len(values), _CHUNK))


class ShuffledTies:
    """In each epoch, every run of equal lengths is sorted by a hash of the epoch and the sample's index.

    Doing that for all runs at once would hold up the start of each epoch. So a part is sorted when it is first read.
    """

    def __init__(self, samples: np.ndarray, runs: np.ndarray, seed: int) -> None:
        self._samples, self._runs, self._seed = samples, runs, seed
        # A part is a run that holds a multiple of _FEW, or all the runs between two such.
        after = runs.searchsorted(np.arange(0, len(samples), _FEW), "right")
        self._parts = np.unique(np.concatenate([runs[after - 1], runs[after], runs[-1:]]))
        # An epoch takes at most one byte a sample more than `samples`. Where that costs little, keep up to three.
        epoch = samples.nbytes + len(samples)
        self.cache_bytes = min(3 * epoch + 2**13, max(epoch, 2**27) + 2**25)
        self._cache = Cache(self.cache_bytes)

    def samples_at(self, places: np.ndarray) -> np.ndarray:
        """Places count on from epoch to epoch."""
        return read_pieces(places, self._piece_at)

    def _piece_at(self, place: int) -> Piece:
        epoch, offset = divmod(place, len(self._samples))
        part = int(self._parts.searchsorted(offset, "right"))
        start, stop = self._parts[part - 1 : part + 1].tolist()
        if stop - start <= _MANY:
            (piece,) = self._cache.get((epoch, start), lambda: self._sorted_whole(epoch, start, stop))
        else:
            skipped, piece = self._piece_of_long_run(epoch, start, stop, offset - start)
            start += skipped
        first = place - offset + start
        return first + len(piece), lambda places: piece[places - first]

    def _sorted_whole(self, epoch: int, start: int, stop: int) -> Arrays:
        samples = self._samples[start:stop]
        order = np.argsort(derive(self._key(epoch), samples))  # The hash is one-to-one, so there are no ties.
        if stop - start < _FEW:  # It may hold several runs.
            order = order[np.argsort(self._runs.searchsorted(start + order, "right"), kind="stable")]
        return (samples[order],)

    def _piece_of_long_run(self, epoch: int, start: int, stop: int, inside: int) -> tuple[int, np.ndarray]:
        """The first byte of the hash splits a run into 256 pieces. One of them, after where in the run it begins."""
        samples = self._samples[start:stop]

        def split() -> Arrays:
            labels, counts = np.empty(len(samples), np.uint8), np.zeros(256, np.int64)
            for first, chunk in _chunks(samples):
                first_bytes(self._key(epoch), chunk, labels[first : first + _CHUNK], counts)
            return labels, sums_before(counts)

        def sort() -> Arrays:
            chunks = (slice(first, first + _CHUNK) for first in range(0, len(samples), _CHUNK))
            chosen = np.concatenate([samples[chunk][np.flatnonzero(labels[chunk] == byte)] for chunk in chunks])
            return (chosen[np.argsort(derive(self._key(epoch), chosen))],)

        labels, starts = self._cache.get((epoch, start), split)
        byte = int(starts.searchsorted(inside, "right")) - 1
        return int(starts[byte]), self._cache.get((epoch, start, byte), sort)[0]

    def _key(self, epoch: int) -> np.ndarray:
        return ~derive(self._seed, epoch)
