"""What a corpus's rows will be after a restart at another length, or after it has taken a job over from Megatron."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from megasamplers.corpus.account.records import Recipe
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.sampler import CorpusSampler
from megasamplers.corpus.summary import describe_edit
from megasamplers.corpus.takeover import describe_takeover
from megasamplers.errors import StateMismatchError
from megasamplers.orders.base import as_skipping
from megasamplers.runs.rebuild import core_of
from megasamplers.runs.run import Report, Run
from megasamplers.runs.sources import shards_of
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.state import read_plan, write_state

_SAMPLED, _FEWEST_SAMPLED = 2**12, 16  # Rows, of all sources together and of each.


def judge_takeover(run: Run, count: int, changes: dict[str, Any]) -> Report:
    try:
        sampler, past = _loaded(run, count, changes)
    except StateMismatchError as error:
        return {"loads": False, "refused": str(error), "edits": [], **after_a_choice(run, count, changes)}
    plan = control_of(sampler).plan
    edits = describe_edit(past, _order_of(sampler), as_skipping(plan.order).reached(count))
    report = {"loads": not plan.refusal, "refused": plan.refusal or None, "edits": [*edits]}
    return report | {"takeover": describe_takeover(plan, count), **coming_rows(run, sampler, count)}


def after_a_choice(run: Run, count: int, changes: dict[str, Any]) -> Report:
    """For a restart that is refused. If it lacks only `longer_rows`: for which sources, and what `join` gives."""
    with contextlib.suppress(StateMismatchError):
        sampler, past = _loaded(run, count, changes | {"longer_rows": "restart"})
        account = _order_of(sampler).account
        sizes = (size for edit in account.edits[len(past.account.edits) :] for size in edit.sizes)
        places = sorted({int(account.standing.source[shard]) for shard, _, _, gives_up in sizes if gives_up})
        report: Report = {"must_choose": [account.sources[place] for place in places]}
        with contextlib.suppress(StateMismatchError):  # Packed rows can't be joined.
            report = coming_rows(run, _loaded(run, count, changes | {"longer_rows": "join"})[0], count) | report
        return report
    return {}


def coming_rows(run: Run, sampler: Any, count: int) -> Report:
    """What each source has left of its epoch, and the share of an even sample of those rows that is in one piece."""
    order, position = _order_of(sampler), as_skipping(sampler.order).reached(count)
    now, drawn, listed = order.standing_at(position), order.drawn(position), np.array(order.listed)
    rows, tokens = (now.by_source(now.left * (now.rows > 0) * each) for each in (1, now.length))
    sampled = np.minimum(rows[listed], max(_SAMPLED // len(listed), _FEWEST_SAMPLED))
    sources = np.repeat(listed, sampled)
    turns = [drawn[n] + np.arange(k) * rows[n] // max(k, 1) for n, k in zip(listed, sampled, strict=True)]
    shards, whole = shards_of(order.account, sampler.corpus, run.setting), np.zeros(len(rows), np.int64)
    for source, recipe, epoch in _recipes(order, sources, np.concatenate(turns)):
        shard = shards[recipe.stream.shard]
        whole[source] += shard.is_packed or len(shard.stretches(recipe, epoch)) == 1
    left = [
        {"name": order.sources[n], "tokens": int(tokens[n]), "in_one_piece": int(whole[n]) / k if k else None}
        for n, k in zip(order.listed, sampled.tolist(), strict=True)
    ]
    return {"must_choose": [], "seq_length": order.clock.length, "left": left}


def _recipes(order: CorpusOrder, sources: np.ndarray, turns: np.ndarray) -> Iterator[tuple[int, Recipe, int]]:
    for cuts, these, shards, counts in order.account.deal(sources, turns):
        recipes = map(Recipe, order.indices.streams(cuts, shards, counts, {}), cuts.ranges(shards, counts))
        yield from zip(sources[these].tolist(), recipes, cuts.standing.epochs(shards, counts)[0].tolist(), strict=True)


def _loaded(run: Run, count: int, changes: dict[str, Any]) -> tuple[CorpusSampler, CorpusOrder]:
    """A sampler after the restart, and the order that it went on from."""
    sampler = run.build(**changes, consumed_samples=0)
    state = run.take_over(sampler) if run.take_over else write_state(run.plan, count)
    sampler.load_state_dict(state)
    return cast(CorpusSampler, sampler), cast(CorpusOrder, core_of(read_plan(state).order))


def _order_of(sampler: CorpusSampler) -> CorpusOrder:
    return cast(CorpusOrder, core_of(sampler.order))
