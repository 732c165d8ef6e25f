"""Deals positions to weighted sources without a table."""

from __future__ import annotations

import numpy as np

_ONE = 1 << 63  # Shares are fixed-point numbers, so that the order is exact and the same on every machine.


class Mix:
    """A binary tree with the sources as its leaves.

    Of the first n positions that reach a node, round(n x share) go left, where share is the left side's part of the
    node's weight. Each level is off by at most a half, so a source is never further than half the depth from its due.
    """

    def __init__(self, weights: list[int]) -> None:
        self.sources = len(weights)
        self._shares: list[np.ndarray] = []  # By level, from the root.
        level = weights + [0] * ((1 << (len(weights) - 1).bit_length()) - len(weights))
        while len(level) > 1:
            sides = list(zip(level[::2], level[1::2], strict=True))
            self._shares.insert(0, np.array([_share(left, right) for left, right in sides], np.uint64))
            level = [left + right for left, right in sides]

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, its source and how many earlier positions went to that source."""
        nodes = np.zeros(len(positions), np.int64)
        for shares in self._shares:
            went_left, goes_left = _split(positions, shares[nodes])
            positions = np.where(goes_left, went_left, positions - went_left)
            nodes = 2 * nodes + ~goes_left
        return nodes, positions

    def counts(self, positions: int) -> np.ndarray:
        """How many of the first `positions` go to each source."""
        counts = np.array([positions])
        for shares in self._shares:
            left, _ = _split(counts, shares)
            counts = np.stack([left, counts - left], axis=1).ravel()
        return counts[: self.sources]

    def position_of(self, source: int, turn: int) -> int | None:
        """The inverse of `deal`, or None for a source with no weight."""
        for shares in reversed(self._shares):
            source, right = divmod(source, 2)
            share = _ONE - int(shares[source]) if right else int(shares[source])
            if share == 0:
                return None
            turn = (turn * _ONE + _ONE // 2 - (not right)) // share  # Halves round to the left.
        return turn


def _share(left: int, right: int) -> int:
    if not left or not right:
        return _ONE if left else 0
    return min(max((2 * left * _ONE // (left + right) + 1) // 2, 1), _ONE - 1)


def _split(counts: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """round(count x share), and whether one more would raise it. NumPy has no 128-bit product, hence the halves."""
    half, mask = np.uint64(32), np.uint64(2**32 - 1)
    doubled = counts.astype(np.uint64) << np.uint64(1)
    a_high, a_low, b_high, b_low = doubled >> half, doubled & mask, shares >> half, shares & mask
    middle = a_high * b_low + (a_low * b_low >> half) + np.uint64(2**31)
    whole = a_high * b_high + (middle >> half) + ((middle & mask) + a_low * b_high >> half)
    fraction = (doubled * shares + np.uint64(_ONE)) >> np.uint64(1)
    return whole.astype(np.int64), fraction + shares >= np.uint64(_ONE)
