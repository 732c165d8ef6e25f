"""The config that the commands read, for a launcher whose trainer has sizes of its own."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from megasamplers._files import read_tree
from megasamplers._values import shown, whole
from megasamplers.config.keys import FILE_KEYS
from megasamplers.config.overrides import with_overrides
from megasamplers.config.samplers import fold_schedule
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.schedule import BatchSchedule, as_schedule, checked_size

_COUNTS = ("seq_length", "micro_batch_size", "data_parallel_size")
_STEP_KEYS = ("global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
SIZE_KEYS = (*_COUNTS, *_STEP_KEYS)
RESTART_KEYS = ("strict", "allow", "original_data_path")  # For a launcher. Other readers of its file pass over them.


class TrainerSizes(NamedTuple):
    seq_length: int
    micro_batch_size: int
    data_parallel_size: int
    global_batch_size: BatchSchedule | int


def split_command(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """From `[FILE] [KEY=VALUE ...] REST`, the settings and the rest."""

    def is_override(word: str) -> bool:
        return bool(re.match(r"\+*\w[\w.-]*\s*=", word)) and not os.path.isfile(word)

    def is_ours(word: str) -> bool:
        return is_override(word) or (word.lower().endswith((".yaml", ".yml", ".json")) and not word.startswith("-"))

    ours = list(takewhile(is_ours, words))
    files = [word for word in ours if not is_override(word)]
    if len(files) > 1:
        raise SamplerConfigError(f"Give one config file, and overrides as KEY=VALUE. These are files: {shown(files)}.")
    return read_settings(files[0] if files else None, list(filter(is_override, ours))), list(words[len(ours) :])


def read_settings(file: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The keys that have a value."""
    tree = {} if file is None else read_tree(file)
    if file is not None and not (isinstance(tree, dict) and tree):
        raise SamplerConfigError(f"{file} holds no config. It needs keys with their values, such as name: corpus.")
    return as_launched(with_overrides(tree, list(overrides), starts_workers=True), from_file=file is not None)


def as_launched(given: Mapping[str, Any], from_file: bool) -> dict[str, Any]:
    """A file that lists its data has the commands' seed, and never the trainer's."""
    settings = {key: value for key, value in given.items() if value is not None}
    return settings if not from_file or FILE_KEYS.isdisjoint(settings) else {"seed": 0} | settings


def without_sizes(settings: Mapping[str, Any], sizes: TrainerSizes, trainer: str) -> dict[str, Any]:
    """The other keys. The trainer counts its steps by its own sizes, so the config's may only say the same."""
    given = {key: settings[key] for key in SIZE_KEYS if settings.get(key) is not None}
    for key in _COUNTS:
        if key in given and whole(key, given[key], 1) != getattr(sizes, key):
            raise _disagreement({key: given[key]}, trainer, getattr(sizes, key))
    if step := {key: given[key] for key in _STEP_KEYS if key in given}:
        values = step | {"seq_length": sizes.seq_length}
        fold_schedule(values)
        theirs = as_schedule(sizes.global_batch_size)
        if as_schedule(checked_size("global_batch_size", values["global_batch_size"]) or 1) != theirs:
            steps = ", then ".join(f"{size} from sample {n}" if n else str(size) for n, size in theirs.thresholds)
            raise _disagreement(step, trainer, f"a global batch of {steps}")
    return {key: value for key, value in settings.items() if key not in SIZE_KEYS}


def _disagreement(given: Mapping[str, Any], trainer: str, theirs: object) -> SamplerConfigError:
    ours = " and ".join(f"{key}={shown(value)}" for key, value in given.items())
    return SamplerConfigError(
        f"The config has {ours}, but {trainer} has {theirs}.\nMake the two agree, or take {trainer}'s with "
        f"{' '.join(f'{key}=null' for key in given)}."
    )
