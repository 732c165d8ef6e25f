"""Any kind of config as one plain dict."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from megasamplers._values import check_size, shown
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.options import WORKER_OPTIONS

_NAME_KEYS = ("name", "dataloader_type")


def plain_key(spelling: Any) -> str:
    return str(spelling).strip().lower().replace("-", "_")


def replaced_by(key: str) -> tuple[str, ...]:
    """The keys that an override of `key` takes the place of."""
    return _NAME_KEYS if key in _NAME_KEYS else (key,)


def flat_settings(config: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        config = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if not isinstance(config, Mapping):
        raise SamplerConfigError(f"config={shown(config)} must be a dict, a DictConfig or a dataclass.")
    overridden = {replaced for key in overrides for replaced in replaced_by(key)}
    settings: dict[str, Any] = {}
    for spelling in config:
        key = plain_key(spelling)
        if key in settings:
            raise SamplerConfigError(f"The config gives {key} twice, in two spellings. Keep one.")
        if key not in overridden:
            settings[key] = _plain(config, spelling)
    check_size("The config", {key: value for key, value in settings.items() if key not in ("lengths", "dataset")})
    return settings | {key: _plain(overrides, key) for key in overrides}


def sampler_node(node: Any) -> dict[str, Any]:
    """What a trainer is given as `sampler`: a name, a config or None."""
    if isinstance(node, str):
        return {"name": node}
    if not (node is None or isinstance(node, Mapping) or dataclasses.is_dataclass(node)):
        raise SamplerConfigError(f"sampler={shown(node)} must be a sampler's name, or a node with its settings.")
    return without_group_defaults(flat_settings(node or {}, {}))


def without_group_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Hydra's group fills in the worker options for programs to read. A trainer's own values come before those."""
    unset = WORKER_OPTIONS if "default_micro_batch_size" in settings else ()
    return {key: value for key, value in settings.items() if value is not None and (value or key not in unset)}


def _plain(config: Mapping[Any, Any], key: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")  # If it was never imported, nothing here can be one of its nodes.
    errors = (omegaconf.errors.OmegaConfBaseException, RecursionError) if omegaconf else ()
    try:
        value = config[key]
        if omegaconf and omegaconf.OmegaConf.is_config(value):
            value = omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except errors as error:
        raise SamplerConfigError(f"The config's {key} has no usable value: {str(error).splitlines()[0]}") from None
    return value
