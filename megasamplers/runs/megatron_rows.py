"""Which rows of its files Megatron's own dataset gave: in a run without a corpus, or before a takeover."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers.config.megatron import Record
from megasamplers.corpus.account.lanes import MEGATRON
from megasamplers.corpus.account.records import Recipe, Stream
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.cache import Cache
from megasamplers.megatron_data.spare import stand_ins
from megasamplers.megatron_data.tables import KIND, MOCK, Blend, counts_in
from megasamplers.orders import Order
from megasamplers.runs.sources import located, megatron_rows
from megasamplers.runs.text import Decode

Sample = tuple[int, int]  # An index and its epoch.


class BeforeTakeover:
    """The rows before a corpus's `first_position`. They get the indices that the corpus gives to its own past."""

    def __init__(self, order: CorpusOrder) -> None:
        self._order, self._indices, self._blend = order, order.indices, order.indices.blend
        self.position, self._taken = order.first_position, [rows for _, rows in order.account.edits[0].taken]

    @cached_property
    def _draws(self) -> np.ndarray:
        return self._blend.draws(self.position)

    def given(self, start: int, stop: int) -> np.ndarray:
        """By each shard, between two positions."""
        return counts_in(self._draws[start:stop], len(self._order.account.shards))

    def index_of(self, shard: int, row: int) -> int:
        return self._indices.first_special + row * len(self._order.account.shards) + shard

    def indices_at(self, positions: Iterable[int]) -> dict[int, int]:
        return {position: self.index_of(*row) for position, row in _rows_at(self._draws, positions).items()}

    def stream_of(self, shard: int) -> Stream | None:
        sources = self._blend.sources
        return Stream(shard, MEGATRON, sources[shard].seq_length, sources[shard]) if shard < len(sources) else None

    def recipe_of(self, index: int) -> Recipe | None:
        """None unless Megatron gave it."""
        shard, row = self._indices.shard_of(index)
        if index < self._indices.first_special or not (stream := self.stream_of(shard)) or row >= self._taken[shard]:
            return None
        return Recipe(stream, [(row * stream.length, (row + 1) * stream.length)])

    def positions_of(self, indices: Iterable[int]) -> dict[int, int]:
        """For those that Megatron gave."""
        rows = {index: self._indices.shard_of(index) for index in indices if self.recipe_of(index)}
        positions = {shard: np.flatnonzero(self._draws == shard) for shard in {shard for shard, _ in rows.values()}}
        return {index: int(positions[shard][row]) for index, (shard, row) in rows.items()}


def _rows_at(draws: np.ndarray, indices: Iterable[int]) -> dict[int, tuple[int, int]]:
    """For each index of a blend, its source and its row there."""
    given, reached, found = np.zeros(int(draws.max()) + 1, np.int64), 0, {}
    for index in sorted(indices):
        given, reached = given + counts_in(draws[reached:index], len(given)), index
        found[index] = int(draws[index]), int(given[draws[index]])
    return found


def rows_of(
    record: Record, order: Order, cache: Cache, samples: Iterable[Sample], decode: Decode
) -> dict[Sample, dict[str, Any]]:
    from megasamplers.documents.indexed import IndexedDocuments  # It imports torch.

    data = record.state.get("data")
    blend = Blend.from_json(data) if isinstance(data, dict) and data.get("kind") == KIND else None
    if blend is None or blend.sources[0].path == MOCK:
        raise SamplerConfigError(
            "The text is known only for a corpus, or for a GPTDataset over files that can be read from here.\n"
            "Run this in the job's working directory, or leave --tokenizer out."
        )
    spare = stand_ins(order, record.spare_rows)
    indices = {(index, epoch): spare.get(index, index) if epoch == 1 else index for index, epoch in samples}
    rows, found = _rows_at(blend.draws(max(indices.values()) + 1), indices.values()), {}
    for place in sorted({place for place, _ in rows.values()}):  # One file's tables at a time.
        source = blend.sources[place]
        file = IndexedDocuments(located(str(source.path), record.folder))
        dataset, length = megatron_rows(file.store.file, source, cache), source.seq_length
        for sample, row in ((sample, rows[n][1]) for sample, n in indices.items() if rows[n][0] == place):
            (spans,) = dataset.stretches([(row * length, (row + 1) * length - (not source.extra_token))], 0)
            pieces = [{"document": n, "start": a, "stop": b, "text": decode(file[n][a:b])} for n, a, b, _ in spans]
            found[sample] = {"source": source.path, "source_index": row, "epoch": sample[1], "documents": pieces}
    return found
