"""Exact resumes under Hugging Face's Trainer and its subclasses."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megasamplers._values import flag, optional_whole, replaced
from megasamplers.config.settings import sampler_node
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.loader import ResumableLoader

try:
    from accelerate.utils import send_to_device
    from transformers import Trainer
except ImportError as error:
    raise ImportError(
        'This integration needs transformers. Install the extra "transformers": pip install ".[transformers]"'
    ) from error

from megasamplers.integrations.transformers import loaders
from megasamplers.integrations.transformers.evaluation import RealRows
from megasamplers.integrations.transformers.run import UNKNOWN_LOOP, TrainRun, saved_order

__all__ = ["SamplerTrainerMixin"]

_Trainer: Any = Trainer if TYPE_CHECKING else object


class SamplerTrainerMixin(_Trainer):
    """Makes a `Trainer` resume exactly, in any epoch and on any number of processes. List it first among the bases.

    The batch sizes, the workers and the seed come from `TrainingArguments`, unless `sampler` has its own. Each
    checkpoint gets the sampler's state, and evaluation counts each sample once.

    Args:
        sampler: A config as for `build_dataloader`, or a sampler's name. The default is `shuffled`, `corpus` for a
            `Corpus`, or `sequential` under that `train_sampling_strategy`. The other arguments are the Trainer's.
        micro_batch_seed: Seeds each micro-batch with this and its position, so that dropout is the same on any number
            of processes with the same micro-batch size.
        strict_resume: With False, state that doesn't fit is no error: a resume logs what will repeat, and takes its
            position.

    Raises:
        SamplerConfigError: From `train` or `evaluate`, if the model lets the documents of a row affect each other.
        StateMismatchError: From `train`, if the checkpoint is of another order or dataset, or has no sampler state.

    Example::

        class ResumableTrainer(SamplerTrainerMixin, Trainer): ...

        ResumableTrainer(model, args, train_dataset=dataset, sampler={"name": "shuffled"}).train()
    """

    _sampler_run: TrainRun | None = None
    _saved_order: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(SamplerTrainerMixin)]:
            raise SamplerConfigError(
                f"Trainer hides the mixin's methods. Write {cls.__name__}(SamplerTrainerMixin, ...)."
            )

    def __init__(
        self,
        *args: Any,
        sampler: Any = None,
        micro_batch_seed: int | None = None,
        strict_resume: bool = True,
        **kwargs: Any,
    ) -> None:
        self._sampler_settings = sampler_node(sampler)
        self._micro_batch_seed = optional_whole("micro_batch_seed", micro_batch_seed, 0, 2**64)
        self._strict_resume = flag("strict_resume", strict_resume)
        super().__init__(*args, **kwargs)
        given = args[2] if len(args) > 2 else kwargs.get("data_collator")
        self._default_collator = self.data_collator if given is None else None

    def get_train_dataloader(self) -> ResumableLoader:
        """A new loader for training. An override may return any other `ResumableLoader`."""
        inherited = super().get_train_dataloader
        if inherited.__func__ is not Trainer.get_train_dataloader:
            return inherited()
        # The Trainer's own refuses to go without train_dataset, which a corpus in the config doesn't need.
        return loaders.training_loader(self, self.train_dataset, self._train_batch_size, self._get_train_sampler)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The Trainer builds all of its loaders here. It keeps evaluation on a stream or a subclass's sampler."""
        if is_training:
            return loaders.training_loader(self, dataset, batch_size, sampler_fn)
        chooses_rows = loaders.is_own(sampler_fn, Trainer._get_eval_sampler)
        if chooses_rows or not loaders.can_be_indexed(dataset) or len(dataset) == 0:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, False, *args, **kwargs)
        return loaders.loader_for(self, dataset, description, {"name": "evaluation", "micro_batch_size": batch_size})

    # Training

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, **kwargs: Any
    ) -> Any:
        build = self.get_train_dataloader
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as asked:

            def start() -> TrainRun:  # Only now has the Trainer settled on a batch size.
                asked.close()
                self._sampler_run = run = TrainRun(self, build(), self._micro_batch_seed)
                run.begin_at(resume_from_checkpoint, self._strict_resume)
                self.callback_handler.callbacks.insert(0, run)
                undo.callback(self.callback_handler.remove_callback, run)
                return run

            undo.enter_context(replaced(self, _sampler_run=None, _saved_order=saved_order(resume_from_checkpoint)))
            # The loader goes to its place by itself, and the TrainRun sets the accumulation for each step.
            accumulation = self.args.gradient_accumulation_steps
            undo.enter_context(replaced(self.args, ignore_data_skip=True, gradient_accumulation_steps=accumulation))
            asked.enter_context(replaced(self, get_train_dataloader=start))
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The Trainer's totals, counted by the sampler. The Trainer takes every epoch to be as long as the first."""
        values = super().set_initial_training_values(*args, **kwargs)
        if len(values) != 7:
            raise SamplerConfigError(UNKNOWN_LOOP)
        if (run := self._sampler_run) is None:
            return values
        # Releases differ in the two that are passed on. No epoch has more steps than the run.
        return run.epochs_to_loop, run.max_steps, values[2], run.samples, *values[4:6], run.max_steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """The micro-batches of the sampler's next step, however many those are."""
        if self._sampler_run is not None:
            batches = send_to_device(self._sampler_run.next_step(), device, non_blocking=self.accelerator.non_blocking)
            epoch_iterator, num_batches = iter(batches), len(batches)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        # First, so that the state is there once the checkpoint is complete, and before it is uploaded.
        if self._sampler_run is not None and self.args.should_save:
            self._sampler_run.save(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        # On several CPU processes, older releases load onto "cpu:0", which torch.load doesn't know.
        device = self.args.device
        with replaced(self.args, _setup_devices=torch.device("cpu") if device.type == "cpu" else device):
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's loop without padding, so that loss and predictions are the same on any number of processes."""
        if not isinstance(dataloader, ResumableLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        rows = RealRows(self, dataloader)
        hooks = replaced(self, gather_function=rows.gather, prediction_step=rows.prediction_step)
        # With tokens averaged across devices, a batch's loss would depend on which other batches run beside it.
        with hooks, replaced(self.args, average_tokens_across_devices=False):
            output = super().evaluation_loop(rows, *args, **kwargs)
        if (loss := rows.loss_over_targets()) is not None:
            prefix = args[3] if len(args) > 3 else kwargs.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if count is None:
            return None
        if isinstance(getattr(self.gather_function, "__self__", None), RealRows):
            # The Trainer divides by the tensor-parallel size to undo a sum over processes, which evaluation leaves out.
            return count * self.get_tp_size()
        return count + (count == 0)  # A step with no target has a loss of 0, and not 0 / 0.
