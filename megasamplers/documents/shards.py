"""From a folder, a pattern, a file or a prefix to the shards that it names."""

from __future__ import annotations

import glob
import os
import re
from typing import NamedTuple

from megasamplers._urls import is_url
from megasamplers._values import shown
from megasamplers.documents import formats, storage
from megasamplers.documents.shard_file import ShardFile as ShardFile
from megasamplers.errors import SamplerConfigError
from megasamplers.remote.access import WILDCARD

_MEGATRON_CACHE = re.compile(r"(Dataset-.*_index|(_indexmap_.*|[0-9a-f]{32})_(idx|index|\w+_idx|sample_index))\.npy$")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|held[-_]?out)(?![a-z])", re.IGNORECASE)
# These are also ordinary words in the names of training data, so they count only beside files that say "train".
_PERHAPS_HELD_OUT = re.compile(r"(?<![a-z])(test|dev|eval)(?![a-z])", re.IGNORECASE)


class Found(NamedTuple):
    name: str  # As it follows from what was typed. For a Megatron pair, its prefix.
    path: str  # Of the file with the tokens, from any working directory.


def prefix_of(path: str) -> str:
    """People type `a.bin` or `a.idx` for the prefix `a`."""
    is_of_a_pair = path.endswith((".bin", ".idx")) and (is_url(path) or not storage.exists(f"{path}.idx"))
    return path[:-4] if is_of_a_pair else path


def is_prefix(path: str) -> bool:
    """Whether it is a Megatron prefix, or either of its files, and the .idx is there."""
    is_folder = path.endswith("/") or (is_url(path) and path.count("/") == 2)  # A suffix would name another host.
    return "\0" not in path and not is_folder and storage.exists(f"{prefix_of(path)}.idx")


def names_shards(path: str) -> bool:
    """Whether it is a folder or a file that exists, a pattern, or a URL."""
    return "\0" not in path and (is_url(path) or storage.exists(path) or bool(WILDCARD.search(path)))


def find_shards(path: str) -> list[Found]:
    """The shards in a folder and all below it, or in a pattern, a file or a prefix, by name. No file is opened.

    Raises:
        SamplerConfigError: If there are none, or held-out files lie among the others.
    """
    if is_prefix(path):
        return [Found(prefix_of(path), storage.located(f"{prefix_of(path)}.bin"))]
    if "\0" in path or not (storage.exists(path) or WILDCARD.search(path)):
        raise SamplerConfigError(
            f"There is no folder, file or .bin/.idx pair at {shown(path) if chr(0) in path else path}. Check the path."
        )
    if storage.exists(path) and not storage.is_folder(path):
        return [Found(path, storage.located(path))]
    files = _files(path)
    shards = _shards_among(files, path)
    if not shards:
        raise SamplerConfigError(
            f"There are no token files in {path}.\n"
            + next(
                filter(None, map(formats.other_kind, sorted(files, key=lambda file: file.endswith(".md")))),
                "Check the path. Their names end in .bin, .ds or .npy, and a pattern such as *.tokens can name others.",
            )
        )
    _refuse_held_out(path, [shard.name for shard in shards])
    return shards


def open_shard(found: Found, dtype: str | None = None) -> ShardFile:
    """Reads a shard's header and its two ends. `dtype` is for a file that doesn't say its own.

    Raises:
        SamplerConfigError: If it is missing, damaged or no file of tokens, or needs a `dtype`.
    """
    data = storage.glimpse(found.path)
    return ShardFile.of(found.name, data, formats.layout_of(data, dtype))


def _files(path: str) -> list[str]:
    if storage.exists(path):
        return storage.list_files(path)
    of_prefixes = [] if path.endswith(("*", *formats.SUFFIXES)) else storage.list_files(f"{path}.idx", is_pattern=True)
    return storage.list_files(path, is_pattern=True) + of_prefixes


def _shards_among(files: list[str], path: str) -> list[Found]:
    asked = None if storage.exists(path) else re.search(r"\.[a-z]\w*$", path)  # A pattern may name another suffix.
    suffixes, listed, shards = (*formats.SUFFIXES, ".idx", *([asked[0]] if asked else [])), set(files), set()
    for file in files:
        if not file.endswith(suffixes) or _MEGATRON_CACHE.search(os.path.basename(file)):
            continue
        index = f"{file[:-4]}.idx"
        if file.endswith((".bin", ".idx")) and (index in listed or storage.exists(index)):
            shards.add((file[:-4], f"{file[:-4]}.bin"))
        elif not (file.endswith(".bin") and storage.exists(formats.unfinished(index))):
            shards.add((file, file))
    return [Found(name, storage.located(file)) for name, file in sorted(shards)]


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071  It may end inside a name, as a pattern's start may.


def _refuse_held_out(path: str, names: list[str]) -> None:
    folder = _shared_start(names).rpartition("/")[0]
    inner = {name: name[len(folder) :] for name in names}
    held = {name for name in names if _HELD_OUT.search(inner[name])}
    if any("train" in part for part in inner.values()):
        held |= {name for name in names if _PERHAPS_HELD_OUT.search(inner[name]) and "train" not in inner[name]}
    rest = [name for name in names if name not in held]
    if not held or not rest:
        return
    patterns = (
        glob.escape(_shared_start(rest).rstrip("0123456789")) + "*",
        os.path.join(glob.escape(folder), "**", "*train*"),
    )
    works = [one for one in patterns if [shard.name for shard in _shards_among(_files(one), one)] == rest]
    raise SamplerConfigError(
        f"{path} has files that look held out, such as {min(held)}, beside others such as {rest[0]}.\n"
        + (f'To leave them out, give the pattern "{works[0]}".' if works else "Move them, or list the others.")
        + " To train on them too, list them separately."
    )
