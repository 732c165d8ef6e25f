"""The part of `check-resume` that judges an edit of a corpus: with the saved state, and with a bare count."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from megasamplers._values import number, shown
from megasamplers.cli._output import printable, section
from megasamplers.corpus.edits import MixSettings, describe_edit
from megasamplers.corpus.order import CorpusOrder, Source, decoded, encoded
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders.skipping import as_skipping
from megasamplers.runs.rebuild import layers
from megasamplers.runs.run import Run
from megasamplers.runs.sources import Sources
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.state import write_state


def trains_on_a_corpus(plan: Plan) -> bool:
    return isinstance(layers(plan.order)[1], CorpusOrder) and plan.epoch_end == "full"


def judge(run: Run, count: int, changes: dict[str, Any]) -> dict[str, Any]:
    weights = None if run.has_config else changes.pop("weights", None)
    sampler, refusal = run.from_count(count, changes)
    cut, bare_cut = layers(run.plan.order)[0], as_skipping(sampler.order)
    old: Any = cut.order
    if not isinstance(bare := bare_cut.order, CorpusOrder):
        raise SamplerConfigError("The old run trains on a corpus, and the new one doesn't, so they can't be compared.")
    reached = cut.reached(count)
    try:
        sampler.load_state_dict(write_state(run.plan, count))
        loaded: Any = layers(sampler.order)[1]
        if weights is not None:
            loaded = _mix_with(weights, old).order(old, reached)
        edits = list(describe_edit(old, loaded, reached)) or ["other weights to come"] * _differ_later(
            old, loaded, reached
        )
        state: dict[str, Any] = {"loads": True, "refused": None, "edits": edits}
    except StateMismatchError as error:
        state = {"loads": False, "refused": str(error), "edits": []}
    if not run.has_config:  # That sampler has the state's own history, which a bare count would not bring back.
        bare = _as_configured(old) if weights is None else _mix_with(weights, old).order(None, 0)

    sources = list(_damage(old, reached, bare, bare_cut.reached(count)))
    repeated, missed = (sum(one[key] for one in sources) for key in ("repeated", "missed"))
    # Rows that a skip left out count here as if they had been given.
    exact = all(one["exact"] for one in sources) and not ((repeated or missed) and (cut.ranges or bare_cut.ranges))
    safe = state["loads"] and not (repeated or missed or refusal)
    report = {"safe": safe, "repeated": repeated, "missed": missed, "exact": exact, "refused": refusal}
    return report | {"sources": sources, "state": state | {"step": run.plan.steps.count(count) + 1}}


def _differ_later(old: CorpusOrder, new: CorpusOrder, position: int) -> bool:
    starts = [start for start in {*old.starts, *new.starts} if start > position]
    return any(not np.array_equal(old.weights_at(n), new.weights_at(n)[: len(old.sources)]) for n in starts)


def _as_configured(saved: CorpusOrder) -> CorpusOrder:
    """The order that the run's last config gives by itself."""
    _require_plain(saved)
    first = decoded(saved.configured["first"], 1, len(saved.sources))[:, list(saved.listed)]
    sources = [saved.sources[place] for place in saved.listed]
    return CorpusOrder(saved.seed, sources, range(len(sources)), [0], encoded(first), (), None, False)


def _require_plain(saved: CorpusOrder) -> None:
    if saved.configured["caps"] or saved.configured["stages"][1:]:
        raise SamplerConfigError(
            "The run's config has changes or max_epochs, which a bare count goes by and the state doesn't show. Give "
            "the config, and the state with --state."
        )


def _mix_with(given: Any, saved: CorpusOrder) -> MixSettings:
    _require_plain(saved)
    sources, weights = Sources(saved.sources, saved.listed, None), np.full(len(saved.sources), -1.0)
    for name, weight in given.items() if isinstance(given, Mapping) else ():
        places = [place for place in saved.listed if saved.sources[place].name == name] or sources.named(str(name))
        weights[places] = float(number(f"weights[{name}]", weight))
    own = weights[list(saved.listed)]
    if own.min() < 0 or not own.any():
        names = shown([saved.sources[place].name for place in saved.listed])
        raise SamplerConfigError(
            f"On saved state alone, weights must map each of {names} to a weight of at least 0, and not all to 0. To "
            "change only some, give the config, and the state with --state."
        )
    return MixSettings(saved.seed, [saved.sources[place] for place in saved.listed], {0: own}, None)


def _damage(old: CorpusOrder, reached: int, bare: CorpusOrder, starts_at: int) -> Iterator[dict[str, Any]]:
    """A source gives its rows in one sequence. A bare count goes on from where today's mix would have got in it."""
    given, assumed = old.drawn(reached).tolist(), bare.drawn(starts_at).tolist()
    future = [bare.weights_at(starts_at), *(row for start, row in bare.stages().items() if start > starts_at)]
    by_data: dict[str, list[tuple[Source, int]]] = {}
    for source, count in zip(old.sources, given, strict=True):
        by_data.setdefault(source.identity, []).append((source, count))
    for place in np.flatnonzero(np.any(future, axis=0)):
        source, now = bare.sources[place], assumed[place]
        # Copies of one file, and its ranges, have the same data.
        candidates = by_data.get(source.identity, [(source, 0)])
        earlier, before = max(candidates, key=lambda one: (one[0][1:] == source[1:], one[0].name == source.name))
        repeated, missed = max(before - now, 0), max(now - before, 0)
        if not (exact := not before or (earlier[1:] == source[1:] and old.seed == bare.seed)):
            seen, passed = before / earlier.rows % 1, now % source.rows  # Of an epoch each, in unrelated shuffles.
            repeated, missed = round(seen * (source.rows - passed)), round((1 - seen) * passed)
        counts = {"given": before, "goes_on_from": now, "repeated": repeated, "missed": missed}
        yield {"name": source.name, **counts, "exact": exact}


def edit_lines(report: dict[str, Any]) -> Iterator[str]:
    harmed = [one for one in report["sources"] if one["repeated"] or one["missed"]]
    if harmed:
        keys = ("given", "goes_on_from", "repeated", "missed")
        rows = [(one["name"], *(f"{one[key]:,}" for key in keys)) for one in harmed]
        yield from section("By source", ("name", "rows given", "goes on from", "repeated", "missed"), rows)
    state = report["state"]
    if not state["loads"]:
        first, *rest = map(printable, state["refused"].splitlines())
        yield from (f"Loading the state is refused: {first}", *rest)
    elif state["edits"]:
        yield "Loading the state is safe: each source goes on where it was."
        yield f"From step {state['step']} on: {printable('; '.join(state['edits']))}."
    else:
        yield "Loading the state is safe: the mix stays as it is, and each source goes on where it was."
