"""One step's micro-batches."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from megasamplers._values import shown, whole
from megasamplers.errors import SamplerConfigError


@dataclass(frozen=True, eq=False)
class GlobalBatch:
    """What this rank trains on in one step. Iterating it gives the micro-batches."""

    micro_batches: list[Any]
    step: int  # From 1.
    consumed_samples: int  # With this step included.
    is_padding: list[list[bool]]  # For each row of each micro-batch.

    @property
    def num_microbatches(self) -> int:
        return len(self.micro_batches)

    def __len__(self) -> int:
        return len(self.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.micro_batches)

    def __next__(self) -> Any:
        """Megatron's schedules call `next` on what they are given, so this object itself will do."""
        return next(vars(self).setdefault("_cursor", iter(self)))

    def iterators(self, model_chunks: int) -> list[Iterator[Any]]:
        """One iterator for each model chunk, as Megatron's interleaved pipeline wants them."""
        return [iter(self) for _ in range(whole("model_chunks", model_chunks, 1, 2**16))]


def split(batch: Any, rows: int, micro_batch_size: int, collate_fn: Any) -> list[Any]:
    """Cuts a rank's collated share of a step into micro-batches. What lacks a row for each sample goes to all."""
    if rows <= micro_batch_size:
        return [batch]
    was_cut = False

    def has_rows(node: Any) -> bool:
        if isinstance(node, torch.Tensor | np.ndarray):
            return node.shape[:1] == (rows,)
        if not isinstance(node, list | tuple) or len(node) != rows or hasattr(node, "_fields"):
            return False
        if collate_fn is default_collate:  # It turns every list into a list of fields, unless it holds strings.
            return isinstance(node[0], str | bytes)
        # With as many fields as rows, (inputs, labels) looks like a list of samples, but each item has the rows.
        return collate_fn is list or node is not batch or not all(map(has_rows, node))

    def cut(node: Any, part: slice) -> Any:
        nonlocal was_cut
        if has_rows(node):
            was_cut = True
            return node[part]
        if isinstance(node, Mapping):
            result = copy.copy(node) if isinstance(node, MutableMapping) else {}
            result.update({key: cut(value, part) for key, value in node.items()})
            return result
        if isinstance(node, list | tuple):
            items = [cut(item, part) for item in node]
            return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
        return node

    parts = [cut(batch, slice(start, start + micro_batch_size)) for start in range(0, rows, micro_batch_size)]
    if not was_cut:
        raise SamplerConfigError(
            f"Nothing in the collated batch {shown(batch)} has one row for each of its {rows} samples, so it can't be "
            "split into micro-batches.\nReturn tensors, dicts or lists from collate_fn, or use a micro-batch sampler."
        )
    return parts
