"""Recognises today's shards among those that a run has had, by their content. Sources are known by their shards."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from megasamplers._urls import is_url
from megasamplers._values import differences, shown
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.records import Shard, Source
from megasamplers.errors import StateMismatchError

_OF_THE_LENGTH: tuple[str, ...] = ("seq_length", "max_length", "histogram", "joined")  # Options that change with it.
DataOf = Callable[[list[int]], list[Any]]
_REMEDY = "Put new documents in a file of their own, and name unwanted ones in exclude"


def matched(today: Sequence[Source], saved: Account, turns: np.ndarray, data_of: DataOf) -> Account:
    """`saved` with today's listing, from when its sources have had those `turns`.

    `data_of` works out the fingerprints of some of today's shards that have none.
    """
    known, listing = _Known(saved, turns), [shard for source in today for shard in source.shards]
    # State of version 2 knows a file only by its counts and that fingerprint.
    counts = {one.data.get("tokens") for one in saved.shards if not one.content and isinstance(one.data, dict)}
    numbers = [n for n, one in enumerate(listing) if one.content and one.data is None and one.content.tokens in counts]
    for number, data in zip(numbers, data_of(numbers), strict=True):
        listing[number] = listing[number]._replace(data=data)

    places = known.claimed(listing)
    shards, still_listed = list(saved.shards), {*places.values()}
    for number, shard in enumerate(listing):
        if number in places:
            shards[places[number]] = _merged(shards[places[number]], shard)
        else:
            known.refuse_repeats(shard, still_listed)
            places[number] = len(shards)
            shards.append(shard)
    listed_shards = [places[number] for number in range(len(listing))]
    sources, listed = _sources(today, saved, listed_shards)
    return saved.relisted(sources, shards, today, listed, listed_shards, turns.tolist())


class _Known:
    def __init__(self, account: Account, turns: np.ndarray) -> None:
        self._account, self._shards, self._turns = account, account.shards, turns
        self._by_data = self._index(lambda shard: shard.identity)
        self._by_content = self._index(lambda shard: shard.content)

    def _index(self, key: Callable[[Shard], Hashable]) -> dict[Hashable, list[int]]:
        """Those in use come first."""
        found = defaultdict(list)
        for place in self._account.by_index.tolist():
            found[key(self._shards[place])].append(place)
        found.pop(None, None)
        return found

    def _same_data(self, shard: Shard) -> list[int]:
        """A fingerprint samples the middle of a file too, so it decides where both have one."""
        identity, alike = shard.identity, self._by_content.get(shard.content, [])
        return [*self._by_data.get(identity, []), *(n for n in alike if not identity or self._shards[n].data is None)]

    def claimed(self, listing: list[Shard]) -> dict[int, int]:
        """The place of each shard that goes on, by its number today."""
        places: dict[int, int] = {}
        taken: set[int] = set()
        choices = [self._choices(shard) for shard in listing]
        # Copies of one file can only be told apart by name, so those that have kept their name choose first.
        for needs_name in (True, False):
            for number, shard in enumerate(listing):
                for place in choices[number] if number not in places else ():
                    if place not in taken and (not needs_name or self._shards[place].name == shard.name):
                        places[number] = place
                        taken.add(place)
                        break
        return places

    def _choices(self, shard: Shard) -> list[int]:
        """The same tokens may be known twice, once with rows that were never given. That must not hide the other."""
        alike = self._same_data(shard)
        fitting = [n for n in alike if _goes_on(self._shards[n], shard)]
        read = [n for n in alike if self._given[n] and not self._shards[n].is_apart_from(shard)] if alike[1:] else []
        return sorted(fitting, key=lambda n: n not in read) if not read or {*read} & {*fitting} else []

    @functools.cached_property
    def _given(self) -> np.ndarray:
        return self._account.at(self._turns).given

    @functools.cached_property
    def _by_path(self) -> dict[Hashable, list[int]]:
        return self._index(lambda shard: _path(shard.name))

    @functools.cached_property
    def _by_end(self) -> dict[str, dict[Hashable, list[int]]]:
        heads, tails = (
            self._index(lambda s: s.content and s.content.head),
            self._index(lambda s: s.content and s.content.tail),
        )
        return {"begins": heads, "ends": tails}

    def _first_read(self, places: Iterable[int]) -> int | None:
        return next((place for place in places if self._given[place]), None)

    def refuse_repeats(self, new: Shard, still_listed: set[int]) -> None:
        """Raises if a new shard holds tokens that an earlier one has given."""
        if same_data := self._same_data(new):
            overlapping = [n for n in same_data if not self._shards[n].is_apart_from(new)]
            # The sampler refuses a copy.
            is_copy = any(n in still_listed and _same_rows(self._shards[n], new) for n in overlapping)
            if not is_copy and (place := self._first_read(overlapping)) is not None:
                how = f"has its rows made in another way: {_differences(self._shards[place], new)}"
                raise self._refusal(new, how, place, "Restore the setting")
            return
        namesakes = (place for place in self._by_path.get(_path(new.name), []) if place not in still_listed)
        if (place := self._first_read(namesakes)) is not None:
            how = f"holds other data than before: {_differences(self._shards[place], new)}"
            raise self._refusal(new, how, place, f"Restore it. {_REMEDY}")
        for (verb, index), end in zip(self._by_end.items(), new.content[1:] if new.content else (), strict=False):
            # Padding, or a preamble that several files have, is no evidence.
            alike = [] if end.startswith("=") else index.get(end, [])
            if len({self._shards[n].content for n in alike}) == 1 and (place := self._first_read(alike)) is not None:
                name = shown(self._shards[place].name)
                how = f"{verb} as {name} does, so it looks like that shard grown, filtered or merged"
                raise self._refusal(new, how, place, f"List {name} as it was. {_REMEDY}")

    def _refusal(self, new: Shard, how: str, place: int, remedy: str) -> StateMismatchError:
        given, rows = int(self._account.at(self._turns).in_rows[place]), self._shards[place].rows
        return StateMismatchError(
            f"The shard {new.name} {how}.\nGoing on would repeat the tokens of up to {min(given, rows):,} of its "
            f"{rows:,} rows. {remedy}. With strict=False it goes on regardless."
        )


def _same_rows(one: Shard, other: Shard) -> bool:
    return (one.rows, one.length) == (other.rows, other.length) and _goes_on(one, other)


def _goes_on(one: Shard, other: Shard) -> bool:
    """Whether their rows are made from the same tokens in the same way, but perhaps at another length."""
    if (one.rows, one.options, one.span) == (other.rows, other.options, other.span):
        return True
    if (one.span and other.span and one.span != other.span) or not (one.option("packing") and other.option("packing")):
        return (one.rows, one.options) == (other.rows, other.options) and not (one.span and other.span)
    ignored = _OF_THE_LENGTH if one.length != other.length else ()
    if one.span and other.span and None in (one.data, other.data):
        ignored += ("split",)  # Another format may have no documents to count.
    same_size = one.rows == other.rows or one.length != other.length or one.inputs > 0  # Megatron's may have epochs.
    return same_size and one.options | dict.fromkeys(ignored) == other.options | dict.fromkeys(ignored)


def _merged(earlier: Shard, today: Shard) -> Shard:
    """All that is known of it, with today's name and rows."""
    if earlier == today:
        return earlier
    if today.data is None and earlier.data is not None:
        today = today._replace(data=earlier.data, options=earlier.options | {"seq_length": today.length})
    return today._replace(content=today.content or earlier.content, span=today.span or earlier.span)


