"""The steps and ranks that see a sample or a document. A search stops when it has found more than its `limit`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from megasamplers._values import whole
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder
from megasamplers.orders.base import as_skipping
from megasamplers.runs.rebuild import core_of
from megasamplers.runs.run import PIECE, Report, Run
from megasamplers.runs.sources import SourceStandIn

_MAX_EPOCHS = 2**16


def find_samples(run: Run, given: list[str], end: int, limit: int) -> list[Report]:
    """It goes epoch by epoch, because an order holds one permutation at a time."""
    total = sum(map(len, run.sources.values())) or run.plan.order.total_samples
    indices = [whole("INDEX", item, 0, total - 1) for item in given]
    order, end = _searched(run, end)
    epochs = _epochs_begun(order, indices, end)
    seen: dict[int, list[dict[str, int]]] = {index: [] for index in indices}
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
    sources, (order, end) = run.sources_named(name), _searched(run, end)
    store = sources[0].rows.store
    document = whole("--document", given, 0, store.documents - 1)

    def rows_in(source: SourceStandIn) -> Iterator[tuple[int, int, int]]:
        """From the first on: a position, the epoch that the row is made in, and the row."""
        first = source.first_index
        epochs = _epochs_begun(order, [first], end)[first] if len(source) else 0
        for epoch in range(epochs):
            _check_reach(epoch, epochs)
            found = _positions(order, [first + row for row in source.rows.find(document, epoch)], epoch, end)
            yield from sorted((position, epoch, index - first) for index, position in found)

    holders = [source for source in sources if document in range(*source.rows.document_range)]
    found = {one: source for source in holders for one in islice(rows_in(source), limit + 1)}
    seen = [
        seat | {"epoch": epoch, "position": position, "source_index": row, "start": start, "stop": stop}
        for (position, epoch, row), source in sorted(found.items())[: limit + 1]
        if (seat := run.seat_of(position))
        for number, start, stop in source.rows.spans(row, epoch)
        if number == document
    ]
    report = {
        "source": sources[0].saved.name,
        "document": document,
        "tokens": int(store.lengths(document, document + 1)[0]),
    }
    return report | {"in_part": bool(holders), "seen": seen}


def _searched(run: Run, end: int) -> tuple[Order, int]:
    """A held-out part has one pass, and starts it again each time."""
    is_held_out = run.sources and run.plan.epoch_end != "full"
    return (run.core, min(end, run.core.total_samples)) if is_held_out else (run.plan.order, end)


def _check_reach(epoch: int, epochs: int) -> None:
    if epoch >= _MAX_EPOCHS:
        raise SamplerConfigError(f"The run has {epochs} epochs, and the limit for a search is {_MAX_EPOCHS}.")


def _epochs_begun(order: Order, indices: list[int], end: int) -> dict[int, int]:
    """How many epochs of the order that each index belongs to, which in a mix is its source's, begin before `end`."""
    if end == 0 or not isinstance(core := core_of(order), BlendedOrder | CorpusOrder):
        return dict.fromkeys(indices, end and order.epoch_at(end - 1) + 1)
    drawn, epochs = core.drawn(as_skipping(order).reached(end)).tolist(), {}
    for index in indices:
        if isinstance(core, CorpusOrder):
            source = core.source_of(index)[0]
            epochs[index] = -(-drawn[source] // core.sources[source].rows)
        else:
            own = index - core.offsets[source := core.source_of(index)]
            epochs[index] = _epochs_begun(core.orders[source], [own], drawn[source])[own]
    return epochs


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
