"""fairseq's `batch_by_size`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from megasamplers import kernels
from megasamplers._values import MAX_SAMPLES, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.budget.order import checked_lengths, refuse_oversized

_PIECE = 4096  # Lengths asked for at once: few enough for their Python objects to stay in the processor's cache.


def batch_by_size(
    indices: Iterable[int],
    num_tokens_fn: Callable[[int], int] | None,
    num_tokens_vec: Iterable[int] | None = None,
    max_tokens: int | None = None,
    max_sentences: int | None = None,
    required_batch_size_multiple: int = 1,
) -> list[np.ndarray]:
    """Cuts `indices` into the batches that fairseq 0.12.2 makes. Its `fixed_shapes` is not offered.

    Args:
        indices: The samples, in the order in which they are cut.
        num_tokens_fn: Gives a sample's length. Unlike fairseq, this may call it in ascending order, which is faster.
        num_tokens_vec: The lengths, in the order of `indices`. If it is given, it replaces the function.
        max_tokens: The limit on a batch's size times its longest length.
        max_sentences: The limit on a batch's size. Either limit is off if it is None or below 1.
        required_batch_size_multiple: Larger batches are rounded down to a multiple. The short last batch is kept.

    Raises:
        SamplerConfigError: For a bad argument, or a sample that is longer than `max_tokens`.

    >>> [batch.tolist() for batch in batch_by_size(range(6), [2, 2, 3, 3, 5, 5].__getitem__, max_tokens=10)]
    [[0, 1, 2], [3, 4], [5]]
    """
    max_tokens, max_sentences = limit("max_tokens", max_tokens), limit("max_sentences", max_sentences)
    multiple = whole("required_batch_size_multiple", required_batch_size_multiple, 1)
    array = as_indices("indices", indices)
    if num_tokens_vec is None:
        lengths = ask_lengths("num_tokens_fn", num_tokens_fn, array)
    else:
        lengths = checked_lengths("num_tokens_vec", _sized(num_tokens_vec))
    if len(lengths) != len(array):
        raise SamplerConfigError(
            f"num_tokens_vec has {len(lengths)} entries, but indices has {len(array)}. Give one length for each "
            "index, in the same order: sizes[indices]."
        )
    ends = batch_ends(array, lengths, max_tokens, max_sentences, multiple)
    return [array[start:stop] for start, stop in pairwise([0, *ends.tolist()])]


def batch_ends(
    indices: np.ndarray, lengths: np.ndarray, max_tokens: int | None, max_sentences: int | None, multiple: int
) -> np.ndarray:
    refuse_oversized(lengths, max_tokens, "Raise max_tokens, or leave those samples out of the indices.", indices)
    return kernels.cut_batches(lengths, max_tokens, max_sentences, multiple)


def limit(name: str, value: Any) -> int | None:
    return None if value is None else max(whole(name, value, -MAX_SAMPLES, 2**63 - 1), 0) or None


def as_indices(name: str, indices: Any) -> np.ndarray:
    try:
        array = np.asarray(_sized(indices))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise SamplerConfigError(f"{name}={shown(indices)} must be a flat list or array of integers.")
    return array.astype(np.int64, copy=False)


def ask_lengths(name: str, function: Any, indices: np.ndarray) -> np.ndarray:
    """`function(index)` for each index."""
    if not len(indices):
        return np.empty(0, np.int64)
    if not callable(function):
        raise SamplerConfigError(f"{name}={shown(function)} must be a function from a sample's index to its length.")
    span = int(indices.max()) + 1
    if span > 2 * len(indices) or indices.min() < 0 or (indices[:-1] <= indices[1:]).all():
        return _call_each(name, function, indices)
    # Indices sorted by length jump all over the dataset's tables, and most of each call would be a cache miss.
    wanted, table = np.zeros(span, bool), np.empty(span, np.int64)
    wanted[indices] = True
    table[wanted] = _call_each(name, function, np.flatnonzero(wanted))
    return table.take(indices)


def _call_each(name: str, function: Callable[[int], Any], indices: np.ndarray) -> np.ndarray:
    lengths = np.empty(len(indices), np.int64)
    for start in range(0, len(indices), _PIECE):
        piece = indices[start : start + _PIECE].tolist()
        values = [function(index) for index in piece]
        try:
            struct.pack_into(f"{len(values)}q", lengths.data, 8 * start, *values)  # np.fromiter would cut 2.5 to 2.
        except (struct.error, TypeError):
            checked = [whole(f"{name}({index})", value) for index, value in zip(piece, values, strict=True)]
            lengths[start : start + _PIECE] = checked
    shortest = lengths.argmin()
    whole(f"{name}({indices[shortest]})", int(lengths[shortest]))
    return lengths


def _sized(values: Any) -> Any:
    """fairseq takes any iterable, and NumPy only some."""
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    return list(values) if isinstance(values, Iterable) and not hasattr(values, "__array__") else values
