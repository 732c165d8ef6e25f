"""The types of conf/rehearse.yaml, and Hydra overrides as people type them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megasamplers._values import choice, number, shown, suggestion, whole
from megasamplers.config.schemas import SCHEMAS
from megasamplers.errors import SamplerConfigError

_TEXT_KEYS = ("data.path", "data.synthetic")  # Kept from Hydra, whose grammar refuses or rewrites many file names.


@dataclass
class Resume:
    ranks: int = MISSING
    micro_batch_size: int | None = None
    bare_count: bool = MISSING


@dataclass
class Data:
    path: str | None = None
    synthetic: str | None = None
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
    typed = dict(map(_split, overrides))
    group = [f"sampler={choice('sampler', _unquoted(typed.pop('sampler')), SCHEMAS)}"] if "sampler" in typed else []
    texts = {key: _unquoted(typed.pop(key)) for key in _TEXT_KEYS if key in typed}
    with _hydra_errors(), initialize_config_module("megasamplers.conf", version_base="1.3"):
        base: Any = OmegaConf.to_container(compose("rehearse", group))
        defaults = {
            f"sampler.{key}": str(v) for key, v in base.pop("sampler_defaults").items() if key in base["sampler"]
        }
        if "sampler.step_batch_size_schedule" in typed:
            defaults.pop("sampler.global_batch_size", None)
        for key in typed:
            _check_known(key, base)
        config = compose("rehearse", group + [_override(key, value) for key, value in (defaults | typed).items()])
        settings: Any = OmegaConf.to_object(config)
    settings.sampler = vars(settings.sampler)
    for key, text in texts.items():
        setattr(settings.data, key.removeprefix("data."), None if text == "null" else text)
    return settings


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        example = f"data.path={override}" if os.path.isfile(override) else "sampler.seed=7"
        raise SamplerConfigError(f"{shown(override)} is not an override. Write KEY=VALUE, as in {example}.")
    return key.strip().lstrip("+").lower().replace("-", "_"), value.strip()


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
    owners = [name for name, schema in SCHEMAS.items() if key in (f"sampler.{leaf}" for leaf in vars(schema()))]
    if owners:
        raise SamplerConfigError(f"{key} is not a setting of {base['sampler']['name']}, but of {', '.join(owners)}.")
    nested = [name for name in known if name.endswith(f".{key}")]
    hint = suggestion(nested[0] if nested else key, [*known, "sampler"])
    raise SamplerConfigError(f"{shown(key)} is not a setting.{hint} `megasamplers rehearse --help` lists them.")


def _override(key: str, value: str) -> str:
    """In Hydra's grammar, for which 1e3 is no integer, and text with spaces or commas needs quotes."""
    with contextlib.suppress(SamplerConfigError):
        number(key, value)
        return f"{key}={whole(key, value, -(2**64), 2**64)}"
    with contextlib.suppress(HydraException):
        if not OverridesParser.create().parse_overrides([f"{key}={value}"])[0].is_sweep_override():
            return f"{key}={value}"
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


@contextlib.contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, RecursionError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        name = getattr(cause, "full_key", None) or "An override"
        reason = str(cause).partition("\n")[0].rstrip(".")
        raise SamplerConfigError(
            f"{name} can't be used: {reason}.\n`megasamplers rehearse --help` shows the settings and their defaults."
        ) from None
