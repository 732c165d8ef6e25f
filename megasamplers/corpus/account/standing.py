"""What each shard had left at its source's latest edit, and which of its rows come from there on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from megasamplers.corpus.account.dealing import Dealer
from megasamplers.corpus.account.lanes import LANES, MEGATRON
from megasamplers.orders.base import groups

REMOVED = -1
COUNTS = ("source", "longest_lane", "given", "left", "lane", "epoch", "resized_at", "earlier_tokens", "rest")


class Edit(NamedTuple):
    """It counts in the turns of the sources that it touches, so it doesn't depend on the weights."""

    turns: list[list[int]]  # A source, and how many rows it had given.
    moves: list[list[int]]  # A shard, its source, and its longest lane there or else REMOVED.
    sizes: list[list[int]]  # A shard, its rows in an epoch, their length, and 1 if it gives up what it has left.
    taken: list[list[int]]  # A shard, and how many rows it had given under Megatron.


@dataclass(frozen=True, eq=False)
class Standing:
    """All but `since` have an entry for each shard that the run has had.

    At a new length, what is left of a shard's epoch is cut anew. It gives the rows of that cut, and then whole epochs.
    """

    keys: np.ndarray  # They order a source's shards. As listed, two kinds in turn would give whole steps of one kind.
    inputs: np.ndarray  # The tokens that an epoch's rows are cut from, or 0 if they can't be cut in another way.
    rows: np.ndarray  # In an epoch.
    length: np.ndarray
    source: np.ndarray  # Its latest.
    longest_lane: np.ndarray  # As it is listed there, or REMOVED.
    given: np.ndarray  # Rows, in all its epochs and at all lengths.
    left: np.ndarray  # Of its source's present epoch. For a shard too short for a row, 1 says that it is whole.
    lane: np.ndarray  # Of an epoch or a cut that it is in the middle of.
    epoch: np.ndarray  # Its first whole one at this length.
    resized_at: np.ndarray  # `given`, when it got this length,
    earlier_tokens: np.ndarray  # the tokens in those rows,
    rest: np.ndarray  # and the tokens that were left to be cut.
    cuts: Sequence[list[list[int]]]  # How those came to be left: each earlier length, its lane, and the rows it gave.
    since: np.ndarray  # For each source, the turn at which its shards stood like this.

    @classmethod
    def blank(cls, keys: np.ndarray, inputs: np.ndarray, sources: int, earlier: Standing | None = None) -> Standing:
        """In which shards that `earlier` doesn't have are in no source, and have no rows yet."""
        zeros = np.zeros_like(inputs)
        arrays: dict[str, Any] = dict.fromkeys(("rows", *COUNTS), zeros)
        arrays |= {"length": zeros + 1, "longest_lane": zeros + REMOVED, "since": np.zeros(sources, np.int64)}
        for name, array in arrays.items() if earlier else ():
            known = getattr(earlier, name)
            arrays[name] = np.concatenate([known, array[len(known) :]])
        cuts = [*earlier.cuts] if earlier else []
        return cls(keys, inputs, **arrays, cuts=cuts + [[]] * (len(zeros) - len(cuts)))

    def after(self, edit: Edit) -> Standing:
        sources, turns = _columns(edit.turns, 2)
        shards, source, longest_lane = _columns(edit.moves, 3)
        now = self.at(_with(self.since, sources, turns))._with(shards, source=source, longest_lane=longest_lane)
        if edit.sizes:
            now = now._resized(*_columns(edit.sizes, 4))
        if edit.taken:
            shards, given = _columns(edit.taken, 2)
            left = now.rows[shards] - given
            now = now._with(shards, given=given, left=left, lane=np.where(given * left > 0, MEGATRON, 0))
        return now

    def _resized(self, shards: np.ndarray, rows: np.ndarray, length: np.ndarray, gives_up: np.ndarray) -> Standing:
        given, left, before, lane = (values[shards] for values in (self.given, self.left, self.length, self.lane))
        # A cut that is too short for one row is kept until its source's next epoch, since shorter rows may follow.
        too_short = (self.rest[shards] > 0) & (given == self.resized_at[shards]) & (left == 0)
        in_cut, (epochs, turns) = self.is_cut(shards, given) | too_short, self.epochs(shards, given)
        begun = in_cut | (turns > 0)
        whole_epoch = np.where(lane == MEGATRON, self.rows[shards] * before, self.inputs[shards])
        rest = np.maximum(np.where(in_cut, self.rest[shards], whole_epoch) - turns * before, 0) * (begun > gives_up)
        cuts = list(self.cuts)
        for shard, goes_on, kept, *cut in np.stack([shards, rest > 0, in_cut, before, lane, turns], 1).tolist():
            cuts[shard] = (cuts[shard] * kept + [cut] * (cut[2] > 0)) * goes_on
        is_whole = (gives_up > 0) | (~begun & ((left > 0) | (given == 0)))
        now = replace(self, cuts=cuts)._with(
            shards,
            rows=rows,
            length=length,
            left=np.where(is_whole, np.maximum(rows, 1), rest // length),
            epoch=np.where(in_cut, self.epoch[shards], epochs + begun),
            resized_at=given,
            earlier_tokens=self.earlier_tokens[shards] + (given - self.resized_at[shards]) * before,
            rest=rest,
        )
        return now._with(shards, lane=np.where(rest >= length, np.maximum(now._next_lane[shards], 1), 0))

    def _with(self, shards: np.ndarray, **values: np.ndarray) -> Standing:
        changed: dict[str, Any] = {name: _with(getattr(self, name), shards, new) for name, new in values.items()}
        return replace(self, **changed)

    def at(self, turns: np.ndarray) -> Standing:
        """When each source has had that many turns, with no edit between."""
        taken, left = np.zeros_like(self.given), self.left.copy()
        alone = self._alone >= 0
        taken[self._alone[alone]] = (turns - self.since)[alone]
        for source in np.flatnonzero((turns > self.since) & (np.diff(self._members[1]) > 1)).tolist():
            dealer = self._dealer(source)
            taken[dealer.shards], left[dealer.shards] = dealer.taken(int(turns[source] - self.since[source]))
        every, given = np.arange(len(taken)), self.given + taken
        begun, single = self._begun(every, given), self._alone[alone & (turns > self.since)]
        left[single] = begun[single]
        return replace(self, given=given, left=left, lane=self.lanes(every, given) * (begun > 0), since=turns)

    def deal(self, sources: np.ndarray, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each turn of a source: the shard, and its count, which is how many rows that has given before."""
        shards, taken = self._alone[sources], turns - self.since[sources]
        several = np.flatnonzero(shards < 0)
        for source, places in groups(sources[several]) if len(several) else ():
            shards[several[places]], taken[several[places]] = self._dealer(source).deal(taken[several[places]])
        return shards, self.given[shards] + taken

    def turn_of(self, shard: int, count: int) -> int:
        """The inverse of `deal`, for a shard that is in a source."""
        source = int(self.source[shard])
        return int(self.since[source]) + self._dealer(source).turn_of(shard, count - int(self.given[shard]))

    @cached_property
    def whole_from(self) -> np.ndarray:
        """The count at which the cut ends."""
        return self.resized_at + self.rest // self.length

    def is_cut(self, shards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return counts < self.whole_from[shards]

    def epochs(self, shards: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each count's epoch, and its turn in that or in the cut."""
        epochs, turns = np.divmod(counts - self.whole_from[shards], np.maximum(self.rows[shards], 1))
        if (is_cut := epochs < 0).any():
            epochs, turns = np.maximum(epochs, -1), np.where(is_cut, counts - self.resized_at[shards], turns)
        return epochs + self.epoch[shards], turns

    def counts_in(self, shard: int, epoch: int) -> range:
        """The other way round. None lie in an epoch that had ended at an earlier length."""
        later, rows, first = epoch - int(self.epoch[shard]), int(self.rows[shard]), int(self.whole_from[shard])
        if later < 0:
            return range(int(self.resized_at[shard]) if later == -1 else first, first)
        return range(first + later * rows, first + (later + 1) * rows)

    def lanes(self, shards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """An epoch keeps the lane that it began with."""
        return np.where(counts < self._lane_until[shards], self.lane[shards], self._next_lane[shards])

    @cached_property
    def _lane_until(self) -> np.ndarray:
        return self.given + self._begun(np.arange(len(self.given)), self.given)

    def _begun(self, shards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The rows that are left of an epoch or a cut that is under way."""
        to_come = self.whole_from[shards] - counts
        return np.where(to_come > 0, to_come, to_come % np.maximum(self.rows[shards], 1))

    @property
    def in_rows(self) -> np.ndarray:
        """All that each shard has given, in rows of the present length."""
        return self.given - self.resized_at - self.earlier_tokens // -self.length

    @property
    def tokens(self) -> np.ndarray:
        """The same in tokens."""
        return (self.given - self.resized_at) * self.length + self.earlier_tokens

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
    def _dealers(self) -> dict[int, Dealer]:
        return {}

    def _dealer(self, source: int) -> Dealer:
        if source not in self._dealers:
            shards = self._members[0][slice(*self._members[1][source : source + 2])]
            self._dealers[source] = Dealer(shards, self.left[shards], self.rows[shards])
        return self._dealers[source]


def _columns(entries: list[list[int]], width: int) -> np.ndarray:
    return np.array(entries, np.int64).reshape(-1, width).T


def _with(values: np.ndarray, places: np.ndarray, new: np.ndarray) -> np.ndarray:
    values = values.copy()
    values[places] = new
    return values
