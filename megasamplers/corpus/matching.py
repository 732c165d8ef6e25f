"""Recognises today's sources among those that a run has had: by their data first, and then by their names."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from megasamplers._values import differences
from megasamplers.corpus.order import Source
from megasamplers.errors import StateMismatchError


def matched(today: Sequence[Source], known: Sequence[Source], in_use: Sequence[int]) -> tuple[list[Source], list[int]]:
    """All sources so far under their latest names, and the place of each of today's among them."""
    if not known:
        return list(today), list(range(len(today)))
    by_data: dict[str, dict[int, Source]] = {}
    for place in dict.fromkeys([*in_use, *range(len(known))]):
        by_data.setdefault(known[place].identity, {})[place] = known[place]
    by_name, sources = {source.name: place for place, source in enumerate(known)}, list(known)
    by_name |= {known[place].name: place for place in in_use}
    by_path = functools.cache(lambda: {_path(name): place for name, place in by_name.items()})
    places: dict[int, int] = {}
    unclaimed = {identity: dict(found) for identity, found in by_data.items()}
    # Copies of one file can only be told apart by name, so those that have kept their name choose first.
    for needs_name in (True, False):
        for number, source in ((n, source) for n, source in enumerate(today) if n not in places):
            free = unclaimed.get(source.identity, {})
            choices = [by_name.get(source.name, -1)] if needs_name else free
            if (found := next((n for n in choices if n in free and free[n][1:] == source[1:]), None)) is not None:
                places[number], sources[found] = found, source
                del free[found]
    for number, source in ((n, source) for n, source in enumerate(today) if n not in places):
        same_data = list(by_data.get(source.identity, {}).values())
        overlapping = [earlier for earlier in same_data if not are_apart(earlier, source)]
        if overlapping and all(earlier[1:] != source[1:] for earlier in overlapping):
            raise _changed(source, overlapping[0], "has its rows made in another way", "Restore the setting")
        if not same_data and (namesake := by_name.get(source.name, by_path().get(_path(source.name)))) is not None:
            remedy = "Restore it, and put new documents in a file of their own, as another source"
            raise _changed(source, known[namesake], "holds other data than before", remedy)
        places[number] = len(sources)
        sources.append(source)
    return sources, [places[number] for number in range(len(today))]


def _path(name: str) -> str:
    """One spelling for a pair of files, whatever links lead to it. No two other names get the same."""
    return os.path.realpath(os.path.expanduser(f"{name}.idx".replace("\0", "")))


def _changed(source: Source, earlier: Source, how: str, remedy: str) -> StateMismatchError:
    before, now = ({"options": each.options, "data": each.data, "rows": each.rows} for each in (earlier, source))
    return StateMismatchError(
        f"The source {source.name} {how}: {'; '.join(differences(before, now))}.\n"
        f"Going on would repeat and skip tokens. {remedy}. With strict=False it goes on regardless."
    )


def are_apart(one: Source, other: Source) -> bool:
    """Whether two sources with the same data use different documents of it."""
    ranges = [each.options.get("split") if isinstance(each.options, dict) else None for each in (one, other)]
    first, second = (ends if isinstance(ends, list) and len(ends) == 2 else None for ends in ranges)
    return bool(first and second and (first[1] <= second[0] or second[1] <= first[0]))
