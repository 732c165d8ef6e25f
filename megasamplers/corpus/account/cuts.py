"""Between a shard's counts and its tokens, through every change of length. Released output depends on it all.

An epoch is a stream of tokens, which its first rows were cut from. Each change of length lays what is left end to end,
and cuts that as if it were a shard. So finding a row's tokens takes one step back for each change.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from megasamplers.corpus.account.lanes import SHUFFLED, Lanes, Tails, rows_in
from megasamplers.corpus.account.standing import Standing
from megasamplers.orders.keyed import derive


class Cuts:
    def __init__(self, standing: Standing, shuffle_keys: np.ndarray) -> None:
        self.standing, self._shuffle_keys = standing, shuffle_keys

    def lanes(self, shards: np.ndarray, counts: np.ndarray) -> tuple[Lanes, np.ndarray]:
        """Those of the epoch or the cut that each count is in, and its turn there."""
        now = self.standing
        (epochs, turns), rows, depth = now.epochs(shards, counts), now.rows[shards], 0 * shards
        if (is_cut := now.is_cut(shards, counts)).any():
            rows, depth = np.where(is_cut, (now.rest // now.length)[shards], rows), self._depths[shards] * is_cut
        return self._lanes(shards, rows, now.lanes(shards, counts), epochs, depth), turns

    def first_rows(self, shards: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lane and the length with which each count's epoch began."""
        now = self.standing
        lane, length = now.lanes(shards, counts), now.length[shards]
        if len(cut := np.flatnonzero(now.is_cut(shards, counts))):
            places, tails, _ = self._levels[0]
            lane[cut], length[cut] = tails.lane[places[shards[cut]]], tails.length[places[shards[cut]]]
        return lane, length

    def ranges(self, shards: np.ndarray, counts: np.ndarray) -> list[list[tuple[int, int]]]:
        """For each count, its row's inputs as ranges of its epoch's stream."""
        (lanes, turns), length = self.lanes(shards, counts), self.standing.length[shards]
        starts, is_cut = lanes.rows_at(turns) * length, self.standing.is_cut(shards, counts)
        owners, stops = np.arange(len(shards)), starts + length
        for places, tails, _ in reversed(self._levels) if is_cut.any() else ():
            at = np.where(is_cut[owners], places[shards[owners]], -1)
            deep, others = np.flatnonzero(at >= 0), np.flatnonzero(at < 0)
            pieces, lows, highs = tails.at(at[deep]).behind(starts[deep], stops[deep])
            order = np.argsort(origins := np.concatenate([deep[pieces], others]), kind="stable")
            owners = owners[origins[order]]
            starts, stops = (np.concatenate(both)[order] for both in ((lows, starts[others]), (highs, stops[others])))
        found: list[list[tuple[int, int]]] = [[] for _ in shards]
        for owner, start, stop in zip(owners.tolist(), starts.tolist(), stops.tolist(), strict=True):
            own = found[owner]  # Two that meet again after several changes have no seam.
            own.append((own.pop()[0] if own and own[-1][1] == start else start, stop))
        return found

    def counts_holding(self, shard: int, count: int, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The other way round, in the epoch or the cut that `count` is in."""
        one = np.array([shard]), np.array([count])
        (lanes, turns), is_cut = self.lanes(*one), self.standing.is_cut(*one)[0]
        for places, tails, _ in self._levels[: self._depths[shard] * is_cut]:
            starts, stops = tails.at(np.full(len(starts), places[shard])).ahead(starts, stops)
        rows = np.unique(rows_in(starts, stops, self.standing.length[[shard]])[1])
        rows = rows[rows < lanes.rows[0]]
        return count - turns[0] + Lanes(*(np.repeat(values, len(rows)) for values in lanes)).turns_of(rows)

    def in_short_tails(self) -> np.ndarray:
        """About how many of the tokens that each shard's cut began with lie in stretches shorter than a row."""
        now, long = self.standing, np.ones(len(self.standing.rest))
        for places, tails, rest in self._levels:
            long[places >= 0] *= 1 - tails.shorter_than(now.length[places >= 0], rest)
        return now.rest * (1 - long)

    @cached_property
    def _depths(self) -> np.ndarray:
        return np.array([len(cuts) for cuts in self.standing.cuts], np.int64)

    @cached_property
    def _levels(self) -> list[tuple[np.ndarray, Tails, np.ndarray]]:
        """From the first length on: each shard's place among those that had it, or -1; their tails; their tokens."""
        now, levels = self.standing, list[tuple[np.ndarray, Tails, np.ndarray]]()
        tokens = now.rest.copy()
        for depth in reversed(range(self._depths.max(initial=0))):
            shards = np.flatnonzero(has := self._depths > depth)
            length, lane, taken = np.array([now.cuts[shard][depth] for shard in shards.tolist()], np.int64).T
            rest = tokens[shards]
            tokens[shards] += taken * length
            lanes = self._lanes(shards, tokens[shards] // length, lane, now.epoch[shards] - 1, 0 * shards + depth)
            levels.insert(0, (np.where(has, has.cumsum() - 1, -1), Tails.of(lanes, length, taken), rest))
        return levels

    def _lanes(
        self, shards: np.ndarray, rows: np.ndarray, lane: np.ndarray, epochs: np.ndarray, depth: np.ndarray
    ) -> Lanes:
        keys = self.standing.keys[shards] + depth.astype(np.uint64)
        return Lanes(rows, lane, derive(np.where(lane == SHUFFLED, self._shuffle_keys[shards], keys), epochs))
