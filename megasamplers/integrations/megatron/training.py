"""The training data of a job under `install()`: how it goes on from a checkpoint, and what it adds to the next."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from megasamplers.config import loader_options
from megasamplers.config.megatron import Job, Record, cuts, read_record
from megasamplers.datasets.megatron.edits import MegatronIdentity
from megasamplers.datasets.megatron.spare import WithSpareRows, stand_ins
from megasamplers.datasets.megatron.tables import Blend, describe, parts_of
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.megatron.corpus import JobCorpus
from megasamplers.integrations.megatron.external import ExternalIterator
from megasamplers.integrations.megatron.patching import unknown_version
from megasamplers.loading.calculator import check_sizes, global_calculator
from megasamplers.loading.loader import ResumableLoader
from megasamplers.orders.skipping import as_skipping
from megasamplers.sampling.sampler import cursor_of
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.state import read_plan, write_state
from megasamplers.sampling.steps import Steps
from megasamplers.tokens.indexed import IndexedDocuments

_OPTIONS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "collate_fn", "worker_init_fn")
_SAMPLERS = {  # Those whose order we have.
    "single": ("MegatronPretrainingSampler", "HybridCPMegatronPretrainingSampler"),
    "cyclic": ("MegatronPretrainingRandomSampler",),
    "batch": ("MegatronPretrainingBatchSampler",),
}


@dataclass(frozen=True)
class Saved:
    """What a checkpoint says about the data: our record, or else only the job that stock Megatron ran."""

    record: Any = None
    job: Job | None = None

    def steps(self) -> Steps | None:
        if self.record is None:
            return self.job.past_steps()[0] if self.job and self.job["consumed_train_samples"] else None
        with contextlib.suppress(StateMismatchError):  # The load will report it, unless strict=false.
            return read_plan(read_record(self.record).state).steps
        return None


def live_sizes(job: Job) -> BatchSchedule:
    return job.sizes(ramps=hasattr(global_calculator(), "start_global_batch_size"))


def reads_in_order(job: Job, settings: dict[str, Any]) -> bool:
    return settings.get("name", job["dataloader_type"]) in ("single", "sequential")


def skipped_samples(job: Job, settings: dict[str, Any], saved: Saved) -> int:
    """How much further into its data the whole run gets because of its skips."""
    if not {"skip_steps", "skip_samples"} & settings.keys():
        return 0
    if job["phase_transition_iterations"]:
        raise SamplerConfigError(
            "Each phase counts its samples from 0, so a skip would hit all of them.\nUse Megatron's "
            "--iterations-to-skip, or name=corpus, which counts through all phases."
        )
    past = saved.steps() if job.position else None
    steps = (past or Steps()).continued(job.position if past else 0, live_sizes(job).thresholds)
    return as_skipping(cuts(settings, steps)).reached(job.samples) - job.samples


class TrainingData(Iterator[Any]):
    """What Megatron iterates over in place of its DataLoader. It never ends."""

    loader: ResumableLoader

    def __init__(self, dataset: Any, job: Job, settings: dict[str, Any], stock_loader: Any) -> None:
        """Megatron's own loader is never read. It shows the rank, and the options that this version wants."""
        self.job, self.settings = job, {key: value for key, value in settings.items() if key != "strict"}
        self._dataset, self._stock, self._strict = dataset, stock_loader, settings.get("strict", True)
        self._record = Record(None, job.validation_layout, folder=os.getcwd(), corpus=isinstance(dataset, JobCorpus))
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
        how = self._resume(saved)
        self._cursor, self._batches = cursor_of(self.loader.batch_sampler), self._for_ever()
        if isinstance(dataset, WithSpareRows):
            dataset.stand_ins = stand_ins(self._cursor.plan.order, self._record.spare_rows)
        if not quiet:
            self._report(skipped, how)
        return self

    def _report(self, skipped: int, how: str) -> None:
        job, dataset, name = self.job, self._dataset, self.settings.get("name")
        if isinstance(dataset, JobCorpus):
            data = f"{len(dataset)} rows from {len(dataset.names)} sources (the mix and the run's length may change)"
        else:
            checked = "edits are checked" if self._cursor.data else "it has no fingerprint, so edits are not checked"
            data = f"{len(dataset)} samples of {type(dataset).__name__} ({checked})"
            if (short := min(job.samples + skipped - len(dataset) - self._record.spare_rows, skipped)) > 0:
                message = f"The dataset has no new rows for {short} skipped samples, so the run's end repeats as many."
                warnings.warn(message, stacklevel=1)
        if job["logits_load_dir"] and (name or skipped):
            message = (
                "--logits-load-dir pairs logits with rows by their place, so the teacher's run needs these keys too."
            )
            warnings.warn(message, stacklevel=1)
        order = f"name={name}" if name else f"Megatron's {job['dataloader_type']} order"
        skips = f", skipping {skipped} samples" if skipped else ""
        _say(f"{order} over {data}, with data_parallel_size={job.data_parallel_size}{skips}; {how}.")

    def _loader_over(self, dataset: Any, **originals: Any) -> ResumableLoader:
        theirs: Any = getattr(self._stock, "batch_sampler", None)
        if type(theirs).__name__ not in _SAMPLERS.get(self.job["dataloader_type"], ()):
            raise unknown_version(f"its {self.job['dataloader_type']} loader has a {type(theirs).__name__} as sampler")
        settings = dataset.sampler_settings if isinstance(dataset, JobCorpus) else self.settings
        sampler = self.job.sampler(dataset, originals | settings, live_sizes(self.job), theirs.data_parallel_rank)
        options = {name: getattr(self._stock, name) for name in _OPTIONS}
        return ResumableLoader(dataset, sampler, **loader_options(options | self.settings))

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
        _say(f"the script's external_iterator; {self._resume(saved) if saved.record else 'no state was loaded'}.")
        return self._dataset

    def _resume(self, saved: Saved) -> str:
        if not (position := self.job.position):
            if self._strict and self.job.iteration and saved.record is not None:  # A phase begins.
                self._check_kind(read_record(saved.record))
            return "the data starts afresh"
        done = self.job.iteration - self.job.first_iteration
        try:
            how = self._take_over(saved.job) if saved.record is None else self._load(read_record(saved.record))
        except StateMismatchError as error:
            if self._strict:
                raise
            how = f"the checkpoint's position alone, as strict=false allows ({str(error).splitlines()[0].rstrip('.')})"
            self._go_to(position, done)
            self._record.unknown_steps = done
        cursor = cursor_of(self.loader.batch_sampler)
        if isinstance(cursor.data, MegatronIdentity) and cursor.plan.data and cursor.data.remixes(cursor.plan.data):
            self._record.unknown_steps = done
        if self.loader.consumed_samples > position and self._strict and self.job["override_ckpt_iteration"] is None:
            raise StateMismatchError(
                f"The checkpoint is at sample {self.loader.consumed_samples} of its data, but Megatron now goes on "
                f"from {position}.\nGoing on would repeat tokens. Restore --phase-transition-iterations, or pass "
                "strict=false."
            )
        if self.loader.consumed_samples != position:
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
        return "the checkpoint's state"

    def _take_over(self, stock: Job | None) -> str:
        if stock and not stock["consumed_train_samples"]:  # Megatron makes up a count from the iteration.
            self._go_to(self.job.position, self.job.iteration - self.job.first_iteration)
            return "a checkpoint that has had no data, such as a converter's"
        if "name" in self.settings:
            raise StateMismatchError(
                f"Megatron began this run in its own order, and name={self.settings['name']} is another.\n"
                "Going on would repeat tokens. Leave name out, start afresh with --finetune, or pass strict=false."
            )
        blend, stock = self._blend_of(stock), stock or self.job
        self.loader.load_state_dict(write_state(stock.past(blend, len(self._dataset), self.settings), stock.position))
        self._record.unknown_steps, self._record.validation_layout = stock.past_steps()[1], stock.validation_layout
        return f"stock Megatron's checkpoint, made with data_parallel_size={stock.data_parallel_size}"

    def _blend_of(self, stock: Job | None) -> Blend | None:
        """The dataset that stock Megatron had, if the script builds today's in the usual way."""
        if stock is None or (today := describe(self._dataset)) is None:
            return None
        files = {source.path: part.dataset for source, part in zip(today.sources, parts_of(self._dataset), strict=True)}
        reason = "the script doesn't build it from the arguments as pretrain_gpt.py does"
        try:
            if self.job.blend(files.__getitem__) == today:
                return stock.blend(lambda path: files[path] if path in files else IndexedDocuments(path))
        except KeyError:
            pass
        except SamplerConfigError as error:
            reason = f"a file of that is gone: {error}"
        warnings.warn(
            f"The dataset can't be compared with the one that stock Megatron had, because {reason}.", stacklevel=1
        )
        return None

    def record(self, consumed_train_samples: int) -> dict[str, Any] | None:
        """What a checkpoint at this count holds, in JSON types."""
        if not self.loader_is_built:
            return None
        position = consumed_train_samples - (self.job["consumed_train_samples"] - self.job.position)
        return vars(replace(self._record, state=cursor_of(self.loader.batch_sampler).state(position)))

    def __iter__(self) -> TrainingData:
        if self._workers_seed is None:
            self._draw_seed()
        return self

    def __next__(self) -> Any:
        plan, count = self._cursor.plan, self._cursor.count
        if count == self._cursor.step_start and (calculator := global_calculator()):
            check_sizes(calculator, self.loader.batch_sampler, count)
        if count >= len(self._dataset) and self.job["dataloader_type"] == "single" and "name" not in self.settings:
            raise SamplerConfigError(
                f"The dataset's {len(self._dataset)} samples are used up, and going on would repeat them.\nMegatron "
                "builds enough for --train-samples; with a batch schedule, --train-iters gives too few."
            )
        epoch = plan.order.epoch_at(count)
        if self._workers_seed is None or (self._epoch not in (None, epoch) and not self.loader.persistent_workers):
            self._draw_seed()
        self._epoch, self.loader.generator = epoch, self.settings.get("generator") or self._workers_seed
        return next(self._batches)

    def _draw_seed(self) -> None:
        """Each pass of a stock loader takes a number from the global generator, and all later draws depend on that."""
        self._workers_seed = torch.Generator().set_state(torch.get_rng_state())
        torch.empty((), dtype=torch.int64).random_()

    def _for_ever(self) -> Iterator[Any]:
        while True:
            yield from self.loader


def _say(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"megasamplers: {line}", flush=True)  # As Megatron reports: a script may never set up logging.
