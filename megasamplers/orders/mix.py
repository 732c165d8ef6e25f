"""Deals positions to weighted sources without a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

_ONE = 1 << 63  # Shares are fixed-point numbers, so that the order is exact and the same on every machine.
_PIECE = 2**13  # Few enough positions for the temporaries to stay in the processor's cache.


class Mix:
    """A binary tree with the sources as its leaves, and a row of `weights` for the stage from each of `starts` on.

    Of the first n positions that reach a node in a stage, floor(phase + n x share) go left, where share is the left
    side's part of the node's weight. Each level is off by at most a half, so a source is never further than half the
    depth from its due. A phase is a half, or with `carry` what the stage before left over, so that a rare source gets
    its due however short the stages are. With `earlier`, it goes on from that Mix's stage with the same first start.
    """

    def __init__(self, starts: Sequence[int], weights: np.ndarray, carry: bool, earlier: Mix | None = None) -> None:
        self._starts, self.sources = np.array(starts, np.int64), weights.shape[1]
        level = np.zeros((len(weights), 1 << (self.sources - 1).bit_length()), weights.dtype)
        level[:, : self.sources] = weights
        shares: list[np.ndarray] = []
        while level.shape[1] > 1:
            shares.insert(0, _shares(level[:, ::2], level[:, 1::2]))
            level = level[:, ::2] + level[:, 1::2]

        self._levels: list[tuple[np.ndarray, np.ndarray]] = []  # From the root: shares and phases, by stage and node.
        counts = np.diff(self._starts)[:, None]  # What reaches each node in each stage but the last.
        phases, before = earlier.carried_to(starts[0]) if earlier else ([_ONE] * len(shares), 0)
        for share, carried in zip(shares, phases, strict=True):
            phase = np.full(share.shape, carried, np.uint64)  # In units of 2^-64, so that sums wrap round at one.
            if carry:
                phase[1:] += np.cumsum(counts.astype(np.uint64) * np.uint64(2) * share[:-1], axis=0)
            self._levels.append((share, phase))
            counts = _to_children(counts, share[:-1], phase[:-1])
        self._before = np.concatenate([np.zeros((1, counts.shape[1]), np.int64), np.cumsum(counts, axis=0)])
        self._before += before

    def carried_to(self, start: int) -> tuple[list[Any], Any]:
        """Each level's phases, and each source's turns, when the stage from `start` begins."""
        stage = int(np.searchsorted(self._starts, start))
        return [phases[stage] for _, phases in self._levels], self._before[stage]

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, its source and how many earlier positions went to that source."""
        sources, turns = np.empty_like(positions), np.empty_like(positions)
        for piece in (slice(start, start + _PIECE) for start in range(0, len(positions), _PIECE)):
            # A node's number counts through all stages, so that it is an index into a level's flat table.
            nodes = np.searchsorted(self._starts, positions[piece], "right") - 1
            counts = positions[piece] - self._starts.take(nodes)
            for shares, phases in self._levels:
                went_left, goes_left = _split(counts, shares.take(nodes), phases.take(nodes))
                counts, nodes = np.where(goes_left, went_left, counts - went_left), 2 * nodes + ~goes_left
            sources[piece], turns[piece] = nodes & (self._before.shape[1] - 1), counts + self._before.take(nodes)
        return sources, turns

    def counts(self, positions: int) -> np.ndarray:
        """How many of the first `positions` go to each source."""
        stage = int(np.searchsorted(self._starts, positions, "right")) - 1
        counts = np.array([[positions - self._starts[stage]]])
        for shares, phases in self._levels:
            counts = _to_children(counts, shares[stage], phases[stage])
        return (self._before[stage] + counts[0])[: self.sources]

    def deals_like(self, other: Mix, start: int, stop: int) -> bool:
        """Whether each source has the same turns among those positions. Either may have idle sources at its end."""
        counts = ([np.trim_zeros(mix.counts(end), "b") for mix in (self, other)] for end in (start, stop))
        return all(np.array_equal(own, others) for own, others in counts)

    def position_of(self, source: int, turn: int) -> int | None:
        """The inverse of `deal`, or None if the source never gets that far, or had that turn before the first start."""
        if turn < self._before[0, source]:
            return None
        stage = int(np.searchsorted(self._before[:, source], min(turn, _ONE - 1), "right")) - 1
        turn -= int(self._before[stage, source])
        for shares, phases in reversed(self._levels):
            source, right = divmod(source, 2)
            share, phase = int(shares[stage, source]), int(phases[stage, source]) // 2
            if share == (_ONE if right else 0):
                return None
            turn = (turn * _ONE + phase) // (_ONE - share) if right else ((turn + 1) * _ONE - phase - 1) // share
        return int(self._starts[stage]) + turn


def _shares(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Whole numbers, given as objects, are divided exactly. A side with any weight gets some share."""
    total = np.where(left + right > 0, left + right, 1)
    ratios = (2 * left * _ONE // total + 1) // 2 if left.dtype == object else left / total * float(_ONE)
    shares = np.clip(ratios.astype(np.uint64), np.uint64(1), np.uint64(_ONE - 1))
    return np.where(left == 0, np.uint64(0), np.where(right == 0, np.uint64(_ONE), shares))


def _to_children(counts: np.ndarray, shares: np.ndarray, phases: np.ndarray) -> np.ndarray:
    left, _ = _split(counts, shares, phases)
    return np.stack([left, counts - left], axis=2).reshape(len(counts), 2 * counts.shape[1])


def _split(counts: np.ndarray, shares: np.ndarray, phases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """floor(phase + count x share), and whether one more would raise it. NumPy has no 128-bit product, hence halves."""
    half, mask = np.uint64(32), np.uint64(2**32 - 1)
    doubled = counts.astype(np.uint64) << np.uint64(1)
    a_high, a_low, b_high, b_low = doubled >> half, doubled & mask, shares >> half, shares & mask
    middle = a_high * b_low + (a_low * b_low >> half)
    high = a_high * b_high + (middle >> half) + ((middle & mask) + a_low * b_high >> half)
    low = doubled * shares + phases
    return (high + (low < phases)).astype(np.int64), (low >> np.uint64(1)) + shares >= np.uint64(_ONE)
