"""What a run takes from a corpus: each stage's mix, and each source's shards, tokens and epochs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.standing import REMOVED
from megasamplers.orders.base import as_skipping
from megasamplers.runs.run import Report, Run, pieces, trains_on_a_corpus
from megasamplers.runs.sources import NoFilesError, ShardStandIn

if TYPE_CHECKING:
    from megasamplers.rows.packed import PackedDataset

# Up to four epochs, repeated data is worth about as much as new (Muennighoff et al., 2023, arXiv:2305.16264).
MOST_EPOCHS = 4


def trained(run: Run, start: int, stop: int) -> np.ndarray:
    """The rows that each of the account's shards gives between two values of consumed_samples."""
    if not trains_on_a_corpus(run.plan):  # A held-out part, which may be one shuffle of all the rows.
        account, counts = run.account, np.zeros(len(run.shards), np.int64)
        for indices in pieces(run.plan.order, range(start, stop)):
            counts += np.bincount(account.by_index[np.searchsorted(account.ends, indices, "right")], None, len(counts))
        return counts
    cut, given = as_skipping(run.plan.order), cast(CorpusOrder, run.core).given
    start, stop = cut.reached(start), cut.reached(stop)
    return given(stop) - given(start) - sum(given(high) - given(low) for low, high in cut.ranges if start <= low < stop)


def epochs_in(run: Run, rows: np.ndarray) -> np.ndarray:
    """For each source, what today's shards have of those rows, over their size."""
    return run.account.standing.by_source(rows) / np.maximum(run.account.rows, 1)


def summarise_mix(run: Run, end: int) -> Report:
    """A source has all that its shards have given, wherever they were listed then, and removed ones too."""
    account, counts = run.account, trained(run, 0, end)
    drawn, epochs, listed = counts.tolist(), epochs_in(run, counts).tolist(), {*account.listed}
    homes, members = account.standing.source.tolist(), {place: list[ShardStandIn]() for place in account.listed}
    for shard in run.shards:
        members.setdefault(homes[shard.place], []).append(shard)
    sizes, missing = _sizes(run)
    entries, total, is_member = [], max(sum(drawn), 1), (account.standing.longest_lane != REMOVED).tolist()
    for place, shards in members.items():
        today = [sizes[shard.place] for shard in shards if is_member[shard.place]]
        size, count = int(account.rows[place]), sum(drawn[shard.place] for shard in shards)
        entry: Report = {"name": account.sources[place], "label": shards[0].label if shards else None}
        entry |= {"removed": place not in listed, "shards": len(today), "size": size}
        entry |= {key: _sum([one[key] for one in today]) for key in ("tokens", "left_out")}
        room = _sum([one["room"] for one in today])
        entry |= {"fill": None if room is None or not today else entry["tokens"] / max(room, 1), "drawn": count}
        entry["tokens_drawn"] = _sum([_part(sizes[one.place]["tokens"], drawn[one.place], one) for one in shards])
        entries.append(entry | {"share": count / total, "epochs": epochs[place]})
    if missing:
        warnings.warn(f"Packed rows can't be counted in tokens without their files. {missing[0]}", stacklevel=1)

    packed = [shard for shard in run.shards if sizes[shard.place]["room"] is not None]
    full, room = (
        sum(_part(sizes[one.place][key], drawn[one.place], one) or 0 for one in packed) for key in ("tokens", "room")
    )
    repeated = sorted((one for one in entries if one["epochs"] > MOST_EPOCHS), key=lambda one: -one["epochs"])
    report = {"sources": entries, "tokens": _sum([one["tokens_drawn"] for one in entries])}
    report["memory_bytes_per_rank"] = sum(sizes[one.place]["memory"] for one in packed if not one.removed)
    report |= {"fill": full / room if room and not missing else None, "repeated": [one["name"] for one in repeated]}
    report |= {"has_shards": run.has_shards, "mixes": [*_mixes(run)], "added_shards": _added(run)}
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
        if saved.option("packing") == "best_fit":
            try:
                rows, (start, stop) = cast("PackedDataset", shard.rows()), shard.span
            except NoFilesError as error:
                missing.append(str(error))
                continue
            own |= {"tokens": rows.num_tokens, "left_out": stop - start - rows.num_tokens}
            own |= {"room": saved.rows * rows.max_length, "memory": 4 * len(range(*rows.document_range))}
    return sizes, missing


def _part(tokens: int | None, rows: int, shard: ShardStandIn) -> int | None:
    """Packed rows differ in length, so their tokens in a run are the rows times the mean."""
    return tokens and tokens * rows // max(shard.saved.rows, 1)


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
            "tokens": run.row_length and start * run.row_length,
            "weights": {name: weight for name, weight in zip(core.sources, weights, strict=True) if weight},
        }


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
