"""Exact resumes under Lightning's Trainer."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from megasamplers._lightning_parts import (
    DEEPSPEED_HOOK,
    STATE_KEY,
    holds_sampler,
    loader_hooks,
    sampler_of,
    source_loader,
    wrap,
)
from megasamplers._values import flag, optional_whole
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.lightning import loop
from megasamplers.integrations.lightning.followed import FollowedRun
from megasamplers.integrations.lightning.loaders import resumable, rewind, samplers_in, training_loaders
from megasamplers.integrations.lightning.run import FitRun
from megasamplers.integrations.lightning.saved import Saved, read_older, read_own, step_sizes
from megasamplers.integrations.lightning.setup import check_ranks, derived_accumulation, only_loader
from megasamplers.integrations.lightning.steered import SteeredRun
from megasamplers.ranks import mesh_finders
from megasamplers.sampling.sampler import control_of

__all__ = ["SamplerCheckpoint"]


def _callback_class() -> Any:
    """Lightning is also published as pytorch_lightning. Each Trainer accepts only subclasses of its own Callback."""
    bases = []
    with contextlib.suppress(ImportError):
        bases.append(importlib.import_module("lightning.pytorch").Callback)
    if not (bases or "pytorch_lightning" in sys.modules):
        raise ImportError(
            'megasamplers.integrations.lightning needs Lightning. Install the extra "lightning": '
            'pip install ".[lightning]"'
        )
    with contextlib.suppress(ImportError):
        bases.append(importlib.import_module("pytorch_lightning").Callback)
    return type("_Callback", tuple(bases), {"__module__": __name__})


_Callback: Any = _callback_class()


class SamplerCheckpoint(_Callback):
    """Makes a Trainer's steps those of its sampler, and carries the options of a resume.

    A Trainer resumes our samplers exactly without it. With it, `accumulate_grad_batches`, if it is left at 1, follows
    from the sampler, also through a ramp-up and on other processes. Settings with which the optimizer's steps would not
    be the sampler's are refused, and so are `overfit_batches` and several training loaders. A run that had this
    callback keeps its steps, also if it is resumed without it.

    It logs `consumed_samples` in float64. What `lr_find` or a look at the first batch has read before `fit` is still
    trained on. A `ResumableLoader` for validation or testing that has a training sampler starts at 0 in each use.

    Args:
        strict: With False, a checkpoint that doesn't fit gives its position alone, as in `load_state_dict`.
        micro_batch_seed: Seeds each micro-batch with this and its position, so that dropout resumes too, on any number
            of processes with the same micro-batch size.

    Raises:
        SamplerConfigError: From `fit`, for such settings.
        StateMismatchError: From `fit`, if the checkpoint is of another order, seed or dataset.

    Example::

        Trainer(callbacks=[SamplerCheckpoint()]).fit(model, ckpt_path="last")
    """

    _asked_for = True

    def __init__(self, *, strict: bool = True, micro_batch_seed: int | None = None) -> None:
        self._strict = flag("strict", strict)
        self._seed = optional_whole("micro_batch_seed", micro_batch_seed, 0, 2**64)
        self._undo: list[Callable[[], None]] = []  # What has been changed in the Trainer and in this process.
        self._saved = Saved()
        self._run: FitRun | None = None
        self._derived = False  # Whether the Trainer's accumulation is ours.

    def __repr__(self) -> str:
        return f"{type(self).__name__}(strict={self._strict}, micro_batch_seed={self._seed})"

    @property
    def state_key(self) -> str:
        return STATE_KEY  # For subclasses too, so that each can read the others' checkpoints.

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return (self._run.saved() if self._run else self._saved).state_dict()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run or self._saved.place:
            checkpoint["consumed_samples"] = (self._run or self._saved).position

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop.check_shape(checkpoint)
        self._read(trainer, checkpoint)

    def _read(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        self._end_run()
        state, given = checkpoint["callbacks"].get(self.state_key), self._saved.given
        own = read_own(state) if state else None
        loader_states = loop.take_over_checkpoint(checkpoint, own.place.epoch if own and own.place else None)
        self._saved = own or read_older(checkpoint, loader_states, trainer.ckpt_path)
        self._saved.take_given(given, resumes=True)  # Some strategies read the checkpoint after the loader is built.

    # Before training

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if (mesh := loop.mesh_of(trainer)) is not None:
            mesh_finders.append(finder := lambda: mesh)
            self._undo.append(partial(mesh_finders.remove, finder))
        for owner, name in loader_hooks(trainer):
            self._undo.append(
                wrap(owner, name, partial(self._process, trainer) if owner is trainer.strategy else _splits)
            )
        if stage == "fit":
            self._saved = (
                replace(self._saved, given=0) if trainer.global_step else Saved()
            )  # It may be another Trainer.
        if hasattr(trainer.strategy, DEEPSPEED_HOOK):
            self._undo.append(wrap(trainer.strategy, DEEPSPEED_HOOK, partial(self._configure_deepspeed, trainer)))

    def _configure_deepspeed(self, trainer: Any, stock: Callable[[], None]) -> None:
        """It is about to copy the accumulation and the batch size."""
        if (
            sampler := sampler_of(loader := source_loader(trainer))
        ) is not None and trainer.strategy.config is not None:
            self._derive_accumulation(trainer, loader)
            loop.tell_deepspeed(trainer, control_of(sampler).plan.rows_in_batch)
        stock()

    def _process(self, trainer: Any, stock: Callable[[Any], Any], loader: Any) -> Any:
        """Each loader comes here just before Lightning first asks for its length."""
        sampler, training = sampler_of(loader), trainer.training and self in trainer.callbacks  # Not for a Tuner.
        loader = stock(self._resumable(trainer, loader) if training and sampler is not None else loader)
        if sampler is not None and sampler_of(loader) is None and training:
            raise SamplerConfigError(
                f"{type(trainer.strategy).__name__} has put a sampler of its own in place of the loader's.\nGive it "
                "data_sampler=MegatronDataSampler(...), from megasamplers.integrations.nemo."
            )
        if training and sampler_of(loader) is not None and not self._run:
            self._meet(trainer, loader)
        return loader

    def _resumable(self, trainer: Any, loader: Any) -> Any:
        return resumable(loader, even_if_it_differs=True)

    def _meet(self, trainer: Any, loader: Any) -> None:
        """Until training starts, the sampler stands where the run began, so that Lightning sees the same len()."""
        sampler, saved = sampler_of(loader), self._saved
        cursor = control_of(sampler)
        if cursor.plan.skips_steps and not (cursor.plan.steps_given or cursor.plan.layout.whole_steps):
            sampler.global_batch_size = cursor.plan.layout.round * trainer.accumulate_grad_batches
            given, cursor = cursor.given, control_of(sampler)
            cursor.given = given
        self._derive_accumulation(trainer, loader)
        if cursor.last_pass and cursor.given is not None and cursor.consumed_samples != cursor.last_pass.stop:
            cursor.move(cursor.given)  # A Tuner or a look at the first batch has read samples that nobody trained on.
        if cursor.given is not None or not saved.has_position:
            saved.take_given(
                cursor.step_start, bool(trainer.ckpt_path or trainer.global_step), step_sizes(trainer, cursor.plan)
            )
        if saved.has_position:
            cursor.move(saved.began)
        try:
            cursor.next_pass()
        except SamplerConfigError:  # At 0 it has no len() if the early sizes of its ramp-up are too small for today.
            if saved.has_position:
                saved.move(trainer, sampler, self._strict)
            elif trainer.strategy.restore_checkpoint_after_setup:  # If no checkpoint comes, training starts at 0.
                saved.count, sampler.consumed_samples = 0, cursor.plan.steps.stages[-1][0]
        cursor.given = None

    def _steers(self, trainer: Any, loader: Any) -> bool:
        """Whether to make the Trainer's steps the sampler's, or else to follow it. A resumed run keeps its way."""
        plan, saved = control_of(sampler_of(loader)).plan, self._saved
        if self._seed is not None or (saved.place and not saved.epoch):
            return True
        if not plan.steps_given and trainer.accumulate_grad_batches > 1:
            return False
        if not (saved.epoch and saved.epoch.position):
            return self._asked_for
        # On other processes, the same accumulation would make another global batch.
        changed = trainer.accumulate_grad_batches != plan.batches_in_step(saved.position) and plan.steps_given
        return saved.epoch.steps_agree and (self._asked_for or (changed and loop.accumulates(trainer)))

    def _derive_accumulation(self, trainer: Any, loader: Any) -> None:
        if (needed := derived_accumulation(trainer, loader)) > 1 and self._steers(trainer, loader):
            trainer.accumulate_grad_batches = needed
            self._undo.append(partial(setattr, trainer, "accumulate_grad_batches", 1))
            self._derived = True

    # Training

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._end_run()
        self._run = self._begin(trainer)

    def _begin(self, trainer: Any) -> FitRun | None:
        loader = only_loader(trainer)
        if (given := control_of(sampler_of(loader)).given) is not None:  # The model has moved it since we met it.
            self._saved.take_given(given, resumes=bool(trainer.global_step))
        self._derive_accumulation(trainer, loader)
        if self._derived or self._steers(trainer, loader):
            return SteeredRun(trainer, self._saved, self._strict, self._seed)
        return FollowedRun(trainer, loader, self._saved, self._strict)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.begin_epoch()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.check_batch()
            self._log(pl_module, self._run.position)

    def _log(self, pl_module: Any, count: int) -> None:
        exact = torch.tensor(count, dtype=torch.float64)  # A float32 is exact only up to 2^24.
        pl_module.log("consumed_samples", exact, on_step=True, on_epoch=False, batch_size=1)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            self._run.end_epoch()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(trainer)

    def _leave(self, trainer: Any) -> None:
        self._end_run()
        self._derived = False
        while self._undo:
            self._undo.pop()()

    def _end_run(self) -> None:
        if run := self._run:
            self._saved, self._run = run.close(), None
            control_of(run.sampler).given = None  # Where it stands now is our doing.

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
        rewind(trainer.val_dataloaders)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        rewind(trainer.test_dataloaders)

    def _check_evaluation(self, trainer: Any, loaders: Any) -> None:
        for sampler in samplers_in(loaders):
            if trainer.state.fn == "fit" and any(sampler is sampler_of(own) for own in training_loaders(trainer)):
                raise SamplerConfigError(
                    "Validation would move the training loader's sampler. Give it an EvaluationSampler of its own."
                )
            # To evaluate everything on every rank is slow, but it is right.
            if sampler.data_parallel_size > 1 and (self._asked_for or loop.splits_by_rank(trainer)):
                check_ranks(trainer, sampler)


def run_of(callback: SamplerCheckpoint) -> FitRun | None:
    """For NeMo's adapter, as is `saved_by`."""
    return callback._run  # noqa: SLF001


def saved_by(callback: SamplerCheckpoint) -> Saved:
    return callback._saved  # noqa: SLF001


def _splits(stock: Callable[[Any], bool], loader: Any) -> bool:
    """Whether Lightning is to add a DistributedSampler. Ours already give each rank its share."""
    return not holds_sampler(loader) and stock(loader)
