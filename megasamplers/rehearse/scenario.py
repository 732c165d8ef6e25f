"""From settings to the three launches of a rehearsal. Whatever can't work is refused here, before any starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megasamplers._values import listed, number, optional_whole, shown, whole
from megasamplers.config import build_dataloader
from megasamplers.config.blend import is_number
from megasamplers.config.lengths import names_a_place
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.loader import ResumableLoader
from megasamplers.orders.base import as_skipping
from megasamplers.rehearse.corpus import read_corpus
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.ledger import Mix
from megasamplers.rehearse.mix import corpus_job, edited, mix_of
from megasamplers.rehearse.settings import Resume, Settings, Train
from megasamplers.rehearse.sources import MarkedCorpus, open_dataset
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import control_of
from megasamplers.sampling.steps import ceil_div

_MAX_RANKS = 64  # Each is a process on this machine, as is each of its workers.
_MAX_WORKERS = 16
_NOT_THE_USERS = {
    "data_parallel_size": "Set ranks and resume.ranks.",
    "data_parallel_rank": "Each process finds its own.",
    "total_samples": "Set data.max_samples.",
    "consumed_samples": "Both runs start at 0. To resume from a count, set resume.bare_count=true.",
}


@dataclass(frozen=True)
class Leg:
    name: str
    ranks: int
    job: Job


@dataclass(frozen=True)
class Scenario:
    """The unbroken and the killed leg share a layout, because NVIDIA's shuffles depend on the one a run begins with."""

    data: str
    samples: int  # In the dataset.
    epochs: int
    unbroken: Leg
    killed: Leg
    resumed: Leg
    tolerance: float
    timeout: float
    mix: Mix | None


def plan_scenario(settings: Settings, folder: Path) -> Scenario:
    """`folder` is for the files of a generated corpus, and has to last as long as the runs."""
    if settings.sampler["name"] == "corpus":
        data, job = corpus_job(settings.data, _training_sampler(settings.sampler, 0), folder)
    else:
        data, arguments = read_corpus(settings.data)
        job = Job(arguments, _training_sampler(settings.sampler, arguments["samples"]), 0, 0)
    with _inside(job.directory):
        return _planned(settings, data, job)


