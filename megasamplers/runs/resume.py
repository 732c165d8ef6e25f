"""What a resume from a bare count would do to the data, and for a corpus what loading the state would."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from megasamplers._values import number, shown, whole
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.records import Shard, Source
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.edits import Course, MixSettings
from megasamplers.corpus.mixes import Mixes, Stage, decoded
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.summary import describe_edit
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.orders.base import as_skipping
from megasamplers.orders.saved import continuing
from megasamplers.runs.rebuild import core_of, originals
from megasamplers.runs.run import Report, Run, pieces, trains_on_a_corpus
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.state import write_state

_MOST_COUNTED = 2**28  # Counting takes a byte and some 30 ns a sample. Past this, two shuffles' overlap is estimated.
_NO_COUNT = (
    "a bare count is refused for shards, since files may have come or gone. Load the state, or if neither the shards "
    "nor the weights have ever changed, set unedited=true."
)


def judge_resume(run: Run, changes: dict[str, Any]) -> Report:
    if "model" in changes:
        raise SamplerConfigError(
            "--to takes the sampler's own keys, and not paths into NeMo's model node.\n"
            "Write global_batch_size=..., seed=..., data_path=... for data_prefix, or split=... for splits_string."
        )
    count = whole("consumed_samples", changes.pop("consumed_samples", run.consumed_samples))
    if count == 0:
        raise SamplerConfigError("consumed_samples=0, so there is nothing to resume. Give the checkpoint's count.")
    if run.take_over:
        from megasamplers.runs.restart import judge_takeover  # It imports torch.

        state = judge_takeover(run, count, changes) | {"step": run.plan.steps.count(count) + 1}
        return {"consumed_samples": count, "safe": state["loads"], "judged_by_state": True, "state": state}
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
    reached, known = cut.reached(count), old.account.shards
    needs_state = bool(control_of(sampler).plan.needs_state) if run.has_config else run.has_shards
    if needs_state and not run.has_config:
        warnings.warn(
            "State alone doesn't show if shards have come or gone since. Give the config, and the state with --state.",
            stacklevel=1,
        )
    try:
        sampler.load_state_dict(write_state(run.plan, count))
        plan, loaded = control_of(sampler).plan, cast(CorpusOrder, core_of(sampler.order))
        if mix:
            loaded = mix.order(old, reached, Course(plan.steps, count, bare_cut.reached, bare_cut.ranges, cut.ranges))
            continuing(loaded.skipping(bare_cut.ranges), run.plan.order, count)  # The edit may move a skip.
        edits, known = list(describe_edit(old, loaded, reached)), loaded.account.shards
        if not edits and _differ_later(old, loaded, reached):
            edits = ["other weights to come"]
        state: Report = {"loads": not plan.refusal, "refused": plan.refusal or None, "edits": edits}
    except StateMismatchError as error:
        state = {"loads": False, "refused": str(error), "edits": []}
    if run.has_config and old.clock.lengths and bare.clock.lengths and old.clock.length != bare.clock.length:
        from megasamplers.runs.restart import after_a_choice, coming_rows

        state |= coming_rows(run, sampler, count) if state["loads"] else after_a_choice(run, count, changes)

    sources = list(_damage_by_source(old, known, reached, bare, bare_cut.reached(count)))
    repeated, missed = (sum(one[key] for one in sources) for key in ("repeated", "missed"))
    # Rows that a skip left out count here as if they had been given.
    exact = all(one["exact"] for one in sources) and not ((repeated or missed) and (cut.ranges or bare_cut.ranges))
    # Where a count can't start the run, the verdict is on the state, which can.
    by_state = bool(needs_state or run.megatron) and run.saved is not None
    refusal = refusal or (_NO_COUNT if needs_state else "the launcher needs the state." if run.megatron else None)
    safe = state["loads"] and (by_state or not (repeated or missed or refusal))
    report = {"safe": safe, "repeated": repeated, "missed": missed, "exact": exact, "refused": refusal}
    report |= {"judged_by_state": by_state}
    return report | {"sources": sources, "state": state | {"step": run.plan.steps.count(count) + 1}}


def _differ_later(old: CorpusOrder, new: CorpusOrder, position: int) -> bool:
    was, now = old.history, new.history
    starts = [start for start in {*was.starts, *now.starts} if start > position]
    return any(not np.array_equal(was.weights_at(n), now.weights_at(n)[: len(old.sources)]) for n in starts)


def _listing(account: Account) -> list[Source]:
    """As the run's last config listed them."""
    now, members = account.standing, {place: list[int]() for place in account.listed}
    for shard in account.listed_shards:
        members[int(now.source[shard])].append(shard)
    return [
        Source(account.sources[place], [account.shards[n] for n in own], int(now.longest_lane[own].max(initial=0)))
        for place, own in members.items()
    ]


