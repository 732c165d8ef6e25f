"""Splits the loss of a script's `forward_step` by source, and changes nothing that the script sees or returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from megasamplers.errors import SamplerConfigError


class SourceLosses:
    """Takes the place of `forward_step`.

    Each micro-batch whose loss this rank works out adds a table to `tables`. Its two rows are summed losses and the
    tokens that have one. It has a column for each source, and a last one with what the script reports for them all.
    """

    def __init__(self, forward_step: Callable[..., Any], sources: int) -> None:
        self._forward_step, self._sources = forward_step, sources
        self._tables: list[torch.Tensor] = []

    def total(self, latest: int = 0) -> torch.Tensor:
        """The sum of this rank's tables, or of only so many."""
        return sum(self._tables[-latest:], self._empty())

    def _empty(self) -> torch.Tensor:
        return torch.zeros(2, self._sources + 1, dtype=torch.float64, device="cuda")

    def __call__(self, iterator: Any, *others: Any, **keywords: Any) -> Any:
        from megatron.core import mpu

        if iterator is None or mpu.get_tensor_model_parallel_rank():  # Its peer has the same losses.
            return self._forward_step(iterator, *others, **keywords)
        watched = _Watched(iterator)
        output, loss_func = self._forward_step(watched, *others, **keywords)

        def noting(losses: Any, **options: Any) -> Any:
            result = loss_func(losses, **options)
            if not options and watched.rows:  # With options, Megatron asks for something other than the loss.
                self._tables.append(self._table(losses, result[-1], *watched.rows))
            return result

        return output, loss_func and noting

    @torch.no_grad()
    def _table(self, losses: Any, report: Any, sources: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        from megatron.core import mpu, utils

        parts, table = mpu.get_context_parallel_world_size(), self._empty()
        own = report.get("lm loss")
        if reports_sums := torch.is_tensor(own) and own.numel() == 2:
            table[:, -1] = own.flatten()
        if not torch.is_tensor(losses) or losses.numel() * parts != mask.numel():
            return table  # `check_split` will refuse it, on all ranks.
        mask, sources = (tensor.to(table.device, non_blocking=True) for tensor in (mask, sources))
        rows = {"sources": sources.view(len(mask), -1).expand_as(mask), "mask": mask}
        if parts > 1:  # A script that keeps documents apart has laid the rows end to end before it cut them.
            rows = {key: tensor.reshape(len(losses), -1) for key, tensor in rows.items()}
            rows = utils.get_batch_on_this_cp_rank(rows, is_hybrid_cp=False, cp_group=mpu.get_context_parallel_group())
        weights = rows["mask"].flatten().double()
        table.index_add_(1, rows["sources"].flatten(), torch.stack([losses.flatten() * weights, weights]))
        if not reports_sums:  # There is nothing to compare with.
            table[:, -1] = table.sum(1)
        return table


def check_split(table: torch.Tensor) -> None:
    """The script's loss function is opaque, so see on all ranks' sums whether it is the one that was split."""
    ours, theirs = table[:, :-1].sum(1), table[:, -1]
    if not ours[1] or (theirs.isfinite().all() and not torch.allclose(ours, theirs, rtol=1e-2)):
        raise SamplerConfigError(
            f"log_sources can't split this script's loss. It found a loss of {ours[0]:g} on {ours[1]:g} tokens, and "
            f"the script reports {theirs[0]:g} on {theirs[1]:g}.\nforward_step must read one micro-batch and return "
            "each token's loss, for its loss function to weigh by loss_mask. Otherwise give log_sources=false."
        )


class _Watched(Iterator[Any]):
    rows: tuple[torch.Tensor, torch.Tensor] | None = None

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self.rows = batch["dataset_id"], batch["loss_mask"]  # Now, because scripts replace a batch's entries.
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
