"""The training dataset that Megatron's stock provider builds from a job's arguments, worked out without building it."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.split import PARTS, split_ranges
from megasamplers.megatron_data.tables import MOCK, Blend, Source

LISTS = ("data_path", "data_args_path", "per_split_data_args_path", *(f"{part}_data_path" for part in PARTS))


def data_paths(arguments: Mapping[str, Any]) -> tuple[dict[str, list[str] | None], str | None]:
    """Each part's `[weight, prefix, ...]` or prefixes, and the split. That is None if each has files of its own."""
    try:
        if arguments.get("data_args_path"):
            return dict.fromkeys(PARTS, Path(arguments["data_args_path"]).read_text().split()), arguments["split"]
        if arguments.get("data_path"):
            return dict.fromkeys(PARTS, arguments["data_path"]), arguments["split"]
        lists: dict[str, Any] = {part: arguments.get(f"{part}_data_path") for part in PARTS}
        if arguments.get("per_split_data_args_path"):
            lists = json.loads(Path(arguments["per_split_data_args_path"]).read_text())
        return {part: lists[part].split() if isinstance(lists[part], str) else lists[part] for part in PARTS}, None
    except (OSError, ValueError, KeyError) as error:
        raise SamplerConfigError(f"The job's list of data paths can't be read: {error}") from None


def list_file(arguments: Mapping[str, Any]) -> str | None:
    return arguments.get("data_args_path") or arguments.get("per_split_data_args_path")


def checkpoint_time(folders: Iterable[Path]) -> float | None:
    """When the earliest of these was written, going by a few of its files: it may have thousands."""
    return min((file.lstat().st_mtime for folder in folders for file in islice(folder.glob("*"), 4)), default=None)


def saved_list(arguments: Mapping[str, Any], saved_at: float | None) -> list[str]:
    """The training list in a checkpoint's arguments. Of a file they hold only the name, so it must not be newer."""
    words, file = data_paths(arguments)[0]["train"], list_file(arguments)
    if file and (saved_at is None or max(os.stat(file).st_mtime, os.lstat(file).st_mtime) > saved_at):
        raise SamplerConfigError(f"{file} {'may be' if saved_at is None else 'is'} newer than the checkpoint.")
    return [str(word).strip() for word in words or ()]


def paths_and_weights(words: list[str]) -> tuple[list[str], list[float]]:
    """As Megatron reads a list: there are weights only if every other word is a number."""
    try:
        return words[1::2], _shares([float(word) for word, _ in zip(words[::2], words[1::2], strict=True)])
    except ValueError:
        return words, []


def blend_from(arguments: Mapping[str, Any], samples: int, open_file: Callable[[str], Any]) -> Blend:
    """For a run of that many samples. `open_file` gives the documents at a prefix."""
    lists, split = data_paths(arguments)
    words = [str(word).strip() for word in lists["train"] or ()]
    if not words or arguments.get("mock_data"):
        words, split = [MOCK], "1,1,1"
    paths, weights = paths_and_weights(words)
    share = split_ranges(split or 1).get("train", (0, 0))[1]

    def source(path: str, wanted: int | None) -> Source:
        file = open_file(path)
        chosen = range(round(share * len(file)))
        return Source.over(file, path, chosen, wanted, arguments["seed"], arguments["seq_length"])

    if len(paths) == 1 and not (weights and split):
        alone = source(paths[0], samples)
        return Blend((alone,), (1.0,), len(alone))
    if not weights:
        sources = tuple(source(path, None) for path in paths)
        return Blend(sources, tuple(_shares([*map(len, sources)])), min(samples, sum(map(len, sources))))
    due, margin = [math.ceil(samples * weight) for weight in weights], arguments.get("mid_level_dataset_surplus", 0.005)
    sources = tuple(source(path, math.ceil(rows * (1 + margin))) for path, rows in zip(paths, due, strict=True))
    return Blend(sources, tuple(_shares(weights)), sum(due))  # Megatron normalises twice, which may move the last bit.


def _shares(weights: list[Any]) -> list[float]:
    array = np.array(weights, np.float64)
    return (array / array.sum()).tolist()
