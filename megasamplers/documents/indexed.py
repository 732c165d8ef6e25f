"""Megatron's .bin/.idx pairs, read in place.

An .idx holds a header, each document's length as int32, each one's byte offset in the .bin as int64, and then as int64
the edges between groups of them. All is little-endian and unaligned. What Megatron calls a sequence is a document here,
as it is to GPTDataset. Only packing looks at the groups, in sentences.py.
"""

from __future__ import annotations

import functools
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from megasamplers._values import checked_index, shown
from megasamplers.documents.store import Piece, Store, Text
from megasamplers.errors import SamplerConfigError

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, documents, and edges between groups of them.
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_OPEN_PAIRS = 128  # Each map holds a file descriptor, and a process often may have only 1,024.


class IndexedDocuments:
    """The documents in a pair of files from Megatron's `preprocess_data.py` or `IndexedDatasetBuilder`.

    `len()` counts them, `[i]` gives one's tokens as an array, and `lengths` has all their lengths. The files are mapped
    when they are needed, and never read whole. It pickles as its path. In a file from `--split-sentences`, each
    sentence counts as a document, as it does in Megatron's IndexedDataset.

    Args:
        prefix: The path without `.bin` or `.idx`, or the path of either file.

    Raises:
        SamplerConfigError: If a file is missing or of another kind, or the two don't match. The message names it.

    Example::

        documents = IndexedDocuments("data/web_text_document")
        text = tokenizer.decode(documents[0])
    """

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.store = IndexedStore(prefix)
        self.prefix = self.store.name

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each document."""
        return self.store.lengths()

    def __len__(self) -> int:
        return self.store.documents

    def __getitem__(self, index: int) -> np.ndarray:
        # A view would keep the file open for as long as it lives.
        return self.store.record(checked_index(index, len(self), "document"))["input_ids"].copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prefix,)

    def __repr__(self) -> str:
        return f"IndexedDocuments({self.prefix!r}: {len(self):,} documents, {self.store.tokens:,} tokens)"


def prefix_of(path: str) -> str:
    """People type `a.bin` or `a.idx` for the prefix `a`."""
    return path[:-4] if path.endswith((".bin", ".idx")) and not os.path.exists(f"{path}.idx") else path


class _File(NamedTuple):
    path: str
    size: int
    version: tuple[int, int]  # Its inode, and when it was written.


class IndexedStore(Store):
    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        if not isinstance(prefix, str | os.PathLike) or "\0" in str(prefix):
            raise SamplerConfigError(f"prefix={shown(prefix)} must be the path of a .bin/.idx pair.")
        self.name = os.path.abspath(prefix_of(os.path.expanduser(prefix)))
        self._index, self._data = _found(f"{self.name}.idx"), _found(f"{self.name}.bin")
        with _opened(self._index) as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_MAGIC):
                raise self.damaged("it doesn't begin as an index of Megatron's does")
            _, version, code, self.documents, self.edges = _HEADER.unpack(header)
            if version != 1 or code not in _DTYPES:
                raise self.damaged(f"it has version {version} and dtype code {code}, and only 1 and 1 to 8 are known")
            needed = _HEADER.size + 12 * self.documents + 8 * self.edges
            if self._index.size not in (needed, needed + self.documents):  # Multimodal data has a byte more for each.
                raise self.damaged(f"it has {self._index.size:,} bytes, but its header needs {needed:,}")
            self._dtype, end = np.dtype(_DTYPES[code]), 0
            if self.documents:
                (length,) = struct.unpack("<i", self._read_lengths(file, self.documents - 1, 1))
                end = self._read_start(file, self.documents - 1) + length * self._dtype.itemsize
                if length < 0 or end < 0 or end % self._dtype.itemsize or self._read_start(file, 0):
                    raise self.damaged("its lengths and offsets don't describe documents that lie end to end")
        self.tokens = end // self._dtype.itemsize
        if self._data.size != end:
            raise SamplerConfigError(
                f"{self._data.path} has {self._data.size:,} bytes, but {self._index.path} describes {end:,}.\nOne is "
                "damaged, or they don't belong together. Copy or make the pair again."
                + f" If you know that the rest is unused, cut the .bin to {end} bytes."
                * (self._data.size > end)
            )

    def damaged(self, reason: str) -> SamplerConfigError:
        return SamplerConfigError(f"{self._index.path} is damaged: {reason}.\nCopy or make the pair again.")

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return _recently_mapped(self)

    def map(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lengths, byte offsets and tokens. The files stay open until the last of these arrays has gone."""
        files = self._index, self._data
        # A new date alone proves nothing: people touch their files to save them from a clean-up.
        if any(_found(file.path) != file for file in files) and IndexedStore(self.name).fingerprint != self.fingerprint:
            raise _replaced(self.name)
        maps: list[Any] = []
        for file in files:
            with _opened(file) as opened:
                maps.append(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) if file.size else b"")
        return (
            np.frombuffer(maps[0], "<i4", self.documents, _HEADER.size),
            np.frombuffer(maps[0], "<i8", self.documents, _HEADER.size + 4 * self.documents),
            np.frombuffer(maps[1], self._dtype, self.tokens),
        )

    def lengths(self) -> np.ndarray:
        return self._arrays()[0]

    def starts(self) -> tuple[np.ndarray, int]:
        return self._arrays()[1], self._dtype.itemsize

    def offset_unmapped(self, document: int) -> int:
        if document in (0, self.documents):
            return self.tokens if document else 0
        with _opened(self._index) as file:
            return self._read_start(file, document) // self._dtype.itemsize

    def read(self, pieces: list[Piece]) -> Text:
        tokens = self._arrays()[2]
        parts = [tokens[offset : offset + stop - start] for _, start, stop, offset in pieces]
        text = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        return Text(text, text, None)

    def read_edges(self, first: int, count: int) -> np.ndarray:
        """Up to `count` entries of the table that says at which sequence each group begins."""
        with _opened(self._index) as file:
            return np.fromfile(
                file, "<i8", min(count, self.edges - first), offset=_HEADER.size + 12 * self.documents + 8 * first
            )

    def record(self, document: int) -> Mapping[str, Any]:
        lengths, _, tokens = self._arrays()
        start, stop = self.offset(document), self.offset(document + 1)
        if not 0 <= start <= stop <= self.tokens or stop - start != lengths[document]:
            raise self.damaged(f"the length and the offsets of document {document} disagree")
        return {"input_ids": tokens[start:stop]}

    def samples(self, firsts: list[int], lengths: int, tokens: int) -> Iterator[np.ndarray]:
        # Not from the maps: a fault reads far more than it is asked for, and most sources needn't be mapped yet.
        with _opened(self._index) as index, _opened(self._data) as data:
            yield np.frombuffer(b"".join(self._read_lengths(index, first, lengths) for first in firsts), "<i4")
            starts, size = [self._read_start(index, first) for first in firsts], self._dtype.itemsize
            end = self.tokens * size
            if any(not 0 <= start <= end or start % size for start in starts):
                raise self.damaged("an offset lies outside the tokens")
            parts = [os.pread(data.fileno(), min(tokens * size, end - start), start) for start in starts]
            yield np.frombuffer(b"".join(parts), self._dtype)

    def _read_lengths(self, file: Any, first: int, count: int) -> bytes:
        return os.pread(file.fileno(), 4 * min(count, self.documents - first), _HEADER.size + 4 * first)

    def _read_start(self, file: Any, document: int) -> int:
        return struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 4 * self.documents + 8 * document))[0]


def _found(path: str) -> _File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise SamplerConfigError(
            f"Can't read {path}: {error.strerror}.\nGive the path that a .bin and an .idx file share, such as "
            "data/web_text_document."
        ) from None
    return _File(path, status.st_size, (status.st_ino, status.st_mtime_ns))


def _opened(file: _File) -> Any:
    try:
        opened = open(file.path, "rb", buffering=0)  # noqa: SIM115  The caller closes it.
    except OSError as error:
        raise SamplerConfigError(f"Can't read {file.path}: {error.strerror}.") from None
    if os.fstat(opened.fileno()).st_size != file.size:
        opened.close()
        raise _replaced(file.path)
    return opened


def _replaced(path: str) -> SamplerConfigError:
    return SamplerConfigError(f"{path} has changed since it was first read. Restore it, and resume.")


_recently_mapped = functools.lru_cache(_OPEN_PAIRS)(IndexedStore.map)
