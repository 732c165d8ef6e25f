"""`install()`."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any

from megasamplers._values import choice, flag, shown, suggestion
from megasamplers.config.keys import LOADER_KEYS, NAMES
from megasamplers.config.launch import read_settings
from megasamplers.config.settings import flat_settings
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.megatron.bridge import Bridge
from megasamplers.integrations.megatron.lm import MegatronLM
from megasamplers.integrations.megatron.patching import after_import, unknown_version
from megasamplers.integrations.megatron.refusals import LAUNCHER_KEYS, RISKS
from megasamplers.integrations.megatron.source_log import SourceLog

# Megatron decides these, so a second value could only disagree.
_MEGATRONS = (
    *("data_parallel_rank", "group", "consumed_samples", "dataloader_type"),
    *("dataset", "part", "drop_last", "pad_samples_to_global_batch_size", "data_sharding"),
)
_NOT_FOR_TRAINING = ("evaluation", "token_budget", "batch", "random_batch")  # Megatron pulls equal micro-batches.

_settings: dict[str, Any] = {}
_installed = False


def install(config: Any = None, **keys: Any) -> None:
    """Makes Megatron-LM's or Megatron Bridge's `pretrain()` read its training data through megasamplers.

    With no arguments the job has Megatron's own datasets and order. Its checkpoints then hold our state, `cyclic` goes
    on exactly with any number of ranks, and an edit that would repeat tokens is refused. Call it anywhere before
    `pretrain()`. A second call adds its keys to the first's.

    Args:
        config: The path of a YAML or JSON file as the commands take it, or a dict of its keys. Batch sizes,
            `seq_length` and the number of ranks come from Megatron, and the job is refused if it has others.
        **keys: Keys that win over the config's, such as `name="corpus"` or `skip_steps=[41200]`. With `strict=False`,
            a checkpoint that would be refused gives its position alone. `allow` lists single refusals to lift, as
            their errors name them. `original_data_path` says what data a job of stock Megatron had, where its
            checkpoint no longer shows that.

    Raises:
        SamplerConfigError: For an unknown key, or a Megatron whose functions are not as this release knows them. If
            Megatron hasn't been imported yet, its import raises that.

    Example::

        install(skip_steps=[41200])
        pretrain(...)
    """
    global _installed
    config = read_settings(config) if isinstance(config, str | os.PathLike) else {} if config is None else config
    given = {key: value for key, value in flat_settings(config, flat_settings(keys, {})).items() if value is not None}
    risks = {*_settings.get("allow", ()), *(choice("allow", risk, RISKS) for risk in words_in("allow", given))}
    given.pop("allow", None)
    if "original_data_path" in given:
        given["original_data_path"] = words_in("original_data_path", given)
    for key in sorted(given.keys() & _settings.keys()):
        if given[key] != _settings[key]:
            both = "" if key == "storage_options" else f", as {shown(_settings[key])} and {shown(given[key])}"
            raise SamplerConfigError(f"{key} is given twice{both}. Keep one.")
    settings = _checked(_settings | given | {"allow": risks})
    if not _installed:
        if not any(
            name in sys.modules or importlib.util.find_spec(name) for name in ("megatron.training", "megatron.bridge")
        ):
            raise unknown_version("it has neither megatron.training nor megatron.bridge")
        bridge = Bridge(_settings)
        after_import("megatron.training", MegatronLM(_settings).patch)
        after_import("megatron.bridge.data.loaders", bridge.patch_loaders)
        after_import("megatron.bridge.training.checkpointing", bridge.patch_restore)
        after_import("megatron.bridge.training.train", bridge.patch_train)
        after_import("megatron.bridge.training.setup", bridge.patch_setup)
        _installed = True
    if settings.get("log_sources") and not _settings.get("log_sources"):
        after_import("megatron.training", SourceLog().patch)
    _settings.update(settings)


def words_in(key: str, settings: dict[str, Any]) -> list[str]:
    """A list, or text with spaces between its words."""
    value = settings.get(key, [])
    words = value if isinstance(value, list | tuple) else value.split() if isinstance(value, str) else [value]
    if not all(isinstance(word, str | int | float | os.PathLike) for word in words):
        raise SamplerConfigError(f"{key}={shown(value)} must be a list of words, or text with spaces between them.")
    return [str(word).strip() for word in words]


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """A typo should end the job now, and not after the model has been loaded."""
    if "name" in settings:
        settings["name"] = choice("name", settings["name"], [name for name in NAMES if name not in _NOT_FOR_TRAINING])
    if settings.get("original_data_path") == []:
        raise SamplerConfigError("original_data_path is empty. Give the job's weights and files, as for --data-path.")
    for key in settings.keys() & {"strict", "log_sources"}:
        settings[key] = flag(key, settings[key])
    if settings.get("log_sources") and settings.get("name") != "corpus":
        raise SamplerConfigError("log_sources needs sources with names. Give name=corpus too.")
    known = {*NAMES[settings.get("name", "random")].keys, *LOADER_KEYS, "name", *LAUNCHER_KEYS} - {*_MEGATRONS}
    for key in settings:
        if key in _MEGATRONS:
            raise SamplerConfigError(f"{key} comes from Megatron's own arguments. Set it there, and remove it here.")
        if key not in known:
            names = [name for name, kind in NAMES.items() if key in kind.keys and name not in _NOT_FOR_TRAINING]
            hint = f" It is a setting of name={' or '.join(names)}." if names else suggestion(key, known)
            raise SamplerConfigError(f"The key {shown(key)} is not known here.{hint}")
    return settings
