"""From what a config says today, and the history in saved state, to a corpus's order.

The past is kept. If the config gives other weights for the saved position than it did before, they hold from there.
Otherwise the weights in force go on, whoever set them.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import MAX_SAMPLES, shown
from megasamplers.corpus.caps import Caps
from megasamplers.corpus.matching import matched
from megasamplers.corpus.order import CorpusOrder, Source, decoded, encoded, normalised
from megasamplers.errors import StateMismatchError
from megasamplers.orders.base import mismatch

Stages = dict[int, np.ndarray]  # The weights from each position on.


class Course(NamedTuple):
    """Turns what a trainer counts into positions in the mix, where skipped rows count too."""

    steps_end: Callable[[int], int]
    after_samples: Callable[[int], int]
    skips: Sequence[tuple[int, int]] = ()
    saved_skips: Sequence[tuple[int, int]] = ()

    def before_step(self, step: int) -> int:
        return self.after_samples(self.steps_end(step - 1))


@dataclass(frozen=True, eq=False)
class MixSettings:
    """Everything here is in the order of today's list of sources."""

    seed: int
    sources: Sequence[Source]
    stages: Stages
    caps: Caps | None

    def order(self, saved: CorpusOrder | None = None, position: int = 0, course: Course | None = None) -> CorpusOrder:
        """The order that has the past of `saved` up to `position`."""
        sources, listed = matched(self.sources, saved.sources if saved else (), saved.listed if saved else ())
        if saved and saved.seed != self.seed:
            raise mismatch("seed", saved.seed, self.seed)
        wanted = {start: normalised(_spread(row, listed, len(sources))) for start, row in sorted(self.stages.items())}
        caps = self.caps and self.caps.spread(sources, listed, in_use=np.any(list(wanted.values()), axis=0))
        if caps and course:  # Skipped rows count as given.
            caps = caps._replace(train_samples=course.after_samples(caps.train_samples))
        configured: dict[str, Any] = {"first": encoded(wanted[0]), "caps": caps and caps.summary()}
        configured["stages"] = [[start, _digest(weights)] for start, weights in wanted.items()]
        if not saved:
            stages = caps.applied(wanted, np.zeros(len(sources), np.int64)) if caps else wanted
            return _order(self.seed, sources, listed, stages, {}, configured, False)

        _refuse_return_to_removed(saved, position)
        edited = _is_edited(saved, configured["stages"], position)
        if not edited:
            _refuse_hidden_edit(saved, configured, wanted[0], listed, position)
        added = (0, len(sources) - len(saved.sources))
        history = dict(zip(saved.starts, np.pad(saved.table, ((0, 0), added)), strict=True))
        by_hand = {start: step for start, step in saved.by_hand if start < position}
        # A change that was asked for by step stays with its step, if batch sizes or skips have moved that.
        pending = {
            start: step for start, step in saved.by_hand if start > position or (start == position and not edited)
        }
        moved = {start: max(course.before_step(step), position) if course else start for start, step in pending.items()}
        same_stages = saved.configured["stages"] == configured["stages"] and [*moved] == [*moved.values()]
        if same_stages and saved.configured["caps"] == configured["caps"]:
            future = _from(history, position)
        else:
            # New caps wait for the end of any skip, which would otherwise hit other rows.
            until = max(position, course.skips[-1][1]) if course and course.skips and same_stages else position
            if not edited and (in_force := _start_of(history, position)) in by_hand:  # No cap limits `reweight`.
                by_hand[position] = by_hand[in_force]
                until = max(until, min((start for start in wanted if start > position), default=MAX_SAMPLES))
            kept = _from(history, position) if same_stages else {position: _at(history, position)}
            future = {start: weights for start, weights in kept.items() if start < until}
            future |= _capped(wanted, caps, np.pad(saved.drawn(position), added), future, until)
            future |= {now: history[start] for start, now in moved.items()}
        future = {start: _only_listed(future[start], listed, wanted, start) for start in sorted(future)}
        by_hand |= {moved[start]: step for start, step in pending.items()}
        for skip in course.skips if course and {*listed} >= {*saved.listed} else ():
            if skip[0] >= position and course and (skip in course.saved_skips or not edited):
                future, by_hand = _keeping_rows(skip, history, future, by_hand)

        past = {start: weights for start, weights in history.items() if start < position}
        goes_on = past and position not in (*moved.values(), *wanted) and not edited
        if goes_on and np.array_equal(future[position], past[max(past)]):  # So that restarts leave no trace.
            del future[position]
            by_hand.pop(position, None)
        changed = saved.sources_changed or (position > 0 and {*listed} != {*saved.listed})
        return _order(self.seed, sources, listed, past | future, by_hand, configured, changed)


