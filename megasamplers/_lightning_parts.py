"""Finds our samplers and state in a Trainer, for both the hook and the adapter. It imports neither torch nor those."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

STATE_KEY = "SamplerCheckpoint"
DEEPSPEED_HOOK = "_format_config"  # That strategy looks at the training loader before the Trainer does.


def sampler_of(loader: Any) -> Any:
    """The sampler that makes the loader's batches, if it is one of ours, and otherwise None."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler  # As with batch_size=None.
    return sampler if _is_ours(sampler) else None


def holds_sampler(loader: Any) -> bool:
    """Whether it has one of ours at all, also behind a wrapper, where its position can't be followed."""
    if "megasamplers.sampling.sampler" not in sys.modules:
        return False
    parts = [part for name, part in getattr(loader, "__dict__", {}).items() if name != "dataset"]
    inner = (each for part in parts for each in getattr(part, "__dict__", {}).values())
    return sampler_of(loader) is not None or any(map(_is_ours, (*parts, *inner)))


def _is_ours(sampler: Any) -> bool:
    module = sys.modules.get("megasamplers.sampling.sampler")  # If it was never imported, there is none.
    return module is not None and isinstance(sampler, module.Sampler)


def source_loader(trainer: Any) -> Any:
    source = trainer.fit_loop._data_source  # noqa: SLF001
    return source.dataloader() if source.is_defined() else None


def loader_hooks(trainer: Any) -> list[tuple[Any, str]]:
    """The methods that each loader passes through: the test for adding a DistributedSampler, and the strategy's."""
    hooks = (
        (getattr(trainer, "_data_connector", None), "_requires_distributed_sampler"),
        (trainer.strategy, "process_dataloader"),
    )
    return [(owner, name) for owner, name in hooks if hasattr(owner, name)]


def small_parts(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """All that says where a run stands. The checkpoint is read before the loader exists, and is too large to keep."""
    kept = {key: checkpoint[key] for key in ("global_step", "consumed_samples", "loops") if key in checkpoint}
    for key, value in checkpoint.items():
        if isinstance(value, Mapping) and "hyper_parameters" not in str(key) and "consumed_samples" in value:
            kept[key] = {"consumed_samples": value["consumed_samples"]}  # A data module's state.
    return kept | {"callbacks": {STATE_KEY: checkpoint.get("callbacks", {}).get(STATE_KEY)}}


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Has `replacement` called with the object's method and its arguments. The result undoes that."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, functools.partial(replacement, getattr(owner, name)))

    def undo() -> None:
        vars(owner).pop(name, None)
        vars(owner).update(own)

    return undo
