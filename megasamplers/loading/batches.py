"""Counts, cuts and joins the rows of a batch."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from megasamplers.errors import SamplerConfigError


class NoCommonRowsError(SamplerConfigError):
    """Batches can't be cut or joined along their rows."""


class Samples(list[Any]):
    """A batch known to be a list of samples, which by its looks could be a list of fields."""


def recognised(batch: Any, collate_fn: Any) -> Any:
    """Marks a list of samples as one. Torch's own collation never makes one out of dicts or tuples."""
    if type(batch) is not list or collate_fn is default_collate:
        return batch
    records = all(isinstance(item, Mapping | tuple) for item in batch)
    return Samples(batch) if records or collate_fn is list else batch


def unmarked(batch: Any) -> Any:
    return list(batch) if isinstance(batch, Samples) else batch


def count_rows(batch: Any) -> int:
    """The length of the outermost array, or else of the outermost list. Anything else is one row."""
    arrays = (node for node in _walk(batch) if _is_array(node) or _is_samples(node))
    lists = (node for node in _walk(batch) if _is_plain_list(node) and not _is_record(node, batch))
    rows = 1
    for column in itertools.chain(arrays, lists):
        if rows := len(column):
            break
    return rows


def split_by_size(batch: Any, rows: int, size: int, collate_fn: Any) -> list[Any]:
    """Cuts a batch of `rows` samples into micro-batches. What lacks a row for each sample goes whole to all."""

    def has_rows(node: Any) -> bool:
        if not (_is_array(node) or type(node) in (list, tuple)) or len(node) != rows:
            return False
        if collate_fn is default_collate:  # It turns every list into a list of fields, unless it holds strings.
            return _is_array(node) or isinstance(node[0], str | bytes)
        # With as many fields as rows, (inputs, labels) looks like a list of samples, but each item has the rows.
        return _is_array(node) or collate_fn is list or node is not batch or not all(map(has_rows, node))

    return [slice_rows(batch, slice(start, start + size), has_rows) for start in range(0, rows, size)]


def slice_rows(batch: Any, rows: slice, is_column: Any = None) -> Any:
    return _map_columns(lambda columns: columns[0][rows], [batch], is_column)


def join(batches: list[Any]) -> Any:
    return _map_columns(_concatenate, batches) if len(batches) > 1 else batches[0]


def _concatenate(columns: list[Any]) -> Any:
    first = columns[0]
    if not _is_array(first):
        return type(first)(itertools.chain(*columns))
    if any((column.shape[1:], column.dtype) != (first.shape[1:], first.dtype) for column in columns):
        raise NoCommonRowsError("The batches differ in shape or dtype.")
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
            raise NoCommonRowsError(f"{path} differs in type between batches.")
        if all(map(is_column, nodes) if is_column else map(_is_column, nodes, rows, batches)):
            found = True
            return function(nodes)
        if _is_array(first) and not is_column:
            raise NoCommonRowsError(
                f"{path} has {len(first)} rows where the batch has {rows[0]}. Pass a slice_fn that can cut it."
            )
        if any(child.keys() != children[0].keys() for child in children):
            raise NoCommonRowsError(f"{path} differs in structure between batches.")
        if children[0]:
            return _rebuild(first, {k: visit([child[k] for child in children], f"{path}[{k!r}]") for k in children[0]})
        if not all(node is first or _same_scalar(node, first) for node in nodes):
            raise NoCommonRowsError(f"{path} differs between batches.")
        return first

    result = visit(batches, "batch")
    if not found:
        raise NoCommonRowsError(
            f"The batch can't be split: the loader can't find rows in a {type(batches[0]).__name__}. Collate into "
            "tensors, dicts, dataclasses or lists with one row for each sample."
        )
    return result


def _same_scalar(one: Any, other: Any) -> bool:
    return (isinstance(one, str | bytes | int | float) or getattr(one, "ndim", None) == 0) and bool(one == other)


def _is_column(node: Any, rows: int, batch: Any) -> bool:
    if not (_is_array(node) or type(node) in (list, tuple, Samples)) or len(node) != rows:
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
    if isinstance(node, Samples):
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
