"""The rehearsal's dataset under `sampler=corpus`: the user's files, or three sources that are written for it."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from megasamplers.corpus.account.records import Shard
from megasamplers.corpus.dataset import Corpus
from megasamplers.datasets.seeded import fetching
from megasamplers.documents.store import Piece
from megasamplers.rehearse import corpus as windows
from megasamplers.rehearse.records import Row
from megasamplers.rows.equal import EqualRows

# The weights differ from the sizes, so that the sources end their epochs at different times.
GENERATED_DATA_PATH = "0.5 web 0.3 code 0.2 books"
_SHARES = {"web": 0.6, "code": 0.3, "books": 0.1}
_FOR_THE_MODEL = ("tokens", "input_ids", "labels", "loss_mask", "position_ids")
_NUMBERED = 2**24  # A generated token is this + 256 x its place + its byte. The model sees only the byte.


class MarkedCorpus(Corpus):
    """Each row says which it is and how long, so that a rank can find it again in a collated batch."""

    is_generated = False

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, Any]:
        row, fetch = super().get_in_epoch(index, epoch), fetching.get()
        if fetch and fetch.recipes and index in fetch.recipes:
            stream, ranges = fetch.recipes[index]
            shard, rows = stream.shard, self.shards.rows_of(stream)
        else:
            shard, number = self.shards.shard_of(index)
            rows, length = self.shards.datasets[shard], self.shards.records[shard].length
            ranges = [(number * length, (number + 1) * length)]
        marks = {"shard": shard, "epoch": epoch, "start": ranges[0][0], "length": len(row["labels"])}
        if isinstance(rows, EqualRows) and not self.is_generated:  # As text, because their number differs by row.
            marks["places"] = json.dumps([*chain(*map(_inputs_of, rows.stretches(ranges, epoch)))])
        return row | marks

    def rows_in(self, micro_batch: Mapping[str, Any]) -> Iterator[Row]:
        """Read from the tensors that the model gets, whether the rows are stacked or lie end to end."""
        values = np.stack([micro_batch[key].flatten().double() for key in _FOR_THE_MODEL if key in micro_batch])
        shards, epochs, starts, lengths = (micro_batch[key].tolist() for key in ("shard", "epoch", "start", "length"))
        rows, places = np.split(values, np.cumsum(lengths)[:-1], axis=1), micro_batch.get("places", repeat("[]"))
        for shard, epoch, start, row, text in zip(shards, epochs, starts, rows, places, strict=False):
            ranges = _places_in(row[0].astype(np.int64)) if self.is_generated else json.loads(text)
            yield Row(key_of(self.shards.records[shard]), epoch, start, row.shape[1], _digest(row.tobytes()), ranges)


def _inputs_of(stretch: list[Piece]) -> list[tuple[int, int]]:
    """In its file."""
    *ranges, (first, end) = ((offset, offset + stop - start) for _, start, stop, offset in stretch)
    return [(start, stop) for start, stop in (*ranges, (first, end - 1)) if start < stop]


def key_of(shard: Shard) -> str:
    """What a shard is called in the records. A restart may change both its path and its source."""
    return _digest(repr((shard.content, shard.span)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _places_in(tokens: np.ndarray) -> list[tuple[int, int]]:
    """Where generated tokens say that they are from. Padding and the stand-in for an excluded token say nothing."""
    places = (tokens[tokens >= _NUMBERED] - _NUMBERED) // 256
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def is_corpus(arguments: Mapping[str, Any]) -> bool:
    return "data_path" in arguments or "sources" in arguments


def open_dataset(arguments: Mapping[str, Any]) -> Any:
    """The dataset that a Job's `corpus` describes."""
    if not is_corpus(arguments):
        return windows.Corpus(**arguments)
    corpus = MarkedCorpus.from_config({key: value for key, value in arguments.items() if key != "generated"})
    corpus.is_generated = "generated" in arguments
    return corpus


def write_sources(folder: Path, text: windows.Corpus, longest: int, shards: int | None, special: list[int]) -> None:
    """Cuts the text into the sources of GENERATED_DATA_PATH, with documents of any length up to `longest`.

    Each is one pair, or a folder of that many `shards`. No two tokens are alike, except for the `special` ones.
    """
    stream = np.concatenate([text[index]["tokens"] for index in range(len(text))])
    stream = np.where(np.isin(stream, special), stream, _NUMBERED + 256 * np.arange(len(stream)) + stream)
    edges = np.cumsum([int(share * len(stream)) for share in _SHARES.values()])
    rng = np.random.default_rng(0)
    for name, source in zip(_SHARES, np.split(stream, edges[:-1]), strict=True):
        for number, tokens in enumerate(np.array_split(source, shards or 1)):
            ends = np.cumsum(rng.integers(min(2, longest), longest + 1, 4 * len(tokens) // longest + 64))
            documents = np.split(tokens, ends[ends < len(tokens)])
            prefix = folder / name / str(number) if shards else folder / name
            write_pair(prefix, documents if len(documents[-1]) <= longest else documents[:-1])


def write_pair(prefix: Path, documents: Sequence[np.ndarray]) -> None:
    """Megatron's files, of int32 tokens if those will do. Its own builder is not among this package's requirements."""
    tokens, lengths = np.concatenate(documents), np.array([len(document) for document in documents], "<i4")
    width, code = (4, 4) if tokens.max() < 2**31 else (8, 5)
    offsets = width * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1)
    tables = lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")
    prefix.parent.mkdir(exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    Path(f"{prefix}.bin").write_bytes(tokens.astype(f"<i{width}").tobytes())
