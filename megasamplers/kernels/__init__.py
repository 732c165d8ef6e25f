"""The hot loops: in C where the accelerator was built, and otherwise in its twin, with the same output."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import threading
from types import ModuleType

import numpy as np

from megasamplers.kernels import twin

native: ModuleType | None = None
if os.environ.get("MEGASAMPLERS_NO_ACCELERATOR", "0") in ("", "0"):
    with contextlib.suppress(ImportError):
        native = importlib.import_module("megasamplers.kernels._native")

_HUGE_PAGE = 2 * 2**20


class Randperm:
    """`torch.randperm(size)` for one seed, in 4 bytes an entry. The accelerator computes only as far as is read."""

    def __init__(self, size: int, seed: int) -> None:
        self._seed = seed % 2**32  # All that torch's CPU generator uses of a seed.
        self._native = native
        self._table = _untouched_zeros(size) if native else twin.randperm(size, self._seed)
        self._generator = np.zeros(625, np.uint32)
        self._lock = threading.Lock()  # The accelerator releases the GIL.

    def take(self, offsets: np.ndarray) -> np.ndarray:
        if not self._native:
            return self._table.take(offsets).astype(np.int64)
        with self._lock:
            self._native.randperm(self._table, self._generator, self._seed, int(offsets.max()) + 1)
        return self._table.take(offsets) ^ offsets

    def find(self, value: int) -> int:
        size, stride = len(self._table), 2**18
        for start in range(0, size, stride):
            found = np.flatnonzero(self.take(np.arange(start, min(start + stride, size))) == value)
            if len(found):
                return start + int(found[0])
        raise ValueError(f"{value} is not in a permutation of {size}")


def _untouched_zeros(size: int) -> np.ndarray:
    if 4 * size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(size, np.uint32)
    # Swaps land all over the table. With small pages, faults and address translation would take most of the time.
    memory = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint32)


def feistel(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """See `twin.feistel`."""
    if not native:
        return twin.feistel(values, size, keys)
    result = values.copy()
    native.feistel(result, size, keys)
    return result


def cut_batches(lengths: np.ndarray, max_tokens: int | None, max_sentences: int | None, multiple: int) -> np.ndarray:
    """See `twin.cut_batches`. A limit of None is off."""
    lengths = np.require(lengths, np.int64, ["C", "A"])
    limits = (max_tokens or 2**63 - 1, max_sentences or 2**63 - 1, multiple)
    if not native:
        return twin.cut_batches(lengths, *limits)
    ends = np.empty(len(lengths), np.int64)
    return ends[: native.cut_batches(lengths, ends, *limits)].copy()
