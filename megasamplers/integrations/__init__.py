"""Glue for training frameworks. Each module needs its framework, which is an optional extra."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "checkpoint", "lightning", "megatron", "nemo", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
