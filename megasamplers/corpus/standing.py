"""What each shard had left at its source's latest edit, and how the source deals its turns from there."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megasamplers.corpus.lanes import LANES
from megasamplers.orders.base import groups
from megasamplers.orders.mix import Mix

REMOVED = -1


class Edit(NamedTuple):
    """It counts in the turns of the sources that it touches, so it doesn't depend on the weights."""

    turns: list[list[int]]  # A source, and how many rows it had given.
    moves: list[list[int]]  # A shard, its source, and its longest lane there or else REMOVED.


@dataclass(frozen=True, eq=False)
class Standing:
    """All but `since` have an entry for each shard that the run has had."""

    rows: np.ndarray  # In an epoch.
    keys: np.ndarray  # They order a source's shards. As listed, two kinds in turn would give whole steps of one kind.
    source: np.ndarray  # Its latest.
    longest_lane: np.ndarray  # As it is listed there, or REMOVED.
    given: np.ndarray  # In all its epochs.
    left: np.ndarray  # Of its source's present epoch.
    lane: np.ndarray  # Of an epoch that it is in the middle of.
    since: np.ndarray  # For each source, the turn at which its shards stood like this.

    @classmethod
    def blank(cls, rows: np.ndarray, keys: np.ndarray, sources: int, earlier: Standing | None = None) -> Standing:
        """In which shards that `earlier` doesn't have are whole, and in no source."""
        zeros = np.zeros_like(rows)
        arrays = {"source": zeros, "longest_lane": zeros + REMOVED, "given": zeros, "left": rows, "lane": zeros}
        arrays["since"] = np.zeros(sources, np.int64)
        for name, array in arrays.items() if earlier else ():
            known = getattr(earlier, name)
            arrays[name] = np.concatenate([known, array[len(known) :]])
        return cls(rows, keys, **arrays)

    def after(self, edit: Edit) -> Standing:
        turns = self.since.copy()
        sources, at = np.array(edit.turns, np.int64).reshape(-1, 2).T
        turns[sources] = at
        now = replace(self.at(turns), source=self.source.copy(), longest_lane=self.longest_lane.copy())
        shards, source, longest_lane = np.array(edit.moves, np.int64).reshape(-1, 3).T
        now.source[shards], now.longest_lane[shards] = source, longest_lane
        return now

    def at(self, turns: np.ndarray) -> Standing:
        """When each source has had that many turns, with no edit between."""
        taken, left = np.zeros_like(self.given), self.left.copy()
        alone = self._alone >= 0
        taken[self._alone[alone]] = (turns - self.since)[alone]
        for source in np.flatnonzero((turns > self.since) & ~alone).tolist():
            dealer = self._dealer(source)
            taken[dealer.shards], left[dealer.shards] = dealer.taken(int(turns[source] - self.since[source]))
        single = self._alone[alone & (turns > self.since)]
        left[single] = -(self.given + taken)[single] % self.rows[single]
        lane = self.lanes(np.arange(len(taken)), self.given + taken)
        lane[(self.given + taken) % np.maximum(self.rows, 1) == 0] = 0
        return replace(self, given=self.given + taken, left=left, lane=lane, since=turns)

    def deal(self, sources: np.ndarray, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each turn of a source: the shard, how many rows that has given before, and its lane."""
        shards, taken = self._alone[sources], turns - self.since[sources]
        several = np.flatnonzero(shards < 0)
        for source, places in groups(sources[several]) if len(several) else ():
            shards[several[places]], taken[several[places]] = self._dealer(source).deal(taken[several[places]])
        counts = self.given[shards] + taken
        return shards, counts, self.lanes(shards, counts)

    def turn_of(self, shard: int, count: int) -> int:
        """The inverse of `deal`, for a shard that is in a source."""
        source = int(self.source[shard])
        return int(self.since[source]) + self._dealer(source).turn_of(shard, count - int(self.given[shard]))

    def lanes(self, shards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """An epoch keeps the lane that it began with."""
        given = self.given[shards]
        begun = counts - given < -given % np.maximum(self.rows[shards], 1)
        return np.where(begun, self.lane[shards], self._next_lane[shards])

    def by_source(self, values: np.ndarray) -> np.ndarray:
        """The sums of a value over each source's shards."""
        sums = np.zeros(len(self.since), np.int64)
        np.add.at(sums, self.source, np.where(self.longest_lane == REMOVED, 0, values))
        return sums

    @cached_property
    def _next_lane(self) -> np.ndarray:
        return np.minimum(np.maximum(self.by_source(self.rows) // LANES, 1)[self.source], self.longest_lane)

    @cached_property
    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        """The shards that can give rows, by source and key, and where each source begins among them."""
        shards = np.flatnonzero((self.longest_lane != REMOVED) & (self.rows > 0))
        shards = shards[np.lexsort((self.keys[shards], self.source[shards]))]
        return shards, np.searchsorted(self.source[shards], np.arange(len(self.since) + 1))

    @cached_property
    def _alone(self) -> np.ndarray:
        """Each source's only shard, or -1. Thousands of such sources then cost no Python code."""
        shards, begins = self._members
        return np.where(np.diff(begins) == 1, np.append(shards, -1)[begins[:-1]], -1)

    @cached_property
    def _dealers(self) -> dict[int, _Dealer]:
        return {}

    def _dealer(self, source: int) -> _Dealer:
        if source not in self._dealers:
            shards = self._members[0][slice(*self._members[1][source : source + 2])]
            self._dealers[source] = _Dealer(shards, self.left[shards], self.rows[shards])
        return self._dealers[source]


class _Dealer:
    """Deals in proportion to what each shard has left, so that all end together. Whole epochs follow."""

    def __init__(self, shards: np.ndarray, left: np.ndarray, rows: np.ndarray) -> None:
        self.shards, self._left, self._rows = shards, left, rows
        self._all_left, self._all_rows = int(left.sum()), int(rows.sum())

    @cached_property
    def _rest(self) -> Mix:
        return Mix([0], self._left.astype(object)[None], carry=False)

    @cached_property
    def _whole(self) -> Mix:
        return (
            self._rest if self._all_left == self._all_rows else Mix([0], self._rows.astype(object)[None], carry=False)
        )

    def deal(self, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each turn, its shard and how many earlier turns went there."""
        places, taken, later = np.empty_like(turns), np.empty_like(turns), turns >= self._all_left
        if not later.all():
            places[~later], taken[~later] = self._rest.deal(turns[~later])
        if later.any():
            epochs, inside = np.divmod(turns[later] - self._all_left, self._all_rows)
            found, inside = self._whole.deal(inside)
            places[later], taken[later] = found, self._left[found] + epochs * self._rows[found] + inside
        return self.shards[places], taken

    def taken(self, turns: int) -> tuple[np.ndarray, np.ndarray]:
        """What that many turns take from each shard, and leave. An epoch begins only with its first row."""
        if turns <= self._all_left:
            return (taken := self._rest.counts(turns)), self._left - taken
        epochs, last = divmod(turns - self._all_left - 1, self._all_rows)
        inside = self._whole.counts(last + 1)
        return self._left + epochs * self._rows + inside, self._rows - inside

    def turn_of(self, shard: int, taken: int) -> int:
        place = int(np.argmax(self.shards == shard))
        epochs, inside = divmod(taken - int(self._left[place]), int(self._rows[place]))
        if epochs < 0:
            return self._rest.position_of(place, taken) or 0
        return self._all_left + epochs * self._all_rows + (self._whole.position_of(place, inside) or 0)
