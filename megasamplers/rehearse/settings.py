"""The types of conf/rehearse.yaml, and Hydra overrides as people type them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megasamplers._values import choice, nearest, shown
from megasamplers.config.keys import NAMES
from megasamplers.config.overrides import override_value, split_override
from megasamplers.config.settings import plain_key
from megasamplers.errors import SamplerConfigError

# Never parsed here, because that refuses or rewrites many file names.
_TEXT_KEYS = ("data.path", "data.synthetic", "sampler.data_path", "resume.data_path")
_SEE_HELP = "`megasamplers rehearse --help` shows the settings and their defaults."


@dataclass
class Resume:
    ranks: int = MISSING
    micro_batch_size: int | None = None
    bare_count: bool = MISSING
    weights: Any = None
    data_path: str | None = None
    sources: Any = None
    exclude: Any = None
    seq_length: int | None = None


@dataclass
class Data:
    path: str | None = None
    synthetic: str | None = None
    shards: int | None = None
    max_samples: int = MISSING
    seq_length: int = MISSING


@dataclass
class Train:
    epochs: int = MISSING
    kill_after_step: int | None = None
    checkpoint_every: int | None = None


@dataclass
class Settings:
    sampler: Any = MISSING
    ranks: int = MISSING
    resume: Resume = field(default_factory=Resume)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    tolerance: float = MISSING
    timeout: float = MISSING
    sampler_defaults: dict[str, Any] = field(default_factory=dict)


ConfigStore.instance().store("rehearse", Settings, group="megasamplers_schema", provider="megasamplers")


def read_settings(overrides: Sequence[str]) -> Settings:
    """conf/rehearse.yaml with these overrides. `sampler` is a plain dict."""
    pairs = [split_override(item, f"data.path={item}" if os.path.isfile(item) else "ranks=4") for item in overrides]
    typed = {plain_key(key): text for key, text in pairs}
    group = [f"sampler={choice('sampler', _unquoted(typed.pop('sampler')), NAMES)}"] if "sampler" in typed else []
    texts = {key: _unquoted(typed.pop(key)) for key in _TEXT_KEYS if key in typed}
    with initialize_config_module("megasamplers.conf", version_base="1.3"):
        config = compose("rehearse", group)
    base: Any = OmegaConf.to_container(config)
    values = {f"sampler.{key}": value for key, value in base.pop("sampler_defaults").items() if key in base["sampler"]}
    if "sampler.step_batch_size_schedule" in typed:
        values.pop("sampler.global_batch_size", None)
    if base["sampler"]["name"] == "corpus":
        del values["sampler.weights"]  # Those are a blend's. A corpus has its own in data_path.
    for key in (*typed, *texts):
        _check_known(key, base)
    values |= {key: override_value(key, text) for key, text in typed.items()}
    try:
        for key, value in values.items():
            OmegaConf.update(config, key, value, merge=False)
        settings: Any = OmegaConf.to_object(config)
    except (OmegaConfBaseException, RecursionError) as error:
        name, reason = getattr(error, "full_key", None) or "An override", str(error).partition("\n")[0].rstrip(".")
        raise SamplerConfigError(f"{name} can't be used: {reason}.\n{_SEE_HELP}") from None
    settings.sampler = vars(settings.sampler)
    for key, text in texts.items():
        node, leaf = key.split(".")
        (settings.sampler if node == "sampler" else vars(getattr(settings, node)))[leaf] = (
            None if text == "null" else text
        )
    return settings


def _unquoted(value: str) -> str:
    """Those who know Hydra add quotes of their own inside the shell's."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _check_known(key: str, base: Mapping[str, Any]) -> None:
    known = [name for name, node in base.items() if not isinstance(node, dict)]
    known += [f"{name}.{leaf}" for name, node in base.items() if isinstance(node, dict) for leaf in node]
    if key == "sampler.name":
        raise SamplerConfigError("sampler.name can't be set alone. Choose a sampler like this: sampler=shuffled.")
    if key in known:
        return
    owners = [name for name, kind in NAMES.items() if key in (f"sampler.{leaf}" for leaf in kind.keys)]
    if owners and base["sampler"]["name"] not in owners:
        raise SamplerConfigError(f"{key} is not a setting of {base['sampler']['name']}, but of {', '.join(owners)}.")
    # Only the last parts are compared. With their prefix, any two of the sampler's keys would look alike.
    parent = key.rpartition(".")[0]
    leaves = {
        name.rpartition(".")[2]: name
        for name in sorted([*known, "sampler"], key=lambda n: n.rpartition(".")[0] == parent)
    }
    near = nearest(key.rpartition(".")[2], leaves)
    hint = f" Did you mean {leaves[near]}?" if near else ""
    raise SamplerConfigError(f"{shown(key)} is not a setting.{hint} {_SEE_HELP}")
