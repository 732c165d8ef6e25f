"""Typed Hydra schemas for the `sampler` group, made from the table in keys.py."""

from dataclasses import make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore

from megasamplers.config.keys import LOADER_KEYS, NAMES, REQUIRED


def _schema(name: str) -> type:
    keys = {"name": (str, REQUIRED)} | NAMES[name].keys | LOADER_KEYS
    types = {key: of if default is not None or of is Any else of | None for key, (of, default) in keys.items()}
    fields = [(key, types[key], default) for key, (of, default) in keys.items() if of is not object]
    schema = make_dataclass(name.title().replace("_", ""), fields)
    # Checkpoints hold pickled configs, and pickle finds a config's class by its module and name.
    schema.__module__, globals()[schema.__name__] = __name__, schema
    return schema


SCHEMAS = {name: _schema(name) for name in NAMES}


def register() -> None:
    for name, schema in SCHEMAS.items():
        ConfigStore.instance().store(name, schema, group="megasamplers_schema", provider="megasamplers")
