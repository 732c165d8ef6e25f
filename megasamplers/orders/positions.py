"""Checks the positions, and the ranges of positions, that an order is given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from megasamplers._values import listed, pairs, whole
from megasamplers.errors import SamplerConfigError


def checked_positions(positions: Any) -> np.ndarray:
    if isinstance(positions, range):
        bounds = (positions[0], positions[-1]) if positions else ()
    else:
        positions = np.asarray(positions)
        if positions.size and positions.dtype.kind not in "iu":
            raise SamplerConfigError(f"positions must be integers from 0 to 2^62, but they are {positions.dtype}.")
        bounds = (int(positions.min()), int(positions.max())) if positions.size else ()
    for bound in bounds:
        whole("position", bound)
    if isinstance(positions, range):
        # np.arange(start, stop, step) works out its length in floats, and is off by one for large steps.
        array = np.arange(len(positions), dtype=np.int64)
        if bounds:
            array *= positions.step if len(array) > 1 else 1
            array += positions.start
        return array
    return positions.astype(np.int64, copy=False)


def checked_ranges(name: str, ranges: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    """The ranges that aren't empty, as pairs of integers."""
    ends = [(cut.start, cut.stop) if isinstance(cut, range) and cut.step == 1 else cut for cut in listed(name, ranges)]
    result = [(whole(name, start), whole(name, stop)) for start, stop in pairs(name, ends)]
    for start, stop in result:
        if stop < start:
            raise SamplerConfigError(f"{name} holds ({start}, {stop}), which ends before it starts. Swap the two.")
    return [(start, stop) for start, stop in result if start < stop]


def merged(cuts: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    result: list[tuple[int, int]] = []
    for start, stop in sorted(cuts):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], stop)
        else:
            result.append((start, stop))
    return tuple(result)
