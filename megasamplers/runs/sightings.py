"""The steps and ranks that see a sample, a document or a range of tokens. A search stops soon after `limit`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import cast

import numpy as np

from megasamplers._values import shown, whole
from megasamplers.corpus.order import CorpusOrder
from megasamplers.documents.shard_file import ShardFile
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder
from megasamplers.orders.base import as_skipping
from megasamplers.runs.rebuild import core_of
from megasamplers.runs.run import PIECE, Report, Run
from megasamplers.runs.sources import Piece, ShardStandIn

_MAX_EPOCHS = 2**16


def find_samples(run: Run, given: list[str], end: int, limit: int) -> list[Report]:
    """It goes epoch by epoch, because an order holds one permutation at a time."""
    total = sum(shard.saved.rows for shard in run.shards) or run.plan.order.total_samples
    if run.account.edits[1:]:  # Then there may be rows that no dataset has.
        total = 2**62
    indices = [whole("INDEX", item, 0, total - 1) for item in given]
    order, end = _searched(run, end)
    epochs = _epochs_begun(order, indices, end)
    seen: dict[int, list[dict[str, int]]] = {index: [] for index in indices}
    for index, position in _megatrons(run, indices, end):
        seen[index] += [seat | {"epoch": 0, "position": position} for seat in [run.seat_of(position)] if seat]
    wanted, epoch = list(seen), 0
    while wanted := [index for index in wanted if epoch < epochs[index] and len(seen[index]) <= limit]:
        most = max(epochs[index] for index in wanted)
        _check_reach(max(epoch, min(most - 1, limit)), most)  # A sample that is always left out never reaches limit.
        for index, position in _positions(order, wanted, epoch, end):
            if seat := run.seat_of(position):
                seen[index].append(seat | {"epoch": epoch, "position": position})
        epoch += 1
    return [{"index": index, **run.origin(index), "seen": seen[index]} for index in indices]


def find_document(run: Run, name: str | None, given: str, end: int, limit: int) -> Report:
    """`given` is in the words of `exclude`: a document's number, or "start:stop" tokens."""
    shards, (order, end) = run.shards_named(name), _searched(run, end)
    spans = [shard.span for shard in shards]  # This also checks that the files are those of the run.
    document, begin, finish = _tokens_named(shards[0].file, given)

    def parts_in(shard: ShardStandIn) -> Iterator[tuple[int, int, int, int, int]]:
        """From the first on: a position, the epoch that its row is made in, the row, and which tokens it holds."""
        for epoch, found in _rows_near(run, shard, begin, finish, order, end) if begin < finish else ():
            for index, position in sorted(found, key=lambda pair: pair[1]):
                for part in _within(shard.pieces(run.recipe_of(index, epoch), epoch), begin, finish):
                    yield position, epoch, run.shard_of(index)[1], *part

    holders = [
        one for one, (low, high) in zip(shards, spans, strict=True) if low < max(finish, begin + 1) and begin < high
    ]
    found = {part: shard for shard in holders for part in islice(parts_in(shard), limit + 1)}
    seen = [
        seat
        | {"epoch": epoch, "position": position, "source_index": row, "start": start - begin, "stop": stop - begin}
        | shard.marks(begin, start, stop)
        for (position, epoch, row, start, stop), shard in sorted(found.items())[: limit + 1]
        if (seat := run.seat_of(position))
    ]
    report = {"source": shards[0].source, "shard": shards[0].path, "document": document, "tokens": finish - begin}
    return report | {"in_part": bool(holders), "seen": seen}


