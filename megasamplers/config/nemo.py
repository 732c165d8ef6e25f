"""The flat config of `build_dataloader`, from the places where a NeMo model's config keeps such things."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from megasamplers._values import flag
from megasamplers.config.samplers import keys_of, name_in
from megasamplers.config.settings import flat_settings, sampler_node
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.options import WORKER_OPTIONS
from megasamplers.sampling.settings import ORIGINALS

EPOCH_END_KEYS = ("drop_last", "pad_samples_to_global_batch_size")
_TRAINING_KEYS = ("global_batch_size", "rampup_batch_size", *ORIGINALS)
_HELD_OUT_KEYS = ("micro_batch_size", "global_batch_size", *WORKER_OPTIONS)
_EOD_FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
_CORPUS_KEYS = {  # Ours, and what NeMo calls them.
    "data_path": ("data_prefix",),
    "split": ("splits_string",),
    "seq_length": ("seq_length", "encoder_seq_length"),
    **{key: (key,) for key in ("seed", *_EOD_FLAGS)},
}


def split_node(model: Mapping[str, Any], split: str) -> Any:
    """The config of "train", "validation" or "test": a node of the model or of its `data`, or else `data` itself."""
    data = _data_node(model)
    for holder in (model, data):
        if holder.get("train_ds") is not None:
            return holder.get(f"{split}_ds")
    return data if data is model.get("data") else None


def setting(model: Mapping[str, Any], split: Mapping[str, Any], key: str) -> Any:
    return _first(key, [split, _data_node(model), model])


def _data_node(model: Mapping[str, Any]) -> Mapping[str, Any]:
    return data if isinstance(data := model.get("data"), Mapping) else {}


def loader_settings(
    model: Mapping[str, Any], split: Mapping[str, Any], training: bool, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A `sampler` node wins over NeMo's keys, and `split` over the model's `data` node, and that over the model.

    `overrides` win over the `sampler` node of training.
    """
    data = _data_node(model)
    nodes = [split, data, model]
    for_training = flat_settings(sampler_node(_first("sampler", nodes)), overrides or {})
    if training:
        settings = for_training
        if not {"name", "dataloader_type"} & {*settings}:
            settings = _named_by_nemo(split, _first("dataloader_type", nodes)) | settings
        keys = ORIGINALS if settings.get("step_batch_size_schedule") else _TRAINING_KEYS
        inherited = {key: _first(key, nodes) for key in (*keys, *EPOCH_END_KEYS) if key not in settings}
    else:
        # Evaluation takes the training's micro-batch size, but neither its order nor its global batch size.
        own = {} if split is data else split
        settings = sampler_node(own.get("sampler"))
        if not {"name", "dataloader_type"} & {*settings}:
            settings["name"] = "evaluation"
        inherited = {"global_batch_size": own.get("global_batch_size")}
        train_ds = model.get("train_ds") or data.get("train_ds") or {}
        nodes += [for_training, sampler_node(train_ds.get("sampler")), {"micro_batch_size": _micro(train_ds)}]
        inherited["default_micro_batch_size"] = _first("default_micro_batch_size", nodes)
    if "micro_batch_size" not in settings:
        inherited["micro_batch_size"] = _first("micro_batch_size", [{"micro_batch_size": _micro(split)}, *nodes])
    accepted = keys_of(name_in(settings))
    inherited = {key: value for key, value in inherited.items() if key in accepted}
    return inherited | {key: _first(key, nodes[:3]) for key in WORKER_OPTIONS} | settings


def names_an_order(model: Mapping[str, Any], split: Mapping[str, Any]) -> bool:
    """Whether the config chooses the training order, or leaves it at NeMo's default."""
    named = {"name", "dataloader_type"} & {*sampler_node(setting(model, split, "sampler"))}
    return bool(named) or setting(model, split, "dataloader_type") is not None or split.get("shuffle") is not None


def corpus_settings(
    model: Mapping[str, Any], part: str, overrides: Mapping[str, Any] | None = None, eod_token: Any = None
) -> dict[str, Any] | None:
    """The whole config of a split, if the sampler is `corpus` and the model's config says where its files are."""
    train = split_node(model, "train") or {}
    settings = loader_settings(model, train, True, overrides)
    if name_in(settings) != "corpus":
        return None
    has_sources = settings.get("sources") is not None  # They take the place of data_prefix.
    for key, spellings in _CORPUS_KEYS.items():
        if key == "data_path" and has_sources:
            continue
        if settings.get(key) is None or settings[key] is False:  # Hydra's group has the flags as False.
            settings[key] = next(
                (value for name in spellings if (value := setting(model, train, name)) is not None), None
            )
    if not has_sources and settings["data_path"] is None:
        return None
    if flag("add_fim", setting(model, train, "add_fim") or False):
        raise SamplerConfigError(
            "add_fim asks for fill-in-the-middle rows, which a corpus doesn't make.\nSet add_fim: false, or return "
            "your own dataset from build_dataset."
        )
    if settings.get("eod_token") is None and any(settings.get(key) for key in (*_EOD_FLAGS, "exclude")):
        settings["eod_token"] = eod_token
    if part == "train":
        return settings
    # One config serves all parts. Their batch sizes and workers are found as for any other evaluation.
    own = loader_settings(model, split_node(model, part) or {}, training=False)
    sizes = dict.fromkeys(("global_batch_size", "rampup_batch_size", "step_batch_size_schedule"))
    return settings | sizes | {key: value for key, value in own.items() if key in _HELD_OUT_KEYS} | {"part": part}


def _first(key: str, nodes: list[Any]) -> Any:
    return next((node[key] for node in nodes if node.get(key) is not None), None)


def _micro(split: Mapping[str, Any]) -> Any:
    """NeMo's speech models call it batch_size."""
    return _first("micro_batch_size", [split, {"micro_batch_size": split.get("batch_size")}])


def _named_by_nemo(split: Mapping[str, Any], dataloader_type: Any) -> dict[str, Any]:
    if dataloader_type is None and flag("shuffle", split.get("shuffle") or False):
        return {"name": "shuffled", "seed": split.get("seed")}
    return {"dataloader_type": dataloader_type or "single"}
