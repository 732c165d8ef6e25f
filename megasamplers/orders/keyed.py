"""Keyed permutations of any size in constant memory. Released orders depend on every constant here."""

from __future__ import annotations

import numpy as np

from megasamplers import kernels
from megasamplers.kernels import twin

# A Feistel network mixes too slowly when its halves have only a few values. Up to this size, sort by a hash.
_SORTED_UP_TO = 256
_WORD = 2**64 - 1


def derive(keys: np.ndarray | int, labels: np.ndarray | int) -> np.ndarray:
    """An unrelated 64-bit key for each label under each key: SplitMix64's output function, applied twice."""
    return twin.mix(twin.mix(np.atleast_1d(np.asarray(keys, np.uint64))) + np.asarray(labels).astype(np.uint64))


def derive_one(key: int, *labels: int) -> int:
    """`derive` with each label in turn, for one key. NumPy would take ten times as long."""
    for label in labels:
        key = _mix_one(_mix_one(key) + int(label))
    return key


def _mix_one(word: int) -> int:
    word = (word + 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB & _WORD
    return word ^ (word >> 31)


def first_bytes(key: np.ndarray, labels: np.ndarray, out: np.ndarray, counts: np.ndarray) -> None:
    """Writes the first byte of each of `derive(key, labels)` to `out`, and adds how often each occurs to `counts`."""
    kernels.first_bytes(labels, int(twin.mix(key)[0]), out, counts)


def permute(values: np.ndarray, size: int, keys: np.ndarray, inverse: bool = False) -> np.ndarray:
    """Where the permutation of range(size) that a key names sends each value. One key for all, or one for each."""
    if size > _SORTED_UP_TO:
        return twin.feistel(values, size, keys, inverse=True) if inverse else kernels.feistel(values, size, keys)
    distinct, rows = (keys, 0) if len(keys) == 1 else np.unique(keys, return_inverse=True)
    table = np.argsort(derive(distinct[:, None], np.arange(size)))  # The hash is one-to-one, so there are no ties.
    return (np.argsort(table) if inverse else table)[rows, values]
