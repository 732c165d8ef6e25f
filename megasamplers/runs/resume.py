"""What a resume from a bare count would do to the data, and for a corpus what loading the state would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from megasamplers._values import number, shown, whole
from megasamplers.corpus.edits import Course, MixSettings, describe_edit
from megasamplers.corpus.order import CorpusOrder, Source, decoded, encoded
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.orders.base import as_skipping
from megasamplers.orders.saved import continuing
from megasamplers.runs.rebuild import core_of, originals
from megasamplers.runs.run import Report, Run, pieces, trains_on_a_corpus
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.state import write_state

_MOST_COUNTED = 2**28  # Counting takes a byte and some 30 ns a sample. Past this, two shuffles' overlap is estimated.


def judge_resume(run: Run, changes: dict[str, Any]) -> Report:
    if "model" in changes:
        raise SamplerConfigError(
            "--to takes the sampler's own keys, and not paths into NeMo's model node.\n"
            "Write global_batch_size=..., seed=..., data_path=... for data_prefix, or split=... for splits_string."
        )
    count = whole("consumed_samples", changes.pop("consumed_samples", run.consumed_samples))
    if count == 0:
        raise SamplerConfigError("consumed_samples=0, so there is nothing to resume. Give the checkpoint's count.")
    if trains_on_a_corpus(run.plan):
        return {"consumed_samples": count, **_edited_mix(run, count, changes)}
    report = {"consumed_samples": count, **_outcome(run, count, changes)}
    for fix in () if report["same_order"] else originals(run.plan):
        with contextlib.suppress(SamplerConfigError):
            if _outcome(run, count, changes | fix, counted=False)["same_order"]:
                return report | {"settings": fix}
    return report | {"settings": {} if report["same_order"] else None}


def _outcome(run: Run, count: int, changes: dict[str, Any], counted: bool = True) -> Report:
    sampler, refusal = run.from_count(count, changes)
    old, new = run.plan.order, sampler.order
    try:
        same = new == old or continuing(new, old, count) == new
    except StateMismatchError:
        same = False
    repeated, missed, exact = _damage(old, new, count) if counted and not same else (0, 0, True)
    safe = not (repeated or missed or refusal)
    return {
        "safe": safe,
        "repeated": repeated,
        "missed": missed,
        "exact": exact,
        "same_order": same and not refusal,
        "refused": refusal,
    }


def _damage(old: Order, new: Order, count: int) -> tuple[int, int, bool]:
    """Samples of the old epoch that the rest of the new one repeats, those that it misses, and if that is exact."""
    epoch = old.epoch_at(count)
    seen, due = range(old.epoch_start(epoch), count), range(count, old.epoch_start(epoch + 1))
    coming = range(count, new.epoch_start(new.epoch_at(count) + 1))
    total = max(old.total_samples, new.total_samples)
    if total <= _MOST_COUNTED:
        will_come = np.zeros(total, bool)
        for indices in pieces(new, coming):
            will_come[indices] = True
        repeated = sum(int(will_come[indices].sum()) for indices in pieces(old, seen))
        return repeated, sum(int((~will_come[indices]).sum()) for indices in pieces(old, due)), True
    cut, new_cut, core, new_core = as_skipping(old), as_skipping(new), core_of(old), core_of(new)
    if core.kind == new_core.kind == "sequential" or (core == new_core and epoch == new.epoch_at(count)):
        # Both walk one list of samples, and only their places in it differ.
        was, now = (one.uncut(count) - one.order.epoch_start(one.epoch_at(count)) for one in (cut, new_cut))
        overlap = max(min(was + len(due), now + len(coming)) - max(was, now), 0)
        return max(was - now, 0), len(due) - overlap, not (cut.ranges or new_cut.ranges)
    return len(seen) * len(coming) // total, len(due) * (total - len(coming)) // total, False


def _edited_mix(run: Run, count: int, changes: dict[str, Any]) -> Report:
    weights = None if run.has_config else changes.pop("weights", None)
    sampler, refusal = run.from_count(count, changes)
    old, cut, bare_cut = cast(CorpusOrder, run.core), as_skipping(run.plan.order), as_skipping(sampler.order)
    if not isinstance(bare := bare_cut.order, CorpusOrder):
        raise SamplerConfigError("The old run trains on a corpus, and the new one doesn't, so they can't be compared.")
    if not run.has_config:  # That sampler has the state's own history, which a bare count would not bring back.
        bare = _as_configured(old)
    if mix := None if weights is None else _mix_with(weights, run, old):
        bare = mix.order()
    reached = cut.reached(count)
    try:
        sampler.load_state_dict(write_state(run.plan, count))
        plan, loaded = control_of(sampler).plan, cast(CorpusOrder, core_of(sampler.order))
        if mix:
            loaded = mix.order(old, reached, Course(plan.steps.after, bare_cut.reached, bare_cut.ranges, cut.ranges))
            continuing(loaded.skipping(bare_cut.ranges), run.plan.order, count)  # The edit may move a skip.
        edits = list(describe_edit(old, loaded, reached))
        if not edits and _differ_later(old, loaded, reached):
            edits = ["other weights to come"]
        state: Report = {"loads": not plan.refusal, "refused": plan.refusal or None, "edits": edits}
    except StateMismatchError as error:
        state = {"loads": False, "refused": str(error), "edits": []}

    sources = list(_damage_by_source(old, reached, bare, bare_cut.reached(count)))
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
    if saved.configured["caps"] or saved.configured["stages"][1:]:
        raise SamplerConfigError(
            "The run's config has changes or max_epochs, which a bare count goes by and the state doesn't show. Give "
            "the config, and the state with --state."
        )
    first = decoded(saved.configured["first"], 1, len(saved.sources))[:, list(saved.listed)]
    sources = [saved.sources[place] for place in saved.listed]
    return CorpusOrder(saved.seed, sources, range(len(sources)), [0], encoded(first), (), None, False)


def _mix_with(given: object, run: Run, saved: CorpusOrder) -> MixSettings:
    listed = [run.sources[place] for place in saved.listed]
    weights = dict.fromkeys(listed, -1.0)
    for name, weight in given.items() if isinstance(given, Mapping) else ():
        named = [source for source in listed if source.saved.name == name] or run.sources_named(str(name))
        weights |= dict.fromkeys(named, float(number(f"weights[{name}]", weight)))
    own = np.array([weights[source] for source in listed])
    if own.min() < 0 or not own.any():
        names = shown([source.saved.name for source in listed])
        raise SamplerConfigError(
            f"On saved state alone, weights must map each of {names} to a weight of at least 0, and not all to 0. To "
            "change only some, give the config, and the state with --state."
        )
    return MixSettings(saved.seed, [source.saved for source in listed], {0: own}, None)


def _damage_by_source(old: CorpusOrder, reached: int, bare: CorpusOrder, starts_at: int) -> Iterator[Report]:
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
