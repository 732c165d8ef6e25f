"""From the sources that a config names to their opened files. One rank does this for all."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from megasamplers._files import parse_tree
from megasamplers._values import listed, shown, suggestion
from megasamplers.corpus.data_path import Entry
from megasamplers.corpus.exclusions import Exclusions, without
from megasamplers.corpus.sharing import shared
from megasamplers.documents import storage
from megasamplers.documents.indexed import IndexedStore
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.shards import Found, find_shards, open_shard
from megasamplers.errors import SamplerConfigError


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

    def opened() -> list[list[Cut]]:
        found = [_found(entry) for entry in entries]
        wanted = [[(shard, dtype, exclusions.of(shard)) for shard, dtype in source] for source in found]
        if is_training:
            exclusions.refuse_unused(shard.name for source in found for shard, _ in source)
        return [
            [
                _cut(without(_open(entry, *shard), items, stand_in), entry)
                for *shard, items in source
                if items is not None
            ]
            for entry, source in zip(entries, wanted, strict=True)
        ]

    if not any(entry.paths for entry in entries):
        return opened()
    question = [os.getcwd(), entries, exclusions.entries, stand_in, is_training]
    answer = shared(question, lambda: [[[cut.file.as_json(), *cut[1:]] for cut in source] for source in opened()])
    return [
        [
            Cut(ShardFile.from_json(file), documents and tuple(documents), tuple(tokens))
            for file, documents, tokens in one
        ]
        for one in answer
    ]


def _found(entry: Entry) -> list[tuple[Found, str | None]]:
    if not entry.paths:
        return [(Found(entry.prefix, storage.located(f"{entry.prefix}.bin")), None)]
    dtypes = entry.dtypes or (None,) * len(entry.paths)
    return [(shard, dtype) for path, dtype in zip(entry.paths, dtypes, strict=True) for shard in find_shards(path)]


def _open(entry: Entry, found: Any, dtype: Any) -> ShardFile:
    return open_shard(found, dtype) if entry.paths else IndexedStore(entry.prefix).file


def _cut(file: ShardFile, entry: Entry) -> Cut:
    """At Megatron's boundaries where there are documents, and otherwise by tokens."""
    has_table = file.layout.table is not None
    first, stop = (round(end * float(file.documents if has_table else file.tokens)) for end in entry.share or (0, 1))
    if not has_table:
        return Cut(file, None, (first, stop))
    start, end = file.edges_of([first, stop])
    return Cut(file, (first, stop), (start, end))
