"""Keeps a Trainer in step with its sampler.

The Trainer counts an epoch's batches once, and derives from that where epochs end and what to skip at a resume. So it
is shown epochs that never end and nothing to skip. It gets its batches step by step, and is told when an epoch is over.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.accelerate import check_ranks
from megasamplers.integrations.seeding import seed_micro_batch
from megasamplers.integrations.transformers.edges import check_edges
from megasamplers.integrations.transformers.loaders import place_of
from megasamplers.integrations.transformers.rows import for_the_model
from megasamplers.loading.loader import ResumableLoader
from megasamplers.sampling.sampler import control_of

STATE_FILE = "sampler_state.json"
UNKNOWN_LOOP = (
    "This Trainer's loop is of a shape that SamplerTrainerMixin doesn't know.\nIt is tested with transformers 4.57.1 "
    "and 5.27.1: use one of those, or upgrade megasamplers."
)


def saved_order(checkpoint: Any) -> str | None:
    """The kind of order in a checkpoint's state, if it has one. Loading it reports any damage."""
    try:
        order = json.loads(Path(checkpoint, STATE_FILE).read_text(encoding="utf-8"))["order"]
        return str(order["order"]["kind"] if isinstance(order.get("order"), dict) else order["kind"])
    except (OSError, ValueError, RecursionError, TypeError, KeyError, AttributeError):
        return None


