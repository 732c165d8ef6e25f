"""From a flat config to the sampler that it names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from megasamplers._values import choice, flag, shown, suggestion, whole
from megasamplers.config.blend import sizes_of_concatenation
from megasamplers.config.keys import CYCLIC, LOADER_KEYS, NAMES, REQUIRED, ROW_KEYS, Keys, Kind
from megasamplers.config.lengths import read_lengths
from megasamplers.corpus.config import corpus_in
from megasamplers.datasets.identity import introduce
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.sampler import Sampler
from megasamplers.sampling.schedule import BatchSchedule, ramped

_DATALOADER_TYPES = {"single": "sequential", "cyclic": "random", "batch": "batch"}
_SCHEDULE_KEYS = ("rampup_batch_size", "step_batch_size_schedule", "seq_length")
_LOOKED_UP = ("data_parallel_rank", "data_parallel_size", "dataset")  # NVIDIA's constructors need an explicit None.


def sampler_from(settings: dict[str, Any], data: Any, kind: Kind | None = None) -> Sampler:
    """`data` is the dataset, or only its size. `kind` takes the place of the one that the settings name."""
    name = name_in(settings)
    kind = kind or NAMES[name]
    # Only Megatron-LM's configs have these two keys together. They carry data_sharding whatever the type is.
    if settings.get("data_sharding") is not None and settings.get("dataloader_type"):
        if name == "random":
            kind, settings = CYCLIC, _without_epoch_end(settings)
        else:
            settings = settings | {"data_sharding": None}
    values = {key: value for key, (_, value) in kind.keys.items() if value not in (None, REQUIRED) or key in _LOOKED_UP}
    if "dataset" in kind.keys and _is_dataset(data):
        values["dataset"] = data
    values |= _checked_keys(name, kind.keys, settings)
    if (default := values.pop("default_micro_batch_size", None)) is not None:
        values.setdefault("micro_batch_size", default)
    if name == "corpus":
        flag("log_sources", values.pop("log_sources", False))  # For Megatron's launcher, which reads the same file.
        defaults = {key: default for key, (_, default) in ROW_KEYS.items()}
        data = values["corpus"] = corpus_in(values, data if _is_dataset(data) else None, defaults)
    _fill_from_data(name, values, data)
    fold_schedule(values)
    if kind.order:
        own = {key: values.pop(key) for key in inspect.signature(kind.order).parameters if key in values}
        values["order"] = _call(name, kind.order, own)
    total = values.pop("total_samples", None) if name in ("token_budget", "corpus") else None
    sampler = _call(name, kind.sampler, values)
    if total not in (None, sampler.total_samples):
        raise SamplerConfigError(f"lengths has {sampler.total_samples} entries, but total_samples={total}.")
    as_text = any(isinstance(settings.get(key), str) for key in ("step_batch_size_schedule", "global_batch_size"))
    if as_text and name != "corpus" and settings.get("seq_length") is settings.get("rampup_batch_size") is None:
        _refuse_thresholds_in_tokens(values.get("global_batch_size"), sampler.total_samples)
    if _is_dataset(data):
        introduce(sampler, data)
    return sampler


def _refuse_thresholds_in_tokens(schedule: Any, total_samples: int) -> None:
    """Few runs have ten epochs. A threshold in tokens that is taken for samples comes `seq_length` times too late."""
    last = schedule.thresholds[-1][0] if isinstance(schedule, BatchSchedule) else 0
    if last >= max(10 * total_samples, 10**6):
        raise SamplerConfigError(
            f"The batch size last changes after {last} samples, which is {last // total_samples} epochs.\nIf the "
            "schedule's thresholds are tokens, set seq_length. If they are samples, set seq_length=1."
        )


def _without_epoch_end(settings: dict[str, Any]) -> dict[str, Any]:
    """Megatron-LM's cyclic sampler always drops the tail, so these keys may only say the same."""
    fixed = {"drop_last": True, "pad_samples_to_global_batch_size": False}
    for key, value in fixed.items():
        if settings.get(key) is not None and flag(key, settings[key]) != value:
            raise SamplerConfigError(f"{key} must be {value} for Megatron-LM's cyclic sampler. Remove it.")
    return settings | dict.fromkeys(fixed)


def name_in(settings: dict[str, Any]) -> str:
    names = []
    if settings.get("name") is not None:
        names.append(choice("name", settings["name"], NAMES))
    if settings.get("dataloader_type") is not None:
        names.append(_DATALOADER_TYPES[choice("dataloader_type", settings["dataloader_type"], _DATALOADER_TYPES)])
    if not names:
        near = [key for key in settings if suggestion(key, ("name", "dataloader_type"))]
        hint = f" Is {near[0]} a typo?" if near and settings[near[0]] else ""
        raise SamplerConfigError(f"The config has no name.{hint} Set name to one of {', '.join(NAMES)}.")
    if names[0] != names[-1]:
        raise SamplerConfigError(
            f"name={names[0]} contradicts dataloader_type={settings['dataloader_type']}, which means {names[1]}. "
            "Keep one of the two."
        )
    return names[0]


