"""Every source and shard that a run has had, and each edit to them."""

from __future__ import annotations

import json
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.corpus.account.cuts import Cuts
from megasamplers.corpus.account.lanes import MEGATRON
from megasamplers.corpus.account.longer_rows import restarting
from megasamplers.corpus.account.records import Content, Shard, Source, Takeover, label_of, packed, unpacked
from megasamplers.corpus.account.standing import COUNTS, REMOVED, Edit, Standing
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.keyed import derive

_SAVED = (*COUNTS, "since")


@dataclass(frozen=True, eq=False)
class Account:
    """`sources` and `shards` only ever grow, so each keeps its place, also while it is out of use.

    A source that is no longer listed keeps its shards, and merely has no weight. Training needs only `standing`.
    The edits are replayed for questions about what came before them.
    """

    seed: int
    sources: tuple[str, ...]
    shards: tuple[Shard, ...]
    listed: tuple[int, ...]  # The places of today's sources.
    listed_shards: tuple[int, ...]  # Today's, in the order in which indices count through them.
    edits: tuple[Edit, ...]
    standing: Standing  # After the last of them.
    takeover: Takeover | None = None

    @classmethod
    def of(cls, seed: int, today: Sequence[Source]) -> Account:
        """The account of a run that begins with these."""
        shards = [shard for source in today for shard in source.shards]
        return cls.empty(seed).relisted([s.name for s in today], shards, today, range(len(today)), range(len(shards)))

    @classmethod
    def empty(cls, seed: int) -> Account:
        return cls(seed, (), (), (), (), (), _blank(seed, (), 0))

    def relisted(
        self,
        sources: Sequence[str],
        shards: Sequence[Shard],
        today: Sequence[Source],
        listed: Sequence[int],
        listed_shards: Sequence[int],
        turns: Sequence[int] = (),
    ) -> Account:
        """With today's sources and shards at those places, from when the known sources have had those `turns`."""
        before = _blank(self.seed, shards, len(sources), self.standing)
        homes = [
            (place, source.longest_lane) for place, source in zip(listed, today, strict=True) for _ in source.shards
        ]
        was = list(zip(before.source.tolist(), before.longest_lane.tolist(), strict=True))
        in_use = {*listed}
        now = {
            shard: (source, REMOVED) for shard, (source, _) in enumerate(was[: len(self.shards)]) if source in in_use
        }
        now |= dict(zip(listed_shards, homes, strict=True))
        moves = [[shard, *home] for shard, home in sorted(now.items()) if home != was[shard]]
        # What Megatron has begun is cut anew at any length, because its rows aren't ours.
        sized = np.stack([before.rows, before.length * (before.lane != MEGATRON)], axis=1).tolist()
        resized = [n for n in listed_shards if sized[n] != [shards[n].rows, shards[n].length]]
        moved = (home for shard in {*(move[0] for move in moves), *resized} for home in (was[shard], now[shard]))
        touched = sorted({source for source, longest_lane in moved if longest_lane != REMOVED})
        at = [[source, turns[source] if source < len(turns) else 0] for source in touched]

        def edit(restarts: Container[int] = ()) -> Edit:
            # A shard that comes back from an earlier length mustn't make the others repeat.
            sizes = [[n, shards[n].rows, shards[n].length, int(now[n][0] in restarts)] for n in sorted(resized)]
            return Edit(at, moves, sizes, [])

        lists = (*sources,), (*shards,), (*listed,), (*listed_shards,)
        if not at:
            return Account(self.seed, *lists, self.edits, before, self.takeover)
        account = Account(self.seed, *lists, (*self.edits, latest := edit()), before.after(latest), self.takeover)
        if min(resized, default=len(self.shards)) < len(self.shards):
            moved_only = before.after(latest._replace(sizes=[]))
            if restarts := restarting(moved_only, account.cuts, dict(zip(listed, today, strict=True))):
                return replace(account, edits=(*self.edits, latest := edit(restarts)), standing=before.after(latest))
        return account

    def taken_over(self, takeover: Takeover, given: Sequence[int], turns: Sequence[int]) -> Account:
        """For a new account: Megatron has had that many rows of each shard, and each source counts those turns."""
        edit = self.edits[0]._replace(
            turns=[[*pair] for pair in enumerate(turns)], taken=[[*pair] for pair in enumerate(given)]
        )
        standing = _blank(self.seed, self.shards, len(self.sources)).after(edit)
        return replace(self, edits=(edit,), standing=standing, takeover=takeover)

    @cached_property
    def by_index(self) -> np.ndarray:
        """Indices count through today's shards, and then through those that only the past has."""
        today = np.array(self.listed_shards, np.int64)
        return np.concatenate([today, np.flatnonzero(np.bincount(today, minlength=len(self.shards)) == 0)])

    @cached_property
    def ends(self) -> np.ndarray:
        """The index after each of `by_index`."""
        return np.cumsum(self.standing.rows[self.by_index])

    @cached_property
    def first_index(self) -> np.ndarray:
        """Of each shard."""
        ends = np.empty_like(self.ends)
        ends[self.by_index] = self.ends
        return ends - self.standing.rows

    @cached_property
    def rows(self) -> np.ndarray:
        """In an epoch of each source."""
        return self.standing.by_source(self.standing.rows)

    @cached_property
    def unseen_turns(self) -> np.ndarray:
        """For each source, its turns less the rows that today's shards have given: others gave them, or had them."""
        return self.standing.since - self.standing.by_source(self.standing.in_rows)

    def deal(self, sources: np.ndarray, turns: np.ndarray) -> Iterator[tuple[Cuts, np.ndarray, np.ndarray, np.ndarray]]:
        """For each standing that some of these turns fall under: its cuts, which turns, their shards and counts."""
        waiting = np.arange(len(turns))
        for cuts in self.history():
            under = turns[waiting] >= cuts.standing.since[sources[waiting]]
            if len(these := waiting[under]):
                yield cuts, these, *cuts.standing.deal(sources[these], turns[these])
            if not len(waiting := waiting[~under]):
                return

    def at(self, turns: np.ndarray) -> Standing:
        """When the sources have had those turns."""
        return next(cuts.standing for cuts in self.history() if (turns >= cuts.standing.since).all()).at(turns)

    def stints(self, shard: int) -> Iterator[tuple[Cuts, range]]:
        """From the latest back, each standing under which a shard gives rows, and their counts."""
        stop = 2**62
        for cuts in self.history():
            start = int(cuts.standing.given[shard])
            if start < stop and cuts.standing.longest_lane[shard] not in (REMOVED, MEGATRON):
                yield cuts, range(start, stop)
            if not (stop := start):
                return

    def history(self) -> Iterator[Cuts]:
        """Each standing with its cuts, from the latest back."""
        yield self.cuts
        yield from reversed(self._replayed)

    @cached_property
    def cuts(self) -> Cuts:
        return Cuts(self.standing, self._shuffle_keys)

    @cached_property
    def _shuffle_keys(self) -> np.ndarray:
        labels = [0 if shard.identity is None else label_of(shard.identity) for shard in self.shards]
        return derive(self.seed, np.array(labels, np.uint64))

    @cached_property
    def _replayed(self) -> list[Cuts]:
        blank = Standing.blank(self.standing.keys, self.standing.inputs, len(self.sources))
        # A copy, so that none keeps the tables that it has dealt by.
        standings = accumulate(self.edits[:-1], lambda before, edit: replace(before).after(edit), initial=blank)
        return [Cuts(standing, self._shuffle_keys) for standing in standings]

    @cached_property
    def text(self) -> str:
        """As state holds it: by columns, which pack well."""
        fields: dict[str, Any] = {"sources": self.sources, "shards": list(zip(*self.shards, strict=True))}
        fields |= {"listed_shards": self.listed_shards, "edits": self.edits, "takeover": self.takeover}
        fields |= {"listed": self.listed, "cuts": self.standing.cuts}
        fields |= {name: getattr(self.standing, name).tolist() for name in _SAVED}
        return packed(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())

    @classmethod
    def read(cls, seed: int, text: Any) -> Account:
        data = unpacked("shards", text)
        try:
            fields = json.loads(data)
            shards = tuple(_shard(*row) for row in zip(*fields["shards"], strict=True))
            sources, edits = tuple(map(str, fields["sources"])), tuple(Edit(*edit) for edit in fields["edits"])
            fields |= {"rows": [shard.rows for shard in shards], "length": [shard.length for shard in shards]}
            arrays: dict[str, Any] = {name: np.array(fields[name], np.int64) for name in (*_SAVED, "rows", "length")}
            standing = replace(_blank(seed, shards, len(sources)), **arrays, cuts=fields["cuts"])
            takeover = fields["takeover"] and Takeover(*fields["takeover"])
            listed = _places("listed", fields["listed"], len(sources))
            listed_shards = _places("listed_shards", fields["listed_shards"], len(shards))
        except (KeyError, ValueError, OverflowError, RecursionError) as error:
            raise SamplerConfigError(f"its table of shards can't be read: {shown(error)}") from None
        return cls(seed, sources, shards, listed, listed_shards, edits, standing, takeover)


def _blank(seed: int, shards: Sequence[Shard], sources: int, earlier: Standing | None = None) -> Standing:
    labels = [label_of("{} {} {}".format(*shard.content)) if shard.content else 0 for shard in shards]
    inputs = np.array([shard.inputs for shard in shards], np.int64)
    return Standing.blank(derive(seed, np.array(labels, np.uint64)), inputs, sources, earlier)


def _shard(name: str, rows: int, data: Any, options: Any, content: Any, span: Any) -> Shard:
    return Shard(name, rows, data, options, content and Content(*content), span and (span[0], span[1]))


def _places(name: str, values: Any, count: int) -> tuple[int, ...]:
    places = tuple(whole(f"a place in {name}", place, 0, count - 1) for place in values)
    if len({*places}) != len(places):
        raise SamplerConfigError(f"{name}={shown(places)} names one twice.")
    return places
