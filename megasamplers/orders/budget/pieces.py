"""Tables that are too large or too slow to make whole, and so are made piece by piece as they are read."""

from __future__ import annotations

import mmap
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

Arrays = tuple[np.ndarray, ...]
Piece = tuple[int, Callable[[np.ndarray], np.ndarray]]  # Where it ends, and what gives its values for points in it.

_OVERHEAD = 512  # About what Python takes for an entry, beyond the contents of its arrays.


def read_pieces(points: np.ndarray, piece_at: Callable[[int], Piece]) -> np.ndarray:
    """The value at each point. Every piece that holds some of them is asked for once."""
    order, values, done = points.argsort(kind="stable"), np.empty_like(points), 0
    ascending = points[order]
    while done < len(points):
        stop, read = piece_at(int(ascending[done]))
        end = int(ascending.searchsorted(stop))
        values[order[done:end]], done = read(ascending[done:end]), end
    return values


class Cache:
    """The pieces that were used last, within a number of bytes. Threads may share it, and a copy starts empty."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used, self._lock = limit, 0, threading.Lock()
        self._entries: OrderedDict[Hashable, Arrays] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Arrays]) -> Arrays:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        made = tuple(map(_mapped, make()))  # Without the lock, because it may ask for other pieces.
        with self._lock:
            if self._entries.setdefault(key, made) is made:
                self._used += _size(made)
            while self._used > self._limit and len(self._entries) > 1:
                self._used -= _size(self._entries.popitem(last=False)[1])
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._limit,)


def _mapped(array: np.ndarray) -> np.ndarray:
    """A large array in memory of its own. In malloc's heap, dropped ones leave holes that the next don't quite fit."""
    if not 2**18 <= array.nbytes < 2**25:  # malloc maps larger ones by itself.
        return array
    copy = np.frombuffer(mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY), array.dtype)
    copy[:] = array
    return copy


def _size(arrays: Arrays) -> int:
    return _OVERHEAD + sum(array.nbytes for array in arrays)
