"""What a corpus's indices stand for.

They count through today's shards at today's length, and then through the shards that only the past has. Any other row,
such as one that was cut anew, gets an index beyond all those, which holds its shard and its count. No dataset has
such an index, so a reader without its recipe gets an error and never a wrong row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.cuts import Cuts
from megasamplers.corpus.account.lanes import MEGATRON, SHUFFLED
from megasamplers.corpus.account.records import Recipe, Stream
from megasamplers.corpus.account.standing import REMOVED
from megasamplers.megatron_data.tables import Blend


class Indices:
    def __init__(self, account: Account) -> None:
        self._account, self._shards = account, len(account.shards)
        self.first_special = int(account.ends[-1]) if account.shards else 0

    def of(self, cuts: Cuts, shards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For counts that fall under that standing."""
        then, now = cuts.standing, self._account.standing
        (lanes, turns), listed_as = cuts.lanes(shards, counts), now.longest_lane[shards]
        special = then.is_cut(shards, counts) | (then.length[shards] != now.length[shards])
        special |= (listed_as != REMOVED) & ((lanes.lane == SHUFFLED) != (listed_as == SHUFFLED))
        if not special.any():
            return self._account.first_index[shards] + lanes.rows_at(turns)
        indices = self.first_special + counts * self._shards + shards
        if len(own := np.flatnonzero(~special)):
            indices[own] = self.of(cuts, shards[own], counts[own])
        return indices

    def shard_of(self, index: int) -> tuple[int, int]:
        """An index's place in the account's shards, and its row there or else its count."""
        if index >= self.first_special:
            return divmod(index - self.first_special, self._shards)[::-1]
        shard = int(self._account.by_index[np.searchsorted(self._account.ends, index, "right")])
        return shard, index - int(self._account.first_index[shard])

    def count_of(self, index: int, epoch: int) -> tuple[int, int] | None:
        """The inverse of `of`: a shard, and its count when it gives that index in that epoch."""
        shard, row = self.shard_of(index)
        start = row * int(self._account.standing.length[shard])
        for cuts, counts in self._stints(shard, epoch):
            found = [row] if index >= self.first_special else _holding(cuts, shard, counts, [(start, start + 1)])
            for count in (count for count in found if count in counts):
                if self.of(cuts, np.array([shard]), np.array([count]))[0] == index:
                    return shard, count
        return None

    def counts_holding(self, shard: int, epoch: int, ranges: Sequence[tuple[int, int]]) -> list[int]:
        """Those of a shard's rows that hold part of these ranges of an epoch's stream."""
        stints = self._stints(shard, epoch) if ranges else ()
        return sorted(n for cuts, counts in stints for n in _holding(cuts, shard, counts, ranges) if n in counts)

    def stream_of(self, shard: int, epoch: int) -> Stream | None:
        """None if the shard gives no row in that epoch."""
        for cuts, counts in self._stints(shard, epoch):
            return self.streams(cuts, np.array([shard]), np.array([counts[0]]), {})[0]
        return None

    def recipe_of(self, index: int, epoch: int) -> Recipe | None:
        """For any index. A packed row's range is only its number, times its length."""
        if index >= self.first_special:
            return self.recipes([index], {})[index]
        shard, row = self.shard_of(index)
        stream, length = self.stream_of(shard, epoch), int(self._account.standing.length[shard])
        return stream and Recipe(stream, [(row * length, (row + 1) * length)])

    def recipes(self, indices: Sequence[int], tables: Mapping[int, str]) -> dict[int, Recipe]:
        """For indices from `first_special` on. `tables` says, by shard, where Megatron's are."""
        waiting, found = np.array(indices, np.int64), dict[int, Recipe]()
        for cuts in self._account.history() if indices else ():
            counts, shards = np.divmod(waiting - self.first_special, self._shards)
            if (under := counts >= cuts.standing.given[shards]).any():
                own = shards[under], counts[under]
                recipes = map(Recipe, self.streams(cuts, *own, tables), cuts.ranges(*own))
                found.update(zip(waiting[under].tolist(), recipes, strict=True))
            if not len(waiting := waiting[~under]):
                break
        return found

    def streams(self, cuts: Cuts, shards: np.ndarray, counts: np.ndarray, tables: Mapping[int, str]) -> list[Stream]:
        lanes, lengths = cuts.first_rows(shards, counts)
        each = np.stack([shards, self._numbers[shards], np.minimum(lanes, 1), lengths], axis=1).tolist()
        return [
            Stream(number, lane, length, self.blend.sources[shard], tables.get(shard))
            if lane == MEGATRON
            else Stream(number, lane, length)
            for shard, number, lane, length in each
        ]

    @cached_property
    def blend(self) -> Blend:
        """That of the job that was taken over."""
        return Blend.from_json(self._account.takeover and self._account.takeover.blend)

    @cached_property
    def _numbers(self) -> np.ndarray:
        return np.argsort(self._account.by_index)

    def _stints(self, shard: int, epoch: int) -> Iterator[tuple[Cuts, range]]:
        """The account's, cut down to one epoch."""
        for cuts, stint in self._account.stints(shard):
            counts = cuts.standing.counts_in(shard, epoch)
            if both := range(max(counts.start, stint.start), min(counts.stop, stint.stop)):
                yield cuts, both


def _holding(cuts: Cuts, shard: int, counts: range, ranges: Sequence[tuple[int, int]]) -> list[int]:
    starts, stops = np.array(ranges, np.int64).T
    return cuts.counts_holding(shard, counts[0], starts, stops).tolist()
