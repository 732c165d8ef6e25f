"""From the sources that a config names to their opened files. One rank does this for all."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from megasamplers._files import parse_tree
from megasamplers._urls import is_url
from megasamplers._values import listed, shown, suggestion
from megasamplers.corpus.account.records import label_of
from megasamplers.corpus.exclusions import Exclusions, without
from megasamplers.corpus.lists.data_path import Entry
from megasamplers.corpus.sharing import for_each, shared
from megasamplers.documents import formats, storage
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.shards import Found, find_shards, open_shard
from megasamplers.errors import SamplerConfigError
from megasamplers.remote.access import survey

# Shards in stores that have been opened, by `_version`. A job opens each for training, validation and testing.
_KNOWN: dict[str, list[Any]] = {}


class Cut(NamedTuple):
    """The part of a file that rows are made from."""

    file: ShardFile
    documents: tuple[int, int] | None  # None if it has no table of them.
    tokens: tuple[int, int]


def entries_in(sources: Any) -> list[Entry]:
    """Reads the key `sources`."""
    if isinstance(sources, str) and sources.lstrip().startswith("{"):
        sources = parse_tree(sources, "sources")
    if not isinstance(sources, Mapping) or not sources:
        raise SamplerConfigError(f"sources={shown(sources)} must map names to paths, like {{web: data/web}}.")
    entries = []
    for name, value in sources.items():
        paths, dtypes = zip(*_paths(f"sources[{name}]", value, None), strict=True)
        entries.append(Entry(str(name), paths=paths, dtypes=dtypes))
    if len({entry.prefix for entry in entries}) < len(entries):
        raise SamplerConfigError(f"sources={shown(sources)} has one name twice.")
    return entries


def _paths(name: str, value: Any, dtype: str | None) -> list[tuple[str, str | None]]:
    if isinstance(value, str | os.PathLike) and (path := os.fspath(value).strip()):
        return [(path, dtype)]
    if isinstance(value, Mapping):
        if unknown := [str(key) for key in value if key not in ("path", "dtype")]:
            hint = (
                suggestion(unknown[0], ("path", "dtype")) or " A source has path and dtype. Its weight goes in weights."
            )
            raise SamplerConfigError(f"{name} has the key {shown(unknown[0])}, which is not known.{hint}")
        return _paths(f"{name}.path", value.get("path"), value.get("dtype") or dtype)
    if isinstance(value, str | int | float | None) or not (items := listed(name, value)):
        raise SamplerConfigError(f"{name}={shown(value)} must be a folder, a pattern, a file, or a list of these.")
    return [found for item in items for found in _paths(name, item, dtype)]


def cuts_of(entries: list[Entry], exclude: Any, stand_in: int, is_training: bool) -> list[list[Cut]]:
    """Each source's shards. One config serves all parts, so only in training must all of `exclude` be among them."""
    exclusions = Exclusions(exclude)

    remote = any(is_url(path) for entry in entries for path in entry.paths)

    def opened() -> list[tuple[int, Cut, str]]:
        paths = [(place, number) for place, entry in enumerate(entries) for number in range(len(entry.paths) or 1)]
        found = for_each(lambda path: _found(entries[path[0]], path[1]), paths, "Listed %d of %d paths.", remote)
        shards = [(place, *shard) for (place, _), own in zip(paths, found, strict=True) for shard in own]
        wanted = [(*shard, items) for shard in shards if (items := exclusions.of(shard[1])) is not None]
        if is_training:
            exclusions.refuse_unused(shard.name for _, shard, _ in shards)
        return for_each(lambda shard: open_one(*shard), wanted, "Opened %d of %d shards.", remote)

    def open_one(place: int, found: Found, dtype: str | None, items: list[Any]) -> tuple[int, Cut, str]:
        entry, version = entries[place], _version(found, dtype)
        if version in _KNOWN:
            file = replace(ShardFile.from_json(_KNOWN[version]), excluded=())
        else:
            file = open_shard(found, dtype) if entry.paths else IndexedStore(entry.prefix).file
        cut = _cut(without(file, items, stand_in), entry)
        if file.is_remote:  # A copy, without the bytes that were read to open it.
            cut = cut._replace(file=ShardFile.from_json(cut.file.as_json()))
        return place, cut, version

    def received() -> Iterator[tuple[int, Cut, str]]:
        question = [os.getcwd(), entries, exclusions.entries, stand_in, is_training]
        answer = shared(question, lambda: [[n, cut.file.as_json(), *cut[1:], version] for n, cut, version in opened()])
        for place, file, documents, tokens, version in answer:
            yield place, Cut(ShardFile.from_json(file), documents and tuple(documents), tuple(tokens)), version

    cuts: list[list[Cut]] = [[] for _ in entries]
    for place, cut, version in received() if any(entry.paths for entry in entries) else opened():
        cuts[place].append(cut)
        if version:
            _KNOWN[version] = cut.file.as_json()
    return cuts


def _found(entry: Entry, number: int) -> list[tuple[Found, str | None]]:
    if not entry.paths:
        return [(Found(entry.prefix, storage.located(f"{entry.prefix}.bin")), None)]
    return [(shard, entry.dtypes[number] if entry.dtypes else None) for shard in find_shards(entry.paths[number])]


def _version(found: Found, dtype: str | None) -> str:
    """For a shard in a store with ETags: a digest of what the listing says of its files."""
    if not is_url(found.path):
        return ""
    beside = [f"{found.name}.idx"] if found.name != found.path else []
    beside += [found.path + end for end in formats.DATATROVES if found.path.endswith(".ds")]
    infos = [survey().info(path) for path in (found.path, *beside)]
    return f"{label_of(repr([found, dtype, infos])):x}" if all(info.tag for info in infos if info) else ""


def _cut(file: ShardFile, entry: Entry) -> Cut:
    """At Megatron's boundaries where there are documents, and otherwise by tokens."""
    has_table = file.layout.table is not None
    first, stop = (round(end * float(file.documents if has_table else file.tokens)) for end in entry.share or (0, 1))
    if not has_table:
        return Cut(file, None, (first, stop))
    start, end = file.edges_of([first, stop])
    return Cut(file, (first, stop), (start, end))
