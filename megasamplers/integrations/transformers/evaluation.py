"""Evaluation that never sees the padding which keeps the ranks' batch counts equal.

Labels of -100 would hide padding from some losses only, not from a regression's. So each rank collates its real rows
alone, and what the Trainer gathers may have another number of rows on each.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import DataLoader

from megasamplers.datasets.padded import IGNORED
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.accelerate import check_ranks, has_only_tensors
from megasamplers.integrations.transformers.edges import check_edges
from megasamplers.integrations.transformers.loaders import place_of
from megasamplers.integrations.transformers.rows import TokenCollator, flat, for_the_model, reshaped
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import options_of
from megasamplers.sampling.sampler import control_of


class RealRows:
    """What `evaluation_loop` reads in place of a loader, and how it gathers the results."""

    remainder = -1  # Accelerate reads this and `end_of_dataloader` from its active loader. -1 has it drop nothing.

    def __init__(self, trainer: Any, loader: ResumableLoader) -> None:
        sampler = loader.batch_sampler
        if not control_of(sampler).from_zero:
            raise SamplerConfigError(
                f"The evaluation loader's {type(sampler).__name__} is for training: it would go on where it stopped, "
                "and leave out a last short batch.\nUse name=evaluation."
            )
        check_ranks(sampler, *place_of(trainer))
        self._trainer, self._loader, self.dataset = trainer, loader, loader.dataset
        self._batches = [[index for index in batch if index >= 0] for batch in sampler]
        self._rows, self.end_of_dataloader = 0, False
        self._step = trainer.prediction_step
        self._collate, self._flattens, self._begun = loader.collate_fn, False, False
        if isinstance(self._collate, TokenCollator) and self._collate.flattens:  # Metrics want the rows as they are.
            self._flattens = self._collate.has_documents and bool(self._collate.converts)
            self._collate = replace(self._collate, flattens=None)
        self._losses: list[tuple[torch.Tensor | None, int]] = []  # Each batch's, if it has a target, and its rows.

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._trainer.accelerator
        options = options_of(self._loader, "collate_fn", "generator", "persistent_workers")
        options["collate_fn"] = self._collate
        # A rank with nothing left still joins the others' collectives. A generator keeps torch off the global one.
        indices = [batch or [0] for batch in self._batches]
        loader = DataLoader(self.dataset, batch_sampler=indices, generator=torch.Generator(), **options)
        repeats_a_peer = accelerator.process_index % self._trainer.get_tp_size() > 0
        accelerator.gradient_state._add_dataloader(self)
        try:
            for number, (real, batch) in enumerate(zip(self._batches, loader, strict=True), 1):
                self._rows, self.end_of_dataloader = 0 if repeats_a_peer else len(real), number == len(self)
                yield for_the_model(batch) if real else _without_token_labels(for_the_model(batch))
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The Trainer's loss, logits and labels for a batch, in the batch's own rows."""
        batch = inputs
        inputs = flat(batch) if self._flattens else batch
        if not self._begun:
            self._begun = True
            check_edges(self._trainer, self.dataset, inputs)
        labels = _token_labels(batch)
        loss, *results = self._step(model, inputs, *args, **kwargs)
        if loss is not None:
            empty = labels is not None and bool((labels[:, 1:] == IGNORED).all() and loss.isnan().all())
            self._losses.append((None if empty else loss.mean(), self._rows))
            loss = torch.zeros_like(loss) if empty else loss
        if inputs is not batch:
            results = recursively_apply(reshaped, results, inputs["input_ids"].shape, batch["input_ids"].shape)
        return loss, *results

    def loss_over_targets(self) -> float | None:
        """If some batch had no target, the mean loss of the others: such a batch has no loss to average."""
        losses = gather_object([(loss if loss is None else float(loss), rows) for loss, rows in self._losses if rows])
        kept = [(loss, rows) for loss, rows in losses if loss is not None]
        if len(kept) == len(losses):
            return None
        return sum(loss * rows for loss, rows in kept) / max(sum(rows for _, rows in kept), 1)

    def gather(self, data: Any) -> Any:
        """The real rows of all ranks, in the dataset's order. The Trainer repeats a loss once for each row."""
        if self._trainer.args.eval_use_gather_object or not has_only_tensors(data):
            return gather_object(data[: self._rows])
        return recursively_apply(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._trainer.accelerator, torch.atleast_1d(tensor)
        if accelerator.num_processes == 1:
            return tensor[: self._rows]
        counts = accelerator.gather(torch.tensor([min(len(tensor), self._rows)], device=tensor.device)).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(tensor, dim=0)).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _token_labels(batch: Any) -> torch.Tensor | None:
    labels = batch.get("labels") if isinstance(batch, MutableMapping) else None
    return labels if isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.dtype == torch.int64 else None


def _without_token_labels(batch: Any) -> Any:
    """Subclasses of the Trainer count tokens for metrics of their own, which `gather` never sees."""
    if (labels := _token_labels(batch)) is not None:
        batch["labels"] = torch.full_like(labels, IGNORED)
    return batch
