"""Judges one run of a corpus by what reached the model. It needs no second run, and asks the order only about edits."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megasamplers.rehearse.records import Row, Step

Listing = list[dict[str, int]]  # For each source, the rows in each of its shards.


class Recut(NamedTuple):
    """A shard at a change of length."""

    earlier_rows: int
    earlier_length: int
    rows: int
    length: int
    inputs: int | None  # The tokens in an epoch. None if its source gives up what is left, as the user has asked.

    def carried(self, given: int) -> int:
        """As many of the new rows as leave it the same tokens to give."""
        epochs, turns = divmod(given, self.earlier_rows)
        left = (self.inputs - turns * self.earlier_length) // self.length if turns and self.inputs else 0
        return (epochs + (turns > 0)) * self.rows - left


@dataclass(frozen=True)
class Mix:
    """What a report needs to know of a corpus."""

    listings: dict[int, Listing]  # From each of these steps on. The first is 1.
    skipped: dict[int, Counter[str]]  # The rows of each shard that the config leaves out just before that step.
    edit: str | None = None  # What the restart changes.
    recut: dict[str, Recut] = field(default_factory=dict)  # With the last of `listings`.


def early_repeats(run: Sequence[Step], mix: Mix) -> int:
    """Rows that hold a token which their shard's epoch has had, or begin an epoch while their source has rows left."""
    given: Counter[str] = Counter()
    ended: Counter[str] = Counter()  # Each shard's epochs. One that is added joins its source's present epoch.
    seen: defaultdict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    listing, early = mix.listings[1], 0
    for step in run:
        listing = mix.listings.get(step.number, listing)
        for shard, recut in mix.recut.items() if step.number == max(mix.listings) else ():
            if recut.inputs is None:
                ended[shard] = -(-given[shard] // recut.earlier_rows)
            given[shard] = recut.carried(given[shard])
        rows = [Row(*sample) for sample in step.samples]
        # A row's start is entered below 0, as one more range.
        new = [row for row in rows if _enter(seen[row.shard, row.epoch], [(~row.start, -row.start), *row.ranges])]
        given += Counter(row.shard for row in new) + mix.skipped.get(step.number, Counter())
        # Only now, because a step may hold the end of one epoch and the start of the next.
        for shards in listing:
            ended.update(dict.fromkeys(shards, _epochs_ended(shards, given, ended)))
        early += len(rows) - sum(row.epoch <= ended[row.shard] for row in new)
    return early


def _epochs_ended(shards: dict[str, int], given: Counter[str], ended: Counter[str]) -> int:
    """Those that all of a source's shards have newly finished, and that one of them has gone beyond."""
    finished = [given[shard] // rows - ended[shard] for shard, rows in shards.items()]
    passed = [(given[shard] - 1) // rows - ended[shard] for shard, rows in shards.items()]
    return max(min(min(finished), max(passed)), 0) if shards else 0


def _enter(seen: list[tuple[int, int]], ranges: Sequence[tuple[int, int]]) -> bool:
    """Keeps `seen` sorted and apart. Says whether all the ranges were new."""
    for start, stop in ranges:
        place = bisect_left(seen, (stop,))
        if place and seen[place - 1][1] > start:
            return False
        seen.insert(place, (start, stop))
    return True
