"""The order of a corpus: position -> source, by the weights -> shard, by what each has left -> row.

Released output depends on it all.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers._values import flag, listed, pairs, shown, whole
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.cuts import Cuts
from megasamplers.corpus.account.indices import Indices
from megasamplers.corpus.account.records import Recipe, Shard, Source, packed, unpacked
from megasamplers.corpus.account.standing import Standing
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.mixes import Mixes, decoded
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, mismatch, require_same
from megasamplers.orders.saved import rebuildable

_VERSION_2 = ("seed", "sources", "listed", "starts", "weights", "by_hand", "configured", "sources_changed")


class CorpusOrder(Order):
    """Each shard goes through its rows once an epoch, at a pace that the weights and its source's other shards decide.

    `said` is only for `edits.py`: what the config last said.
    """

    kind, state_version = "corpus", 3
    arguments = ("seed", "shards", "mixes", "configured", "sources_changed", "seq_lengths")

    def __init__(self, account: Account, history: Mixes, clock: Clock, said: Any, sources_changed: bool) -> None:
        self.account, self.history, self.said, self.sources_changed = account, history, said, sources_changed
        self.seed, self.sources, self.listed = account.seed, account.sources, account.listed
        self.clock, self.seq_lengths = clock, clock.lengths
        today = int(account.ends[len(account.listed_shards) - 1]) if account.listed_shards else 0
        self.total_samples = whole("the rows in the corpus", today, 1)
        self.first_position = account.takeover.position if account.takeover else 0  # Megatron chose those before.

    def with_mixes(self, history: Mixes) -> CorpusOrder:
        return CorpusOrder(self.account, history, self.clock, self.said, self.sources_changed)

    @property
    def shards(self) -> str:
        return self.account.text

    @property
    def mixes(self) -> str:
        return self.history.text

    @cached_property
    def indices(self) -> Indices:
        return Indices(self.account)

    @cached_property
    def configured(self) -> str:
        return packed(json.dumps(self.said, sort_keys=True).encode())

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each of `sources` gives before `position`."""
        return self.history.covering(position).counts(position)

    def standing_at(self, position: int) -> Standing:
        """How the shards stood there. What Megatron took counts as taken all at once, at the takeover."""
        return self.account.at(self.drawn(position if position >= self.first_position else 0))

    def given(self, position: int) -> np.ndarray:
        """The same as `drawn` for each of the account's shards."""
        return self.standing_at(position).given

    @property
    def needs_loader(self) -> str:
        """Why indices and epochs aren't enough to say what its rows are, if they aren't."""
        if self.account.takeover:
            return "Megatron began this run"
        return "The run's seq_length has changed" if self.account.standing.earlier_tokens.any() else ""

    def recipes(self, indices: Sequence[int], tables: Mapping[int, str] | None = None) -> dict[int, Recipe]:
        """For those of the indices that stand for a row of one of today's shards that its dataset doesn't have."""
        found = self.indices.recipes([index for index in indices if index >= self.indices.first_special], tables or {})
        return {index: one for index, one in found.items() if one.stream.shard < len(self.account.listed_shards)}

    def _deal(self, positions: np.ndarray) -> Iterator[tuple[Cuts, np.ndarray, np.ndarray, np.ndarray]]:
        if (first := int(positions.min())) < self.first_position:
            raise SamplerConfigError(
                f"Position {first} is from before the takeover at {self.first_position}, so Megatron chose its row."
            )
        return self.account.deal(*self.history.covering(first).deal(positions))

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        indices = np.empty_like(positions)
        for cuts, these, shards, counts in self._deal(positions):
            indices[these] = self.indices.of(cuts, shards, counts)
        return indices

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        epochs = np.empty_like(positions)
        for cuts, these, shards, counts in self._deal(positions):
            epochs[these] = cuts.standing.epochs(shards, counts)[0]
        return epochs

    def position_of(self, index: int, epoch: int) -> int | None:
        found = self.indices.count_of(index, epoch)
        return None if found is None else self.position_of_count(*found)

    def position_of_count(self, shard: int, count: int) -> int | None:
        """Where a shard gives a row after `count` others, if it ever does."""
        if not (now := next((cuts.standing for cuts, counts in self.account.stints(shard) if count in counts), None)):
            return None
        return self.history.covering(0).position_of(int(now.source[shard]), now.turn_of(shard, count))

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
    """A shard may have come to be known in both ways, and an edit holds its earlier rows."""
    return was.content in (None, now.content) and was.data in (None, now.data)


@rebuildable(CorpusOrder.kind)
def _from_state(saved: dict[str, Any]) -> CorpusOrder:
    if saved.keys() not in ({*CorpusOrder.arguments}, {*_VERSION_2}):
        raise SamplerConfigError(f"a corpus order has {', '.join(CorpusOrder.arguments)}, not {shown(saved)}.")
    seed, changed = whole("seed", saved["seed"], 0, 2**64 - 1), flag("sources_changed", saved["sources_changed"])
    if "sources" in saved:
        return CorpusOrder(*_from_version_2(seed, saved), saved["configured"], changed)
    account, said = Account.read(seed, saved["shards"]), unpacked("configured", saved["configured"])
    mixes, clock = Mixes.read(saved["mixes"], len(account.sources)), Clock.read(saved["seq_lengths"])
    return CorpusOrder(account, mixes, clock, json.loads(said), changed)


def _from_version_2(seed: int, saved: dict[str, Any]) -> tuple[Account, Mixes, Clock]:
    """Each source was one shard, with a dataset's own rows."""
    shards = [_shard(fields) for fields in listed("sources", saved["sources"])]
    places = tuple(whole("a place in listed", n, 0, len(shards) - 1) for n in listed("listed", saved["listed"]))
    account = Account.of(seed, [Source(shard.name, [shard]) for shard in shards])
    starts, by_hand = listed("starts", saved["starts"]), dict(pairs("by_hand", saved["by_hand"]))
    table, steps = decoded(saved["weights"], len(starts), len(shards)), [by_hand.get(start, 0) for start in starts]
    mixes, account = Mixes.checked(starts, table, steps), replace(account, listed=places, listed_shards=places)
    lengths = {shards[place].length for place in np.flatnonzero(table.any(axis=0)).tolist()}
    return account, mixes, Clock().continued(0, max(lengths) if len(lengths) == 1 and lengths != {1} else None)


def _shard(fields: Any) -> Shard:
    if isinstance(fields, Mapping | str) or len(fields := listed("a source", fields)) != 4:
        raise SamplerConfigError(f"a source has name, rows, data, options, not {shown(fields)}.")
    return Shard(str(fields[0]), whole("a source's rows", fields[1]), *fields[2:])