def _as_configured(saved: CorpusOrder) -> CorpusOrder:
    """The order that the run's last config gives by itself."""
    if saved.said["caps"] or saved.said["stages"][1:]:
        raise SamplerConfigError(
            "The run's config has stages, changes or max_epochs, which a bare count goes by and the state doesn't "
            "show. Give the config, and the state with --state."
        )
    first = decoded(saved.said["first"], 1, len(saved.sources))[0, list(saved.listed)]
    return CorpusOrder(Account.of(saved.seed, _listing(saved.account)), Mixes([Stage(0, first)]), Clock(), None, False)


def _mix_with(given: object, run: Run, saved: CorpusOrder) -> MixSettings:
    weights = dict.fromkeys((saved.sources[place] for place in saved.listed), -1.0)
    for name, weight in given.items() if isinstance(given, Mapping) else ():
        named = [name] if name in weights else [one.source for one in run.shards_named(str(name)) if not one.removed]
        weights |= dict.fromkeys(named, float(number(f"weights[{name}]", weight)))
    own = np.array([*weights.values()])
    if own.min() < 0 or not own.any():
        raise SamplerConfigError(
            f"On saved state alone, weights must map each of {shown([*weights])} to a weight of at least 0, and not "
            "all to 0. To change only some, give the config, and the state with --state."
        )
    return MixSettings(saved.seed, _listing(saved.account), {0: own}, None, row_length=run.clock and run.clock.length)


def _damage_by_source(
    old: CorpusOrder, known: Sequence[Shard], reached: int, bare: CorpusOrder, starts_at: int
) -> Iterator[Report]:
    """A shard gives its rows in one sequence. A bare count goes on from where today's mix would have got in it.

    `known` begins with the old run's shards, and has all that a load has found out about them.
    """
    was, assumed, history = old.standing_at(reached), bare.given(starts_at), bare.history
    given, epochs = was.given, was.tokens / np.maximum(was.rows * was.length, 1)
    lanes, bare_lanes = (one.account.standing.lanes(np.arange(len(n)), n) for one, n in ((old, given), (bare, assumed)))
    future = [history.weights_at(starts_at), *(stage.weights for stage in history.stages if stage.start > starts_at)]
    by_data: dict[object, list[int]] = {}  # Copies of one file, and its ranges, have the same data.
    for place, shard in enumerate(known[: len(given)]):
        for key in {shard.identity, shard.content} - {None}:
            by_data.setdefault(key, []).append(place)
    listing = _listing(bare.account)
    firsts = np.cumsum([0, *(len(source.shards) for source in listing)]).tolist()
    for source in np.flatnonzero(np.any(future, axis=0)).tolist():
        totals, exact = np.zeros(4, np.int64), True
        for place, shard in enumerate(listing[source].shards, firsts[source]):
            alike = by_data.get(shard.identity or shard.content, [])
            ranked = [(_same_rows(known[n], shard), known[n].name == shard.name, -n) for n in alike]
            same, _, earlier = max(ranked, default=(False, False, 0))
            before, now = int(given[-earlier]) if alike else 0, int(assumed[place])
            repeated, missed = max(before - now, 0), max(now - before, 0)
            same = same and was.length[-earlier] == shard.length and not was.earlier_tokens[-earlier]
            if before and shard.rows and not (same and old.seed == bare.seed and lanes[-earlier] == bare_lanes[place]):
                # Of an epoch each, in unrelated shuffles.
                seen, passed = float(epochs[-earlier]) % 1, now % shard.rows
                repeated, missed, exact = round(seen * (shard.rows - passed)), round((1 - seen) * passed), False
            totals += before, now, repeated, missed
        counts = dict(zip(("given", "goes_on_from", "repeated", "missed"), totals.tolist(), strict=True))
        yield {"name": listing[source].name, **counts, "exact": exact}


def _same_rows(earlier: Shard, today: Shard) -> bool:
    """Released state has no spans."""
    return (earlier.rows, earlier.options) == (today.rows, today.options) and earlier.span in (None, today.span)
