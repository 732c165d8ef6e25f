"""The dataset that stock Megatron had. Its checkpoint holds only arguments, and what those name may have changed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megasamplers.config.megatron import Job, read_record
from megasamplers.corpus.dataset import Corpus
from megasamplers.corpus.takeover import as_corpus, refusal
from megasamplers.documents.indexed import IndexedDocuments
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.integrations.megatron.corpus import JobCorpus
from megasamplers.integrations.megatron.refusals import allows
from megasamplers.integrations.megatron.saved import Saved
from megasamplers.megatron_data.arguments import LISTS, data_paths, list_file, paths_and_weights, saved_list
from megasamplers.megatron_data.tables import Blend, describe, parts_of
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.state import read_count, read_plan

_WHERE = (
    "Give original_data_path: the weights and files that the job had, as for --data-path, each where it lies today."
)
_SAY = f"{_WHERE} If the files are deleted, allow=[unchecked_edit] goes on without a check."
_UNDO = "Make no edit until the launcher has saved a checkpoint, or give allow=[unchecked_edit]."


def stocks_blend(dataset: Any, job: Job, stock: Job | None, settings: Mapping[str, Any]) -> Blend | None:
    """None if it is unknown and the job may go on all the same."""
    if (today := describe(dataset)) is None:
        return None
    files = {source.path: part.dataset for source, part in zip(today.sources, parts_of(dataset), strict=True)}
    try:
        if stock is None:
            raise _unknown("its arguments weren't found", "If the data is as it was, give allow=[unchecked_edit].")
        words = _list_of(stock, job, settings.get("original_data_path"))
        if not _is_built_as_usual(job, files, today):
            if _inputs(stock, words) != _inputs(job, _words(job)):
                raise _unknown(
                    "the arguments are edited, and the script doesn't use them as pretrain_gpt.py does", _UNDO
                )
            return None
        try:
            return _with_list(stock, words).blend(lambda path: files[path] if path in files else IndexedDocuments(path))
        except SamplerConfigError as error:
            raise _unknown(f"a file of it can't be read: {str(error).splitlines()[0].rstrip('.')}", _SAY) from None
    except StateMismatchError:
        if allows(settings, "unchecked_edit"):
            return None
        raise


def past_for_corpus(corpus: JobCorpus, job: Job, saved: Saved, settings: Mapping[str, Any]) -> tuple[Plan, int]:
    return past_of(corpus, corpus.sampler_settings["seed"], saved, settings, job, corpus.script_differs)


def past_of(
    corpus: Corpus,
    seed: int,
    saved: Saved,
    settings: Mapping[str, Any],
    job: Job | None = None,
    differs: str | None = None,
) -> tuple[Plan, int]:
    """What a job without name=corpus has read, as the past of this corpus, and its count. `job` is a live one."""
    stock, unchecked = saved.job, allows(settings, "unchecked_edit")
    if stock and stock.first_iteration:
        raise refusal(f"it is in a phase that began at iteration {stock.first_iteration}, and earlier ones are unknown")
    if saved.record is not None:
        record = read_record(saved.record)
        past, count, folder = read_plan(record.state), read_count(record.state), record.folder
    elif stock is None:
        raise refusal("its arguments weren't found in the checkpoint")
    else:
        past = _stocks_past(stock, job or stock, None if unchecked else differs, settings)
        count, folder = stock.position, ""
    cache = (stock and stock["data_cache_path"]) or ""
    cache = cache and os.path.abspath(os.path.join(folder, cache))
    return as_corpus(past, count, corpus, seed, cache, folder, unchecked), count


def _stocks_past(stock: Job, job: Job, script_differs: str | None, settings: Mapping[str, Any]) -> Plan:
    """Under name=corpus no dataset of Megatron's is built, so there is none to compare with."""
    if stock["dataloader_type"] != "single":
        raise refusal(f"it had --dataloader-type {stock['dataloader_type']}, and only single reads each file in order")
    if flag := next((name for name in ("sft", "fim_data", "mock_data") if stock[name]), None):
        raise refusal(f"it had --{flag.replace('_', '-')}")
    if script_differs:
        raise refusal(
            f"the script {script_differs}, so the checkpoint's arguments may not say what it has read",
            "Resume under the launcher without name, save a checkpoint, and take that one over.",
        )
    words = _list_of(stock, job, settings.get("original_data_path"), _WHERE)
    try:
        blend = _with_list(stock, words).blend(IndexedDocuments)
    except SamplerConfigError as error:
        raise refusal(f"a file of it can't be read: {str(error).splitlines()[0].rstrip('.')}", _WHERE) from None
    return stock.past(blend, blend.size, {})


def _list_of(stock: Job, job: Job, given: list[str] | None, remedy: str = _SAY) -> list[str]:
    """Stock's weights and paths, with each file where it lies today."""
    try:
        saved = saved_list(stock.arguments, stock.saved_at)
    except SamplerConfigError as error:
        if given is None:
            raise _unknown(str(error).rstrip("."), remedy) from None
        return given
    if given is None:
        gone = not all("://" in path or os.path.exists(f"{path}.idx") for path in paths_and_weights(saved)[0])
        return _words(job) if gone and _wherever(saved) == _wherever(_words(job)) else saved
    # A list in a file may have been edited while the job ran, but one on the command line is certain.
    if not list_file(stock.arguments) and _shares(given) != _shares(saved):
        raise SamplerConfigError(
            f"original_data_path is '{' '.join(given)}', but the checkpoint says that the job had '{' '.join(saved)}'."
            "\nGive those weights in that order, and change only where the files lie."
        )
    return given


def _words(job: Job) -> list[str]:
    return [str(word).strip() for word in data_paths(job.arguments)[0]["train"] or ()]


def _shares(words: list[str]) -> tuple[int, list[float]]:
    paths, weights = paths_and_weights(words)
    return len(paths), [round(weight, 12) for weight in weights]


def _wherever(words: list[str]) -> tuple[list[str], list[float]]:
    """What stays the same in a list when the folder that holds all its files is moved."""
    paths, weights = paths_and_weights(words)
    paths = [os.path.abspath(path) for path in paths]
    folder = os.path.commonpath([os.path.dirname(path) for path in paths] or ["/"])
    return [os.path.relpath(path, folder) for path in paths], weights


def _with_list(job: Job, words: list[str]) -> Job:
    key = "data_path" if job["data_path"] or job["data_args_path"] else "train_data_path"
    return replace(job, arguments={**job.arguments, **dict.fromkeys(LISTS), key: words})


def _is_built_as_usual(job: Job, files: dict[str, Any], today: Blend) -> bool:
    with contextlib.suppress(KeyError, SamplerConfigError):
        return job.blend(files.__getitem__) == today
    return False


def _inputs(job: Job, words: list[str]) -> tuple[Any, ...]:
    return words, job.samples, job["seed"], job["seq_length"], job["split"]


def _unknown(reason: str, remedy: str) -> StateMismatchError:
    return StateMismatchError(
        f"The dataset can't be compared with the one that stock Megatron had, because {reason}.\nGoing on may repeat "
        f"tokens. {remedy}"
    )
