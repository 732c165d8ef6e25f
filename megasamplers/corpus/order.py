"""The order of a corpus: position -> source, by the weights -> shard, by what each has left -> row.

Released output depends on it all.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers._values import flag, listed, pairs, shown, whole
from megasamplers.corpus import lanes
from megasamplers.corpus.account import Account
from megasamplers.corpus.mixes import Mixes, decoded
from megasamplers.corpus.records import Shard, Source, label_of, packed, unpacked
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, groups, mismatch, require_same
from megasamplers.orders.keyed import derive, derive_one
from megasamplers.orders.saved import rebuildable
from megasamplers.orders.shuffled import ShuffledOrder

_VERSION_2 = ("seed", "sources", "listed", "starts", "weights", "by_hand", "configured", "sources_changed")


class CorpusOrder(Order):
    """Each shard goes through its rows once an epoch, at a pace that the weights and its source's other shards decide.

    `said` is only for `edits.py`: what the config last said.
    """

    kind, state_version = "corpus", 3
    arguments = ("seed", "shards", "mixes", "configured", "sources_changed")

    def __init__(self, account: Account, history: Mixes, said: Any, sources_changed: bool) -> None:
        self.account, self.history, self.said, self.sources_changed = account, history, said, sources_changed
        self.seed, self.sources, self.listed = account.seed, account.sources, account.listed
        today = int(account.ends[len(account.listed_shards) - 1]) if account.listed_shards else 0
        self.total_samples = whole("the rows in the corpus", today, 1)
        self._shuffles: dict[int, ShuffledOrder] = {}

    @property
    def shards(self) -> str:
        return self.account.text

    @property
    def mixes(self) -> str:
        return self.history.text

    @cached_property
    def configured(self) -> str:
        return packed(json.dumps(self.said, sort_keys=True).encode())

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each of `sources` gives before `position`."""
        return self.history.covering(position).counts(position)

    def given(self, position: int) -> np.ndarray:
        """The same for each of the account's shards."""
        return self.account.given(self.drawn(position))

    def shard_of(self, index: int) -> tuple[int, int]:
        """An index's place in the account's shards, and its row there."""
        shard = int(self.account.by_index[np.searchsorted(self.account.ends, index, "right")])
        return shard, index - int(self.account.first_index[shard])

    def lane_of(self, shard: int, epoch: int) -> int | None:
        """0 if the shard has a dataset's own rows in that epoch, and not contiguous ones. None if it has none."""
        count = epoch * self.account.shards[shard].rows
        standing = self.account.standing_for(shard, count) if count < 2**62 else None
        return int(standing.lanes(np.array([shard]), np.array([count]))[0]) if standing else None

    def _deal(self, positions: np.ndarray) -> Sequence[np.ndarray]:
        return self.account.deal(*self.history.covering(int(positions.min())).deal(positions))

    def _shuffle(self, shard: int) -> ShuffledOrder:
        if shard not in self._shuffles:
            own = self.account.shards[shard]
            self._shuffles[shard] = ShuffledOrder(own.rows, derive_one(self.seed, label_of(str(own.identity))))
        return self._shuffles[shard]

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        shards, rows, lane = self._deal(positions)
        if len(own := np.flatnonzero(lane == 0)):
            for shard, places in groups(shards[own]):
                rows[own[places]] = self._shuffle(shard).indices_at(rows[own[places]])
        if len(cut := np.flatnonzero(lane)):
            sizes, keys = self.account.standing.rows[shards[cut]], self.account.standing.keys[shards[cut]]
            epochs, turns = np.divmod(rows[cut], sizes)
            rows[cut] = lanes.rows_at(turns, sizes, lane[cut], derive(keys, epochs))
        return rows + self.account.first_index[shards]

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        shards, counts, _ = self._deal(positions)
        return counts // self.account.standing.rows[shards]

    def position_of(self, index: int, epoch: int) -> int | None:
        (shard, row), now = self.shard_of(index), self.account.standing
        if (lane := self.lane_of(shard, epoch)) is None:
            return None
        if lane:
            turn = lanes.turns_of(np.array([row]), now.rows[[shard]], np.array([lane]), derive(now.keys[shard], epoch))
            count = epoch * int(now.rows[shard]) + int(turn[0])
        else:
            count = self._shuffle(shard).position_of(row, epoch)
        if not (standing := self.account.standing_for(shard, count)):
            return None
        return self.history.covering(0).position_of(int(standing.source[shard]), standing.turn_of(shard, count))

    def mixes_alike(self, saved: Order, start: int, stop: int) -> bool:
        if not isinstance(saved, type(self)):
            return False
        if not self.history.covering(start).deals_like(saved.history.covering(start), start, stop):
            return False
        edited = [source for edit in self.account.edits[len(saved.account.edits) :] for source, _ in edit.turns]
        return not (self.drawn(stop) - self.drawn(start))[edited].any()

    def continuing(self, saved: Order, position: int) -> Order:
        """`edits.py` has built this order on `saved`. This checks, by other means, that the past is whole."""
        require_same(saved, self, "seed")
        earlier: Any = saved
        was, now = earlier.account, self.account
        kept = len(now.shards) >= len(was.shards) and all(map(_is_same, was.shards, now.shards))
        if not kept or now.edits[: len(was.edits)] != was.edits:
            raise mismatch("the shards", *([shard.name for shard in account.shards] for account in (was, now)))
        (starts, past), (were, before) = (_before(order.history, position) for order in (self, earlier))
        known = len(was.sources)
        if starts != were or past[:, known:].any() or not np.array_equal(past[:, :known], before):
            raise mismatch(f"the weights before position {position}", before, past)
        return self

    def __repr__(self) -> str:
        names = shown([self.sources[place] for place in self.listed])
        return f"CorpusOrder({names}, {self.total_samples:,} rows, seed={self.seed}, {len(self.history.starts)} mixes)"


