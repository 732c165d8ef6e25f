"""The key `exclude`: whole shards, documents and ranges of tokens that the model must not see."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from megasamplers._urls import is_url, without_secrets
from megasamplers._values import listed, shown, suggestion, whole
from megasamplers.documents import storage
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.shards import Found
from megasamplers.errors import SamplerConfigError

_ALL = "all"


class Exclusions:
    def __init__(self, exclude: Any) -> None:
        if exclude is not None and not isinstance(exclude, Mapping):
            raise SamplerConfigError(
                f"exclude={shown(exclude)} must map shards to what to leave out, like {{data/a: all, data/b: [3, 17]}}."
            )
        self.entries = {str(path).strip(): _items(path, value) for path, value in (exclude or {}).items()}
        self._by_file: dict[str, list[str]] = {}
        for path in self.entries:
            self._by_file.setdefault(_real(re.sub(r"\.(idx|bin)$", "", path)), []).append(path)
        self._unused = dict.fromkeys(self.entries)

    def of(self, found: Found) -> list[Any] | None:
        """What to leave out of a shard, or None for all of it."""
        paths = self._by_file.get(_real(found.path.removesuffix(".bin")), []) if self.entries else []
        for path in paths:
            self._unused.pop(path, None)
        items = [item for path in paths for item in self.entries[path]]
        return None if _ALL in items else items

    def refuse_unused(self, names: Iterable[str]) -> None:
        if self._unused:
            path = next(iter(self._unused))
            hint = suggestion(path, names) or " Name a shard as `megasamplers show` does, or remove the entry."
            raise SamplerConfigError(f"exclude names {shown(path)}, which is none of the shards.{hint}")


def without(file: ShardFile, items: list[Any], token: int) -> ShardFile:
    if not items:
        return file
    documents = [item for item in items if isinstance(item, int)]
    if documents and not file.documents:
        raise SamplerConfigError(
            f'exclude names documents of {file.name}, which has no table of them. Give tokens, like "4096:9000".'
        )
    whole(f"a document of {file.name} in exclude", max(documents, default=0), 0, max(file.documents - 1, 0))
    edges = file.edges_of([edge for document in documents for edge in (document, document + 1)])
    ranges = [*zip(edges[::2], edges[1::2], strict=True), *(item for item in items if not isinstance(item, int))]
    return file.excluding(ranges, token) if ranges else file


def _items(path: Any, value: Any) -> list[Any]:
    """Each is "all", a document, or a half-open range of tokens."""
    name, items = f"exclude[{path}]", list[Any]()
    for item in [value] if isinstance(value, int | float | None) else listed(name, value):
        text = str(item).strip().lower()
        if ends := re.fullmatch(r"(\d{1,18})\s*:\s*(\d{1,18})", text):
            items.append((int(ends[1]), whole(f"the end of {text} in {name}", ends[2], int(ends[1]) + 1)))
        elif text == _ALL or re.fullmatch(r"\d{1,18}", text):
            items.append(text if text == _ALL else int(text))
        else:
            raise SamplerConfigError(
                f'{name} holds {shown(item)}. Give all, or a list of documents and ranges of tokens: [3, "4096:9000"].'
            )
    return items


def _real(path: str) -> str:
    """A link may be named in place of its target. A pair's prefix is no file, so its .bin is looked up."""
    if is_url(path := storage.located(path.replace("\0", ""))):
        return without_secrets(path)
    return os.path.realpath(path if os.path.isfile(path) else f"{path}.bin")
