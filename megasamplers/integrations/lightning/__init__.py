"""Exact resumes under Lightning's Trainer."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from megasamplers._values import flag, optional_whole
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.lightning import loop
from megasamplers.integrations.lightning.run import Run
from megasamplers.integrations.lightning.saved import Saved, read_older, read_own
from megasamplers.integrations.lightning.setup import check_ranks, derived_accumulation
from megasamplers.loading.loader import ResumableLoader
from megasamplers.ranks import mesh_finders
from megasamplers.sampling.sampler import cursor_of

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError(
        'megasamplers.integrations.lightning needs Lightning. Install the extra "lightning": pip install ".[lightning]"'
    ) from error

__all__ = ["SamplerCheckpoint"]

if TYPE_CHECKING:
    _Callback = Callback
else:
    try:
        # Lightning is also published as pytorch_lightning, whose Trainer accepts only subclasses of its own Callback.
        class _Callback(Callback, importlib.import_module("pytorch_lightning").Callback):
            pass
    except ImportError:
        _Callback = Callback


class SamplerCheckpoint(_Callback):
    """Makes a Trainer whose `train_dataloader()` is a ResumableLoader resume exactly, on any number of processes.

    Every checkpoint gets the sampler's state at the last optimizer step, and `consumed_samples` is logged. Settings
    with which the optimizer's steps would not be the sampler's are refused. `accumulate_grad_batches`, if it is left
    at 1, follows from the sampler, and the sampler's ranks from the strategy's device mesh.

    Args:
        strict: With False, a resume takes the position alone, as `load_state_dict` does.
        micro_batch_seed: Seeds each micro-batch with this and its position, so that dropout resumes too, on any number
            of processes with the same micro-batch size.

    Raises:
        SamplerConfigError: From `fit`, for such settings.
        StateMismatchError: From `fit`, if the checkpoint is of another order, seed or dataset.

    Example::

        Trainer(callbacks=[SamplerCheckpoint()], use_distributed_sampler=False).fit(model, ckpt_path="last")
    """

    def __init__(self, *, strict: bool = True, micro_batch_seed: int | None = None) -> None:
        self._strict = flag("strict", strict)
        self._seed = optional_whole("micro_batch_seed", micro_batch_seed, 0, 2**64)
        self._undo: list[Callable[[], None]] = []  # What has been changed in the Trainer and in this process.
        self._saved = Saved()
        self._run: Run | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}(strict={self._strict}, micro_batch_seed={self._seed})"

    @property
    def state_key(self) -> str:
        return "SamplerCheckpoint"  # For subclasses too, so that each can read the others' checkpoints.

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return (self._run.saved() if self._run else self._saved).state_dict()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint["callbacks"].get(self.state_key):
            checkpoint["consumed_samples"] = state["sampler"]["consumed_samples"]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # The sampler moves only when training starts. Until then Lightning sees the len() that the first run saw.
        self._end_run(trainer)
        state = checkpoint["callbacks"].get(self.state_key)
        own = read_own(state) if state else None
        loader_states = loop.take_over_checkpoint(checkpoint, own.place.epoch if own and own.place else None)
        self._saved = own or read_older(checkpoint, loader_states, trainer.ckpt_path)
        loop.watch_loaders(trainer, partial(self._meet_loader, trainer))

    # Before training

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (mesh := loop.mesh_of(trainer)) is not None:
            mesh_finders.append(finder := lambda: mesh)
            self._undo.append(partial(mesh_finders.remove, finder))
        if stage != "fit":
            return
        if not trainer.global_step:  # This may be another Trainer than last time.
            self._saved = Saved()
        if hasattr(trainer.strategy, "data_sampler"):  # NeMo 2 throws Lightning's DistributedSampler away again.
            loop.stop_splitting_by_rank(trainer)
        elif loop.splits_by_rank(trainer):
            raise SamplerConfigError(
                "use_distributed_sampler=True would split the data by rank a second time.\n"
                "Set Trainer(use_distributed_sampler=False)."
            )
        # The loader may be asked for before a checkpoint is read: by a scheduler's set-up, or by DeepSpeed's.
        loop.watch_loaders(trainer, partial(self._meet_loader, trainer))
        self._undo.append(loop.watch_deepspeed(trainer, partial(self._derive_accumulation, trainer)))

    def _meet_loader(self, trainer: Any, loader: Any) -> None:
        if not (trainer.training and isinstance(loader, ResumableLoader)):
            return
        self._derive_accumulation(trainer, loader)
        cursor = cursor_of(loader.batch_sampler)
        try:
            cursor.next_pass()
        except SamplerConfigError:  # At 0 it has no len() if the early sizes of its ramp-up are too small for today.
            if self._saved.has_position:
                self._saved.move(loader.batch_sampler, self._strict)
            elif trainer.strategy.restore_checkpoint_after_setup:  # If no checkpoint comes, training starts at 0.
                self._saved, loader.consumed_samples = Saved(count=0), cursor.plan.steps.stages[-1][0]

    def _derive_accumulation(self, trainer: Any, loader: Any) -> None:
        if (needed := derived_accumulation(trainer, loader)) > 1:
            trainer.accumulate_grad_batches = needed
            self._undo.append(partial(setattr, trainer, "accumulate_grad_batches", 1))

    # Training

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._end_run(trainer)
        self._derive_accumulation(trainer, trainer.train_dataloader)
        self._run = Run(trainer, self._saved, self._strict, self._seed)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.begin_epoch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.check_batch()
            count = torch.tensor(self._run.position, dtype=torch.float64)  # A float32 is exact only up to 2^24.
            pl_module.log("consumed_samples", count, on_step=True, on_epoch=False, batch_size=1)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.check_epoch_end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        self._end_run(trainer)
        while self._undo:
            self._undo.pop()()

    def _end_run(self, trainer: Any) -> None:
        loop.watch_loaders(trainer, None)
        if self._run:
            self._saved, self._run = self._run.close(), None

    # Evaluation

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_evaluation(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_evaluation(trainer, trainer.predict_dataloaders)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.paid("validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.val_dataloaders)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.test_dataloaders)

    def _check_evaluation(self, trainer: Any, loaders: Any) -> None:
        for sampler in _samplers_in(loaders):
            if trainer.state.fn == "fit" and any(sampler is own for own in _samplers_in(trainer.train_dataloader)):
                raise SamplerConfigError(
                    "Validation would move the training loader's sampler. Give it an EvaluationSampler of its own."
                )
            if sampler.data_parallel_size > 1:  # To evaluate everything on every rank is slow, but it is right.
                check_ranks(trainer, sampler)


def run_of(callback: SamplerCheckpoint) -> Run | None:
    """For NeMo's adapter, as is `saved_by`."""
    return callback._run  # noqa: SLF001


def saved_by(callback: SamplerCheckpoint) -> Saved:
    return callback._saved  # noqa: SLF001


def _samplers_in(loaders: Any) -> list[Any]:
    if isinstance(loaders, dict | list | tuple):
        parts = loaders.values() if isinstance(loaders, dict) else loaders
        return [sampler for part in parts for sampler in _samplers_in(part)]
    return [loaders.batch_sampler] if isinstance(loaders, ResumableLoader) else []


def _rewind(loaders: Any) -> None:
    """A training sampler goes on where it stopped, so that each validation would see other samples."""
    for sampler in _samplers_in(loaders):
        if not cursor_of(sampler, planned=False).from_zero:
            sampler.consumed_samples = 0