def _before(history: Mixes, position: int) -> tuple[tuple[int, ...], np.ndarray]:
    stages = bisect_right(history.starts, position - 1)
    return history.starts[:stages], history.table[:stages]


def _is_same(was: Shard, now: Shard) -> bool:
    """A shard may have come to be known in both ways."""
    return was.rows == now.rows and was.content in (None, now.content) and was.data in (None, now.data)


@rebuildable(CorpusOrder.kind)
def _from_state(saved: dict[str, Any]) -> CorpusOrder:
    if saved.keys() not in ({*CorpusOrder.arguments}, {*_VERSION_2}):
        raise SamplerConfigError(f"a corpus order has {', '.join(CorpusOrder.arguments)}, not {shown(saved)}.")
    seed, changed = whole("seed", saved["seed"], 0, 2**64 - 1), flag("sources_changed", saved["sources_changed"])
    if "sources" in saved:
        return CorpusOrder(*_from_version_2(seed, saved), saved["configured"], changed)
    account, said = Account.read(seed, saved["shards"]), unpacked("configured", saved["configured"])
    return CorpusOrder(account, Mixes.read(saved["mixes"], len(account.sources)), json.loads(said), changed)


def _from_version_2(seed: int, saved: dict[str, Any]) -> tuple[Account, Mixes]:
    """Each source was one shard, with a dataset's own rows."""
    shards = [_shard(fields) for fields in listed("sources", saved["sources"])]
    places = tuple(whole("a place in listed", n, 0, len(shards) - 1) for n in listed("listed", saved["listed"]))
    account = Account.of(seed, [Source(shard.name, [shard]) for shard in shards])
    starts, by_hand = listed("starts", saved["starts"]), dict(pairs("by_hand", saved["by_hand"]))
    table, steps = decoded(saved["weights"], len(starts), len(shards)), [by_hand.get(start, 0) for start in starts]
    return replace(account, listed=places, listed_shards=places), Mixes.checked(starts, table, steps)


def _shard(fields: Any) -> Shard:
    if isinstance(fields, Mapping | str) or len(fields := listed("a source", fields)) != 4:
        raise SamplerConfigError(f"a source has name, rows, data, options, not {shown(fields)}.")
    return Shard(str(fields[0]), whole("a source's rows", fields[1]), *fields[2:])
