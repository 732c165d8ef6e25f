"""Counts, cuts and joins the rows of a batch, and shares a round of batches among ranks."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from megasamplers.datasets.padded import MARK, marked, without_loss
from megasamplers.errors import SamplerConfigError

SliceFn = Callable[..., Any]


class Share(NamedTuple):
    """What one rank gets. The first `real_rows` rows of the batch are data and any others are filler."""

    batch: Any
    real_rows: int


class _NoCommonRowsError(SamplerConfigError):
    """Batches can't be cut or joined along their rows."""


class _Samples(list[Any]):
    """A batch known to be a list of samples, which by its looks could be a list of fields."""


def recognised(batch: Any, collate_fn: Any) -> Any:
    """Marks a list of samples as one. Torch's own collation never makes one out of dicts or tuples."""
    if type(batch) is not list or collate_fn is default_collate:
        return batch
    records = all(isinstance(item, Mapping | tuple) for item in batch)
    return _Samples(batch) if records or collate_fn is list else batch


def _unmarked(batch: Any) -> Any:
    return list(batch) if isinstance(batch, _Samples) else batch


def whole_share(batch: Any) -> Share:
    return Share(_unmarked(batch), count_rows(batch))


def count_rows(batch: Any) -> int:
    """The length of the outermost array, or else of the outermost list. Anything else is one row."""
    arrays = (node for node in _walk(batch) if _is_array(node) or _is_samples(node))
    lists = (node for node in _walk(batch) if _is_plain_list(node) and not _is_record(node, batch))
    rows = 1
    for column in itertools.chain(arrays, lists):
        if rows := len(column):
            break
    return rows


def deal(batches: list[Any], size: int, filler: list[Any] | None, slice_fn: SliceFn | None, recut: bool) -> list[Share]:
    """A batch for each rank. Given `filler` and `recut`, a round that is short at its end is cut into equal shares."""
    rows = [count_rows(batch) for batch in batches]
    short = sum(rows) < size * rows[0] and all(count == rows[0] for count in rows[:-1]) and rows[-1] <= rows[0]
    with suppress(_NoCommonRowsError):  # Ragged batches go whole.
        if filler is not None and recut and short:
            return _fill(batches, size, filler, slice_fn)
        if slice_fn is not None and len(batches) == size:
            return _cut(_join(batches), rows, sum(rows), slice_fn)
    spare = itertools.islice(itertools.cycle(filler or []), size - len(batches))
    return [*map(whole_share, batches), *(Share(_unmarked(_as_filler(batch)), 0) for batch in spare)]


