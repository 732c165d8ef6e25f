"""What `sampler=corpus` adds to a scenario: its sources, an edit to them at the restart, and what a judge must know."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from megasamplers._values import optional_whole
from megasamplers.config.keys import ROW_KEYS
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.summary import describe_edit
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import as_skipping
from megasamplers.rehearse.corpus import Corpus, read_corpus
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.ledger import Listing, Mix, Recut
from megasamplers.rehearse.settings import Data, Resume
from megasamplers.rehearse.sources import GENERATED_DATA_PATH, is_corpus, key_of, write_sources
from megasamplers.sampling.plan import Plan

_FEWEST_ROWS = 30  # For each shard of a source. The smallest source gets a tenth.


def corpus_job(data: Data, sampler: dict[str, Any], folder: Path) -> tuple[str, Job]:
    """What to call the data, and a job of no length. If the config names no files, sources are written to `folder`."""
    rows = {key: sampler[key] for key, (_, default) in ROW_KEYS.items() if sampler[key] not in (None, default)}
    if rows.pop("part", "train") != "train":
        raise SamplerConfigError("A held-out part starts at 0 on every pass, and has no position. Remove sampler.part.")
    seq_length = optional_whole("sampler.seq_length", sampler["seq_length"], 1) or data.seq_length
    rows |= {"seq_length": seq_length, "seed": sampler["seed"] or 0}
    rows |= {key: sampler[key] for key in ("weights", "stages", "changes")}
    rest = {key: value for key, value in sampler.items() if key not in (*ROW_KEYS, "weights", "seq_length")}
    if sampler["temperature"] is not None and sampler["weights"] is not None:
        raise SamplerConfigError("sampler.temperature and sampler.weights both set the weights. Keep one of the two.")
    if is_corpus(rows):
        if (data.path, data.synthetic, data.shards) != (None, None, None):
            raise SamplerConfigError("The sampler names the data, so remove data.path, data.synthetic and data.shards.")
        return "your corpus", Job(rows, rest, 0, 0, directory=os.getcwd())
    name, arguments = read_corpus(replace(data, seq_length=seq_length))
    shards = optional_whole("data.shards", data.shards, 1, 1000)
    if arguments["samples"] < (needed := _FEWEST_ROWS * (shards or 1)):
        raise SamplerConfigError(
            f"The data ({name}) is too short to cut {3 * (shards or 1)} files from: {arguments['samples']} rows, of "
            f"the {needed} needed.\nGive a longer data.path or a larger data.max_samples, or lower data.seq_length."
        )
    special = [optional_whole(f"sampler.{key}", rows.get(key), -(2**31)) for key in ("eod_token", "pad_token")]
    write_sources(folder, Corpus(**arguments), seq_length, shards, [token for token in special if token is not None])
    rows["data_path"] = GENERATED_DATA_PATH if sampler["temperature"] is None else GENERATED_DATA_PATH.split()[1::2]
    return name, Job(rows | {"generated": True}, rest, 0, 0, directory=str(folder))


def edited(job: Job, resume: Resume) -> Job:
    """`job` after the restart. Shards come and go through its keys alone, so no file is ever touched."""
    edit = {key: getattr(resume, key) for key in ("weights", "data_path", "sources", "exclude")}
    edit["seq_length"] = optional_whole("resume.seq_length", resume.seq_length, 1)
    edit = {key: value for key, value in edit.items() if value is not None}
    if not is_corpus(job.corpus):
        if edit:
            raise SamplerConfigError(f"resume.{next(iter(edit))} edits a corpus. Add sampler=corpus.")
        return job
    # A data_path brings its own weights.
    gone = ("sources", "weights") if "data_path" in edit else ("data_path",) if "sources" in edit else ()
    corpus = {key: value for key, value in job.corpus.items() if key not in gone} | edit
    # A bare count is there to show the damage, which a corpus of shards would otherwise refuse to do.
    return replace(job, corpus=corpus, sampler=job.sampler | ({"unedited": True} if resume.bare_count else {}))


def mix_of(first: Plan, later: Plan, saved_step: int, is_edited: bool) -> Mix:
    """`later` is the plan that takes over from `first` after that step."""
    cut = as_skipping(later.order)
    before, order = (cast(CorpusOrder, as_skipping(plan.order).order) for plan in (first, later))
    skipped: dict[int, Counter[str]] = {}
    for start, stop in cut.ranges:
        rows = zip(order.account.shards, (order.given(stop) - order.given(start)).tolist(), strict=True)
        step = later.steps.count(cut.after_cuts(start)) + 1
        skipped.setdefault(step, Counter()).update({key_of(shard): count for shard, count in rows if count})
    edit = "; ".join(describe_edit(before, order, cut.uncut(later.steps.after(saved_step)))) or "none to the order"
    return Mix(
        {1: _listing(before), saved_step + 1: _listing(order)},
        skipped,
        edit if is_edited else None,
        _recut(before, order),
    )


def _recut(before: CorpusOrder, order: CorpusOrder) -> dict[str, Recut]:
    was, now = before.account.shards, order.account.shards
    sizes = (size for edit in order.account.edits[len(before.account.edits) :] for size in edit.sizes)
    return {
        key_of(now[n]): Recut(was[n].rows, was[n].length, now[n].rows, length, None if gives_up else now[n].inputs)
        for n, _, length, gives_up in sizes
        if n < len(was) and was[n].rows
    }


def _listing(order: CorpusOrder) -> Listing:
    account = order.account
    listing: Listing = [{} for _ in account.sources]
    for place in account.listed_shards:
        if (shard := account.shards[place]).rows:
            listing[account.standing.source[place]][key_of(shard)] = shard.rows
    return listing