class _Accumulation(int):
    """`gradient_accumulation_steps` for a step that begins after `before` of the epoch's micro-batches.

    The Trainer steps the optimizer when `micro_batches_so_far % gradient_accumulation_steps` is 0. With a plain number
    that is wrong once the size of a step has changed, as in a ramp-up.
    """

    before = 0

    def __rmod__(self, count: int) -> int:
        return (count - self.before) % int(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # Checkpoints hold the arguments, and must load without this package.


class _Epochs(int):
    """The bound of the Trainer's loop over epochs, which its log shows as the `planned` number.

    A callback may end an epoch early. The next goes on from there, so the run's steps take more turns of that loop.
    """

    planned = 0

    def __format__(self, spec: str) -> str:
        return format(self.planned, spec)


class TrainRun(TrainerCallback):
    """One call of `train`. The Trainer holds it both as its training loader and as its first callback."""

    def __init__(self, trainer: Any, loader: Any, seed: int | None) -> None:
        if not isinstance(loader, ResumableLoader) or control_of(loader.batch_sampler).from_zero:
            raise SamplerConfigError(
                f"get_train_dataloader() gave a {type(loader).__name__} that SamplerTrainerMixin can't resume.\n"
                "Return a ResumableLoader with a training sampler, or remove the override."
            )
        check_ranks(loader.batch_sampler, *place_of(trainer))
        self._trainer, self._loader, self._seed, self.dataset = trainer, loader, seed, loader.dataset
        self._steps = loader.global_batches()
        self._batches: list[Any] = []  # Those of the step in progress.
        self._in_epoch = self._in_step = 0  # The micro-batches that have been trained on.
        self._begun = False

    @property
    def _plan(self) -> Any:
        return control_of(self._loader.batch_sampler).plan

    def begin_at(self, checkpoint: Any, strict: bool) -> None:
        """Moves the loader to the checkpoint, if there is one, and counts what is left of the run."""
        args, loader, done = self._trainer.args, self._loader, 0
        if checkpoint is not None:
            done = TrainerState.load_from_json(str(Path(checkpoint, "trainer_state.json"))).global_step
            self._load(Path(checkpoint, STATE_FILE), done, strict)
        self._position, self._stop = control_of(loader.batch_sampler).step_start, loader.consumed_samples
        steps = self._plan.steps
        ahead = steps.count(self._position) - done  # Not 0 if the run began with consumed_samples.
        if args.max_steps <= 0 and not self._plan.has_epochs:
            raise SamplerConfigError(
                f"num_train_epochs={args.num_train_epochs} has no meaning now that the run's sources have changed.\n"
                f"Set max_steps in TrainingArguments. It counts from the run's start, and {done} steps are done."
            )
        self.max_steps = args.max_steps if args.max_steps > 0 else loader.total_steps(args.num_train_epochs) - ahead
        if self.max_steps < 1:
            raise SamplerConfigError(
                f"num_train_epochs={args.num_train_epochs} leaves no whole step of {steps.size_at(self._position)} "
                f"samples from consumed_samples={self._position} on.\nTrain for longer, or make the batch smaller."
            )
        last = max(self.max_steps + ahead, 1)
        self.samples = steps.after(last) - steps.after(max(ahead, 0))
        self._epochs = self._plan.pass_epoch(steps.after(last - 1)) + 1
        self.epochs_to_loop = _Epochs(2**60 if done < self.max_steps else 0)
        self.epochs_to_loop.planned = self._epochs
        args.gradient_accumulation_steps = self._plan.batches_in_step(self._position)  # For the Trainer's log.

    def _load(self, file: Path, done: int, strict: bool) -> None:
        if file.exists():
            try:
                state = json.loads(file.read_text(encoding="utf-8"))
            except (ValueError, RecursionError) as error:
                raise StateMismatchError(f"{file} is damaged: {error}") from None
            self._loader.load_state_dict(state, strict)
        elif not self._loader.consumed_samples:
            raise StateMismatchError(
                f"{file.parent} has no {STATE_FILE}: it was saved without SamplerTrainerMixin.\nTo go on from it, add "
                f"consumed_samples={self._plan.steps.after(done)} to sampler=, which is its {done} steps at today's "
                "batch size. The Trainer's own order was another, so this one epoch will repeat some samples and miss "
                "others."
            )

    def save(self, folder: Path) -> None:
        """Saves the position of the last optimizer step. On a signal, the Trainer saves in the middle of the next."""
        folder.mkdir(parents=True, exist_ok=True)
        state = control_of(self._loader.batch_sampler).state(self._position)
        (folder / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")

    # As the training loader

    def __len__(self) -> int:
        return 2**60

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise SamplerConfigError(
            "Something other than the training loop reads the training data, which would leave a gap in the run.\n"
            "Turn include_tokens_per_second off, and have any override of get_batch_samples call super()."
        )

    def next_step(self) -> list[Any]:
        if self._loader.consumed_samples != self._stop:
            raise SamplerConfigError(
                f"The optimizer's steps end at consumed_samples={self._stop}, but the loader is at "
                f"{self._loader.consumed_samples}.\nDon't read from the training loader, or move it, while the Trainer "
                "runs. get_train_dataloader() gives another."
            )
        if not self._batches:  # Or else a callback ended the epoch inside this step, and the rest of it is still due.
            step = next(self._steps)
            self._batches, self._stop = [for_the_model(batch) for batch in step], step.consumed_samples
        if not self._begun:  # By now the model is on its devices, with the checkpoint's weights.
            self._begun = True
            check_edges(self._trainer, self.dataset, self._batches[0])
        rest = self._batches[self._in_step :]
        accumulation = self._trainer.args.gradient_accumulation_steps = _Accumulation(len(rest))
        accumulation.before = self._in_epoch
        return rest

    # As a callback

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.num_train_epochs = self._epochs
        self._trainer.callback_handler.train_dataloader = self._loader

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._in_epoch = 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_micro_batch()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._count_micro_batch(ends_step=False)
        self._before_micro_batch()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._count_micro_batch(ends_step=True)
        plan, start = self._plan, self._position
        self._position, self._batches, self._in_step = self._stop, [], 0
        epoch = plan.pass_epoch(start)
        first, last = (plan.steps.count(plan.order.epoch_start(each)) for each in (epoch, epoch + 1))
        state.epoch = epoch + (plan.steps.count(self._position) - first) / (last - first)
        if self._position == plan.pass_stop(start):
            control.should_epoch_stop = True
        if state.global_step >= self.max_steps:
            control.should_training_stop = True

    def _before_micro_batch(self) -> None:
        if self._seed is not None:
            seed_micro_batch(self._seed, self._loader.batch_sampler, self._position, self._in_step)

    def _count_micro_batch(self, ends_step: bool) -> None:
        self._in_epoch, self._in_step = self._in_epoch + 1, self._in_step + 1
        if ends_step != (self._in_step == len(self._batches)):
            raise SamplerConfigError(f"The optimizer's steps are not the sampler's. {UNKNOWN_LOOP}")
