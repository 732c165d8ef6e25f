"""The documents in rows of Megatron's own datasets. Their tables are built again, as Megatron builds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from megasamplers._values import shown
from megasamplers.config.megatron import Record
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.spare import stand_ins
from megasamplers.megatron_data.tables import KIND, MOCK, Blend, counts_in, digest
from megasamplers.orders import Order
from megasamplers.runs.sources import located
from megasamplers.runs.text import Decode

Sample = tuple[int, int]  # An index and its epoch.


def rows_of(record: Record, order: Order, samples: Iterable[Sample], decode: Decode) -> dict[Sample, dict[str, Any]]:
    from megasamplers.documents.indexed import IndexedDocuments  # It imports torch.

    data = record.state.get("data")
    blend = Blend.from_json(data) if isinstance(data, dict) and data.get("kind") == KIND else None
    if blend is None or blend.sources[0].path == MOCK:
        raise SamplerConfigError(
            "The text is known only for a corpus, or for a GPTDataset over files that can be read from here.\n"
            "Run this in the job's working directory, or leave --tokenizer out."
        )
    spare, wanted = stand_ins(order, record.spare_rows), defaultdict(list)
    indices = {(index, epoch): spare.get(index, index) if epoch == 1 else index for index, epoch in samples}
    draws, given, reached = blend.draws(max(indices.values()) + 1), np.zeros(len(blend.sources), np.int64), 0
    for sample, index in sorted(indices.items(), key=lambda item: item[1]):
        given, reached = given + counts_in(draws[reached:index], len(given)), index
        wanted[int(draws[index])].append((sample, int(given[draws[index]])))

    found = {}
    for place, rows in wanted.items():
        source = blend.sources[place]
        file = IndexedDocuments(located(str(source.path), record.folder))
        if digest(file) != source.data:
            raise SamplerConfigError(f"{shown(file.prefix)} holds other data than it did in the run.")
        for (sample, row), spans in zip(rows, source.spans(file.lengths, [row for _, row in rows]), strict=True):
            pieces = [{"document": n, "start": a, "stop": b, "text": decode(file[n][a:b])} for n, a, b in spans]
            found[sample] = {"source": source.path, "source_index": row, "epoch": sample[1], "documents": pieces}
    return found
