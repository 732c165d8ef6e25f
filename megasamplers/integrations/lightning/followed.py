"""Follows a Trainer that keeps its own settings. A step is whatever its optimizer takes, and only a resume steers.

An optimizer's step may then end inside one of the sampler's. A resume loads the state of that step's start, and drops
the batches from there to the checkpoint.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from megasamplers._lightning_parts import sampler_of
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.lightning.loaders import passes_batches_on, training_loaders
from megasamplers.integrations.lightning.run import FitRun
from megasamplers.integrations.lightning.saved import AFTER_EPOCH, Epoch, Place, Saved
from megasamplers.sampling.plan import Plan, Start
from megasamplers.sampling.sampler import control_of, fits
from megasamplers.sampling.state import read_plan, write_state
from megasamplers.sampling.steps import Steps


class FollowedRun(FitRun):
    _step_agrees = True  # Whether the optimizer's last step was one of the sampler's.

    def __init__(self, trainer: Any, loader: Any, saved: Saved, strict: bool) -> None:
        super().__init__(trainer, loader, strict)
        self._in_place = not saved.has_position  # Whether Lightning's iterator stands at the position.
        self._resumed = saved if saved.has_position else None
        self._accumulates = trainer.lightning_module.automatic_optimization
        if saved.epoch and saved.epoch.doubt and strict:
            raise StateMismatchError(
                f"The checkpoint can't be resumed exactly: {saved.epoch.doubt}.\nTo go on from consumed_samples="
                f"{saved.position} regardless, give the Trainer SamplerCheckpoint(strict=False)."
            )
        saved.move(trainer, self.sampler, strict, self._step_size)
        if saved.place and saved.epoch:
            self._place, self._epoch = replace(saved.place), self._for_todays_batches(saved, saved.epoch)
        elif saved.has_position:
            self._place, self._epoch = self._from_count(self.sampler.consumed_samples)
        else:
            self._place, self._epoch = Place(), Epoch(saved.began, saved.began)
        self._position, self._global_step = self._epoch.position, trainer.global_step
        self._stages = [stage for stage in self._plan.steps.stages if stage[0] < self._position]
        self._reading_from: tuple[int, int] | None = None  # In an epoch: a step's start, and the batches before it.
        self._take_over(saved)

    @property
    def _step_size(self) -> int:
        return self._plan.layout.round * self._trainer.accumulate_grad_batches

    def _from_count(self, count: int) -> tuple[Place, Epoch]:
        """For a checkpoint that says no more than that."""
        plan, trainer = self._plan, self._trainer
        number, start = trainer.current_epoch, count
        if trainer.limit_train_batches == 1.0 and isinstance(trainer.limit_train_batches, float):
            number = plan.pass_epoch(count)
            start = min(plan.steps.floor(plan.order.epoch_start(number)), count)
        loads, total = plan.count_batches(start, count), trainer.global_step * trainer.accumulate_grad_batches
        steps = plan.steps.count(count) - plan.steps.count(start)
        calls = self._whole_steps(steps * trainer.accumulate_grad_batches if self._loop.hands_out_iterator else loads)
        return Place(trainer.global_step, number, steps), Epoch(start, count, loads, calls, total)

    def _for_todays_batches(self, saved: Saved, epoch: Epoch) -> Epoch:
        plan = self._plan
        start = plan.steps.floor(epoch.position)
        if start < epoch.position and plan.has_past:
            earlier = read_plan(saved.sampler or {}, plan.order)
            if not (earlier.deals_like(plan, start) and plan.ends_a_batch(start, epoch.position)):
                raise StateMismatchError(
                    f"The checkpoint was saved inside a global batch, at sample {epoch.position}, where no batch of "
                    f"this loader ends.\nResume with micro_batch_size={earlier.layout.micro_batch_size} on "
                    f"{earlier.layout.data_parallel_size} ranks, or from a checkpoint between two global batches."
                )
        loads, calls, total = plan.count_batches(epoch.start, epoch.position), epoch.calls, epoch.total_calls
        if not self._loop.hands_out_iterator and loads != epoch.loads:
            calls, total = loads, total * loads // max(epoch.loads, 1)
        calls = calls if "epoch_end" in (saved.place or Place()).owed else self._whole_steps(calls)
        return replace(epoch, loads=loads, calls=calls, total_calls=total, doubt="")

    def _whole_steps(self, calls: int) -> int:
        """Lightning steps the optimizer when the accumulation divides its count, and the next step must be whole."""
        return calls - calls % self._trainer.accumulate_grad_batches

    # Checkpoints

    def saved(self) -> Saved:
        return replace(super().saved(), epoch=replace(self._epoch))

    def _sampler_state(self) -> dict[str, Any]:
        cursor = control_of(self.sampler)
        plan = replace(cursor.plan_to_save, steps=self._steps_as_trained(cursor.plan))
        return write_state(plan, cursor.plan.steps.floor(self._position), self._position)

    def _steps_as_trained(self, plan: Plan) -> Steps:
        """A sampler with no global batch size counts rounds. The commands and later skips go by the Trainer's steps."""
        if plan.steps_given or plan.layout.whole_steps or plan.epoch_end != "full" or not self._accumulates:
            return plan.steps
        size, stop = self._step_size, plan.pass_stop(self._position)
        short = (stop - self._position) % size  # The last step of this epoch.
        sizes = [(0, size), (stop - short, short), (stop, size)] if short else [(0, size)]
        return Steps(self._stages).continued(self._position, sizes)

    def close(self) -> Saved:
        saved = super().close()
        if control_of(self.sampler).step_start > self._position:  # Its workers have read ahead.
            self._seek(self._plan.steps.floor(self._position))
        return saved

    # In the order in which they are called

    def begin_epoch(self) -> None:
        (loader, *_), epoch = training_loaders(self._trainer), self._epoch
        if loader is not self.loader:
            self._resumed = None
            self._reload(loader)
        cursor = control_of(self.sampler)
        if self._resumed and cursor.given is not None:  # The model's on_train_start may have moved the sampler.
            self._resumed.take_given(cursor.given, resumes=True)
        self._resumed = None
        if epoch.loads or not self._in_place:
            return
        if epoch.doubt or cursor.given is not None:  # The model has moved the sampler, and has the say.
            self._restart_at(cursor.next_pass().start if epoch.doubt else cursor.given or 0)
        elif self._place.epoch and cursor.count != self._count_before and cursor.next_pass().start != epoch.start:
            self._seek(epoch.start)  # Workers have read ahead. But a subclass's own loop may keep no count at all.

    def _reload(self, loader: Any) -> None:
        """The model may give the new sampler a count of its own, or other data."""
        sampler = sampler_of(loader)
        if sampler is self.sampler:
            self.loader = loader
        elif sampler is not None and (control_of(sampler).given or not fits(sampler, self._sampler_state())):
            self.loader, self._stages = loader, []
            self._restart_at(control_of(sampler).given or 0)
        else:
            self._change_loader(loader)
        self._in_place = False

    def _restart_at(self, position: int) -> None:
        self._position = self._epoch.start = self._epoch.position = position
        self._epoch.loads = self._epoch.calls = 0
        self._stages = [stage for stage in self._stages if stage[0] < position]

    def _before_epoch(self) -> None:
        plan, epoch, over = self._plan, self._epoch, "epoch_end" in self._place.owed
        start = plan.steps.floor(self._position)
        trained = plan.count_batches(start, self._position)
        if not (self._in_place or over):
            self._seek(start)
            self._loop.read_again(dropping=trained)
        control_of(self.sampler).given, self._in_place = None, True
        self._reading_from, self._count_before = (start, epoch.loads - trained), -1 if over else start
        limit = self._batch_limit(plan)
        left = math.inf if control_of(self.sampler).endless else plan.count_batches(start, plan.pass_stop(start))
        length = epoch.loads if over else max(min(limit, epoch.loads - trained + left), epoch.loads + 1)
        behind = 0 if self._loop.hands_out_iterator else epoch.loads - epoch.calls
        self._loop.set_counters(epoch.total_calls, epoch.calls, self._place.epoch_steps, epoch.loads, length)
        self._loop.set_epoch_length(max(limit, length) - behind)
        self._calls_before = epoch.total_calls - epoch.calls
        self._pay_for_step()

    def _batch_limit(self, plan: Plan) -> float:
        """Lightning measures the loader once, so no epoch has more batches than the first would have from sample 0.

        That cuts some passes short. It is put right unless the Trainer's steps are others than the sampler's.
        """
        limit, start = self._trainer.limit_train_batches, self._epoch.start
        if control_of(self.sampler).endless:
            return limit if isinstance(limit, int) else math.inf
        if start != self._began and not (self._epoch.steps_agree and limit >= 1):
            start = 0
        whole = plan.count_batches(start, plan.pass_stop(start))
        return min(whole, limit) if isinstance(limit, int) else max(int(whole * limit), 1)

    def _note_step(self, cut_short: bool = False) -> None:
        loop, epoch, trainer = self._loop, self._epoch, self._trainer
        if self._reading_from is None or "epoch_end" in self._place.owed:
            return
        trained, ends = loop.batches_trained > epoch.calls, loop.is_last_batch
        if not (cut_short or (trained and (ends or trainer.global_step != self._global_step))):
            return
        plan, before, position = self._plan, self._position, self._after(loop.batches_loaded)
        if not (passes_batches_on(self.loader) or self.sampler.consumed_samples == self._after(loop.batches_read)):
            epoch.doubt = (
                f"the Trainer had had {position} samples, but its {type(self.loader).__name__} had read "
                f"{self.sampler.consumed_samples}, and may have dropped or reordered batches"
            )
        else:
            epoch.doubt = ""
        self._step_agrees = cut_short or plan.steps.span(plan.steps.count(position) or 1) == (before, position)
        epoch.steps_agree &= self._step_agrees
        if position > before and (not self._stages or self._stages[-1][1] != position - before):
            self._stages.append((before if self._stages else 0, position - before))
        epoch.position, epoch.loads, epoch.calls = position, loop.batches_loaded, loop.batches_trained
        epoch.total_calls, self._global_step = self._calls_before + epoch.calls, trainer.global_step
        self._stepped(position, ends or cut_short)

    def _after(self, loads: int) -> int:
        """The position after that many of the epoch's batches."""
        plan, (start, before) = self._plan, self._reading_from or (0, 0)
        position = plan.after_batches(start, loads - before, plan)
        return position if control_of(self.sampler).endless else min(position, plan.pass_stop(start))

    def check_batch(self) -> None:
        self._catch_up()
        if self._plan.skips_steps and not self._step_agrees:
            raise SamplerConfigError(
                "skip_steps counts the sampler's global batches, but the Trainer's steps are of another size, so it "
                "would leave out other samples than those of the steps in the Trainer's log.\nSet "
                f"accumulate_grad_batches={self._plan.batches_in_step()}, or use skip_samples."
            )

    def end_epoch(self) -> None:
        if self._epoch_was_cut_short():  # The model has asked for that.
            self._note_step(cut_short=True)
            self._place.owed = [*AFTER_EPOCH]
            self._catch_up()

    def _note_epoch(self) -> None:
        plan, start = self._plan, self._epoch.start
        again = control_of(self.sampler).start is Start.UNFINISHED_PASS and self._position != plan.pass_stop(start)
        self._restart_at(start if again else plan.steps.floor(self._position))
        self._reading_from = None
