"""Where each batch lies, when a list of samples is cut once and the batches are shuffled in every epoch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from megasamplers.orders.budget.pieces import Arrays, Cache, Piece, read_pieces
from megasamplers.orders.shuffled import ShuffledOrder

_BLOCK = 2**13  # Batches that are laid out at once.


class ShuffledBatches:
    """There may be as many batches as samples, so nothing is kept for each batch.

    A place is an offset into the list that was cut, and like a position it counts on from epoch to epoch.
    """

    def __init__(self, sizes: Iterable[np.ndarray], seed: int | None) -> None:
        """`sizes` has those of all batches, in any number of parts. Without a seed, the batches keep their order."""
        # Neighbours mostly have the same size. For each run of such: that size, its first batch and its first place.
        self._sizes, counts = map(np.concatenate, zip(*map(equal_runs, sizes), strict=True))
        self._firsts, self._places = sums_before(counts), sums_before(counts * self._sizes)
        self.count, self.samples = int(self._firsts[-1]), int(self._places[-1])
        self._shuffle = None if seed is None else ShuffledOrder(self.count, seed)
        self._blocks, self._cache = -(-self.count // _BLOCK), Cache(2**21)

    def at(self, position: int) -> int:
        """The number, counted over all epochs, of the batch that holds `position`."""
        epoch, offset = divmod(position, self.samples)
        block = self._block_at(epoch, offset)
        inside = int(self._laid_out(epoch, block)[0].searchsorted(offset, "right")) - 1
        return epoch * self.count + block * _BLOCK + inside

    def start(self, batch: int) -> int:
        """The position at which a batch begins."""
        epoch, inside = divmod(batch, self.count)
        block, inside = divmod(inside, _BLOCK)
        return epoch * self.samples + int(self._laid_out(epoch, block)[0][inside])

    def places(self, positions: np.ndarray) -> np.ndarray:
        return read_pieces(positions, self._piece_at)

    def _piece_at(self, position: int) -> Piece:
        epoch, offset = divmod(position, self.samples)
        starts, shifts = self._laid_out(epoch, self._block_at(epoch, offset))
        first = position - offset
        return first + int(starts[-1]), lambda points: points + shifts[starts.searchsorted(points - first, "right") - 1]

    def _block_at(self, epoch: int, offset: int) -> int:
        block = offset * self._blocks // self.samples  # Shuffled blocks are of much the same size, so this is near.
        while self._offset(epoch, block) > offset:
            block -= 1
        while self._offset(epoch, block + 1) <= offset:
            block += 1
        return block

    def _laid_out(self, epoch: int, block: int) -> Arrays:
        """The offset in the epoch of each batch and of the block's end, and what takes each batch to its place."""

        def make() -> Arrays:
            sizes, places = self._batches(epoch, block)
            starts = sums_before(sizes) + self._offset(epoch, block)
            return starts, places - starts[:-1]

        return self._cache.get((epoch, block), make)

    def _offset(self, epoch: int, block: int) -> int:
        """Where in the epoch a block begins. Sizes are added up from the nearest block for which that is known."""
        (offsets,) = self._cache.get(epoch, lambda: (np.r_[0, np.full(self._blocks - 1, -1), self.samples],))
        if offsets[block] < 0:
            known = np.flatnonzero(offsets >= 0)
            nearest = int(known[np.abs(known - block).argmin()])
            for before in range(nearest, block):
                offsets[before + 1] = offsets[before] + self._batches(epoch, before)[0].sum()
            for after in range(nearest, block, -1):
                offsets[after - 1] = offsets[after] - self._batches(epoch, after - 1)[0].sum()
        return int(offsets[block])

    def _batches(self, epoch: int, block: int) -> Arrays:
        """The size of each batch in a block, and where in the list it begins."""
        batches = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self.count))
        if self._shuffle:
            batches = self._shuffle.indices_at(batches + epoch * self.count)
        runs = self._firsts.searchsorted(batches, "right") - 1
        sizes = self._sizes[runs]
        return sizes, self._places[runs] + (batches - self._firsts[runs]) * sizes


def equal_runs(values: np.ndarray) -> Arrays:
    """The value and the length of each run of equal neighbours."""
    firsts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    return values[firsts], np.diff(firsts, append=len(values))


def sums_before(counts: np.ndarray) -> np.ndarray:
    """0, and then the running totals."""
    return np.concatenate([[0], np.cumsum(counts)])
