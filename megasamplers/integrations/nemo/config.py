"""The flat config of `build_dataloader`, from the places where a NeMo model's config keeps such things."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megasamplers._values import flag, shown
from megasamplers.config.samplers import keys_of, name_in
from megasamplers.config.settings import flat_settings
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.fixed_size import ORIGINALS

_LOADER_KEYS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_TRAINING_KEYS = ("global_batch_size", "rampup_batch_size", *ORIGINALS)


def loader_settings(model: Mapping[str, Any], split: Mapping[str, Any], training: bool) -> dict[str, Any]:
    """A `sampler` node wins over NeMo's keys, and `split` over the model's `data` node, and that over the model."""
    data = model.get("data")
    nodes = [split, data if isinstance(data, Mapping) else {}, model]
    for_training = _sampler_node(_first("sampler", nodes))
    if training:
        settings = for_training
        if not {"name", "dataloader_type"} & {*settings}:
            settings = _named_by_nemo(split, _first("dataloader_type", nodes)) | settings
        inherited = {key: _first(key, nodes) for key in _TRAINING_KEYS}
    else:
        # Evaluation takes the training's micro-batch size, but neither its order nor its global batch size.
        own = {} if split is data else split
        settings = _sampler_node(own.get("sampler"))
        if not {"name", "dataloader_type"} & {*settings}:
            settings["name"] = "evaluation"
        inherited = {"global_batch_size": own.get("global_batch_size")}
        train_ds = model.get("train_ds") or {}
        nodes += [for_training, _sampler_node(train_ds.get("sampler")), {"micro_batch_size": _micro(train_ds)}]
    inherited["micro_batch_size"] = _micro(split) if _micro(split) is not None else _first("micro_batch_size", nodes)
    accepted = keys_of(name_in(settings))
    inherited = {key: value for key, value in inherited.items() if key in accepted}
    return inherited | {key: _first(key, nodes[:3]) for key in _LOADER_KEYS} | settings


def _first(key: str, nodes: list[Any]) -> Any:
    return next((node[key] for node in nodes if node.get(key) is not None), None)


def _micro(split: Mapping[str, Any]) -> Any:
    """NeMo's speech models call it batch_size."""
    return _first("micro_batch_size", [split, {"micro_batch_size": split.get("batch_size")}])


def _sampler_node(node: Any) -> dict[str, Any]:
    if isinstance(node, str):
        return {"name": node}
    if node is not None and not isinstance(node, Mapping):
        raise SamplerConfigError(f"sampler={shown(node)} must be a sampler's name, or a node with its settings.")
    return {key: value for key, value in flat_settings(node or {}, {}).items() if value is not None}


def _named_by_nemo(split: Mapping[str, Any], dataloader_type: Any) -> dict[str, Any]:
    if dataloader_type is None and flag("shuffle", split.get("shuffle") or False):
        return {"name": "shuffled", "seed": split.get("seed")}
    return {"dataloader_type": dataloader_type or "single"}
