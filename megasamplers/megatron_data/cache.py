"""A GPTDataset's three tables on disk: Megatron's own, or the same built again."""

from __future__ import annotations

import contextlib
import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.tables import Source

TABLES = ("document_index.npy", "sample_index.npy", "shuffle_index.npy")
_NAME = "-GPTDataset-train-"


class Cache:
    """`folders` are those that were given as --data-cache-path. Without one, Megatron's is beside each file."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = [Path(folder) for folder in folders if folder]
        self._listed: dict[Path, dict[str, list[tuple[str, dict[str, object]]]]] = {}

    def find(self, source: Source, prefix: str) -> str | None:
        """What the names of its tables begin with. `prefix` is where its file lies today."""
        for folder in [*self._folders, *_beside(source.path), *_beside(prefix)]:
            described = self._described(folder).get(source.path, [])
            for start in (_own_name(folder, source), *(name for name, said in described if _is_of(said, source))):
                if _has_tables(start, source):
                    return start
        return None

    def find_or_build(self, source: Source, prefix: str, lengths: Callable[[], np.ndarray]) -> str:
        if found := self.find(source, prefix):
            return found
        problem = f"The rest of {prefix} is known by Megatron's tables, which are not in its cache and"
        remedy = "Give Megatron a --data-cache-path that every node can read, and that may be written."
        if not (folder := next(iter([*self._folders, *_beside(prefix)]), None)):
            raise SamplerConfigError(f"{problem} have no place beside it.\n{remedy}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, table in zip(TABLES, source.tables(lengths()), strict=True):
                np.save(unfinished := folder / f".{uuid.uuid4().hex}.npy", table)
                unfinished.replace(_own_name(folder, source) + name)
        except OSError as error:
            raise SamplerConfigError(f"{problem} can't be saved in {folder}: {error.strerror}.\n{remedy}") from None
        return _own_name(folder, source)

    def _described(self, folder: Path) -> dict[str, list[tuple[str, dict[str, object]]]]:
        """Megatron names its tables by a hash of a description, which it saves beside them. By each one's file."""
        if folder not in self._listed:
            found = self._listed.setdefault(folder, {})
            for file in sorted(folder.glob(f"*{_NAME}description.txt")):
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                    said = json.loads(file.read_bytes())
                    start = str(file.absolute()).removesuffix("description.txt")
                    found.setdefault(said["dataset_path"], []).append((start, said))
        return self._listed[folder]


def _beside(prefix: str) -> list[Path]:
    return [] if "://" in prefix else [Path(prefix).expanduser() / "cache" / "GPTDataset_indices"]


def _own_name(folder: Path, source: Source) -> str:
    return f"{folder.absolute()}/{hashlib.sha256(repr(replace(source, path='')).encode()).hexdigest()[:32]}{_NAME}"


def _is_of(said: dict[str, object], source: Source) -> bool:
    samples = said.get("num_samples")
    same_rows = (said.get("random_seed"), said.get("sequence_length")) == (source.seed, source.seq_length)
    return same_rows and isinstance(samples, int | None) and source.asked_for(samples) == source


def _has_tables(start: str, source: Source) -> bool:
    """Their sizes show whether they were built for these documents, and not for another split of the file."""
    shapes = (source.epochs * source.documents,), (len(source) + 1, 2), (len(source),)
    with contextlib.suppress(OSError, ValueError):
        for table, shape in zip(TABLES, shapes, strict=True):
            with open(start + table, "rb") as file:
                if header_of(file)[0] != shape:
                    return False
        return True
    return False


def header_of(file: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    """Leaves the file at the start of its values."""
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return shape, dtype
