"""Cuts an input into chunks, and a chunk into the texts of its documents. Workers do the second."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from megasamplers._urls import is_url
from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.inputs import Input, failures_of, file_system, is_http

CHUNK_BYTES = 2**20
LONGEST_TEXT = 8 * 2**20  # Of one document from a text file. `tokenizers` needs about a hundred times as much memory.
_START_BYTES = 4096


class Chunk(NamedTuple):
    input: Input
    first: int  # The number of its first line or row, from 1.
    data: bytes | list[Any]  # Whole lines, or the values of Parquet's rows.
    share: float | None  # How much of the input has been read.


class Digests(NamedTuple):
    """Of an input's content, however that was compressed, and of how it begins."""

    content: str
    start: str


class Reader:
    """An input's chunks. After the last, it has its digests."""

    def __init__(self, input: Input, key: str) -> None:
        self._input, self._key = input, key
        self._content, self._start = hashlib.sha256(), b""

    @property
    def digests(self) -> Digests:
        return Digests(self._content.hexdigest(), hashlib.sha256(self._start).hexdigest())

    def _note(self, data: bytes) -> None:
        self._content.update(data)
        self._start += data[: _START_BYTES - len(self._start)]

    def __iter__(self) -> Iterator[Chunk]:
        with failures_of(self._input.path):
            system, path = file_system(self._input.path)
            streamed = {"block_size": 0} if is_http(path) else {}  # Not every server can send a part of a file.
            with system.open(path, "rb", **streamed) as file:
                yield from self._rows(file) if self._input.kind == "parquet" else self._lines(file)

    def _lines(self, raw: Any) -> Iterator[Chunk]:
        input, line = self._input, 1
        size, rest = (CHUNK_BYTES, -1) if input.kind == "json" else (LONGEST_TEXT, CHUNK_BYTES)
        with io.BufferedReader(raw) as packed, _unpacked(packed) as file:
            while data := file.read(size) + file.readline(rest):
                while (
                    b"\x80" <= file.peek(1)[:1] < b"\xc0" and not data.endswith(b"\n") and len(data) < size + rest + 4
                ):
                    data += file.read(1)  # A line that is too long must not be cut inside a character.
                self._note(data)
                yield Chunk(input, line, data, min(raw.tell() / input.size, 1) if input.size else None)
                line += data.count(b"\n")

    def _rows(self, file: Any) -> Iterator[Chunk]:
        from pyarrow.parquet import ParquetFile

        with contextlib.ExitStack() as stack:
            if is_url(self._input.path):  # Parquet is read from its end.
                remote, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(remote, file, CHUNK_BYTES)
            table = ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
            if self._key not in table.schema_arrow.names:
                raise SamplerConfigError(f"{self._input.label} {_lacks(self._key, table.schema_arrow.names)}")
            values, size, done, total = [], 0, 0, table.metadata.num_rows
            for batch in table.iter_batches(64, columns=[self._key], use_threads=False):
                values += batch.column(0).to_pylist()
                size += batch.nbytes
                if size >= CHUNK_BYTES or done + len(values) == total:
                    for value in values:
                        self._note(value.encode() + b"\xff" if isinstance(value, str) else b"%a" % (value,))
                    yield Chunk(self._input, done + 1, values, (done + len(values)) / total)
                    values, size, done = [], 0, done + len(values)


def digests_of(input: Input, key: str) -> Digests:
    reader = Reader(input, key)
    for _ in reader:
        pass
    return reader.digests


def _unpacked(file: io.BufferedReader) -> Any:
    """By its first bytes and not its name, because an HTTP client may have unpacked it already."""
    first = file.peek(10)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", first):
        import pyarrow  # The package zstandard takes a file that was cut short for a whole one.

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    for magic, codec in ((rb"\x1f\x8b", gzip), (rb"BZh\d(1AY&SY|\x17rE8P)", bz2), (rb"\xfd7zXZ", lzma)):
        if re.match(magic, first):
            return codec.open(file)
    return file


def texts_in(chunk: Chunk, key: str) -> list[str]:
    """Raises SamplerConfigError, with the file and the line, for the first bad record."""
    data, kind = chunk.data, chunk.input.kind
    if kind == "text" and isinstance(data, bytes):
        return _whole_text(chunk, data, key)
    texts = []
    for number, record in enumerate(data.splitlines() if isinstance(data, bytes) else data, chunk.first):
        try:
            if kind == "parquet":
                texts.append(_checked(_decoded(record) if isinstance(record, bytes) else record, key))
            elif (line := _decoded(record)) and not line.isspace():
                texts.append(_checked(_value(line, key), key))
        except SamplerConfigError as error:
            unit = "row" if kind == "parquet" else "line"
            raise SamplerConfigError(f"{chunk.input.label}, {unit} {number}, {error}") from None
    return texts


def _whole_text(chunk: Chunk, data: bytes, key: str) -> list[str]:
    try:
        text = _decoded(data).replace("\r\n", "\n").replace("\r", "\n")
    except SamplerConfigError as error:
        before = re.split("[\0\udc80-\udcff]", data.decode(errors="surrogateescape"), maxsplit=1)[0]
        line = chunk.first + before.count("\n")
        raise SamplerConfigError(f"{chunk.input.label}, line {line}, {error}") from None
    if chunk.first == 1 and re.match(rf'\{{.*"{re.escape(key)}" *:.*\}}$', text[:CHUNK_BYTES].partition("\n")[0]):
        raise SamplerConfigError(f"{chunk.input.label} looks like JSON Lines. To read it so, end its name in .jsonl.")
    return [text] if text else []


def _decoded(data: bytes) -> str:
    try:
        if b"\0" not in data:  # UTF-16 can pass for UTF-8 with these in it.
            return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        pass
    raise SamplerConfigError("is not UTF-8 text. Save the file as UTF-8.")


def _value(line: str, key: str) -> Any:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise SamplerConfigError(f"is not valid JSON: {reason}.\nEach line must hold one whole object.") from None
    if not isinstance(record, dict):
        raise SamplerConfigError(f'is {shown(record)}.\nEach line must hold one object, such as {{"{key}": "..."}}.')
    if key not in record:
        raise SamplerConfigError(_lacks(key, list(record)))
    return record[key]


def _checked(text: Any, key: str) -> str:
    if not isinstance(text, str):
        raise SamplerConfigError(f"has {shown(text)} as its {key!r}, and not a string. Mend or remove that record.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SamplerConfigError(
            f"has {text[error.start]!a}, which is half of a character. Mend or remove that record."
        ) from None
    return text


def _lacks(key: str, keys: list[str]) -> str:
    return f"has no {key!r}, but only {shown(keys)}. Say which holds the text with --text-key."
