"""The part of `locate` that follows a row or a document through the epochs of its source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from megasamplers._values import whole
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.rebuild import layers
from megasamplers.runs.run import Run
from megasamplers.runs.sources import Sources

MAX_EPOCHS = 2**16


class CorpusSearch:
    """Finds up to `limit` + 1 sightings before position `end`."""

    def __init__(self, run: Run, sources: Sources, end: int, limit: int) -> None:
        self._run, self._sources, self._limit = run, sources, limit
        self._cut, self._core = layers(run.plan.order)
        # A held-out part has one pass, and starts it again each time.
        self._end = end if run.plan.epoch_end == "full" else min(end, run.plan.order.total_samples)

    def row(self, index: int) -> dict[str, Any]:
        place, row = self._sources.source_of(index)
        found = islice(self._positions(place, lambda _: [row]), self._limit + 1)
        seen = [
            seat | {"epoch": epoch, "position": position}
            for position, epoch, _ in found
            if (seat := self._run.seat_of(position))
        ]
        return {"index": index, **self._sources.origin(index), "seen": seen}

    def document(self, source: str | None, given: str) -> dict[str, Any]:
        places = self._sources.named(source)
        datasets = {place: self._sources.rows(place) for place in places}
        name, store = self._sources.known[places[0]].name, datasets[places[0]].store
        document = whole("--document", given, 0, store.documents - 1)
        found = [
            (position, epoch, row, place)
            for place, rows in datasets.items()
            if document in range(*rows.document_range)
            for position, epoch, row in islice(self._positions(place, partial(rows.find, document)), self._limit + 1)
        ]
        seen = [
            seat | {"epoch": epoch, "position": position, "source_index": row, "start": start, "stop": stop}
            for position, epoch, row, place in sorted(found)[: self._limit + 1]
            if (seat := self._run.seat_of(position))
            for number, start, stop in datasets[place].spans(row, epoch)
            if number == document
        ]
        in_part = any(document in range(*rows.document_range) for rows in datasets.values())
        tokens = int(store.lengths(document, document + 1)[0])
        return {"source": name, "document": document, "tokens": tokens, "in_part": in_part, "seen": seen}

    def _positions(self, place: int, rows_in: Callable[[int], Iterable[int]]) -> Iterator[tuple[int, int, int]]:
        """From the first on: a position, the epoch that the row is made in, and the row."""
        cut, core, size = self._cut, self._core, self._sources.known[place].rows
        turns = int(core.drawn(cut.reached(self._end))[place]) if isinstance(core, CorpusOrder) else size
        for epoch in range(-(-turns // max(size, 1))):
            if epoch >= MAX_EPOCHS:
                raise SamplerConfigError(f"The source has {turns // size} epochs, and the limit is {MAX_EPOCHS}.")
            found = []
            for row in rows_in(epoch):
                if (uncut := core.position_of(self._sources.first_index[place] + row, epoch)) is None:
                    continue
                if (position := cut.after_cuts(uncut)) < self._end and cut.uncut(position) == uncut:
                    found.append((position, epoch, row))
            yield from sorted(found)