def _rows_near(
    run: Run, shard: ShardStandIn, start: int, stop: int, order: Order, end: int
) -> Iterator[tuple[int, Iterable[tuple[int, int]]]]:
    """Epoch by epoch, the indices and positions of all rows that hold one of those tokens, and perhaps of others."""
    place, indices, before = shard.place, run.setting.indices, run.before_takeover
    if before and (stream := before.stream_of(place)):
        rows = (first // stream.length for first, _ in shard.places(start, stop, stream, 0))
        yield 0, _megatrons(run, [before.index_of(place, row) for row in rows], end)
    epochs = _shards_epochs(order, [place], end)[0] if isinstance(run.core, CorpusOrder) else 1
    for epoch in range(epochs):
        _check_reach(epoch, epochs)
        if stream := indices.stream_of(place, epoch):
            counts, found = indices.counts_holding(place, epoch, shard.places(start, stop, stream, epoch)), []
            for cuts, stint in run.account.stints(place):
                if own := [count for count in counts if count in stint]:
                    found += indices.of(cuts, np.full(len(own), place), np.array(own)).tolist()
            yield epoch, _positions(order, found, epoch, end)


def _megatrons(run: Run, indices: list[int], end: int) -> Iterator[tuple[int, int]]:
    """Each index that Megatron gave before a takeover and before `end`, and where."""
    cut = as_skipping(run.plan.order)
    for index, uncut in run.before_takeover.positions_of(indices).items() if run.before_takeover else ():
        if (position := cut.after_cuts(uncut)) < end and cut.uncut(position) == uncut:
            yield index, position


def _tokens_named(file: ShardFile, given: str) -> tuple[int | str, int, int]:
    if ends := re.fullmatch(r"([^:]*):([^:]*)", given):
        start = whole(f"the start of a range in {shown(file.name)}", ends[1], 0, file.tokens - 1)
        stop = whole(f"the end of a range in {shown(file.name)}", ends[2], start + 1, file.tokens)
        return f"{start}:{stop}", start, stop
    if not file.documents:
        raise SamplerConfigError(
            f"{shown(file.name)} has no table of documents. Give a range, like --tokens 4096:9000."
        )
    document = whole("--document", given, 0, file.documents - 1)
    return document, file.edge(document), file.edge(document + 1)


def _within(pieces: Iterable[Piece], begin: int, finish: int) -> list[tuple[int, int]]:
    """What the pieces have of those tokens. Neighbours that follow each other in the file too are joined."""
    parts: list[tuple[int, int]] = []
    for piece in pieces:
        if (start := max(piece.start, begin)) < (stop := min(piece.stop, finish)):
            parts.append((parts.pop()[0] if parts and parts[-1][1] == start else start, stop))
    return parts


def _searched(run: Run, end: int) -> tuple[Order, int]:
    """A held-out part has one pass, and starts it again each time."""
    is_held_out = run.shards and run.plan.epoch_end != "full"
    return (run.core, min(end, run.core.total_samples)) if is_held_out else (run.plan.order, end)


def _check_reach(epoch: int, epochs: int) -> None:
    if epoch >= _MAX_EPOCHS:
        raise SamplerConfigError(f"The run has {epochs} epochs, and the limit for a search is {_MAX_EPOCHS}.")


def _epochs_begun(order: Order, indices: list[int], end: int) -> dict[int, int]:
    """For each index, how many epochs of its shard, its source or else the whole order begin before `end`."""
    if end == 0 or not isinstance(core := core_of(order), BlendedOrder | CorpusOrder):
        return dict.fromkeys(indices, end and order.epoch_at(end - 1) + 1)
    if isinstance(core, CorpusOrder):
        shards = [core.indices.shard_of(index)[0] for index in indices]
        return dict(zip(indices, _shards_epochs(order, shards, end), strict=True))
    drawn, epochs = core.drawn(as_skipping(order).reached(end)).tolist(), {}
    for index in indices:
        own = index - core.offsets[source := core.source_of(index)]
        epochs[index] = _epochs_begun(core.orders[source], [own], drawn[source])[own]
    return epochs


def _shards_epochs(order: Order, shards: list[int], end: int) -> list[int]:
    now, places = cast(CorpusOrder, core_of(order)).standing_at(as_skipping(order).reached(end)), np.array(shards, int)
    return np.where(now.given[places], now.epochs(places, now.given[places] - 1)[0] + 1, 0).tolist()


def _positions(order: Order, indices: list[int], epoch: int, end: int) -> Iterator[tuple[int, int]]:
    """Each index that `epoch` uses before `end`, and where."""
    core = core_of(order)
    # NVIDIA's shuffles can't be inverted, so each sample costs a search of its bucket. Many share one of the epoch.
    if isinstance(core, BucketedOrder | RandpermOrder) and len(indices) > 8 * core.num_buckets:
        stop, wanted = min(order.epoch_start(epoch + 1), end), set(indices)
        likely = np.zeros(PIECE, bool)  # By an index's low bits. np.isin would sort every piece.
        likely[np.array(indices) % PIECE] = True
        for start in range(order.epoch_start(epoch), stop, PIECE):
            piece = order.take(range(start, min(start + PIECE, stop)))
            places = np.flatnonzero(likely[piece % PIECE])
            found = zip(piece[places].tolist(), (start + places).tolist(), strict=True)
            yield from ((index, position) for index, position in found if index in wanted)
        return
    for index in indices:
        if (position := order.position_of(index, epoch)) is not None and position < end:
            yield index, position
