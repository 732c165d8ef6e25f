"""Shares a round of batches among the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from megasamplers.datasets.padded import MARK, marked, without_loss
from megasamplers.loading.batches import (
    NoCommonRowsError,
    Samples,
    count_rows,
    join,
    slice_rows,
    unmarked,
)

SliceFn = Callable[..., Any]


class Share(NamedTuple):
    """What one rank gets. The first `real_rows` rows of the batch are data and any others are filler."""

    batch: Any
    real_rows: int


def whole_share(batch: Any) -> Share:
    return Share(unmarked(batch), count_rows(batch))


def deal(batches: list[Any], size: int, filler: list[Any] | None, slice_fn: SliceFn | None, recut: bool) -> list[Share]:
    """A batch for each rank. Given `filler` and `recut`, a round that is short at its end is cut into equal shares."""
    rows = [count_rows(batch) for batch in batches]
    short = sum(rows) < size * rows[0] and all(count == rows[0] for count in rows[:-1]) and rows[-1] <= rows[0]
    with suppress(NoCommonRowsError):  # Ragged batches go whole.
        if filler is not None and recut and short:
            return _fill(batches, size, filler, slice_fn)
        if slice_fn is not None and len(batches) == size:
            return _cut(join(batches), rows, sum(rows), slice_fn)
    spare = itertools.islice(itertools.cycle(filler or []), size - len(batches))
    return [*map(whole_share, batches), *(Share(unmarked(_as_filler(batch)), 0) for batch in spare)]


def split(batch: Any, size: int, filler: list[Any] | None, slice_fn: SliceFn | None) -> list[Share]:
    """A slice for each rank. Slices differ by a row at most, and are made equal if `filler` can be joined on."""
    rows = count_rows(batch)
    if rows % size and filler is not None:
        with suppress(NoCommonRowsError):
            return _fill([batch], size, filler, slice_fn)
    if rows < size:
        return _fill([batch], size, [batch], slice_fn)
    return _cut(batch, [rows // size + (rank < rows % size) for rank in range(size)], rows, slice_fn)


def _fill(batches: list[Any], size: int, filler: list[Any], slice_fn: SliceFn | None) -> list[Share]:
    real_rows = rows = sum(map(count_rows, batches))
    each, spare = -(-real_rows // size), itertools.cycle(filler)
    while rows < each * size:
        batches = [*batches, _as_filler(next(spare))]
        rows += count_rows(batches[-1])
    return _cut(join(batches), [each] * size, real_rows, slice_fn)


def _as_filler(batch: Any) -> Any:
    """The batch as a ResumableLoader would show padding."""
    if isinstance(batch, Samples):
        return Samples(map(without_loss, batch))
    batch = without_loss(batch)
    mark = batch.get(MARK) if isinstance(batch, Mapping) else None
    return marked(batch, [True] * len(mark)) if isinstance(mark, torch.Tensor) and mark.ndim == 1 else batch


def _cut(batch: Any, counts: list[int], real_rows: int, slice_fn: SliceFn | None) -> list[Share]:
    shares, start = [], 0
    for rank, count in enumerate(counts):
        rows = slice(start, start + count)
        if slice_fn is not None:
            part = slice_fn(unmarked(batch), rows, process_index=rank, num_processes=len(counts))
        else:
            part = slice_rows(batch, rows) if len(counts) > 1 else unmarked(batch)
        shares.append(Share(part, min(max(real_rows - start, 0), count)))
        start += count
    return shares
