"""One step's micro-batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megasamplers._values import whole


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
