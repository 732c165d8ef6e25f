"""The dataset that can read a recipe: a shard's rows as they were cut when the recipe's epoch began."""

from __future__ import annotations

import copy
from typing import Any

from megasamplers.corpus.account.lanes import MEGATRON, SHUFFLED
from megasamplers.corpus.account.records import Stream
from megasamplers.documents.indexed import IndexedStore
from megasamplers.errors import SamplerConfigError
from megasamplers.rows.chunked import ChunkedDataset
from megasamplers.rows.contiguous import ContiguousRows
from megasamplers.rows.equal import OPTIONS, EqualRows
from megasamplers.rows.megatron import MegatronRows


def rows_of(stream: Stream, today: Any) -> EqualRows:
    """With the file and the options of `today`, which is the shard's dataset as it is listed now."""
    if type(today) not in (ChunkedDataset, ContiguousRows):
        raise SamplerConfigError(
            f"The run is in an epoch whose rows a {type(today).__name__} can't give. List the shard as it was."
        )
    if stream.lane != MEGATRON and (stream.lane == SHUFFLED) == isinstance(today, ChunkedDataset):
        rows = copy.copy(today)
        rows.seq_length = stream.length
        return rows
    if isinstance(today, ChunkedDataset) and not isinstance(today.store, IndexedStore):
        raise SamplerConfigError("The run is in an epoch whose rows are cut from a file. List that file as it was.")
    file = today.file if isinstance(today, ContiguousRows) else today.store.file
    options = {name: getattr(today, name) for name in OPTIONS}
    if stream.megatron:
        return MegatronRows(file, stream.megatron, stream.tables, **options)
    if stream.lane == SHUFFLED:
        return ChunkedDataset(file, stream.length, document_range=today.document_range, **options)
    return ContiguousRows(file, stream.length, span=today.span, **options)
