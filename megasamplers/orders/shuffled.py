"""A shuffle that needs no table."""

from __future__ import annotations

import numpy as np

from megasamplers._values import whole
from megasamplers.orders.base import Order, split_epochs
from megasamplers.orders.keyed import derive, permute

_PIECE = 2**15  # Positions worked on at once: few enough for the temporaries to stay in the processor's cache.


class ShuffledOrder(Order):
    """Every sample once an epoch, shuffled anew in each. It takes constant memory and ignores the number of ranks.

    Args:
        total_samples: The size of the dataset, up to 2^62.
        seed: Chooses the shuffles.
        block_size: Runs of this many neighbours stay together: the blocks are shuffled, and so is the inside of each.
            That keeps reads local, at the price of batches drawn from few blocks.

    Raises:
        SamplerConfigError: If an argument is not a whole number in its range.

    >>> ShuffledOrder(5, seed=1).take(range(10)).tolist()
    [2, 4, 1, 0, 3, 4, 2, 3, 0, 1]
    """

    kind = "shuffled"
    arguments = ("total_samples", "seed", "block_size")

    def __init__(self, total_samples: int, seed: int = 0, block_size: int = 1) -> None:
        self.total_samples = whole("total_samples", total_samples, 1)
        self.seed = whole("seed", seed, 0, 2**64 - 1)
        self.block_size = whole("block_size", block_size, 1)
        self._blocks = -(-self.total_samples // self.block_size)
        self._last_block_size = self.total_samples - (self._blocks - 1) * self.block_size

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        for start in range(0, len(positions), _PIECE):
            epochs, offsets = split_epochs(positions[start : start + _PIECE], self.total_samples)
            indices[start : start + _PIECE] = self._shuffle(offsets, derive(self.seed, epochs))
        return indices

    def _shuffle(self, offsets: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self.block_size == 1:
            return permute(offsets, self.total_samples, keys)
        # The last block may be short. Past the slot where it lands, count as if it were whole.
        gap_start = self._slot_of(self._blocks - 1, keys) * self.block_size + self._last_block_size
        offsets = offsets + (offsets >= gap_start) * (self.block_size - self._last_block_size)
        slots, inside = np.divmod(offsets, self.block_size)
        blocks = permute(slots, self._blocks, keys)
        block_keys, last = derive(~keys, blocks), blocks == self._blocks - 1
        for places, size in ((last, self._last_block_size), (~last, self.block_size)):
            inside[places] = permute(inside[places], size, block_keys[places])
        return blocks * self.block_size + inside

    def _slot_of(self, block: int, keys: np.ndarray) -> np.ndarray:
        return permute(np.full(len(keys), block), self._blocks, keys, inverse=True)

    def position_of(self, index: int, epoch: int) -> int:
        key = derive(self.seed, epoch)
        block, inside = divmod(index, self.block_size)
        size = self._last_block_size if block == self._blocks - 1 else self.block_size
        inside = int(permute(np.array([inside]), size, derive(~key, block), inverse=True)[0])
        slot = int(self._slot_of(block, key)[0])
        gap = self.block_size - self._last_block_size if slot > self._slot_of(self._blocks - 1, key)[0] else 0
        return self.epoch_start(epoch) + slot * self.block_size + inside - gap
