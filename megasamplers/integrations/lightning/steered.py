"""Keeps a Trainer's steps those of its sampler. Before each, it sets Lightning's counters from the sampler's plan."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.lightning.run import FitRun
from megasamplers.integrations.lightning.saved import Place, Saved
from megasamplers.integrations.lightning.setup import accumulation_error, epoch_lengths, steerable_loader
from megasamplers.integrations.seeding import seed_micro_batch
from megasamplers.sampling.plan import Plan, Start
from megasamplers.sampling.sampler import control_of


class _Step(NamedTuple):
    """The step in progress."""

    stop: int  # consumed_samples once it is trained.
    batches: int  # Lightning's count of the epoch's batches once it is trained.
    ends_epoch: bool
    global_step: int  # The Trainer's, when it began.


class SteeredRun(FitRun):
    def __init__(self, trainer: Any, saved: Saved, strict: bool, seed: int | None) -> None:
        super().__init__(trainer, steerable_loader(trainer), strict)
        self._seed, sampler, cursor = seed, self.sampler, control_of(self.sampler)
        if self._loop.has_prefetched and cursor.last_pass:
            self._seek(cursor.last_pass.start)
        saved.move(trainer, sampler, strict)
        plan = cursor.plan
        self._position = plan.steps.floor(sampler.consumed_samples)
        if saved.epoch and saved.position != self._position:
            raise StateMismatchError(
                f"The checkpoint was saved inside a global batch, at sample {saved.position}, and micro_batch_seed "
                "goes by whole ones.\nResume without it, or from a checkpoint between two global batches."
            )
        self._place = copy.deepcopy(saved.place) or (self._place_of_count() if trainer.global_step else Place())
        self._step: _Step | None = None
        self._measured: tuple[Plan, int, int | None] | None = None

        self._accumulation_given = self._accumulation = trainer.accumulate_grad_batches
        self._final_calls = plan.batches_in_step()
        # A training_step that takes dataloader_iter may load several batches in a call. `check_batch` holds it to that.
        self._fixed_calls = self._loop.hands_out_iterator and self._accumulation_given != self._final_calls
        self._accumulates = trainer.lightning_module.automatic_optimization
        if self._fixed_calls and self._final_calls % self._accumulation_given == 0:
            self._final_calls = self._accumulation_given
        elif self._accumulates and self._accumulation_given != self._final_calls:
            raise accumulation_error(trainer, plan, self._final_calls)

        self._take_over(saved)

    def _place_of_count(self) -> Place:
        place = Place(self._trainer.global_step, 0, self._plan.steps.count(self._position))
        for length in epoch_lengths(self._trainer, self.sampler, 0):
            if length is None or place.epoch_steps < length:
                break
            place.epoch, place.epoch_steps = place.epoch + 1, place.epoch_steps - length
        return place

    def close(self) -> Saved:
        self._trainer.accumulate_grad_batches = self._accumulation_given
        return super().close()

    def steps_left(self) -> int:
        """Until the Trainer's `max_epochs`, which must be set, with passes that end."""
        position, place, sampler = self.position, self._place, self.sampler
        plan, epoch = control_of(sampler).plan, place.epoch + 1
        left = 0 if "epoch_end" in place.owed else (self._epoch_length(plan) or 0) - place.epoch_steps
        later = epoch_lengths(self._trainer, sampler, plan.steps.after(plan.steps.count(position) + left), epoch)
        return left + sum(length or 0 for length in islice(later, max(self._trainer.max_epochs - epoch, 0)))

    def _note_step(self) -> None:
        if (step := self._step) and self._loop.batches_trained >= step.batches:
            self._step = None
            self._stepped(step.stop, step.ends_epoch)

    # In the order in which they are called

    def begin_epoch(self) -> None:
        if self._trainer.train_dataloader is not self.loader:
            self._change_loader(steerable_loader(self._trainer))
        control_of(self.sampler).start = Start.LAST_STEP  # The next epoch goes on where a shortened one has stopped.
        self._begin_step()  # Early, for the progress bars.

    def _before_epoch(self) -> None:
        if self._loop.has_prefetched:
            self._seek(self._position)
        self._loop.read_from(self._batches())
        self._begin_step()
        self._pay_for_step()

    def _batches(self) -> Iterator[Any]:
        """Pass after pass. Seeding here also covers batch hooks, and a `training_step` that takes an iterator."""
        sampler, start, number = self.sampler, -1, 0
        while True:
            for batch in self.loader:
                if self._seed is not None:
                    before, start = start, control_of(sampler).plan.steps.floor(sampler.consumed_samples - 1)
                    number = number + 1 if start == before else 0
                    seed_micro_batch(self._seed, sampler, start, number)
                yield batch

    def _begin_step(self) -> None:
        start, place, plan = self.position, self._place, self._plan
        if self.loader.consumed_samples != start:
            raise self._moved_error(start)
        stop = plan.steps.after(plan.steps.count(start) + 1)
        loads = plan.count_batches(start, stop)
        calls = self._accumulation_given if self._fixed_calls else loads
        over = "epoch_end" in place.owed
        length = place.epoch_steps if over else self._epoch_length(plan)
        self._accumulate(plan, calls)
        # As if all steps had been like this one. That keeps `batch_idx` a multiple of the accumulation at its start.
        done, steps = place.epoch_steps, math.inf if length is None else length
        self._loop.set_counters(place.steps * calls, done * calls, done, done * loads, steps * loads)
        self._loop.set_epoch_length(steps * calls)
        self._time_validation(steps, calls)
        after = place.epoch_steps + 1
        self._step = None if over else _Step(stop, after * calls, after == length, self._trainer.global_step)

    def check_batch(self) -> None:
        """Raises, before a checkpoint can be saved, unless the optimizer's steps are the sampler's."""
        if self._step and self._loop.batches_trained < self._step.batches:
            if self._trainer.global_step != self._step.global_step:
                raise SamplerConfigError(
                    f"The optimizer stepped inside the global batch of samples {self._position} to {self._step.stop}.\n"
                    "Step once for each global batch, or set global_batch_size to the samples in an optimizer step."
                )
        elif self.loader.consumed_samples != self.position:
            raise self._moved_error(self._position)

    def _after_batch(self) -> None:
        super()._after_batch()
        if self._step:
            self._loop.number_next_batch()
        elif not self._place.owed:
            self._begin_step()

    def end_epoch(self) -> None:
        if self._epoch_was_cut_short():
            raise SamplerConfigError(
                f"The epoch was cut short at consumed_samples={self._position}: on_train_batch_start returned -1, or "
                "training_step raised StopIteration.\nLoad one global batch for each step. To shorten epochs, set "
                "limit_train_batches, and to pass over data, give the sampler skip_steps."
            )

    # Settings that count batches

    def _epoch_length(self, plan: Plan) -> int | None:
        place = self._place
        if not self._measured or self._measured[0] is not plan or self._measured[1] != place.epoch:
            first = plan.steps.after(max(plan.steps.count(self._position) - place.epoch_steps, 0))
            lengths = epoch_lengths(self._trainer, self.sampler, first, place.epoch)
            self._measured = plan, place.epoch, next(lengths)
        # New settings may have shortened the epoch, but Lightning needs a last batch to step its epoch schedulers on.
        return self._measured[2] and max(self._measured[2], place.epoch_steps + 1)

    def _accumulate(self, plan: Plan, calls: int) -> None:
        trainer = self._trainer
        if not self._accumulates:
            return
        if trainer.accumulate_grad_batches not in (self._accumulation, calls):
            raise accumulation_error(trainer, plan, calls)
        if calls != self._accumulation_given and trainer.strategy.handles_gradient_accumulation:
            raise SamplerConfigError(
                f"The next step has {calls} micro-batches, but {type(trainer.strategy).__name__} always accumulates "
                f"{self._accumulation_given}.\nUse a constant global_batch_size and drop_last=True."
            )
        trainer.accumulate_grad_batches = self._accumulation = calls

    def _time_validation(self, length: float, calls: int) -> None:
        trainer, interval = self._trainer, self._trainer.val_check_interval
        if trainer.val_check_batch is None:  # It goes by the clock.
            return
        if isinstance(interval, int):
            trainer.val_check_batch = max(interval * calls // self._final_calls, 1)
        elif length < math.inf:
            trainer.val_check_batch = max(int(length * interval), 1) * calls

    def _moved_error(self, expected: int) -> SamplerConfigError:
        return SamplerConfigError(
            f"The optimizer's steps end at consumed_samples={expected}, but the loader is at "
            f"{self.loader.consumed_samples}.\nWith dataloader_iter, load exactly one global_batch_size for each step. "
            "Don't read from the training loader elsewhere, or move it while the Trainer runs."
        )
