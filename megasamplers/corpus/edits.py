"""From what a config says today, and the history in saved state, to a corpus's order.

The past is kept. If the config gives other weights for the saved position than it did before, they hold from there.
Otherwise the weights in force go on, whoever set them.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import MAX_SAMPLES
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.matching import DataOf, matched
from megasamplers.corpus.account.records import Source
from megasamplers.corpus.caps import Caps
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.mixes import Mixes, Stage, decoded, encoded, normalised
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import StateMismatchError
from megasamplers.orders.base import mismatch
from megasamplers.sampling.steps import Steps

Stages = dict[int, np.ndarray]  # The weights from each position on.


class Course(NamedTuple):
    """Turns what a trainer counts into positions in the mix, where skipped rows count too."""

    steps: Steps
    trained: int  # Samples, so far.
    after_samples: Callable[[int], int]
    skips: Sequence[tuple[int, int]] = ()
    saved_skips: Sequence[tuple[int, int]] = ()

    def before_step(self, step: int) -> int:
        return self.after_samples(self.steps.after(step - 1))


@dataclass(frozen=True, eq=False)
class MixSettings:
    """Everything here is in the order of today's list of sources."""

    seed: int
    sources: Sequence[Source]
    stages: Stages
    caps: Caps | None
    stages_follow_steps: bool = False  # Whether they count trained tokens, and wait for a step to begin.
    size_exponent: float | None = None  # If the first weights are the sources' sizes to this power.
    data_of: DataOf = lambda numbers: [None] * len(numbers)  # For `matched`.
    row_length: int | None = None
    train_tokens: int | None = None  # If that set the length of the run in `caps`.

    def order(self, saved: CorpusOrder | None = None, position: int = 0, course: Course | None = None) -> CorpusOrder:
        """The order that has the past of `saved` up to `position`."""
        if saved:
            _refuse_return(saved, position)
            account = matched(self.sources, saved.account, saved.drawn(position), self.data_of)
            if saved.seed != self.seed:
                raise mismatch("seed", saved.seed, self.seed)
        else:
            account = Account.of(self.seed, self.sources)
        sources, listed, stages = account.sources, list(account.listed), dict(sorted(self.stages.items()))
        clock = (saved.clock if saved else Clock()).continued(course.trained if course else position, self.row_length)
        if self.stages_follow_steps:
            stages = {clock.ceil(tokens): row for tokens, row in stages.items()}
        if self.stages_follow_steps and course:
            stages = {course.after_samples(course.steps.ceil(samples)): row for samples, row in stages.items()}
        wanted = {start: normalised(_spread(row, listed, len(sources))) for start, row in stages.items()}
        caps = self.caps and self.caps.spread(account, in_use=np.any(list(wanted.values()), axis=0))
        if caps and self.train_tokens:
            caps = caps._replace(train_samples=clock.floor(self.train_tokens))
        if caps and course:  # Skipped rows count as given.
            caps = caps._replace(train_samples=course.after_samples(caps.train_samples))
        configured: dict[str, Any] = {"first": encoded(wanted[0]), "caps": caps and caps.summary()}
        configured["stages"] = [[start, _digest(weights)] for start, weights in wanted.items()]
        if not saved:
            stages = caps.applied(wanted, np.zeros(len(sources), np.int64)) if caps else wanted
            return CorpusOrder(account, _mixes(stages, {}), clock, configured, False)

        said = saved.said
        if self.size_exponent and _was_by_size(saved, self.size_exponent):  # Then they follow the data, with no edit.
            said = said | {"first": configured["first"], "stages": [configured["stages"][0], *said["stages"][1:]]}
        reweights = [(stage.start, stage.step) for stage in saved.history.stages if stage.step]
        edited = _is_edited(said["stages"], configured["stages"], reweights, position)
        if not edited:
            _refuse_hidden_edit(saved, said, configured, account, position)
        added = (0, len(sources) - len(saved.sources))
        history = dict(zip(saved.history.starts, np.pad(saved.history.table, ((0, 0), added)), strict=True))
        by_hand = {start: step for start, step in reweights if start < position}
        # A change that was asked for by step stays with its step, if batch sizes or skips have moved that.
        pending = {start: step for start, step in reweights if start > position or (start == position and not edited)}
        moved = {start: max(course.before_step(step), position) if course else start for start, step in pending.items()}
        same_stages = saved.said["stages"] == configured["stages"] and [*moved] == [*moved.values()]
        if same_stages and saved.said["caps"] == configured["caps"]:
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
        future = {start: _only_listed(future[start], _with_rows(account), wanted, start) for start in sorted(future)}
        by_hand |= {moved[start]: step for start, step in pending.items()}
        for skip in course.skips if course and {*listed} >= {*saved.listed} else ():
            if skip[0] >= position and course and (skip in course.saved_skips or not edited):
                future, by_hand = _keeping_rows(skip, history, future, by_hand)

        past = {start: weights for start, weights in history.items() if start < position}
        goes_on = past and position not in (*moved.values(), *wanted) and not edited
        if goes_on and np.array_equal(future[position], past[max(past)]):  # So that restarts leave no trace.
            del future[position]
            by_hand.pop(position, None)
        changed = {*listed} != {*saved.listed} or len(account.edits) > len(saved.account.edits)
        changed = saved.sources_changed or (position > 0 and changed)
        return CorpusOrder(account, _mixes(past | future, by_hand), clock, configured, changed)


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


