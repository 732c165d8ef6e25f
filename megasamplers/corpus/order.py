"""The order of a corpus: every source that a run has had, and every mix of them. Released output depends on it all."""

from __future__ import annotations

import base64
import hashlib
import json
import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import flag, listed, pairs, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, groups, mismatch, require_same
from megasamplers.orders.keyed import derive_one
from megasamplers.orders.mix import Mix
from megasamplers.orders.saved import rebuildable
from megasamplers.orders.shuffled import ShuffledOrder

_CANONICAL = json.JSONEncoder(sort_keys=True)


class Source(NamedTuple):
    name: str
    rows: int
    data: Any  # The part of its fingerprint that says which data it is.
    options: Any  # The part that says how rows are made from that.

    @property
    def identity(self) -> str:
        return _CANONICAL.encode(self.data)


@rebuildable
class CorpusOrder(Order):
    """Each source goes through its rows in a shuffle of its own, at a pace that the weights in force decide.

    `sources` only ever grows, so a source keeps its place in the mix and its count of rows given, also while it is
    out of use. `listed` is the places of today's sources, in the order in which indices count through them. Indices of
    the others, which only the past has, follow after. There is a row of `weights` for each of `starts`. `by_hand` and
    `configured` are only for `corpus_edits`: the starts that came from `reweight`, with their steps, and what
    the config last said.
    """

    kind = "corpus"
    arguments = ("seed", "sources", "listed", "starts", "weights", "by_hand", "configured", "sources_changed")

    def __init__(
        self,
        seed: int,
        sources: Any,
        listed: Any,
        starts: Any,
        weights: str,
        by_hand: Any,
        configured: Any,
        sources_changed: bool,
    ) -> None:
        self.seed, self.sources_changed = whole("seed", seed, 0, 2**64 - 1), flag("sources_changed", sources_changed)
        self.sources = tuple(map(_source, _as_tuple("sources", sources)))
        self.listed = tuple(
            whole("a place in listed", n, 0, len(self.sources) - 1) for n in _as_tuple("listed", listed)
        )
        self.starts = tuple(whole("a position in starts", start) for start in _as_tuple("starts", starts))
        self.by_hand = tuple(
            (whole("a position", start), whole("a step", n, 1)) for start, n in pairs("by_hand", by_hand)
        )
        self.weights, self.configured = weights, configured
        if len({*self.listed}) != len(self.listed):
            raise SamplerConfigError(f"listed={shown(self.listed)} names a source twice.")
        if self.starts[:1] != (0,) or any(later <= start for start, later in pairwise(self.starts)):
            raise SamplerConfigError(f"starts={shown(self.starts)} must begin at 0 and ascend.")
        self.table = decoded(weights, len(self.starts), len(self.sources))
        self._rows = np.array([source.rows for source in self.sources], np.int64)
        self.total_samples = whole("the rows in the corpus", int(self._rows[list(self.listed)].sum()), 1)
        self.by_index = [*self.listed, *sorted({*range(len(self.sources))} - {*self.listed})]
        self._ends = np.cumsum(self._rows[self.by_index])
        self._offsets = np.empty_like(self._rows)
        self._offsets[self.by_index] = self._ends - self._rows[self.by_index]
        self._mix = Mix(self.starts, self.table.astype(np.float64), carry=True)
        self._shuffles: dict[int, ShuffledOrder] = {}

    def stages(self) -> dict[int, np.ndarray]:
        return dict(zip(self.starts, self.table, strict=True))

    def weights_at(self, position: int) -> np.ndarray:
        return self.table[bisect_right(self.starts, position) - 1]

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each of `sources` gives before `position`."""
        return self._mix.counts(position)

    def position_of_turn(self, source: int, turn: int) -> int | None:
        return self._mix.position_of(source, turn)

    def source_of(self, index: int) -> tuple[int, int]:
        """An index's place in `sources`, and its row there."""
        source = self.by_index[int(np.searchsorted(self._ends, index, "right"))]
        return source, index - int(self._offsets[source])

    def _shuffle(self, source: int) -> ShuffledOrder:
        if source not in self._shuffles:  # By its data, and neither by its path nor by its place.
            label = int.from_bytes(hashlib.sha256(self.sources[source].identity.encode()).digest()[:8], "little")
            self._shuffles[source] = ShuffledOrder(self.sources[source].rows, derive_one(self.seed, label))
        return self._shuffles[source]

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        sources, turns = self._mix.deal(positions)
        for source, places in groups(sources):
            turns[places] = self._shuffle(source).indices_at(turns[places])
        return turns + self._offsets[sources]

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        sources, turns = self._mix.deal(positions)
        return turns // self._rows[sources]

    def position_of(self, index: int, epoch: int) -> int | None:
        source, row = self.source_of(index)
        return self._mix.position_of(source, self._shuffle(source).position_of(row, epoch))

    def mixes_alike(self, saved: Order, start: int, stop: int) -> bool:
        return isinstance(saved, type(self)) and self._mix.deals_like(saved._mix, start, stop)  # noqa: SLF001

    def continuing(self, saved: Order, position: int) -> Order:
        """`corpus_edits` has built this order on `saved`. This checks, by other means, that the past is whole."""
        require_same(saved, self, "seed")
        earlier: Any = saved
        known, stages = len(earlier.sources), bisect_right(earlier.starts, position - 1)
        if [source[1:] for source in earlier.sources] != [source[1:] for source in self.sources[:known]]:
            raise mismatch("the sources", earlier.sources, self.sources)
        past = self.table[: bisect_right(self.starts, position - 1)]
        same = self.starts[: len(past)] == earlier.starts[:stages] and not past[:, known:].any()
        if not (same and np.array_equal(past[:, :known], earlier.table[:stages])):
            raise mismatch(f"the weights before position {position}", earlier.table[:stages], past)
        return self

    def __repr__(self) -> str:
        names = shown([self.sources[place].name for place in self.listed])
        return f"CorpusOrder({names}, {self.total_samples:,} rows, seed={self.seed}, {len(self.starts)} mixes)"


def normalised(weights: np.ndarray) -> np.ndarray:
    """As float32, so that 6 : 3 : 1 and 0.6 : 0.3 : 0.1 are one mix, and a long history stays small."""
    return (weights.astype(np.float64) / math.fsum(weights.tolist())).astype(np.float32)


def encoded(table: np.ndarray) -> str:
    return base64.b64encode(table.astype("<f4").tobytes()).decode()


def decoded(text: Any, rows: int, columns: int) -> np.ndarray:
    try:
        table = np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(rows, columns)
    except (TypeError, ValueError):
        raise SamplerConfigError(f"weights={shown(text)} must be {rows} x {columns} float32 in base64.") from None
    if not ((table >= 0).all() and (table <= 1).all() and table.any(axis=1).all()):
        raise SamplerConfigError("weights must lie between 0 and 1, and some source must have one in every mix.")
    return table


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    return tuple(listed(name, values))


def _source(fields: Any) -> Source:
    if isinstance(fields, Source):
        return fields
    if isinstance(fields, Mapping | str) or len(fields := listed("a source", fields)) != len(Source._fields):
        raise SamplerConfigError(f"a source has {', '.join(Source._fields)}, not {shown(fields)}.")
    return Source(str(fields[0]), whole("a source's rows", fields[1]), *fields[2:])
