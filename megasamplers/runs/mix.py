"""What a run takes from a corpus: each stage's mix, and each source's shards, tokens and epochs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from megasamplers.corpus.account.standing import REMOVED
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.summary import trained
from megasamplers.orders.base import as_skipping
from megasamplers.runs.run import Report, Run, pieces, trains_on_a_corpus
from megasamplers.runs.sources import NoFilesError, ShardStandIn

if TYPE_CHECKING:
    from megasamplers.rows.packed import PackedDataset

# Up to four epochs, repeated data is worth about as much as new (Muennighoff et al., 2023, arXiv:2305.16264).
MOST_EPOCHS = 4


def taken(run: Run, end: int, what: str = "tokens") -> np.ndarray:
    """The `tokens` in the rows that each of the account's shards has `given` before that consumed_samples."""
    account, cut = run.account, as_skipping(run.plan.order)
    if not trains_on_a_corpus(run.plan):  # A held-out part, which may be one shuffle of all the rows.
        counts = np.zeros(len(run.shards), np.int64)
        for indices in pieces(run.plan.order, range(end)):
            counts += np.bincount(account.by_index[np.searchsorted(account.ends, indices, "right")], None, len(counts))
        return counts * account.standing.length if what == "tokens" else counts
    order, position = cast(CorpusOrder, run.core), cut.reached(end)
    if (before := run.before_takeover) and position < before.position:
        counts = before.given(0, position) - sum(before.given(*ends) for ends in cut.ranges if ends[0] < position)
        return counts * order.clock.lengths[0][1] if what == "tokens" else counts
    return trained(order, position, cut.ranges, what)


def epochs_in(run: Run, tokens: np.ndarray) -> np.ndarray:
    """For each source, what today's shards have of those tokens, over their size."""
    now = run.account.standing
    return now.by_source(tokens) / np.maximum(now.by_source(now.rows * now.length), 1)


def summarise_mix(run: Run, end: int) -> Report:
    """A source has all that its shards have given, wherever they were listed then, and removed ones too."""
    account, drawn, counted = run.account, taken(run, end, "given").tolist(), taken(run, end)
    tokens, epochs, listed = counted.tolist(), epochs_in(run, counted).tolist(), {*account.listed}
    shares = tokens if run.clock and run.clock.lengths[1:] else drawn
    homes, members = account.standing.source.tolist(), {place: list[ShardStandIn]() for place in account.listed}
    for shard in run.shards:
        members.setdefault(homes[shard.place], []).append(shard)
    sizes, missing = _sizes(run)
    entries, total, is_member = list[Report](), max(sum(shares), 1), (account.standing.longest_lane != REMOVED).tolist()
    for place, shards in members.items():
        today = [sizes[shard.place] for shard in shards if is_member[shard.place]]
        size, count = int(account.rows[place]), sum(drawn[shard.place] for shard in shards)
        entry: Report = {"name": account.sources[place], "label": shards[0].label if shards else None}
        entry |= {"removed": place not in listed, "shards": len(today), "size": size}
        entry |= {key: _sum([one[key] for one in today]) for key in ("tokens", "left_out")}
        room = _sum([one["room"] for one in today])
        entry |= {"fill": None if room is None or not today else entry["tokens"] / max(room, 1), "drawn": count}
        entry["tokens_drawn"] = _sum([_part(sizes[one.place]["tokens"], tokens[one.place], one) for one in shards])
        entries.append(entry | {"share": sum(shares[one.place] for one in shards) / total, "epochs": epochs[place]})
    if missing:
        warnings.warn(f"Packed rows can't be counted in tokens without their files. {missing[0]}", stacklevel=1)

    packed = [shard for shard in run.shards if sizes[shard.place]["room"] is not None]
    full, room = (
        sum(_part(sizes[one.place][key], tokens[one.place], one) or 0 for one in packed) for key in ("tokens", "room")
    )
    repeated = sorted((one for one in entries if one["epochs"] > MOST_EPOCHS), key=lambda one: -one["epochs"])
    report: Report = {"sources": entries, "tokens": _sum([one["tokens_drawn"] for one in entries])}
    report["memory_bytes_per_rank"] = sum(sizes[one.place]["memory"] for one in packed if not one.removed)
    report |= {"fill": full / room if room and not missing else None, "repeated": [one["name"] for one in repeated]}
    report |= {
        "has_shards": run.has_shards,
        "mixes": [*_mixes(run)],
        "lengths": _lengths(run),
        "added_shards": _added(run),
    }
    return report if run.has_epochs else report | {"epochs": None}


def _sizes(run: Run) -> tuple[dict[int, Report], list[str]]:
    """For each shard: the tokens in an epoch, those that it leaves out, and if it is packed the room in its rows."""
    sizes, missing = {}, []
    for shard in run.shards:
        saved, length = shard.saved, shard.saved.option("seq_length")
        tokens = length and length * saved.rows
        # The last token is only ever a label, so it isn't one that is left out.
        left_out = max(saved.span[1] - saved.span[0] - 1, 0) - tokens if length and saved.span else None
        sizes[shard.place] = own = {"tokens": tokens, "left_out": left_out, "room": None}
        if shard.is_packed:
            try:
                rows, (start, stop) = cast("PackedDataset", shard.rows()), shard.span
            except NoFilesError as error:
                missing.append(str(error))
                continue
            own |= {"tokens": rows.num_tokens, "left_out": stop - start - rows.num_tokens}
            own |= {"room": saved.rows * rows.max_length, "memory": 4 * len(range(*rows.document_range))}
    return sizes, missing


def _part(in_an_epoch: int | None, counted: int, shard: ShardStandIn) -> int | None:
    """Packed rows are `counted` as full, so their tokens in a run are that times the mean fill."""
    if in_an_epoch is None or not shard.is_packed:
        return None if in_an_epoch is None else counted
    return in_an_epoch * counted // max(shard.saved.rows * shard.saved.length, 1)


def _sum(values: list[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


def _mixes(run: Run) -> Iterator[Report]:
    if not isinstance(core := run.core, CorpusOrder):
        return
    cut = as_skipping(run.plan.order)
    for stage in core.history.stages:
        start, weights = cut.after_cuts(stage.start), stage.weights.tolist()
        yield {
            "first_step": run.plan.steps.count(start) + 1,
            "start": start,
            "tokens": run.clock and run.clock.tokens(start),
            "weights": {name: weight for name, weight in zip(core.sources, weights, strict=True) if weight},
        }


def _lengths(run: Run) -> list[Report]:
    clock = run.clock or Clock()
    return [
        {"first_step": run.plan.steps.count(start) + 1, "tokens": clock.tokens(start), "seq_length": length}
        for start, length in clock.lengths
    ]


def _added(run: Run) -> list[Report]:
    """The shards that loading the state adds to its sources, each with its share of what that epoch has left."""
    if not isinstance(run.saved, CorpusOrder):
        return []
    was, now = run.saved.account.standing, run.account.standing
    left, known = now.by_source(now.left), {*np.flatnonzero(was.longest_lane != REMOVED).tolist()}
    return [
        {"shard": one.path, "source": one.source, "share": int(now.left[one.place]) / max(int(left[source]), 1)}
        for one in run.shards
        if not one.removed and one.place not in known and (source := now.source[one.place]) < len(was.since)
    ]
