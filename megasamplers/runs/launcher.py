"""A corpus's config with a checkpoint of Megatron, as the launcher would take the two. This imports torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from megasamplers.config.keys import FILE_KEYS
from megasamplers.config.launch import SIZE_KEYS
from megasamplers.corpus.order import CorpusOrder
from megasamplers.integrations.megatron.installing import words_in
from megasamplers.integrations.megatron.refusals import LAUNCHER_KEYS
from megasamplers.integrations.megatron.saved import Saved
from megasamplers.integrations.megatron.takeover import past_of
from megasamplers.megatron_data.arguments import data_paths
from megasamplers.remote.access import Access, surveying
from megasamplers.runs.megatron import MegatronCheckpoint
from megasamplers.runs.rebuild import core_of
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.state import write_state


def with_arguments(config: Mapping[str, Any], checkpoint: MegatronCheckpoint, plan: Plan) -> dict[str, Any]:
    """The sampler's keys, and where they are silent the arguments that the checkpoint was saved with."""
    given = {key: value for key, value in config.items() if key in SIZE_KEYS or key not in LAUNCHER_KEYS}
    if (job := checkpoint.job) is None:
        return given
    filled = {name: job[name] for name in ("seed", "seq_length", "split", "micro_batch_size")}
    filled["data_parallel_size"], has_files = job.data_parallel_size, any(given.get(key) for key in FILE_KEYS)
    lists = {} if job["data_path"] or job["data_args_path"] else data_paths(job.arguments)[0]
    if lists and (lists["valid"] or lists["test"] or not has_files):  # Each part has files of its own.
        del filled["split"]
    if not has_files:
        filled["data_path"] = job["data_args_path"] or job["data_path"] or lists["train"]
    if not given.get("train_tokens"):
        filled["train_samples"] = job.last_count
    if not (given.get("step_batch_size_schedule") or given.get("rampup_batch_size")):
        (_, _, size), *later = plan.steps.runs(job.position, 2**63)
        filled["global_batch_size"] = BatchSchedule([(0, size), *((start, size) for start, _, size in later)])
        if job["step_batch_size_schedule"] and given.get("seq_length"):  # Megatron divides its thresholds by that.
            filled["global_batch_size"] = replace(job, arguments={**job.arguments, **given}).sizes()
    return given | {key: value for key, value in filled.items() if given.get(key) is None}


def taken_over(checkpoint: MegatronCheckpoint, config: dict[str, Any], sampler: Any) -> dict[str, Any]:
    """The state that a corpus's sampler goes on from."""
    saved = Saved(None if checkpoint.is_stock else vars(checkpoint.record), checkpoint.job)
    keys = {key: words_in(key, config) for key in ("allow", "original_data_path") if config.get(key)}
    with surveying(Access(config.get("storage_options"))):
        return write_state(*past_of(sampler.corpus, cast(CorpusOrder, core_of(sampler.order)).seed, saved, keys))
