"""What state knows of a shard, and how it holds long tables."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError

_CANONICAL = json.JSONEncoder(sort_keys=True)
_MOST_BYTES = 2**30  # That a table may grow to when it is unpacked.


class Content(NamedTuple):
    """What a file of tokens is known by. An end that is one repeated token begins with "="."""

    tokens: int
    head: str
    tail: str


class Shard(NamedTuple):
    """A file, or the whole of a source that is some other dataset."""

    name: str
    rows: int
    data: Any = None  # The part of a dataset's fingerprint that says which data it is. Contiguous rows need none.
    options: Any = None  # The part that says how rows are made from that.
    content: Content | None = None
    span: tuple[int, int] | None = None  # The tokens of the file that its rows are cut from.

    @property
    def identity(self) -> str | None:
        return None if self.content and self.data is None else _CANONICAL.encode(self.data)

    def option(self, name: str) -> Any:
        return self.options.get(name) if isinstance(self.options, dict) else None

    def is_apart_from(self, other: Shard) -> bool:
        """Whether two shards with the same data use different parts of it."""
        ranges = (self.span, other.span) if self.span and other.span else (self.option("split"), other.option("split"))
        first, second = (ends if isinstance(ends, list | tuple) and len(ends) == 2 else None for ends in ranges)
        return bool(first and second and (first[1] <= second[0] or second[1] <= first[0]))


class Source(NamedTuple):
    """As it is listed today."""

    name: str
    shards: Sequence[Shard]
    longest_lane: int = 0  # In rows. With 0, a shard's rows are a dataset's own, and are shuffled in full.


def label_of(text: str) -> int:
    """For keys that follow the data, and neither its path nor its place."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def packed(data: bytes, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    deflate = zlib.compressobj(3, strategy=strategy)
    return base64.b64encode(deflate.compress(data) + deflate.flush()).decode()


def unpacked(name: str, text: Any) -> bytes:
    try:
        inflate = zlib.decompressobj()
        data = inflate.decompress(base64.b64decode(text, validate=True), _MOST_BYTES)
    except (TypeError, ValueError, zlib.error):
        data = None
    if data is None or not inflate.eof:
        raise SamplerConfigError(f"{name}={shown(text)} must be zlib's output for at most 1 GiB, in base64.")
    return data
