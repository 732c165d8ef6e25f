"""Writes Megatron's pairs, as formats.py describes them."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megasamplers._values import shown
from megasamplers.documents.formats import IDX_DTYPES, IDX_HEADER, unfinished
from megasamplers.errors import SamplerConfigError

_CODES = {np.dtype(name): code for code, name in IDX_DTYPES.items() if np.dtype(name).kind in "iu"}
_NARROW, _WIDE = np.dtype("<u2"), np.dtype("<i4")
_BLOCK = 2**18  # Entries that are in memory at once.


class Documents(NamedTuple):
    tokens: np.ndarray  # End to end.
    lengths: Sequence[int]


def write_documents(
    prefix: str | os.PathLike[str], documents: Iterable[ArrayLike], dtype: DTypeLike | None = None
) -> None:
    """Writes documents of tokens as a `.bin`/`.idx` pair, which a corpus and Megatron both read.

    It holds one document in memory at a time, and adds no token. The pair is whole or absent, even after SIGKILL. One
    that is already there is replaced once the new one has been written.

    Args:
        prefix: The local path without `.bin` or `.idx`. Its folder is made if need be.
        documents: Any iterable of lists, arrays or tensors of token ids.
        dtype: How tokens are stored. By default that is uint16 if all of them fit, and otherwise int32.

    Raises:
        SamplerConfigError: If a document isn't a row of ids that fit, there are no tokens at all, or another process
            is writing the same pair.

    Example::

        write_documents("data/web/000", [[5, 6, 7, 0], [8, 9, 0]])
        assert IndexedDocuments("data/web/000")[1].tolist() == [8, 9, 0]
    """
    if not isinstance(prefix, str | os.PathLike) or "://" in (path := os.fspath(prefix)) or not os.path.basename(path):
        raise SamplerConfigError(
            f"prefix={shown(prefix)} must be a local path that ends in a name, as data/web/000 does."
        )
    stored = None if dtype is None else _stored_as(dtype)
    largest = np.iinfo(stored or _WIDE).max
    checked = (_checked(number, document, largest) for number, document in enumerate(documents))
    write_pair(os.path.expanduser(path[:-4] if path.endswith((".bin", ".idx")) else path), checked, stored)


def _stored_as(dtype: DTypeLike) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError):
        if (found := np.dtype(dtype)) in _CODES:
            return found
    raise SamplerConfigError(f"dtype={shown(dtype)} is not one of Megatron's: {', '.join(map(str, _CODES))}.")


def _checked(number: int, document: ArrayLike, largest: int) -> Documents:
    try:
        tokens = np.asarray(list(document) if isinstance(document, Iterator) else document)
    except ValueError:  # Rows of several lengths.
        tokens = np.asarray(None)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu") or tokens.size >= 2**31:
        raise SamplerConfigError(
            f"Document {number} is {shown(document)}.\nEach must be one list or array of fewer than 2^31 integers. "
            "For text, use `megasamplers tokenize`."
        )
    if tokens.size and not 0 <= int(tokens.min()) <= int(tokens.max()) <= largest:
        raise SamplerConfigError(
            f"Document {number} has tokens from {tokens.min()} to {tokens.max()}, and only 0 to {largest} can be "
            "stored.\nRemove negative ones, or give a wider dtype."
        )
    return Documents(tokens, [tokens.size])


def write_pair(prefix: str, batches: Iterable[Documents], dtype: np.dtype | None) -> None:
    """The same, for tokens that are known to fit."""
    data_path, index_path = Path(unfinished(f"{prefix}.bin")), Path(unfinished(f"{prefix}.idx"))
    with locked(index_path, prefix) as index:
        try:
            with data_path.open("w+b") as data:
                _fill(data, index, batches, dtype)
                if not data.tell():
                    raise SamplerConfigError(
                        f"There are no tokens for {prefix}, and Megatron can't read an empty pair."
                    )
                for file in (data, index):
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            data_path.unlink(missing_ok=True)
            index_path.unlink()
            raise
        # Two files can't appear at once. Listings pass over a .bin for as long as its .idx is unfinished.
        Path(f"{prefix}.idx").unlink(missing_ok=True)
        data_path.replace(f"{prefix}.bin")
        index_path.replace(f"{prefix}.idx")


@contextlib.contextmanager
def locked(path: Path, what: str) -> Iterator[IO[bytes]]:
    """An empty file that nobody else has. A kill leaves no lock behind."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise SamplerConfigError(f"Can't write {what}: {error.strerror}. Check the path.") from None
    with open(descriptor, "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            busy = not os.path.samestat(os.fstat(descriptor), path.stat())  # Its last holder may have renamed it.
        except OSError as error:
            busy = error.errno in (errno.EWOULDBLOCK, errno.ENOENT)  # Some clusters' file systems have no locks.
        if busy:
            raise SamplerConfigError(f"Another process is writing {what}. Wait for it, or write somewhere else.")
        file.truncate()
        yield file


def _fill(data: IO[bytes], index: IO[bytes], batches: Iterable[Documents], dtype: np.dtype | None) -> None:
    stored, count = dtype or _NARROW, 0
    index.seek(IDX_HEADER.size)
    for tokens, lengths in batches:
        if dtype is None and stored == _NARROW and int(tokens.max(initial=0)) >= 2**16:
            _widen(data)
            stored = _WIDE
        data.write(tokens.astype(stored, copy=False).tobytes())
        index.write(np.asarray(lengths, "<i4").tobytes())
        count += len(lengths)
    index.seek(0)
    index.write(IDX_HEADER.pack(b"MMIDIDX", 1, _CODES[stored], count, count + 1))
    offset = 0
    for first in range(0, count, _BLOCK):
        index.seek(IDX_HEADER.size + 4 * first)
        sizes = np.frombuffer(index.read(4 * min(_BLOCK, count - first)), "<i4").astype("<i8") * stored.itemsize
        index.seek(0, os.SEEK_END)
        index.write((offset + sizes.cumsum() - sizes).tobytes())
        offset += int(sizes.sum())
    for first in range(0, count + 1, _BLOCK):
        index.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").tobytes())


def _widen(data: IO[bytes]) -> None:
    """From the end, so that no token is overwritten before it has been read."""
    count = data.tell() // _NARROW.itemsize
    for first in reversed(range(0, count, _BLOCK)):
        data.seek(first * _NARROW.itemsize)
        tokens = np.frombuffer(data.read(min(_BLOCK, count - first) * _NARROW.itemsize), _NARROW)
        data.seek(first * _WIDE.itemsize)
        data.write(tokens.astype(_WIDE).tobytes())
    data.seek(0, os.SEEK_END)
