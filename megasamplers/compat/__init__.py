"""Other projects' names and signatures, over this package's engine."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("bridge", "cerebras", "fairseq", "megatron_lm", "nemo2"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