def split(batch: Any, size: int, filler: list[Any] | None, slice_fn: SliceFn | None) -> list[Share]:
    """A slice for each rank. Slices differ by a row at most, and are made equal if `filler` can be joined on."""
    rows = count_rows(batch)
    if rows % size and filler is not None:
        with suppress(_NoCommonRowsError):
            return _fill([batch], size, filler, slice_fn)
    if rows < size:
        return _fill([batch], size, [batch], slice_fn)
    return _cut(batch, [rows // size + (rank < rows % size) for rank in range(size)], rows, slice_fn)


def split_by_size(batch: Any, rows: int, size: int, collate_fn: Any) -> list[Any]:
    """Cuts a batch of `rows` samples into micro-batches. What lacks a row for each sample goes whole to all."""

    def has_rows(node: Any) -> bool:
        if not (_is_array(node) or type(node) in (list, tuple)) or len(node) != rows:
            return False
        if collate_fn is default_collate:  # It turns every list into a list of fields, unless it holds strings.
            return _is_array(node) or isinstance(node[0], str | bytes)
        # With as many fields as rows, (inputs, labels) looks like a list of samples, but each item has the rows.
        return _is_array(node) or collate_fn is list or node is not batch or not all(map(has_rows, node))

    return [_slice(batch, slice(start, start + size), has_rows) for start in range(0, rows, size)]


def _fill(batches: list[Any], size: int, filler: list[Any], slice_fn: SliceFn | None) -> list[Share]:
    real_rows = rows = sum(map(count_rows, batches))
    each, spare = -(-real_rows // size), itertools.cycle(filler)
    while rows < each * size:
        batches = [*batches, _as_filler(next(spare))]
        rows += count_rows(batches[-1])
    return _cut(_join(batches), [each] * size, real_rows, slice_fn)


def _as_filler(batch: Any) -> Any:
    """The batch as a ResumableLoader would show padding."""
    if isinstance(batch, _Samples):
        return _Samples(map(without_loss, batch))
    batch = without_loss(batch)
    mark = batch.get(MARK) if isinstance(batch, Mapping) else None
    return marked(batch, [True] * len(mark)) if isinstance(mark, torch.Tensor) and mark.ndim == 1 else batch


def _cut(batch: Any, counts: list[int], real_rows: int, slice_fn: SliceFn | None) -> list[Share]:
    shares, start = [], 0
    for rank, count in enumerate(counts):
        rows = slice(start, start + count)
        if slice_fn is not None:
            part = slice_fn(_unmarked(batch), rows, process_index=rank, num_processes=len(counts))
        else:
            part = _slice(batch, rows) if len(counts) > 1 else _unmarked(batch)
        shares.append(Share(part, min(max(real_rows - start, 0), count)))
        start += count
    return shares


def _slice(batch: Any, rows: slice, is_column: Any = None) -> Any:
    return _map_columns(lambda columns: columns[0][rows], [batch], is_column)


def _join(batches: list[Any]) -> Any:
    return _map_columns(_concatenate, batches) if len(batches) > 1 else batches[0]


def _concatenate(columns: list[Any]) -> Any:
    first = columns[0]
    if not _is_array(first):
        return type(first)(itertools.chain(*columns))
    if any((column.shape[1:], column.dtype) != (first.shape[1:], first.dtype) for column in columns):
        raise _NoCommonRowsError("The batches differ in shape or dtype.")
    return torch.cat(columns) if isinstance(first, torch.Tensor) else np.concatenate(columns)


def _map_columns(function: Callable[[list[Any]], Any], batches: list[Any], is_column: Any = None) -> Any:
    """One batch, made by calling `function` on the matching columns of all. A column has an entry for each row.

    A caller that knows the number of rows says what `is_column`. Any other array then belongs to no row, and is kept.
    """
    rows = [] if is_column else [count_rows(batch) for batch in batches]
    found = False

    def visit(nodes: list[Any], path: str) -> Any:
        nonlocal found
        first, children = nodes[0], [_children(node) for node in nodes]
        if any(type(node) is not type(first) for node in nodes):
            raise _NoCommonRowsError(f"{path} differs in type between batches.")
        if all(map(is_column, nodes) if is_column else map(_is_column, nodes, rows, batches)):
            found = True
            return function(nodes)
        if _is_array(first) and not is_column:
            raise _NoCommonRowsError(
                f"{path} has {len(first)} rows where the batch has {rows[0]}. Pass a slice_fn that can cut it."
            )
        if any(child.keys() != children[0].keys() for child in children):
            raise _NoCommonRowsError(f"{path} differs in structure between batches.")
        if children[0]:
            return _rebuild(first, {k: visit([child[k] for child in children], f"{path}[{k!r}]") for k in children[0]})
        if not all(node is first or _same_scalar(node, first) for node in nodes):
            raise _NoCommonRowsError(f"{path} differs between batches.")
        return first

    result = visit(batches, "batch")
    if not found:
        raise _NoCommonRowsError(
            f"The batch can't be split: the loader can't find rows in a {type(batches[0]).__name__}. Collate into "
            "tensors, dicts, dataclasses or lists with one row for each sample."
        )
    return result


def _same_scalar(one: Any, other: Any) -> bool:
    return (isinstance(one, str | bytes | int | float) or getattr(one, "ndim", None) == 0) and bool(one == other)


def _is_column(node: Any, rows: int, batch: Any) -> bool:
    if not (_is_array(node) or type(node) in (list, tuple, _Samples)) or len(node) != rows:
        return False
    if _is_array(node) or _is_samples(node):
        return True
    if _is_plain_list(node):
        return not _is_record(node, batch)
    # Torch collates tuples into lists of fields, and a list of two fields may well have two rows.
    return node is not batch and any(len(item) != rows for item in _walk(node) if _is_array(item))


def _is_array(node: Any) -> bool:
    return isinstance(node, torch.Tensor | np.ndarray) and node.ndim > 0


def _is_samples(node: Any) -> bool:
    """Like arrays that differ in length are samples too, since fields would have the same number of rows."""
    if isinstance(node, _Samples):
        return True
    if type(node) is not list or not all(map(_is_array, node)):
        return False
    return len({(item.ndim, item.dtype) for item in node}) == 1 and len({len(item) for item in node}) > 1


def _is_plain_list(node: Any) -> bool:
    return type(node) in (list, tuple) and not any(map(_is_array, _walk(node)))


def _is_record(node: Any, batch: Any) -> bool:
    """A whole batch such as (texts, labels), as against a list of rows."""
    fields = (list, tuple) if type(node) is tuple else (tuple,)  # Torch collates strings into tuples.
    return node is batch and len(node) > 0 and all(type(item) in fields for item in node)


def _walk(batch: Any) -> Iterator[Any]:
    """Every node but plain scalars, of which a list of tokens has too many. The outermost come first."""
    level = [batch]
    while level:
        yield from level
        level = [child for node in level for child in _children(node).values() if type(child) not in (int, float, str)]


def _children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {}


def _rebuild(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(children.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return children
    clone = copy.copy(node)
    for key, child in children.items():
        if isinstance(clone, MutableMapping):
            clone[key] = child
        else:
            object.__setattr__(clone, key, child)  # A dataclass may be frozen.
    return clone