def keys_of(name: str) -> set[str]:
    """The sampler's keys that a config with this name may have."""
    return set(NAMES[name].keys)


def _checked_keys(name: str, own: Keys, settings: dict[str, Any]) -> dict[str, Any]:
    """The sampler's settings. One that is None counts as left out."""
    passed_over = ("name", "dataloader_type", *LOADER_KEYS)
    unset = _left_as_in_a_group(settings)
    for key, value in settings.items():
        if key in own or key in passed_over or key in unset:
            continue
        others = [other for other in NAMES if key in keys_of(other)]
        if not others:
            hint = suggestion(key, [*own, *passed_over]) or f" The keys of {name} are {', '.join(sorted(own))}."
            raise SamplerConfigError(f"The config's key {shown(key)} is not known.{hint}")
        if value is not None:
            raise SamplerConfigError(f"{key} is not a setting of {name}, but of {', '.join(others)}. Remove it.")
    return {key: value for key, value in settings.items() if key in own and value is not None}


def _left_as_in_a_group(settings: dict[str, Any]) -> set[str]:
    """The keys that nobody set. A Hydra group fills in all of its defaults, and keeps them when `name` is replaced."""
    unset = set()
    for kind in NAMES.values():
        defaults = {key: default for key, (_, default) in kind.keys.items() if default is not None}
        defaults |= {"default_micro_batch_size": 1} if "default_micro_batch_size" in kind.keys else {}
        if defaults.keys() - {"seed"} <= settings.keys():  # A corpus's seed is null, and a trainer drops nulls.
            given = {key: settings.get(key) for key in defaults}
            unset |= {key for key, value in given.items() if isinstance(value, int | str) and value == defaults[key]}
    return unset


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "__getitem__") and not isinstance(data, str) and getattr(data, "ndim", None) != 0


def refuse_stream(data: Any, for_loader: bool) -> None:
    """torch's DataLoader refuses any IterableDataset. A sampler alone can serve one that really has indices too."""
    torch_data = sys.modules.get("torch.utils.data")  # If it was never imported, this can't be one of its datasets.
    if torch_data and isinstance(data, torch_data.IterableDataset):
        indexed = type(data).__getitem__ is not torch_data.Dataset.__getitem__ and hasattr(data, "__len__")
        stream = for_loader or not indexed
    else:
        stream = hasattr(data, "__iter__") and not hasattr(data, "__getitem__")
    if stream:
        raise SamplerConfigError(
            f"The dataset is a {type(data).__name__}, which is iterated and can't be indexed, so no sampler can set "
            "its order. Give one with __getitem__ and __len__ that is no IterableDataset. With Hugging Face's "
            "load_dataset, leave out streaming=True."
        )


def _fill_from_data(name: str, values: dict[str, Any], data: Any) -> None:
    try:
        size = len(data) if _is_dataset(data) else data
    except TypeError:  # An endless dataset. The config has to say how much of it is an epoch.
        size = None
    totals = [whole("total_samples", total, 1) for total in (size, values.get("total_samples")) if total is not None]
    if totals and totals[0] != totals[-1]:
        raise SamplerConfigError(
            f"The config has total_samples={totals[1]}, but there are {totals[0]}. Remove the key."
        )
    if totals:
        values["total_samples"] = totals[0]
    if name == "blend" and hasattr(data, "cumulative_sizes"):
        values["sizes"] = sizes_of_concatenation(data, values.get("sizes"))
    lengths = values.get("lengths")
    if name == "token_budget" and lengths is None:
        lengths = getattr(data, "lengths", getattr(data, "sizes", None))
    if lengths is not None:
        values["lengths"] = read_lengths(lengths, data)


def fold_schedule(values: dict[str, Any]) -> None:
    """Replaces NVIDIA's keys for a changing batch size with a BatchSchedule in `global_batch_size`."""
    rampup, text, seq_length = (values.pop(key, None) for key in _SCHEDULE_KEYS)
    size = values.get("global_batch_size")
    if text is None and isinstance(size, str) and ":" in size:
        text, size = size, None
    if text is not None and (rampup is not None or size is not None):
        other = "global_batch_size" if rampup is None else "rampup_batch_size"
        raise SamplerConfigError(f"step_batch_size_schedule and {other} both set the batch size. Keep one of the two.")
    if text is not None:
        try:
            values["global_batch_size"] = BatchSchedule.parse(text, seq_length)
        except SamplerConfigError as error:
            raise SamplerConfigError(f"step_batch_size_schedule, or global_batch_size: {error}") from None
    elif rampup is not None:
        values["global_batch_size"] = ramped(rampup, size)
    if isinstance(original := values.get("original_global_batch_size"), str) and ":" in original:
        values["original_global_batch_size"] = BatchSchedule.parse(original, seq_length)


def _call(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    for key, parameter in inspect.signature(function).parameters.items():
        if key != "extras" and key not in arguments and parameter.default is parameter.empty:
            raise SamplerConfigError(f"The {name} sampler needs {key}. Add it to the config.")
    return function(**arguments)
