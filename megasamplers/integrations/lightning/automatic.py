"""The callback that a Trainer gets by itself when it meets one of our samplers."""

from __future__ import annotations

from typing import Any

from megasamplers._lightning_parts import holds_sampler, sampler_of, small_parts
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.lightning import SamplerCheckpoint, loop
from megasamplers.integrations.lightning.loaders import resumable, training_loaders
from megasamplers.integrations.lightning.run import FitRun
from megasamplers.integrations.lightning.saved import Saved
from megasamplers.integrations.lightning.setup import check_ranks, only_loader
from megasamplers.sampling.sampler import fits, has_own_loop


def add_to(trainer: Any, stage: str, checkpoint: dict[str, Any] | None) -> None:
    callback = AutomaticSamplerCheckpoint()
    trainer.callbacks = [callback, *trainer.callbacks]  # A new list, because Lightning may be going through the old.
    callback.setup(trainer, trainer.lightning_module, stage)
    if checkpoint is not None:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)


class AutomaticSamplerCheckpoint(SamplerCheckpoint):
    """Nobody asked for it, so it leaves a new run's settings alone, and refuses only a resume that can't be exact."""

    _asked_for = False
    _has_met = False  # Whether this call of `fit` has a training loader with our sampler.
    _checkpoint: dict[str, Any] | None = None  # Until it has.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._has_met, self._checkpoint = False, None
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._has_met or checkpoint["callbacks"].get(self.state_key):
            self._read(trainer, checkpoint)
        else:
            self._checkpoint = small_parts(checkpoint)

    def _meet(self, trainer: Any, loader: Any) -> None:
        checkpoint, self._has_met, self._checkpoint = self._checkpoint, True, None
        if checkpoint is not None:
            self._read(trainer, checkpoint)
        saved, sampler = self._saved, sampler_of(loader)
        may_be_new = saved.epoch and (
            not trainer.ckpt_path or (trainer.reload_dataloaders_every_n_epochs and not saved.epoch.loads)
        )
        if may_be_new and saved.sampler and not fits(sampler, saved.sampler):  # Another epoch or `fit` has other data.
            saved.go_on_with(sampler)
        super()._meet(trainer, loader)

    def _resumable(self, trainer: Any, loader: Any) -> Any:
        return resumable(loader, even_if_it_differs=has_own_loop(sampler_of(loader)) and bool(trainer.ckpt_path))

    def _log(self, pl_module: Any, count: int) -> None:
        """For checkpoints' names alone. The model may log under this name, which Lightning allows only once."""
        loop.set_metrics(pl_module.trainer, {"consumed_samples": count})

    def _begin(self, trainer: Any) -> FitRun | None:
        if not any(map(holds_sampler, training_loaders(trainer))):
            self._saved, self._checkpoint = Saved(), None
            return None
        try:
            sampler = sampler_of(only_loader(trainer))
            loop.FitLoop(trainer)
        except SamplerConfigError as error:
            if trainer.ckpt_path and trainer.global_step:
                raise StateMismatchError(
                    f"This run can't be resumed exactly. {error}\nOr load only the checkpoint's weights, and give each "
                    "sampler its consumed_samples."
                ) from None
            self._saved = Saved()
            return None
        # A model with process groups of its own may have other ranks than the Trainer, if it has told the Trainer so.
        if loop.splits_by_rank(trainer):
            check_ranks(trainer, sampler)
        return super()._begin(trainer)
