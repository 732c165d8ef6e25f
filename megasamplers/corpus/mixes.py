"""Every mix of weights that a run has had, or is to have."""

from __future__ import annotations

import base64
import json
import math
import zlib
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.corpus.account.records import packed, unpacked
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.mix import Mix

_BLOCK = 256  # Stages that have passed are kept in blocks, so that adding one doesn't copy them all.


class Stage(NamedTuple):
    start: int
    weights: np.ndarray  # Of all sources so far, as `normalised` gives them.
    step: int = 0  # That it begins with, if `reweight` set it.


class Mixes:
    """Deals positions to sources. `reweight` works only on the `recent` stages, so its cost doesn't grow with a run."""

    def __init__(
        self, recent: list[Stage], passed: tuple[tuple[Stage, ...], ...] = (), earlier: Mix | None = None
    ) -> None:
        self._recent, self._passed, self._starts = recent, passed, [stage.start for stage in recent]
        self._mix = Mix(self._starts, np.array([stage.weights for stage in recent], np.float64), True, earlier)

    def with_stage(self, stage: Stage, now: int) -> Mixes:
        """With that stage too, for a run that stands at `now`, which is not after it."""
        if (first := bisect_left(self._starts, now) - 1) < 0:
            return Mixes(_with(self.stages, stage))
        blocks, passed = self._passed or ((),), (*self._recent[:first],)
        blocks = (*blocks[:-1], blocks[-1] + passed) if len(blocks[-1]) < _BLOCK else (*blocks, passed)
        return Mixes(_with(self._recent[first:], stage), blocks, self._mix)

    def covering(self, position: int) -> Mix:
        """A Mix that knows the positions from there on."""
        return self._mix if position >= self._starts[0] else self._whole

    @cached_property
    def _whole(self) -> Mix:
        return Mixes(self.stages).covering(0)

    @cached_property
    def stages(self) -> list[Stage]:
        return [*chain(*self._passed), *self._recent]

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(stage.start for stage in self.stages)

    @cached_property
    def table(self) -> np.ndarray:
        return np.array([stage.weights for stage in self.stages])

    def weights_at(self, position: int) -> np.ndarray:
        return self.stages[bisect_right(self.starts, position) - 1].weights

    @cached_property
    def text(self) -> str:
        """Each mix as its difference from the one before, scaled: when one weight changes, all the shares do."""
        table = self.table
        before = np.concatenate([np.zeros_like(table[:1]), table[:-1]]).astype(np.float64)
        ratios = np.sort(np.divide(table, before, out=np.zeros_like(before), where=before > 0))
        scales = ratios[np.arange(len(table)), -1 - np.count_nonzero(ratios, axis=1) // 2].astype("<f8")
        errors = table.view(np.int32) - _scaled(before, scales[:, None])
        planes = ((errors << 1) ^ (errors >> 31)).astype("<i4").view(np.uint8).reshape(-1, 4).T  # Small ones are zeros.
        head = json.dumps([self.starts, [stage.step for stage in self.stages]]).encode()
        return packed(b"%b\n%b%b" % (head, scales.tobytes(), planes.tobytes()), zlib.Z_RLE)

    @classmethod
    def read(cls, text: Any, sources: int) -> Mixes:
        head, _, body = unpacked("mixes", text).partition(b"\n")
        try:
            starts, steps = json.loads(head)
            scales, planes = np.frombuffer(body, "<f8", len(starts)), np.frombuffer(body, "u1", offset=8 * len(starts))
            folded = planes.reshape(4, -1).T.copy().view("<u4").reshape(len(starts), sources)
        except (ValueError, RecursionError):
            raise SamplerConfigError(f"mixes={shown(text)} doesn't hold mixes of {sources} sources.") from None
        bits = ((folded >> 1) ^ -(folded & 1)).view(np.int32)
        for row in np.flatnonzero(scales).tolist():
            bits[row] += _scaled(bits[row - 1].view(np.float32).astype(np.float64), scales[row])
        return cls.checked(starts, bits.view(np.float32), steps)

    @classmethod
    def checked(cls, starts: Any, table: np.ndarray, steps: Any) -> Mixes:
        starts = [whole("a position in starts", start) for start in starts]
        if starts[:1] != [0] or any(later <= start for start, later in pairwise(starts)):
            raise SamplerConfigError(f"starts={shown(starts)} must begin at 0 and ascend.")
        if not ((table >= 0).all() and (table <= 1).all() and table.any(axis=1).all()):
            raise SamplerConfigError("weights must lie between 0 and 1, and some source must have one in every mix.")
        return cls([Stage(*stage[:2], whole("a step", stage[2])) for stage in zip(starts, table, steps, strict=False)])


def _with(stages: list[Stage], new: Stage) -> list[Stage]:
    return [*(one for one in stages if one.start < new.start), new, *(one for one in stages if one.start > new.start)]


def _scaled(weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The bits of the float32. One product and one rounding, which every machine does alike."""
    return np.minimum(weights * scale, 1).astype(np.float32).view(np.int32)


def normalised(weights: np.ndarray) -> np.ndarray:
    """As float32, so that 6 : 3 : 1 and 0.6 : 0.3 : 0.1 are one mix, and a long history stays small."""
    return (weights.astype(np.float64) / math.fsum(weights.tolist())).astype(np.float32)


def encoded(table: np.ndarray) -> str:
    return base64.b64encode(table.astype("<f4").tobytes()).decode()


def decoded(text: Any, rows: int, columns: int) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(rows, columns)
    except (TypeError, ValueError):
        raise SamplerConfigError(f"weights={shown(text)} must be {rows} x {columns} float32 in base64.") from None
