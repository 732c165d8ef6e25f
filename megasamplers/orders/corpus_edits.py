"""From what a config says today, and the history in saved state, to a corpus's order.

The past is kept. If the config gives other weights for the saved position than it did before, they hold from there.
Otherwise the weights in force go on, whoever set them.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megasamplers._values import differences, shown
from megasamplers.errors import StateMismatchError
from megasamplers.orders.base import mismatch
from megasamplers.orders.caps import Caps
from megasamplers.orders.corpus import CorpusOrder, Source, decoded, encoded, normalised

Stages = dict[int, np.ndarray]  # The weights from each position on.


@dataclass(frozen=True, eq=False)
class MixSettings:
    """Everything here is in the order of today's list of sources."""

    seed: int
    sources: Sequence[Source]
    stages: Stages
    caps: Caps | None

    def order(self, saved: CorpusOrder | None, position: int) -> CorpusOrder:
        sources, listed = _matched(self.sources, saved.sources if saved else (), saved.listed if saved else ())
        if saved and saved.seed != self.seed:
            raise mismatch("seed", saved.seed, self.seed)
        wanted = {start: normalised(_spread(row, listed, len(sources))) for start, row in sorted(self.stages.items())}
        caps = self.caps and self.caps.spread(sources, listed, in_use=np.any(list(wanted.values()), axis=0))
        configured: dict[str, Any] = {"first": encoded(wanted[0]), "caps": caps and caps.summary()}
        configured["stages"] = [[start, _digest(weights)] for start, weights in wanted.items()]
        if not saved:
            stages = caps.applied(wanted, np.zeros(len(sources), np.int64)) if caps else wanted
            return _order(self.seed, sources, listed, stages, (), configured, False)

        added = (0, len(sources) - len(saved.sources))
        history = dict(zip(saved.starts, np.pad(saved.table, ((0, 0), added)), strict=True))
        in_force, before = history[_start_of(history, position)], saved.configured
        same_now = _at(dict(before["stages"]), position) == _at(dict(configured["stages"]), position)
        if same_now:
            _refuse_hidden_edit(saved, configured, wanted[0], listed, position)
        by_hand = [start for start in saved.by_hand if start != position or same_now]
        if (before["stages"], before["caps"]) == (configured["stages"], configured["caps"]):
            future = _from(history, position)
        else:
            future = _from(wanted, position)
            if caps:
                future = caps.applied(future, np.pad(saved.drawn(position), added))
            elif same_now and not before["caps"]:
                future[position] = in_force
            future |= {start: history[start] for start in by_hand if start >= position}

        gone = sorted({*range(len(sources))} - {*listed})
        for start, weights in future.items():
            if weights[gone].any():  # `reweight` named a source that has since been removed.
                left = _spread(weights[listed], listed, len(sources))
                future[start] = normalised(left) if left.any() else _at(wanted, start)
        past = {start: weights for start, weights in history.items() if start < position}
        if past and position not in (*by_hand, *wanted) and np.array_equal(future[position], past[max(past)]):
            del future[position]
        changed = saved.sources_changed or (position > 0 and {*listed} != {*saved.listed})
        return _order(self.seed, sources, listed, past | future, by_hand, configured, changed)


def reweighted(order: CorpusOrder, position: int, weights: np.ndarray) -> CorpusOrder:
    """`order` with these weights of today's sources from `position` until the next change."""
    stages = order.stages() | {position: normalised(_spread(weights, order.listed, len(order.sources)))}
    by_hand = sorted({*order.by_hand, position})
    return _order(order.seed, order.sources, order.listed, stages, by_hand, order.configured, order.sources_changed)


