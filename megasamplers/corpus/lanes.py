"""The order of a shard's rows in one epoch. Released output depends on every constant here.

A lane is a run of neighbouring rows. Round r gives row r of every lane, in an order of the lanes that is new in each
round, so what is left is always the tail of each lane. The rows that are left over form one short lane. Every argument
is an array, so rows of many shards are worked out together.
"""

from __future__ import annotations

import numpy as np

from megasamplers.kernels import twin
from megasamplers.orders.keyed import derive

LANES = 2**16  # A source has at least so many, unless it has fewer rows.
LANE_TOKENS = 2**20  # The most in a lane.
_SWAPS = 24


def rows_at(turns: np.ndarray, rows: np.ndarray, lane: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The row that a shard of `rows`, in lanes of `lane`, gives at each of its turns in the epoch with that key."""
    whole, short = np.divmod(rows, lane)
    early = turns < short * (whole + 1)  # While the short lane lasts.
    rounds, places = np.divmod(np.where(early, turns, turns - short), whole + early)
    return _swapped(places, whole + early, derive(keys, rounds), range(_SWAPS)) * lane + rounds


def turns_of(row: np.ndarray, rows: np.ndarray, lane: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The inverse of `rows_at`."""
    (whole, short), (lanes, rounds) = np.divmod(rows, lane), np.divmod(row, lane)
    places = _swapped(lanes, whole + (rounds < short), derive(keys, rounds), range(_SWAPS)[::-1])
    return rounds * whole + np.minimum(rounds, short) + places


def _swapped(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray, swaps: range) -> np.ndarray:
    """The swap-or-not shuffle of Hoang, Morris and Rogaway. Unlike Feistel's, it takes a size for each value."""
    values, sizes = values.astype(np.uint64), sizes.astype(np.uint64)
    for swap in swaps:
        key = twin.mix(keys + np.uint64(swap))
        partners = key % sizes + sizes - values
        partners = np.minimum(partners, partners - sizes)  # Below zero, it wraps round to a huge number.
        values = np.where(twin.mix(key + np.maximum(values, partners)) >> np.uint64(63), partners, values)
    return values.astype(np.int64)