def _differences(earlier: Shard, today: Shard) -> str:
    shared = [key for key in ("options", "data", "span") if None not in (getattr(earlier, key), getattr(today, key))]
    before, now = ({key: getattr(one, key) for key in (*shared, "rows")} for one in (earlier, today))
    if earlier.content and today.content and "data" not in shared:
        before, now = before | earlier.content._asdict(), now | today.content._asdict()
    return "; ".join(differences(before, now))


def _sources(today: Sequence[Source], saved: Account, listed_shards: list[int]) -> tuple[list[str], list[int]]:
    """All sources so far under their latest names, and the place of each of today's among them."""
    numbers = [number for number, source in enumerate(today) for _ in source.shards]
    homes, shared = saved.standing.source.tolist(), Counter[tuple[int, int]]()
    for number, shard in zip(numbers, listed_shards, strict=True):
        if shard < len(homes):
            shared[number, homes[shard]] += saved.shards[shard].rows + 1
    by_name = {name: place for place, name in enumerate(saved.sources)} | {saved.sources[n]: n for n in saved.listed}
    claims = sorted(shared, key=lambda pair: (today[pair[0]].name != saved.sources[pair[1]], -shared[pair], pair))
    claims += [(number, by_name[source.name]) for number, source in enumerate(today) if source.name in by_name]
    names, places, taken = list(saved.sources), dict[int, int](), set[int]()
    for number, place in claims:
        if number not in places and place not in taken:
            places[number], names[place] = place, today[number].name
            taken.add(place)
    for number, source in enumerate(today):
        if number not in places:
            places[number] = len(names)
            names.append(source.name)
    return names, [places[number] for number in range(len(today))]


def _path(name: str) -> str:
    """One spelling for a shard, whatever links lead to it. No two other names get the same."""
    return name if is_url(name) else os.path.realpath(os.path.expanduser(f"{name}.idx".replace("\0", "")))
