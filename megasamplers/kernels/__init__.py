"""The hot loops: in C where the accelerator was built, and otherwise in its twin, with the same output."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np

from megasamplers.kernels import twin

native: ModuleType | None = None
if os.environ.get("MEGASAMPLERS_NO_ACCELERATOR", "0") in ("", "0"):
    with contextlib.suppress(ImportError):
        native = importlib.import_module("megasamplers.kernels._native")

_INSIDE_OUT_FROM = 214_748_364  # From this size on, torch's algorithm finishes no entry before it finishes all.


class Randperm:
    """`torch.randperm(size)` for one seed, in 4 bytes an entry. The accelerator computes only as far as is read."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed % 2**32  # torch's CPU generator uses no more of a seed.
        self._native = native
        self._lock = threading.Lock()  # The accelerator releases the GIL.
        if native:
            self._begin(huge_pages=size >= _INSIDE_OUT_FROM)
        else:
            self._table = twin.randperm(size, self._seed)

    def _begin(self, huge_pages: bool) -> None:
        table, generator = _zeros(self._size, huge_pages), np.zeros(625, np.uint32)
        self._table, self._generator, self._huge_pages = table, generator, huge_pages

    def take(self, offsets: np.ndarray) -> np.ndarray:
        if not self._native:
            return self._table.take(offsets).astype(np.int64)
        stop = int(offsets.max()) + 1
        with self._lock:
            # Swaps land all over the table. The first few are quickest on small pages, of which they touch few. The
            # rest need huge ones, or address translation takes most of the time, and redoing those few costs nothing.
            if not self._huge_pages and stop > self._size // 2**14:
                self._begin(huge_pages=True)
            self._native.randperm(self._table, self._generator, self._seed, stop)
            return self._table.take(offsets) ^ offsets

    def find(self, value: int) -> int:
        size, stride = self._size, 2**18
        for start in range(0, size, stride):
            found = np.flatnonzero(self.take(np.arange(start, min(start + stride, size))) == value)
            if len(found):
                return start + int(found[0])
        raise ValueError(f"{value} is not in a permutation of {size}")


def _zeros(size: int, huge_pages: bool) -> np.ndarray:
    """Small pages cost nothing until they are touched. Huge ones would all be touched at once, so that is done here."""
    if size < 2**20 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(size, np.uint32)
    try:
        memory = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"A permutation of {size} entries needs {4 * size / 1e9:.1f} GB.") from error
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    table = np.frombuffer(memory, np.uint32)
    if huge_pages:
        # A virtual machine can take longer to supply the pages than the swaps take, and only this part can be shared.
        parts = np.array_split(table[::1024], min(len(os.sched_getaffinity(0)), 4))
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(len(parts)) as pool:  # If no thread can start.
            pool.map(np.copyto, parts, [0] * len(parts))
    return table


def feistel(values: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """See `twin.feistel`."""
    if not native:
        return twin.feistel(values, size, keys)
    result = values.copy()
    native.feistel(result, size, keys)
    return result


def first_bytes(values: np.ndarray, salt: int, out: np.ndarray, counts: np.ndarray) -> None:
    """See `twin.first_bytes`."""
    (native or twin).first_bytes(values, salt, out, counts)


def cut_batches(lengths: np.ndarray, max_tokens: int | None, max_sentences: int | None, multiple: int) -> np.ndarray:
    """See `twin.cut_batches`. A limit of None is off."""
    lengths = np.require(lengths, np.int64, ["C", "A"])
    limits = (max_tokens or 2**63 - 1, max_sentences or 2**63 - 1, multiple)
    if not native:
        return twin.cut_batches(lengths, *limits)
    ends = np.empty(len(lengths), np.int64)
    return ends[: native.cut_batches(lengths, ends, *limits)].copy()


def cut_group(
    lengths: np.ndarray, key: int | None, first: int, begin: int, end: int, skip: int, wanted: int
) -> list[tuple[int, int, int, int]] | None:
    """See `twin.cut_group`. There may be up to 2,048 lengths."""
    if not native:
        return twin.cut_group(lengths, key, first, begin, end, skip, wanted)
    as_bytes = lengths.astype(np.int32, copy=False).tobytes()  # In a file they are unaligned.
    return native.cut_group(as_bytes, key is not None, key or 0, first, begin, end, skip, wanted)


def place_by_key(keys: np.ndarray, places: np.ndarray, table: np.ndarray, first: int) -> None:
    """See `twin.place_by_key`."""
    (native or twin).place_by_key(keys, places, table, first)