def _capped(wanted: Stages, caps: Caps | None, given: np.ndarray, before: Stages, start: int) -> Stages:
    """The config's stages from `start` on. `given` is what each source had given when those `before` them began."""
    if start == MAX_SAMPLES or not caps:
        return {} if start == MAX_SAMPLES else _from(wanted, start)
    for begin, end in pairwise([*before, start]):
        given = given + np.ceil(before[begin].astype(np.float64) * (end - begin))
    return caps.applied(_from(wanted, start), given)


def _keeping_rows(
    skip: tuple[int, int], history: Stages, future: Stages, by_hand: dict[int, int]
) -> tuple[Stages, dict[int, int]]:
    """A skip is for rows that were seen, so it keeps the weights that it had. A change inside it waits for its end."""
    start, stop = skip
    inside = [start, *(begin for begin in (*history, *future) if start < begin < stop)]
    if all(np.array_equal(_at(history, begin), _at(future, begin)) for begin in inside):
        return future, by_hand
    stages = {begin: weights for begin, weights in future.items() if begin < start} | _from(future, stop)
    stages |= {begin: weights for begin, weights in _from(history, start).items() if begin < stop}
    return dict(sorted(stages.items())), {stop if start <= at < stop else at: step for at, step in by_hand.items()}


def _is_edited(saved: CorpusOrder, stages: list[list[Any]], position: int) -> bool:
    """Whether the config asks for something new at `position`: other weights, or an entry after the last `reweight`."""
    before, now = dict(saved.configured["stages"]), dict(stages)  # type: ignore[arg-type]
    start, reweights = _start_of(now, position), [start for start, _ in saved.by_hand if start <= position]
    is_new_entry = start not in before and bool(reweights) and start >= max(reweights)
    return is_new_entry or _at(before, position) != now[start]


def reweighted(order: CorpusOrder, position: int, step: int, weights: np.ndarray) -> CorpusOrder:
    """`order` with these weights of today's sources from that step, which begins at `position`, to the next change."""
    stages = order.stages() | {position: normalised(_spread(weights, order.listed, len(order.sources)))}
    by_hand = dict(order.by_hand) | {position: step}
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


def _order(seed: int, sources: Any, listed: Any, stages: Stages, by_hand: dict[int, int], *rest: Any) -> CorpusOrder:
    starts, steps = sorted(stages), sorted(by_hand.items())
    return CorpusOrder(seed, sources, listed, starts, encoded(np.array([stages[n] for n in starts])), steps, *rest)


def _only_listed(weights: np.ndarray, listed: list[int], wanted: Stages, start: int) -> np.ndarray:
    """`reweight` may have named a source that has since been removed."""
    left = _spread(weights[listed], listed, len(weights))
    if np.array_equal(left, weights):
        return weights
    return normalised(left) if left.any() else _at(wanted, start)


def _refuse_return_to_removed(saved: CorpusOrder, position: int) -> None:
    from_here = saved.table[bisect_right(saved.starts, position) - 1 :].any(axis=0)
    for place in sorted({*np.flatnonzero(from_here).tolist()} - {*saved.listed}):
        raise StateMismatchError(
            f"After position {position} the run used {saved.sources[place].name}, which has since been removed, so it "
            "can't go back there.\nLoad the state that was saved at that position."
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
