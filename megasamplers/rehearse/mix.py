"""What `sampler=corpus` adds to a scenario: its sources, an edit to them at the restart, and that edit's reference."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megasamplers._values import optional_whole
from megasamplers.config.keys import ROW_KEYS
from megasamplers.corpus.order import normalised
from megasamplers.errors import SamplerConfigError
from megasamplers.rehearse.corpus import Corpus, read_corpus
from megasamplers.rehearse.job import Job
from megasamplers.rehearse.settings import Data, Resume
from megasamplers.rehearse.sources import GENERATED_DATA_PATH, MarkedCorpus, open_dataset, write_sources

_FEWEST_ROWS = 30


def corpus_job(data: Data, sampler: dict[str, Any], folder: Path) -> tuple[str, Job]:
    """What to call the data, and a job of no length. Without a `data_path`, sources are written to `folder`."""
    rows = {key: sampler[key] for key, (_, default) in ROW_KEYS.items() if sampler[key] not in (None, default)}
    if rows.pop("part", "train") != "train":
        raise SamplerConfigError("A held-out part starts at 0 on every pass, and has no position. Remove sampler.part.")
    seq_length = optional_whole("sampler.seq_length", sampler["seq_length"], 1) or data.seq_length
    rows |= {"seq_length": seq_length, "seed": sampler["seed"] or 0, "weights": sampler["weights"]}
    rest = {key: value for key, value in sampler.items() if key not in (*ROW_KEYS, "weights")}
    if sampler["temperature"] is not None and sampler["weights"] is not None:
        raise SamplerConfigError("sampler.temperature and sampler.weights both set the weights. Keep one of the two.")
    if "data_path" in rows:
        if data.path is not None or data.synthetic is not None:
            raise SamplerConfigError("sampler.data_path gives the data, so remove data.path and data.synthetic.")
        return "your corpus", Job(rows, rest, 0, 0, directory=os.getcwd())
    name, arguments = read_corpus(replace(data, seq_length=seq_length))
    if arguments["samples"] < _FEWEST_ROWS:
        raise SamplerConfigError(
            f"The data ({name}) is too short to cut three sources from: {arguments['samples']} rows, of the "
            f"{_FEWEST_ROWS} needed.\nGive a longer data.path or a larger data.max_samples, or lower data.seq_length."
        )
    write_sources(folder, Corpus(**arguments), seq_length)
    rows["data_path"] = GENERATED_DATA_PATH if sampler["temperature"] is None else GENERATED_DATA_PATH.split()[1::2]
    return name, Job(rows, rest, 0, 0, directory=str(folder))


def edited(job: Job, resume: Resume) -> Job:
    """`job` with the restart's edit to the mix, if there is one."""
    if resume.data_path is None and resume.weights is None:
        return job
    if "data_path" not in job.corpus:
        raise SamplerConfigError("resume.weights and resume.data_path edit a corpus. Add sampler=corpus.")
    if keys := [key for key in ("changes", "temperature", "max_epochs") if job.sampler[key] is not None]:
        raise SamplerConfigError(
            f"sampler.{keys[0]} can't be rehearsed beside an edit to the mix, because the unbroken run sets its own "
            "weights.\nRehearse one at a time."
        )
    data_path = job.corpus["data_path"] if resume.data_path is None else resume.data_path
    return replace(job, corpus=job.corpus | {"data_path": data_path, "weights": resume.weights})


def with_planned_edit(job: Job, later: Job, position: int) -> Job:
    """A job that needs no restart for the edit: it lists every source from the start, and has an entry in `changes`."""
    arguments = job.corpus | {"later": later.corpus}
    every_source, new = open_dataset(arguments), _weights(open_dataset(later.corpus))
    weights = [new.get(identity, 0.0) for identity in every_source.identities]
    same = np.array_equal(normalised(np.array(weights)), normalised(every_source.weights_from({})))
    changes = [] if same else [[position, dict(zip(every_source.names, weights, strict=True))]]
    return replace(job, corpus=arguments, sampler=job.sampler | {"changes": changes})


def describe_weights(corpus: MarkedCorpus) -> str:
    weights = normalised(corpus.weights_from({}))
    shares = [f"{os.path.basename(name)} {weight:.3g}" for name, weight in zip(corpus.names, weights, strict=True)]
    return ", ".join(shares[:6] + ["..."] * (len(shares) > 6))


def _weights(corpus: MarkedCorpus) -> dict[str, float]:
    return dict(zip(corpus.identities, corpus.weights_from({}).tolist(), strict=True))
