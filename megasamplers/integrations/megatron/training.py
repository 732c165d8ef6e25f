"""The training data of a job under `install()`: how it goes on from a checkpoint, and what it adds to the next."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, cast

import torch
import torch.distributed as dist

from megasamplers.config.megatron import Job, Record, read_record
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.takeover import describe_takeover
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.megatron.corpus import JobCorpus
from megasamplers.integrations.megatron.external import ExternalIterator, forgotten_resume
from megasamplers.integrations.megatron.on_demand import drawn_seed
from megasamplers.integrations.megatron.patching import unknown_version
from megasamplers.integrations.megatron.refusals import LAUNCHER_KEYS, DataEnd, allows
from megasamplers.integrations.megatron.saved import Saved, live_sizes, reads_in_order, skipped_samples
from megasamplers.integrations.megatron.takeover import past_for_corpus, stocks_blend
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import options_in, options_of
from megasamplers.megatron_data.calculator import check_sizes, global_calculator
from megasamplers.megatron_data.edits import MegatronIdentity
from megasamplers.megatron_data.spare import WithSpareRows, stand_ins
from megasamplers.megatron_data.tables import describe, parts_of
from megasamplers.orders.base import as_skipping
from megasamplers.remote.access import Access, surveying
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.schedule import BatchSchedule, tokens_in
from megasamplers.sampling.state import write_state
from megasamplers.sampling.steps import Steps

_SAMPLERS = {  # Those whose order we have.
    "single": ("MegatronPretrainingSampler", "HybridCPMegatronPretrainingSampler"),
    "cyclic": ("MegatronPretrainingRandomSampler",),
    "batch": ("MegatronPretrainingBatchSampler",),
}


class TrainingData(Iterator[Any]):
    """What Megatron iterates over in place of its DataLoader. It never ends."""

    loader: ResumableLoader
    end: DataEnd | None = None

    def __init__(self, dataset: Any, job: Job, settings: dict[str, Any], stock_loader: Any) -> None:
        """Megatron's own loader is never read. It shows the rank, and the options that this version wants."""
        self.job, self._keys = job, settings
        self.settings = {key: value for key, value in settings.items() if key not in LAUNCHER_KEYS}
        self._dataset, self._stock, self._strict = dataset, stock_loader, settings.get("strict", True)
        self._record = Record(None, job.validation_layout, folder=os.getcwd(), corpus=isinstance(dataset, JobCorpus))
        self._record.held_out = dataset.held_out if isinstance(dataset, JobCorpus) else ""
        self._epoch: int | None = None
        self._workers_seed: torch.Generator | None = None

    @property
    def loader_is_built(self) -> bool:
        return hasattr(self, "loader")

    @property
    def validation_layout(self) -> list[int]:
        return self._record.validation_layout

    def start(self, saved: Saved, quiet: bool = False) -> Any:
        """Builds the loader where Megatron stands, and returns what Megatron is to iterate over."""
        if self.job["dataloader_type"] == "external":
            return self._adopt(saved)
        dataset, skipped = self._dataset, skipped_samples(self.job, self.settings, saved)
        if skipped and dataset not in parts_of(dataset) and (blend := describe(dataset)):
            self._record.spare_rows = min(skipped, blend.spare_rows)
            dataset = WithSpareRows(dataset, blend, self._record.spare_rows, reads_in_order(self.job, self.settings))
        self.loader = self._loader_over(dataset)
        self._check_rows(skipped)
        self._check_logits(skipped)
        how = self._resume(saved)
        self._cursor, self._batches = control_of(self.loader.batch_sampler), chain.from_iterable(repeat(self.loader))
        self._check_calculator()
        if isinstance(dataset, WithSpareRows):
            dataset.stand_ins = stand_ins(self._cursor.plan.order, self._record.spare_rows)
        if not quiet:
            self._report(skipped, how)
        return self

    def _check_rows(self, skipped: int) -> None:
        """Refuses skips that use up the data, and notes where Megatron's single pass over it ends."""
        job, rows = self.job, len(self._dataset)
        if isinstance(self._dataset, JobCorpus):
            return
        one_pass = job["dataloader_type"] == "single" and "name" not in self.settings
        left = rows if allows(self._keys, "repeated_rows") else rows + self._record.spare_rows - skipped
        if left < job.samples <= rows:  # A longer run goes round again with or without skips.
            raise SamplerConfigError(
                f"The dataset has no new rows for {job.samples - left} of the {skipped} skipped samples, so the run's "
                "end would repeat as many.\nSkip with Megatron's --iterations-to-skip, which needs no more rows, or "
                "give allow=[repeated_rows]."
            )
        if one_pass:
            self.end = DataEnd(
                self._phase_start + left,
                f"The dataset's {rows} samples are used up, and going on would repeat them.\nMegatron builds enough "
                "for --train-samples; with a batch schedule, --train-iters gives too few.",
            )

    def _check_logits(self, skipped: int) -> None:
        option = next((name for name in ("logits_load_dir", "logits_save_dir") if self.job[name]), None)
        if option and (skipped or {"name", "seed"} & self.settings.keys()) and not allows(self._keys, "logits"):
            raise SamplerConfigError(
                f"--{option.replace('_', '-')} pairs logits with rows by their place, which a name, a seed or a skip "
                "changes without Megatron seeing it.\nGive the teacher's run and the student's the same keys, and "
                "allow=[logits]."
            )

    def _check_calculator(self) -> None:
        if self._cursor.count == self._cursor.step_start and (calculator := global_calculator()):
            check_sizes(calculator, self.loader.batch_sampler, self._cursor.count)

    @property
    def _phase_start(self) -> int:
        return self.job["consumed_train_samples"] - self.job.position

    def _report(self, skipped: int, how: str) -> None:
        job, dataset, name = self.job, self._dataset, self.settings.get("name")
        if isinstance(dataset, JobCorpus):
            data = f"{len(dataset)} rows from {len(dataset.names)} sources (the mix and the run's length may change)"
            clock = cast(CorpusOrder, as_skipping(self._cursor.plan.order).order).clock
            rows = (tokens := self.settings.get("train_tokens")) and clock.floor(tokens_in("train_tokens", tokens))
            if rows and abs(rows - job.last_count) >= job["global_batch_size"]:
                _say(f"train_tokens is {rows} rows, but Megatron's arguments end the run, after {job.last_count}.")
        else:
            checked = "edits are checked"
            if not (self._cursor.data and self._cursor.data.fingerprint):
                checked = "it has no fingerprint, so edits are not checked"
            elif not self._strict:
                checked = "strict=false lets any edit through"
            elif job.position and self._cursor.plan.data is None:
                checked = "it could not be compared with the checkpoint's, so only later edits will be checked"
            data = f"{len(dataset)} samples of {type(dataset).__name__} ({checked})"
        order = f"name={name}" if name else f"Megatron's {job['dataloader_type']} order"
        skips = f", skipping {skipped} samples" if skipped else ""
        _say(f"{order} over {data}, with data_parallel_size={job.data_parallel_size}{skips}; {how}.")

    def _loader_over(self, dataset: Any, **originals: Any) -> ResumableLoader:
        theirs: Any = getattr(self._stock, "batch_sampler", None)
        if type(theirs).__name__ not in _SAMPLERS.get(self.job["dataloader_type"], ()):
            raise unknown_version(f"its {self.job['dataloader_type']} loader has a {type(theirs).__name__} as sampler")
        settings = dataset.sampler_settings if isinstance(dataset, JobCorpus) else self.settings
        sampler = self.job.sampler(dataset, originals | settings, live_sizes(self.job), theirs.data_parallel_rank)
        options = options_of(self._stock, "generator")
        return ResumableLoader(dataset, sampler, **options_in(options | self.settings))

    def _adopt(self, saved: Saved) -> Any:
        if self.settings:
            raise SamplerConfigError(
                f"With --dataloader-type external the script builds the loader, so {', '.join(self.settings)} would "
                "have no effect.\nUse single or cyclic, or give the keys to the script's own loader."
            )
        if not isinstance(self._dataset, ExternalIterator):
            _say("nothing is in force, because the script's external loader isn't ours.")
            return self._dataset
        self.loader = self._dataset.loader
        how = self._resume(saved) if saved.record else "no state was loaded"
        # Bridge restores later, and gives no job here.
        if saved.job and self.job.position and self.loader.consumed_samples == 0 and self.loader.check_calculator:
            raise forgotten_resume(self.job.iteration)
        _say(f"the script's external_iterator; {how}.")
        return self._dataset

    def _resume(self, saved: Saved) -> str:
        position, done = self.job.position, self.job.iteration - self.job.first_iteration
        if isinstance(identity := control_of(self.loader.batch_sampler).data, MegatronIdentity):
            identity.may_pass_over = allows(self._keys, "unread_rows")
        try:
            if not position:
                if self.job.iteration and saved.record is not None:  # A phase begins.
                    self._check_kind(read_record(saved.record))
                return "the data starts afresh"
            record = None if saved.record is None else read_record(saved.record)
            has_read = record or not saved.job or saved.job["consumed_train_samples"]
            if self._record.corpus and has_read and not (record and record.corpus):
                how = self._go_on_as_corpus(saved, record)
            else:
                how = self._load(record) if record else self._take_over(saved)
        except StateMismatchError as error:
            if self._strict:
                raise
            how = (
                f"the checkpoint's position alone, as strict=false allows, so any of the "
                f"{self.job['consumed_train_samples']} samples trained on so far may repeat "
                f"({str(error).splitlines()[0].rstrip('.')})"
            )
            self._go_to(position, done)
            self._record.unknown_steps = done
        cursor = control_of(self.loader.batch_sampler)
        if isinstance(cursor.data, MegatronIdentity) and cursor.plan.data and cursor.data.remixes(cursor.plan.data):
            self._record.unknown_steps = done
        if (again := self.loader.consumed_samples - position) > 0:
            if self._strict and self.job["override_ckpt_iteration"] is None:
                raise StateMismatchError(
                    f"The checkpoint is at sample {self.loader.consumed_samples} of its data, but Megatron now goes on "
                    f"from {position}.\nGoing on would repeat tokens. Restore --phase-transition-iterations, or pass "
                    "strict=false."
                )
            how += f", but {again} samples earlier, so those repeat"
        if again:
            self.loader.consumed_samples = position
        return f"iteration {self.job.iteration + 1} goes on from {how}"

    def _go_to(self, position: int, done: int) -> None:
        """Without state. Later steps must still have the numbers of Megatron's iterations, which skips go by."""
        steps = Steps().continued(0, live_sizes(self.job).thresholds)
        if steps.count(position) != done and self.job["dataloader_type"] != "external":
            sizes = BatchSchedule(self.job.past_steps()[0].stages)
            self.loader = self._loader_over(self.loader.dataset, original_global_batch_size=sizes)
        self.loader.load_state_dict({"consumed_samples": position}, strict=False)

    def _check_kind(self, record: Record) -> None:
        if record.corpus != self._record.corpus:
            had, remedy = ("with", "Give it again") if record.corpus else ("without", "Leave it out")
            raise StateMismatchError(
                f"The checkpoint was saved {had} name=corpus, so it had another kind of data.\nGoing on would repeat "
                f"tokens. {remedy}, start afresh with --finetune, or pass strict=false."
            )

    def _load(self, record: Record) -> str:
        self._check_kind(record)
        self.loader.load_state_dict(record.state)
        self._record.unknown_steps, self._record.validation_layout = record.unknown_steps, record.validation_layout
        if record.held_out not in ("", self._record.held_out):
            return "the checkpoint's state, but the held-out shards have changed, and so will the losses on them"
        return "the checkpoint's state"

    def _go_on_as_corpus(self, saved: Saved, record: Record | None) -> str:
        with surveying(Access(self.settings.get("storage_options"))):
            past, count = past_for_corpus(self._dataset, self.job, saved, self._keys)
        self.loader.load_state_dict(write_state(past, count))
        if record:
            self._record.unknown_steps = record.unknown_steps
        elif saved.job:
            self._record.unknown_steps = saved.job.past_steps()[1]
        return describe_takeover(control_of(self.loader.batch_sampler).plan, count)

    def _take_over(self, saved: Saved) -> str:
        stock = saved.job
        if stock and not stock["consumed_train_samples"]:  # Megatron makes up a count from the iteration.
            self._go_to(self.job.position, self.job.iteration - self.job.first_iteration)
            return "a checkpoint that has had no data, such as a converter's"
        if "name" in self.settings:
            raise StateMismatchError(
                f"Megatron began this run in its own order, and name={self.settings['name']} is another.\n"
                "Going on would repeat tokens. Leave name out, start afresh with --finetune, or pass strict=false."
            )
        if self.job["dataloader_type"] == "cyclic" and not saved.has_ranks:
            raise StateMismatchError(
                "The cyclic order depends on the number of data-parallel ranks, which the checkpoint doesn't record.\n"
                f"If it wasn't {self.job.data_parallel_size}, as now, samples would repeat. Give the number that the "
                "job had as original_data_parallel_size."
            )
        blend, stock = stocks_blend(self._dataset, self.job, stock, self._keys), stock or self.job
        self.loader.load_state_dict(write_state(stock.past(blend, len(self._dataset), self.settings), stock.position))
        self._record.unknown_steps, self._record.validation_layout = stock.past_steps()[1], stock.validation_layout
        ranks = f", made with data_parallel_size={stock.data_parallel_size}" if saved.has_ranks else ""
        return f"stock Megatron's checkpoint{ranks}, which can't show an edit inside a file"

    def record(self, consumed_train_samples: int) -> dict[str, Any] | None:
        """What a checkpoint at this count holds, in JSON types."""
        if not self.loader_is_built:
            return None
        position = consumed_train_samples - self._phase_start
        return vars(replace(self._record, state=control_of(self.loader.batch_sampler).state(position)))

    def __iter__(self) -> TrainingData:
        if self._workers_seed is None:
            self._workers_seed = drawn_seed()
        return self

    def __next__(self) -> Any:
        plan, count = self._cursor.plan, self._cursor.count
        self._check_calculator()
        if self.end and self._phase_start + plan.steps.ceil(count + 1) > self.end.consumed_samples:
            raise SamplerConfigError(self.end.message)  # For a script with a training step of its own.
        epoch = plan.order.epoch_at(count)
        if self._workers_seed is None or (self._epoch not in (None, epoch) and not self.loader.persistent_workers):
            self._workers_seed = drawn_seed()
        self._epoch, self.loader.generator = epoch, self.settings.get("generator") or self._workers_seed
        return next(self._batches)


def _say(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"megasamplers: {line}", flush=True)  # As Megatron reports: a script may never set up logging.