def _was_by_size(saved: CorpusOrder, exponent: float) -> bool:
    weights = _spread(
        by_size(saved.account.rows[list(saved.listed)].tolist(), exponent), saved.listed, len(saved.sources)
    )
    return np.allclose(normalised(weights), decoded(saved.said["first"], 1, len(weights))[0], rtol=1e-6, atol=0)


def follows_sizes(saved: CorpusOrder, mix: MixSettings, order: CorpusOrder, position: int) -> bool:
    """Whether the weights at `position` go by the sources' sizes, as they did before."""
    is_first = _start_of(dict(order.said["stages"]), position) == _start_of(dict(saved.said["stages"]), position) == 0
    return is_first and bool(mix.size_exponent and _was_by_size(saved, mix.size_exponent))


def by_size(sizes: Sequence[int], exponent: float) -> np.ndarray:
    largest = max(sizes)
    return np.array([(size / largest) ** exponent for size in sizes])


def _is_edited(said: list[Any], stages: list[Any], reweights: list[tuple[int, int]], position: int) -> bool:
    """Whether the config asks for something new at `position`: other weights, or an entry after the last `reweight`."""
    before, now = dict(said), dict(stages)
    start, passed = _start_of(now, position), [start for start, _ in reweights if start <= position]
    is_new_entry = start not in before and bool(passed) and start >= max(passed)
    return is_new_entry or _at(before, position) != now[start]


def reweighted(order: CorpusOrder, now: int, position: int, step: int, weights: np.ndarray) -> CorpusOrder:
    """`order` with these weights of today's sources from that step, which begins at `position`, to the next change."""
    stage = Stage(position, normalised(_spread(weights, order.listed, len(order.sources))), step)
    return order.with_mixes(order.history.with_stage(stage, min(now, position)))


def _mixes(stages: Stages, by_hand: dict[int, int]) -> Mixes:
    return Mixes([Stage(start, stages[start], by_hand.get(start, 0)) for start in sorted(stages)])


def _with_rows(account: Account) -> list[int]:
    return [place for place in account.listed if account.rows[place]]


def _only_listed(weights: np.ndarray, listed: list[int], wanted: Stages, start: int) -> np.ndarray:
    """`reweight` may have named a source that has since been removed."""
    left = _spread(weights[listed], listed, len(weights))
    if np.array_equal(left, weights):
        return weights
    return normalised(left) if left.any() else _at(wanted, start)


def _refuse_return(saved: CorpusOrder, position: int) -> None:
    """To where the run had shards that it has no more, or hadn't some that it has."""
    remedy = "can't go back there.\nLoad the state that was saved at that position."
    if position < saved.first_position:
        raise StateMismatchError(
            f"Position {position} is from before the run was taken over from Megatron, so it {remedy}"
        )
    if len(edited := np.flatnonzero(saved.drawn(position) < saved.account.standing.since)):
        name = saved.sources[edited[0]]
        raise StateMismatchError(
            f"After position {position} the shards of {name} were edited or cut anew, so the run {remedy}"
        )
    from_here = saved.history.table[bisect_right(saved.history.starts, position) - 1 :].any(axis=0)
    if gone := {*np.flatnonzero(from_here).tolist()} - {*_with_rows(saved.account)}:
        name = saved.sources[min(gone)]
        raise StateMismatchError(
            f"After position {position} the run used {name}, which has since been removed, so it {remedy}"
        )


def _refuse_hidden_edit(saved: CorpusOrder, said: Any, now: Any, account: Account, position: int) -> None:
    *hidden, (latest, _) = (stage for stage in now["stages"] if stage[0] <= position)
    if not hidden:
        return
    listed, (before, first) = _with_rows(account), (decoded(config["first"], 1, -1)[0] for config in (said, now))
    kept = _spread(np.pad(before, (0, len(first) - len(before)))[listed], listed, len(first))
    same_first = not kept.any() or np.allclose(normalised(kept), first, rtol=1e-6, atol=0)
    removed, earlier = {*_with_rows(saved.account)} - {*listed}, {(*stage,) for stage in said["stages"]}
    if not same_first or not (removed or {(*stage,) for stage in hidden[1:]} <= earlier):
        raise StateMismatchError(
            f"The weights were edited, but that would have no effect: the run is at position {position}, and the entry "
            f"for {latest} in changes or stages overrides them.\nRemove the entries that have passed, and write the "
            "weights that you want from now on in weights or data_path."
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
