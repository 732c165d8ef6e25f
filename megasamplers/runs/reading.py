"""From a command's files and overrides to its run. Each file is read once."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megasamplers._files import read_text, read_tree
from megasamplers._values import MAX_BYTES, flag, shown, whole
from megasamplers.config import build_sampler
from megasamplers.config.keys import FILE_KEYS
from megasamplers.config.launch import RESTART_KEYS, as_launched
from megasamplers.config.lengths import read_lengths
from megasamplers.config.overrides import override_value, split_override, with_overrides
from megasamplers.config.settings import flat_settings
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.indices import Indices
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.exclusions import Exclusions
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.cache import Cache
from megasamplers.remote.access import Access
from megasamplers.runs.checkpoint import MAX_PICKLE, is_checkpoint, read_checkpoint, states_in
from megasamplers.runs.folders import is_distributed, read_folder
from megasamplers.runs.megatron import MegatronCheckpoint
from megasamplers.runs.rebuild import Builder, builder_for, core_of
from megasamplers.runs.run import Run, trains_on_a_corpus
from megasamplers.runs.sources import Setting, shards_of
from megasamplers.sampling.costs import Costs, Lengths, RowSizes
from megasamplers.sampling.sampler import Sampler, control_of
from megasamplers.sampling.schedule import tokens_in
from megasamplers.sampling.state import read_count, read_plan

_COST_KEYS = ("lengths", "hidden_size", "reset_attention_mask")


class _Contents(NamedTuple):
    config: dict[str, Any]
    state: dict[str, Any] | None = None
    megatron: MegatronCheckpoint | None = None


def read_run(inputs: list[str], state_file: str | None, key: str | None, before_restart: bool = False) -> Run:
    """`before_restart`, saved state that a corpus is to load is the run, and the settings are only for `build`."""
    files = [item for item in inputs if "=" not in item or os.path.exists(item) or item.endswith((".ckpt", ".pt"))]
    overrides = [item for item in inputs if item not in files]
    for item in (item for item in overrides if "storage_options" in item):
        override_value(*split_override(item))  # If the shell has split it, a later error would quote the rest.
    if len(files) > 1:
        raise SamplerConfigError(f"Give one file, and overrides as KEY=VALUE. These are neither: {shown(files[1:])}.")
    if not inputs and not state_file:
        raise SamplerConfigError("Give a config file, saved state, or KEY=VALUE settings. See --help.")
    tree, state, megatron = _read(files[0], None if state_file else key) if files else _Contents({})
    if state_file:
        if state is not None:
            raise SamplerConfigError(f"{files[0]} is saved state already. With --state, give a config.")
        _, state, megatron = _read(state_file, key)
        if state is None:
            raise SamplerConfigError(f"--state {state_file} holds no sampler's state.")

    settings = with_overrides(tree, overrides)
    has_config = bool(state is None or tree or "name" in settings or "dataloader_type" in settings)
    access = Access(settings.get("storage_options") if has_config else settings.pop("storage_options", None))
    access.taking_secrets([settings.get(key) for key in FILE_KEYS])  # For shards that are no longer listed.
    for_costs = {} if has_config else {key: settings.pop(key) for key in _COST_KEYS if key in settings}
    saved, take_over = None if state is None else read_plan(state), None
    if megatron and saved and (keys := as_launched(settings, from_file=bool(tree))).get("name") == "corpus":
        from megasamplers.runs import launcher

        settings = launcher.with_arguments(keys, megatron, saved)
        take_over = None if trains_on_a_corpus(saved) else partial(launcher.taken_over, megatron, keys)
    if state is None or saved is None or has_config:
        build = _builder_from(settings)
    else:
        build = builder_for(saved, read_count(state), settings)
    if state is not None and saved and (not settings or (before_restart and (take_over or trains_on_a_corpus(saved)))):
        plan, count, corpus = saved, read_count(state), None
    else:
        sampler = build() if state is None else build(consumed_samples=0)
        if state is not None:
            sampler.load_state_dict(take_over(sampler) if take_over else state)
        plan, count, corpus = control_of(sampler).plan, sampler.consumed_samples, getattr(sampler, "corpus", None)
        plan.layout.check_steps(plan.steps, count)
    resets = for_costs.get("reset_attention_mask") is not None and flag(_COST_KEYS[2], for_costs[_COST_KEYS[2]])
    order, config = core if isinstance(core := core_of(plan.order), CorpusOrder) else None, flat_settings(settings, {})
    account = order.account if order else Account.empty(0) if corpus is None else Account.of(0, corpus.listing)
    folder, exclusions = megatron.record.folder if megatron else "", Exclusions(config.get("exclude"))
    cache = Cache([megatron.cache if megatron else "", account.takeover.cache if account.takeover else ""])
    setting = Setting(Indices(account), plan.epoch_end == "full", folder, resets, exclusions, cache, access)
    shards, saved_core = shards_of(account, corpus, setting), core_of(saved.order) if saved else None
    run = Run(plan, count, build, megatron, account, shards, setting, saved_core, None, has_config, take_over)
    return replace(run, plan=replace(plan, costs=_costs(run, for_costs)), train_samples=_length(config, run.clock))


def _length(config: dict[str, Any], clock: Clock | None) -> int | str | None:
    if config.get("train_tokens") is None or clock is None:
        return config.get("train_samples")
    return clock.floor(tokens_in("train_tokens", config["train_tokens"]))


def _costs(run: Run, given: dict[str, Any]) -> Costs | None:
    """State holds none, so `given` stands in for a config. Nothing has a default: a guess would name wrong ranks."""
    sizes: RowSizes = run.row_sizes
    if costs := run.plan.costs:
        return costs._replace(sizes=sizes) if run.shards else costs
    if any(given.get(key) is None for key in run.cost_keys):
        return None
    if given.get("lengths") is not None:
        sizes = Lengths(read_lengths(given["lengths"], None), run.plan.order.total_samples)
    return Costs(sizes, whole("hidden_size", given["hidden_size"], 0, 2**24))


def _builder_from(settings: dict[str, Any]) -> Builder:
    def build(**keywords: Any) -> Sampler:
        config = {key: value for key, value in flat_settings(settings, keywords).items() if key not in RESTART_KEYS}
        size = config.get("data_parallel_size")
        # The ranks of this process have nothing to do with the run that is asked about.
        return build_sampler(config, None, data_parallel_rank=0, data_parallel_size=1 if size is None else size)

    return build


def _large_state(path: str) -> Any:
    """The state of many sources may be larger than any config, so as JSON it gets the room of a checkpoint."""
    if not os.path.isfile(path) or os.path.getsize(path) <= MAX_BYTES:
        return None
    text = read_text(path, MAX_PICKLE)
    with contextlib.suppress(ValueError, RecursionError):
        return tree if states_in(tree := json.loads(text)) else None
    return None


def _read(path: str, key: str | None) -> _Contents:
    path = os.path.expanduser(path)
    if path.endswith((".metadata", ".distcp")) and is_distributed(Path(path).parent):
        raise SamplerConfigError(f"{path} is only a part of a checkpoint. Give its folder.")
    held = read_folder(Path(path)) if os.path.isdir(path) else path
    if isinstance(held, MegatronCheckpoint):
        return _Contents({}, held.record.state, held)
    if isinstance(held, dict):
        tree, binary = held, True
    else:
        binary = is_checkpoint(path := str(held))
        tree = read_checkpoint(path) if binary else _large_state(path) or read_tree(path)
    found = states_in(tree)
    states = {name: state for name, state in found.items() if key is None or key in name}
    if any(found) and not states:
        raise SamplerConfigError(f"{path} holds no state with --key {key}. It has: {', '.join(found)}.")
    states = {key: states[key]} if key in states else states
    if not states and (binary or key or not isinstance(tree, dict) or not tree):
        what = "no sampler's state" if binary or key else "neither a config nor a sampler's state"
        raise SamplerConfigError(f"{path} holds {what}. For a bare count, give the config and consumed_samples=N.")
    if not states:
        return _Contents(tree)
    # Lightning saves its loaders by itself too, but only the callback's state has the trainer's position.
    preferred = {name: state for name, state in states.items() if "SamplerCheckpoint" in name} or states
    first, *others = preferred.values()
    if any(json.dumps(other, default=str) != json.dumps(first, default=str) for other in others):
        raise SamplerConfigError(f"{path} holds several states. Choose one with --key: {', '.join(preferred)}.")
    return _Contents({}, first)