def _planned(settings: Settings, data: str, job: Job) -> Scenario:
    ranks = whole("ranks", settings.ranks, 1, _MAX_RANKS)
    later_ranks = whole("resume.ranks", settings.resume.ranks, 1, _MAX_RANKS)
    epochs = whole("train.epochs", settings.train.epochs, 1, 1000)
    tolerance, timeout = _not_negative("tolerance", settings.tolerance), _not_negative("timeout", settings.timeout)
    corpus, sampler, later = open_dataset(job.corpus), job.sampler, _later_job(job, settings.resume)
    is_edited, is_corpus = later.corpus != job.corpus, isinstance(corpus, MarkedCorpus)
    samples = min(len(corpus), whole("data.max_samples", settings.data.max_samples, 1, 2**20))

    too_short = SamplerConfigError(
        f"The data ({data}) is too short: {samples} samples of {job.corpus['seq_length']} "
        f"{'tokens' if is_corpus else 'bytes'} are fewer than the 3 steps that a kill in mid-epoch needs.\nGive "
        f"{'more data' if is_corpus else 'a longer data.path'} or a larger data.max_samples, or lower "
        f"{'sampler' if is_corpus else 'data'}.seq_length or the batch size."
    )
    if isinstance(size := sampler.get("global_batch_size"), int) and samples < size:
        raise too_short
    with _explained(f"With ranks={ranks}"):
        loader = _loader(corpus, sampler, ranks)
        plan = control_of(loader.batch_sampler).plan
        plan.layout.check_steps(plan.steps, 0)  # A sampler leaves a ramp-up's early sizes until its first pass.
    _check_steps_keep_their_size(sampler, ranks, later.sampler, later_ranks)
    # A real corpus's epoch would take days.
    one_epoch, steps = (
        _steps_to_reach(plan, n * samples if is_corpus else plan.order.epoch_start(n)) for n in (1, epochs)
    )
    if one_epoch < 3:
        raise too_short
    cut = as_skipping(plan.order)
    # Saved state refuses an edit while a skip is still to come.
    past_skips = plan.steps.count(cut.after_cuts(cut.ranges[-1][0])) + 1 if cut.ranges and is_edited else 0
    kill, every = _kill_and_interval(settings.train, steps, one_epoch // 2, past_skips)

    saved_step = (kill - 1) // every * every
    position = {"consumed_samples": plan.steps.after(saved_step)}
    with _explained(f"On resuming with {'the edited mix and ' * is_edited}resume.ranks={later_ranks}"):
        later_corpus = open_dataset(later.corpus) if is_edited else corpus
        later_loader = _loader(later_corpus, later.sampler, later_ranks)
        if later.bare_count:
            _loader(later_corpus, later.sampler | position, later_ranks)
        if is_edited or not later.bare_count:
            later_loader.load_state_dict(loader.state_dict() | position)
            later_loader.global_batches()

    job, later = (replace(each, steps=steps, checkpoint_every=every) for each in (job, later))
    # No config can plan an edit of shards, so the unbroken run hands its state to a loader with the edited one.
    reference = replace(job, corpus=later.corpus, before=replace(job, steps=saved_step)) if is_edited else job
    mix = mix_of(plan, control_of(later_loader.batch_sampler).plan, saved_step, is_edited) if is_corpus else None
    unbroken, killed = Leg("unbroken", ranks, reference), Leg("killed", ranks, replace(job, hold_after_step=kill))
    resumed = Leg("resumed", later_ranks, later)
    return Scenario(data, len(corpus), epochs, unbroken, killed, resumed, tolerance, timeout, mix)


def _kill_and_interval(train: Train, steps: int, middle: int, saved_at_least: int) -> tuple[int, int]:
    """The kill comes before that step's own checkpoint, so some work is always lost."""
    usual = optional_whole("train.checkpoint_every", train.checkpoint_every, 1) or 3
    default = min(max(2, middle, ceil_div(saved_at_least, usual) * usual + 1), steps)
    kill = optional_whole("train.kill_after_step", train.kill_after_step, 2, steps) or default
    return kill, optional_whole("train.checkpoint_every", train.checkpoint_every, 1, kill - 1) or min(3, kill - 1)


def _later_job(job: Job, resume: Resume) -> Job:
    job = edited(job, resume)
    sampler = dict(job.sampler)
    if resume.micro_batch_size is not None:
        if "micro_batch_size" not in sampler:
            raise SamplerConfigError(f"resume.micro_batch_size is set, but {sampler['name']} has none. Remove it.")
        sampler["micro_batch_size"] = whole("resume.micro_batch_size", resume.micro_batch_size, 1)
    return replace(job, sampler=sampler, bare_count=resume.bare_count)


def _not_negative(name: str, value: float) -> float:
    if number(name, value) < 0:
        raise SamplerConfigError(f"{name}={value} is too small. It must be at least 0.")
    return value


def _training_sampler(given: Mapping[str, Any], samples: int) -> dict[str, Any]:
    if given["name"] == "evaluation" or given.get("evaluation"):
        raise SamplerConfigError(
            "An evaluation sampler starts at sample 0 on every pass, so it has no position to resume from.\n"
            "Rehearse a training sampler, such as sampler=shuffled."
        )
    set_keys = (
        key for key in _NOT_THE_USERS if given[key] is not None and (key, given[key]) != ("consumed_samples", 0)
    )
    if key := next(set_keys, None):
        raise SamplerConfigError(
            f"sampler.{key}={shown(given[key])} can't be set in a rehearsal. {_NOT_THE_USERS[key]}"
        )
    whole("sampler.num_workers", given["num_workers"], 0, _MAX_WORKERS)
    if given["multiprocessing_context"] != "fork":
        raise SamplerConfigError(
            f"sampler.multiprocessing_context={shown(given['multiprocessing_context'])} can't be rehearsed: unless "
            "workers are forked, SIGKILL leaves their semaphores behind. Leave it out."
        )
    sampler = {key: value for key, value in given.items() if key not in _NOT_THE_USERS}
    if names_a_place(lengths := sampler.get("lengths")):
        raise SamplerConfigError(f"sampler.lengths={shown(lengths)} can't be set in a rehearsal. The data has its own.")
    if sampler["name"] == "blend" and sampler["sizes"] is None:
        weights = sampler["weights"] or [1, 1]
        items = list(weights.values()) if isinstance(weights, Mapping) else listed("sampler.weights", weights)
        sources = max(sum(map(is_number, items)) or len(items), 1)  # Megatron's form has a name after each weight.
        sizes = [len(range(source, samples, sources)) for source in range(sources)]
        names = list(weights) if isinstance(weights, Mapping) else [item for item in items if not is_number(item)]
        sampler["sizes"] = (
            dict(zip(map(str, names), sizes, strict=True)) if len({*map(str, names)}) == sources else sizes
        )
    return sampler


def _loader(corpus: Any, sampler: Mapping[str, Any], ranks: int) -> ResumableLoader:
    loader = build_dataloader(corpus, sampler, data_parallel_rank=0, data_parallel_size=ranks)
    loader.global_batches()  # It refuses a layout that starves a rank, and loads nothing until it is iterated.
    return loader


def _steps_to_reach(plan: Plan, position: int) -> int:
    return plan.steps.count(position - 1) + 1


def _check_steps_keep_their_size(
    first: Mapping[str, Any], ranks: int, later: Mapping[str, Any], later_ranks: int
) -> None:
    if any(first.get(key) for key in ("global_batch_size", "step_batch_size_schedule", "batches_per_step")):
        return
    if ranks * first.get("micro_batch_size", 1) != later_ranks * later.get("micro_batch_size", 1):
        keep = f"resume.ranks={ranks} to keep the layout"
        budget = first["name"] == "token_budget"
        remedy = f"{keep}, or sampler.batches_per_step" if budget else f"sampler.global_batch_size, or {keep}"
        raise SamplerConfigError(
            f"A step of this {first['name']} sampler is one batch for each rank, so on another layout the same samples "
            f"fall into other steps, and the weights can't agree.\nSet {remedy}."
        )


@contextlib.contextmanager
def _inside(directory: str) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


@contextlib.contextmanager
def _explained(where: str) -> Iterator[None]:
    try:
        yield
    except SamplerConfigError as error:
        raise SamplerConfigError(f"{where}: {error}") from None