def describe_edit(saved: CorpusOrder, order: CorpusOrder, position: int) -> Iterator[str]:
    """What is different from `position` on."""
    were, are = {*saved.listed}, {*order.listed}
    for verb, places in (("added", are - were), ("removed", were - are)):
        if places:
            yield f"{verb} {shown([order.sources[place].name for place in sorted(places)])}"
    if moved := [order.sources[n].name for n in sorted(were & are) if order.sources[n].name != saved.sources[n].name]:
        yield f"moved to {shown(moved)}"
    if [n for n in saved.listed if n in are] != [n for n in order.listed if n in were]:
        yield "reordered, which changes only dataset_id"
    weights = order.weights_at(position)
    if _digest(weights) != _digest(saved.weights_at(position)):
        shares = ", ".join(f"{order.sources[n].name}: {weights[n]:.4g}" for n in order.listed[:10])
        yield f"new weights {shares}{', ...' if len(order.listed) > 10 else ''}"


def _order(seed: int, sources: Any, listed: Any, stages: Stages, by_hand: Any, *rest: Any) -> CorpusOrder:
    starts = sorted(stages)
    return CorpusOrder(seed, sources, listed, starts, encoded(np.array([stages[n] for n in starts])), by_hand, *rest)


def _matched(today: Sequence[Source], known: Sequence[Source], in_use: Sequence[int]) -> tuple[list[Source], list[int]]:
    """All sources so far under their latest names, and the place of each of today's among them."""
    by_data: dict[str, dict[int, Source]] = {}
    for place in dict.fromkeys([*in_use, *range(len(known))]):
        by_data.setdefault(known[place].identity, {})[place] = known[place]
    by_name, sources = {source.name: place for place, source in enumerate(known)}, list(known)
    by_name |= {known[place].name: place for place in in_use}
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
        if same_data and all(earlier[1:] != source[1:] for earlier in same_data):
            raise _changed(source, same_data[0], "has its rows made in another way", "Restore the setting")
        if not same_data and source.name in by_name:
            remedy = "Restore it, or give new data a new name"
            raise _changed(source, known[by_name[source.name]], "holds other data than before", remedy)
        places[number] = len(sources)
        sources.append(source)
    return sources, [places[number] for number in range(len(today))]


def _changed(source: Source, earlier: Source, how: str, remedy: str) -> StateMismatchError:
    before, now = ({"options": each.options, "data": each.data, "rows": each.rows} for each in (earlier, source))
    return StateMismatchError(
        f"The source {source.name} {how}: {'; '.join(differences(before, now))}.\n"
        f"Going on would repeat and skip tokens. {remedy}, or pass strict=False to take the position alone."
    )


def _refuse_hidden_edit(saved: CorpusOrder, now: Any, first: np.ndarray, listed: list[int], position: int) -> None:
    *hidden, (latest, _) = (stage for stage in now["stages"] if stage[0] <= position)
    if not hidden:
        return
    before = decoded(saved.configured["first"], 1, len(saved.sources))[0]
    kept = _spread(np.pad(before, (0, len(first) - len(before)))[listed], listed, len(first))
    same_first = not kept.any() or np.allclose(normalised(kept), first, rtol=1e-6, atol=0)
    removed, earlier = {*saved.listed} - {*listed}, {(*stage,) for stage in saved.configured["stages"]}
    if not same_first or not (removed or {(*stage,) for stage in hidden[1:]} <= earlier):
        raise StateMismatchError(
            f"The weights were edited, but that would have no effect: the run is at position {position}, and the entry "
            f"for {latest} in changes overrides them.\nRemove the entries that have passed, and write the weights that "
            "you want from now on in weights or data_path."
        )


def _spread(weights: np.ndarray, listed: Sequence[int], sources: int) -> np.ndarray:
    result = np.zeros(sources)
    result[list(listed)] = weights
    return result


def _digest(weights: np.ndarray) -> str:
    """A source that is added with no weight changes nothing."""
    return hashlib.sha256(weights[: np.flatnonzero(weights)[-1] + 1].astype("<f4").data).hexdigest()[:12]


def _start_of(stages: dict[int, Any], position: int) -> int:
    starts = list(stages)
    return starts[bisect_right(starts, position) - 1]


def _at(stages: dict[int, Any], position: int) -> Any:
    return stages[_start_of(stages, position)]


def _from(stages: Stages, position: int) -> Stages:
    return {position: _at(stages, position)} | {start: row for start, row in stages.items() if start > position}
