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
from megasamplers.megatron_data import tables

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

    @property
    def length(self) -> int:
        """The tokens that a row counts for, or 1 if the dataset doesn't say."""
        length = self.option("seq_length") or self.option("max_length")
        return length if isinstance(length, int) and 0 < length < 2**40 else 1

    @property
    def inputs(self) -> int:
        """The tokens that its rows are cut from, or 0 if they can't be cut in another way. The last is only a label."""
        return max(self.span[1] - self.span[0] - 1, 0) if self.span and self.option("packing") == "chunk" else 0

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
    longer_rows: str = "raise"


class Takeover(NamedTuple):
    """How a run began under Megatron. The files of its blend are the account's first shards."""

    position: int
    blend: Any  # As `Blend.to_json` gives it.
    skipped: list[int]  # Of each file's rows.
    cache: str  # The folder that it kept its tables in, unless that was beside each file.


class Stream(NamedTuple):
    """The tokens of one epoch of a shard, in the sequence that its first rows were cut from."""

    shard: int  # Its number in `Account.by_index`, which begins with today's listing.
    lane: int  # Of those rows: 1 if they were contiguous, or else SHUFFLED or MEGATRON.
    length: int
    megatron: tables.Source | None = None
    tables: str | None = None  # What the names of that dataset's tables begin with.


class Recipe(NamedTuple):
    """A row that today's dataset doesn't have. Whoever reads it needs to know nothing else of the run's past."""

    stream: Stream
    ranges: list[tuple[int, int]]  # Its inputs.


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
