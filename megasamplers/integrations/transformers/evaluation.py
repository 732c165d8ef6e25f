"""Evaluation that never sees the padding which keeps the ranks' batch counts equal.

Labels of -100 would hide padding from some losses only, not from a regression's. So each rank collates its real rows
alone, and what the Trainer gathers may have another number of rows on each.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import DataLoader

from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.accelerate import check_ranks
from megasamplers.integrations.transformers.loaders import place_of
from megasamplers.integrations.transformers.rows import for_the_model
from megasamplers.loading.loader import ResumableLoader
from megasamplers.sampling.sampler import cursor_of

_OPTIONS = ("collate_fn", "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "worker_init_fn")


class RealRows:
    """What `evaluation_loop` reads in place of a loader, and how it gathers the results."""

    remainder = -1  # Accelerate reads this and `end_of_dataloader` from its active loader. -1 has it drop nothing.

    def __init__(self, trainer: Any, loader: ResumableLoader) -> None:
        sampler = loader.batch_sampler
        if not cursor_of(sampler).from_zero:
            raise SamplerConfigError(
                f"The evaluation loader's {type(sampler).__name__} is for training: it would go on where it stopped, "
                "and leave out a last short batch.\nUse name=evaluation."
            )
        check_ranks(sampler, *place_of(trainer))
        self._trainer, self._loader, self.dataset = trainer, loader, loader.dataset
        self._batches = [[index for index in batch if index >= 0] for batch in sampler]
        self._rows, self.end_of_dataloader = 0, False

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._trainer.accelerator
        options = {name: getattr(self._loader, name) for name in _OPTIONS}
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

    def gather(self, data: Any) -> Any:
        """The real rows of all ranks, in the dataset's order. The Trainer repeats a loss once for each row."""
        if self._trainer.args.eval_use_gather_object or not _has_only_tensors(data):
            return gather_object(data[: self._rows])
        return recursively_apply(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._trainer.accelerator, torch.atleast_1d(tensor)
        if accelerator.num_processes == 1:
            return tensor[: self._rows]
        counts = accelerator.gather(torch.tensor([min(len(tensor), self._rows)], device=tensor.device)).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(tensor, dim=0)).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _without_token_labels(batch: Any) -> Any:
    """Subclasses of the Trainer count tokens for metrics of their own, which `gather` never sees."""
    labels = batch.get("labels") if isinstance(batch, MutableMapping) else None
    if isinstance(labels, torch.Tensor) and labels.ndim == 2 and labels.dtype == torch.int64:
        batch["labels"] = torch.full_like(labels, -100)
    return batch
