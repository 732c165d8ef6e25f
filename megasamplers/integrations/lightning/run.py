"""One call of `Trainer.fit`: what the two ways of keeping a Trainer and its sampler together have in common."""

from __future__ import annotations

import abc
import copy
import warnings
from typing import Any

from megasamplers._lightning_parts import sampler_of
from megasamplers.corpus.sampler import CorpusSampler
from megasamplers.errors import StateMismatchError
from megasamplers.integrations.lightning.loop import FitLoop, set_metrics
from megasamplers.integrations.lightning.saved import AFTER_EPOCH, AFTER_STEP, Place, Saved, step_sizes
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of


class FitRun(abc.ABC):
    """Starting and resuming are the same thing here. A subclass sets its place and position, and calls `_take_over`."""

    _place: Place
    _position: int

    def __init__(self, trainer: Any, loader: Any, strict: bool) -> None:
        self._trainer, self._loop, self._strict, self.loader = trainer, FitLoop(trainer), strict, loader

    def _take_over(self, saved: Saved) -> None:
        self._began, self._given, self._first_step = saved.began, saved.given, self._trainer.global_step
        self._loop.take_over(self._place.epoch, self._before_epoch, self._after_batch)
        if self._place.owed:
            set_metrics(self._trainer, {**saved.metrics, "consumed_samples": self._position})
        if self._place.owed == ["epoch_schedulers"]:
            self._loop.finish_epoch()
        self._warn_of_epochs()

    def _warn_of_epochs(self) -> None:
        """Lightning has epochs whatever ends the run, so they can't be refused as `epochs=` is."""
        trainer, plan = self._trainer, self._plan
        ends_by_passes = trainer.max_steps < 0 < trainer.max_epochs and isinstance(trainer.limit_train_batches, float)
        if ends_by_passes and not plan.has_epochs:
            warnings.warn(
                f"The run's sources have changed, so max_epochs={trainer.max_epochs} no longer counts passes over "
                f"them: an epoch now ends at each multiple of {plan.order.total_samples} samples, whatever is still "
                "unread. Set max_steps in the Trainer.",
                stacklevel=1,
            )

    @property
    def sampler(self) -> Sampler:
        return sampler_of(self.loader)

    @property
    def _plan(self) -> Plan:
        return control_of(self.sampler).plan

    @property
    def position(self) -> int:
        """The samples in the steps that the optimizer has taken, whatever has been loaded since."""
        self._catch_up()
        return self._position

    def saved(self) -> Saved:
        self._catch_up()
        metrics, steps = self._loop.metrics(), self._trainer.global_step - self._first_step
        # What a model may take its count from: its config, the sampler, its own log, or its steps since it started.
        counts = [self._given, self.sampler.consumed_samples, int(metrics.get("consumed_samples", 0))]
        counts += [self._given + steps * size for size in step_sizes(self._trainer, self._plan)]
        metrics = metrics if self._place.owed else {}
        return Saved(self._sampler_state(), copy.deepcopy(self._place), metrics, self._began, counts)

    def _sampler_state(self) -> dict[str, Any]:
        return control_of(self.sampler).state(self._position)

    def close(self) -> Saved:
        self._loop.hand_back()
        return self.saved()

    def _catch_up(self) -> None:
        """Reads progress from Lightning's counters, because another callback may save before ours is called."""
        place = self._place
        self._note_step()
        if place.owed == [*AFTER_EPOCH] and self._loop.epochs_ended > place.epoch:
            place.epoch, place.epoch_steps, place.owed = place.epoch + 1, 0, ["epoch_schedulers"]
            self._note_epoch()
        if place.owed == ["epoch_schedulers"] and self._loop.epochs_completed >= place.epoch:
            place.owed = []

    def _stepped(self, position: int, ends_epoch: bool) -> None:
        place, self._position = self._place, position
        place.steps, place.epoch_steps = place.steps + 1, place.epoch_steps + 1
        place.owed = [*AFTER_STEP, *(AFTER_EPOCH if ends_epoch else ())]

    def paid(self, *tasks: str) -> None:
        self._catch_up()
        self._place.owed = [task for task in self._place.owed if task not in tasks]

    def _pay_for_step(self) -> None:
        """Does what was still to come after the step at which the checkpoint was saved."""
        if "step_end" in self._place.owed:
            self._loop.finish_step(validate="validation" in self._place.owed)
            self.paid(*AFTER_STEP)

    def _epoch_was_cut_short(self) -> bool:
        trainer = self._trainer
        self._catch_up()
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return self._place.owed != ["epoch_schedulers"] and not stopped

    def _change_loader(self, loader: Any) -> None:
        """For `reload_dataloaders_every_n_epochs`. A new sampler would give the first epoch again."""
        state = self.saved().sampler
        if state is None or sampler_of(loader) is None:
            raise StateMismatchError(f"train_dataloader() now gives a {type(loader).__name__} without our sampler.")
        sampler_of(loader).load_state_dict(state, self._strict)
        self.loader = loader

    def _seek(self, position: int) -> None:
        cursor = control_of(self.sampler)
        if isinstance(self.sampler, CorpusSampler) and not cursor.plan.has_past:
            cursor.move(position)  # As state, a bare count would pass for a record of the run's shards.
        else:
            self.sampler.load_state_dict(cursor.state(position))

    # In the order in which they are called

    @abc.abstractmethod
    def begin_epoch(self) -> None: ...

    @abc.abstractmethod
    def _before_epoch(self) -> None:
        """Lightning has reset its counters and its fetcher."""

    @abc.abstractmethod
    def _note_step(self) -> None:
        """Calls `_stepped` if the optimizer has finished a step."""

    @abc.abstractmethod
    def check_batch(self) -> None: ...

    def _after_batch(self) -> None:
        """Any validation is over."""
        self.paid(*AFTER_STEP)

    @abc.abstractmethod
    def end_epoch(self) -> None: ...

    def _note_epoch(self) -> None:  # noqa: B027  It is optional.
        """The place has moved to the start of the next epoch."""
