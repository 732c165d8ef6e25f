"""Every source and shard that a run has had, and each edit to them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.corpus.records import Content, Shard, Source, label_of, packed, unpacked
from megasamplers.corpus.standing import REMOVED, Edit, Standing
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.keyed import derive

_SAVED = ("source", "longest_lane", "given", "left", "lane", "since")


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
        touched = {home[0] for move in moves for home in (was[move[0]], move[1:]) if home[1] != REMOVED}
        edit = Edit([[source, turns[source] if source < len(turns) else 0] for source in sorted(touched)], moves)
        edits, standing = ((*self.edits, edit), before.after(edit)) if moves else (self.edits, before)
        return Account(self.seed, (*sources,), (*shards,), (*listed,), (*listed_shards,), edits, standing)

    @cached_property
    def by_index(self) -> np.ndarray:
        """Indices count through today's shards, and then through those that only the past has."""
        today = np.array(self.listed_shards, np.int64)
        return np.concatenate([today, np.setdiff1d(np.arange(len(self.shards)), today)])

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
        return self.standing.since - self.standing.by_source(self.standing.given)

    def deal(self, sources: np.ndarray, turns: np.ndarray) -> Sequence[np.ndarray]:
        """For each turn of a source: the shard, how many rows that has given before, and its lane."""
        if (turns >= self.standing.since[sources]).all():
            return self.standing.deal(sources, turns)
        found, waiting = np.empty((3, len(turns)), np.int64), np.ones(len(turns), bool)
        for standing in self._standings():
            if (these := waiting & (turns >= standing.since[sources])).any():
                found[:, these], waiting[these] = standing.deal(sources[these], turns[these]), False
        return list(found)

    def given(self, turns: np.ndarray) -> np.ndarray:
        """How many rows each shard has given when the sources have had those turns."""
        return next(one for one in self._standings() if (turns >= one.since).all()).at(turns).given

    def standing_for(self, shard: int, count: int) -> Standing | None:
        """The one under which the shard gives a row after `count` others, if it ever does."""
        standing = next(standing for standing in self._standings() if standing.given[shard] <= count)
        return None if standing.longest_lane[shard] == REMOVED else standing

    def _standings(self) -> Iterator[Standing]:
        """From the latest back."""
        yield self.standing
        yield from reversed(self._replayed)

    @cached_property
    def _replayed(self) -> list[Standing]:
        blank = Standing.blank(self.standing.rows, self.standing.keys, len(self.sources))
        # A copy, so that none keeps the tables that it has dealt by.
        return list(accumulate(self.edits[:-1], lambda before, edit: replace(before).after(edit), initial=blank))

    @cached_property
    def text(self) -> str:
        """As state holds it: by columns, which pack well."""
        fields = {"sources": self.sources, "shards": list(zip(*self.shards, strict=True)), "listed": self.listed}
        fields |= {"listed_shards": self.listed_shards, "edits": self.edits}
        fields |= {name: getattr(self.standing, name).tolist() for name in _SAVED}
        return packed(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())

    @classmethod
    def read(cls, seed: int, text: Any) -> Account:
        data = unpacked("shards", text)
        try:
            fields = json.loads(data)
            shards = tuple(_shard(*row) for row in zip(*fields["shards"], strict=True))
            sources, edits = tuple(map(str, fields["sources"])), tuple(Edit(*edit) for edit in fields["edits"])
            arrays = {name: np.array(fields[name], np.int64) for name in _SAVED}
            standing = replace(_blank(seed, shards, len(sources)), **arrays)
            listed = _places("listed", fields["listed"], len(sources))
            listed_shards = _places("listed_shards", fields["listed_shards"], len(shards))
        except (KeyError, ValueError, OverflowError, RecursionError) as error:
            raise SamplerConfigError(f"its table of shards can't be read: {shown(error)}") from None
        return cls(seed, sources, shards, listed, listed_shards, edits, standing)


def _blank(seed: int, shards: Sequence[Shard], sources: int, earlier: Standing | None = None) -> Standing:
    labels = [label_of("{} {} {}".format(*shard.content)) if shard.content else 0 for shard in shards]
    rows = np.array([shard.rows for shard in shards], np.int64)
    return Standing.blank(rows, derive(seed, np.array(labels, np.uint64)), sources, earlier)


def _shard(name: str, rows: int, data: Any, options: Any, content: Any, span: Any) -> Shard:
    return Shard(name, rows, data, options, content and Content(*content), span and (span[0], span[1]))


def _places(name: str, values: Any, count: int) -> tuple[int, ...]:
    places = tuple(whole(f"a place in {name}", place, 0, count - 1) for place in values)
    if len({*places}) != len(places):
        raise SamplerConfigError(f"{name}={shown(places)} names one twice.")
    return places
