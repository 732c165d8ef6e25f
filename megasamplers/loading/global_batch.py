"""One step's micro-batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megasamplers._values import shown, whole
from megasamplers.datasets.padded import IGNORED
from megasamplers.errors import SamplerConfigError
from megasamplers.ranks import data_parallel_group, wire_of


@dataclass(frozen=True, eq=False)
class GlobalBatch:
    """What this rank trains on in one step, as `global_batches()` yields it. `iter` and `next` give the micro-batches.

    Attributes:
        micro_batches: This rank's, in order.
        step: Its number in the whole run, from 1.
        consumed_samples: The count over all ranks, with this step included.
        is_padding: For each row of each micro-batch, whether it is padding.
        data_parallel_size: The ranks that share the step.
    """

    micro_batches: list[Any]
    step: int
    consumed_samples: int
    is_padding: list[list[bool]]
    data_parallel_size: int = 1

    @property
    def num_microbatches(self) -> int:
        """How many there are on this rank: the gradient accumulation of this step."""
        return len(self.micro_batches)

    def __len__(self) -> int:
        return len(self.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.micro_batches)

    def __next__(self) -> Any:
        """Megatron's schedules call `next` on what they are given, so this object itself will do."""
        return next(vars(self).setdefault("_cursor", iter(self)))

    def loss_tokens(self, group: Any = None) -> int:
        """The tokens with a loss in this whole step, on all ranks. Divide each summed loss by it.

        They are counted by `loss_mask`, or else by `labels[..., 1:] != -100`. It is a collective: call it on all ranks.
        A step with no such token gives 1, so that its loss is 0 and not NaN.

        Args:
            group: The data-parallel process group or DeviceMesh, if the sampler was given one.

        Raises:
            SamplerConfigError: If the batches have neither key, or the group's size is not the sampler's.
        """
        count = sum(map(_loss_tokens, self.micro_batches))
        if self.data_parallel_size == 1:
            return max(count, 1)
        group = data_parallel_group(group)
        if (size := 1 if group is None else group.size()) != self.data_parallel_size:
            raise SamplerConfigError(
                f"The step is shared by {self.data_parallel_size} ranks, but loss_tokens would add up {size}. Pass the "
                "data-parallel process group as group=."
            )
        total = torch.tensor(count, device=wire_of(group))
        dist.all_reduce(total, group=group)
        return max(int(total), 1)

    def iterators(self, model_chunks: int) -> list[Iterator[Any]]:
        """One iterator for each model chunk, as Megatron's interleaved pipeline wants them."""
        return [iter(self) for _ in range(whole("model_chunks", model_chunks, 1, 2**16))]

    def __repr__(self) -> str:
        return f"GlobalBatch(step={self.step}, {len(self)} micro-batches, consumed_samples={self.consumed_samples})"


def _loss_tokens(batch: Any) -> int:
    fields = (
        batch if isinstance(batch, Mapping) else {key: getattr(batch, key, None) for key in ("loss_mask", "labels")}
    )
    if fields.get("loss_mask") is not None:
        return int(torch.as_tensor(fields["loss_mask"]).count_nonzero())
    if fields.get("labels") is not None:
        return int((torch.as_tensor(fields["labels"])[..., 1:] != IGNORED).sum())
    raise SamplerConfigError(f"loss_tokens needs batches with a loss_mask or labels, but one is {shown(batch)}.")
