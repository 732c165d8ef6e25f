"""Where a file's tokens lie, their type, and the files beside it. One function for each format, all little-endian.

Megatron's .idx holds a header, each sequence's length as int32, each one's byte offset in the .bin as int64, and then
as int64 the edges between groups of them. datatrove's .index holds each document's end, in tokens, as uint64.
"""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

import numpy as np

from megasamplers._values import choice
from megasamplers.documents import storage
from megasamplers.documents.storage import AnyFile, Glimpse
from megasamplers.errors import SamplerConfigError

SUFFIXES = (".bin", ".ds", ".npy")
DATATROVES = (".metadata", ".index", ".loss")  # The files that may lie beside a .ds.
DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
IDX_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, and edges between groups of them.
IDX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}

_LLMC_HEADER, _LLMC_WIDTHS = 1024, {(20240520, 1): 2, (20240801, 7): 4}
_AUTOMODEL, _LLMC_EVALUATION = 278895051, 20240522
_TOKENISE = "Tokenise the text first, with `megasamplers tokenize`, and give the token files"
_OTHER_FILES = (  # A suffix, a magic number, what such a file is, and what to do.
    (r"\.parquet", b"PAR1", "a Parquet table", _TOKENISE),
    (r"\.arrow", b"ARROW1", "an Arrow table", "Load it with `datasets`, and give that as the documents"),
    (r"\.(gz|zstd?|bz2|xz|zip|npz)", (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"), "compressed",
     "If it holds tokens, unpack it. If it holds text, tokenise that first"),
    (r"\.(jsonl?|txt|csv|tsv|md|ya?ml)", (b'{"text"', b'{"id"'), "text", _TOKENISE),
    (r"\.ds\.(index|loss|metadata)", (), "one of datatrove's side files", "Give the .ds file"),
)  # fmt: skip


class Layout(NamedTuple):
    format: str
    dtype: str
    start: int = 0  # The byte at which the tokens begin. They go on to the end of the file.
    documents: int = 0
    groups: int = 0  # Entries in Megatron's table of which sequences make a document.
    table: AnyFile | None = None
    loss: AnyFile | None = None


def layout_of(data: Glimpse, dtype: str | None) -> Layout:
    """`dtype` is for files that don't say their own."""
    path = data.file.path
    dtype = None if dtype is None else np.dtype(choice("dtype", dtype, DTYPES)).newbyteorder("<").str
    if path.endswith(".bin") and storage.exists(f"{path[:-4]}.idx"):
        return megatron(data)
    if other := other_kind(path, data.first):
        raise SamplerConfigError(other)
    if not data.file.size and not path.endswith(".ds"):
        return Layout("bare", "u1")
    return _datatrove(data, dtype) if path.endswith(".ds") else _npy(data) or _llmc(data) or _bare(data, dtype)


def other_kind(path: str, first: bytes = b"") -> str | None:
    """What to say about a file that is known not to hold tokens."""
    for suffix, magic, kind, remedy in _OTHER_FILES:
        if re.search(f"{suffix}$", path) or first.startswith(magic):
            return f"{path} is {kind}, and not a file of tokens.\n{remedy}."
    return None


def unfinished(path: str) -> str:
    """The hidden name that a file has while we write it."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}.{name}.partial"


def damaged(path: str, reason: str) -> SamplerConfigError:
    what = "the pair" if path.endswith(".idx") else "it"
    return SamplerConfigError(f"{path} is damaged: {reason}.\nCopy or make {what} again.")


def megatron(data: Glimpse) -> Layout:
    index = storage.glimpse(f"{data.file.path[:-4]}.idx")
    path, size, header = index.file.path, index.file.size, index.first[: IDX_HEADER.size]
    magic, version, code, sequences, groups = IDX_HEADER.unpack(header.ljust(IDX_HEADER.size, b"\0"))
    if magic.startswith(b"TNTIDX") or (magic == b"MMIDIDX\0\0" and size == IDX_HEADER.size - 8 + 12 * sequences):
        kind = "an index in the old TNTIDX format" if magic.startswith(b"TNT") else "an index of fairseq's"
        raise SamplerConfigError(
            f"{path} is {kind}, and not one of today's Megatron.\nMake the pair again with Megatron's "
            "preprocess_data.py, or load it with the library that wrote it and give that as the documents."
        )
    if size < IDX_HEADER.size or magic != b"MMIDIDX\0\0":
        raise damaged(path, "it doesn't begin as an index of Megatron's does")
    if version != 1 or code not in IDX_DTYPES:
        raise damaged(path, f"it has version {version} and dtype code {code}, and only 1 and 1 to 8 are known")
    needed = IDX_HEADER.size + 12 * sequences + 8 * groups
    if size not in (needed, needed + sequences):  # Multimodal data has a byte more for each.
        raise damaged(path, f"it has {size:,} bytes, but its header needs {needed:,}")
    width, end, starts = np.dtype(IDX_DTYPES[code]).itemsize, 0, IDX_HEADER.size + 4 * sequences
    if sequences:
        last_length, first_start = struct.unpack("<iq", index.read(starts - 4, starts + 8))
        end = struct.unpack("<q", index.read(starts + 8 * sequences - 8, starts + 8 * sequences))[0]
        end += last_length * width
        if last_length < 0 or end < 0 or end % width or first_start:
            raise damaged(path, "its lengths and offsets don't describe documents that lie end to end")
    if data.file.size != end:
        raise SamplerConfigError(
            f"{data.file.path} has {data.file.size:,} bytes, but {path} describes {end:,}.\nOne is "
            "damaged, or they don't belong together. Copy or make the pair again."
            + f" If you know that the rest is unused, cut the .bin to {end} bytes."
            * (data.file.size > end)
        )
    return Layout("megatron", IDX_DTYPES[code], 0, sequences, groups, index.file)


def _datatrove(data: Glimpse, dtype: str | None) -> Layout:
    path, size = data.file.path, data.file.size
    metadata, index, loss = (storage.glimpse(path + end) if storage.exists(path + end) else None for end in DATATROVES)
    counts = {}  # Of tokens, by each side file.
    if index:
        if index.file.size % 8:
            raise damaged(index.file.path, "it doesn't hold whole entries of 8 bytes")
        counts[index.file.path] = int.from_bytes(index.last[-8:], "little")
    if loss:
        counts[loss.file.path] = loss.file.size
    if metadata:
        tokenizer, count, *_ = (line.strip() for line in (*metadata.first.split(b"\n"), b""))
        dtype = "<u4" if tokenizer.endswith(b"|4") else "<u2"  # Before it wrote a width, there was only one.
        if re.fullmatch(rb"\d{1,19}", count):
            counts[metadata.file.path] = int(count)
        if not counts and not tokenizer.endswith((b"|2", b"|4")):
            raise damaged(metadata.file.path, "it gives neither the width of a token nor their number")
    elif dtype is None and size:
        raise SamplerConfigError(
            f"{path} has no {path}.metadata to say how wide its tokens are.\nCopy that file too, or give the source a "
            "dtype: uint16 or uint32."
        )
    layout = _bare(data, dtype or "<u2")
    tokens = size // np.dtype(layout.dtype).itemsize
    if wrong := [name for name, count in counts.items() if count != tokens]:
        raise SamplerConfigError(
            f"{path} has {tokens:,} tokens of {np.dtype(layout.dtype)}, but {wrong[0]} describes {counts[wrong[0]]:,}."
            "\nOne is damaged, or they don't belong together. Copy or make them again."
        )
    table = index.file if index else None
    return Layout("datatrove", layout.dtype, 0, table.size // 8 if table else 0, 0, table, loss.file if loss else None)


def _llmc(data: Glimpse) -> Layout | None:
    path, size, header = data.file.path, data.file.size, data.first[:_LLMC_HEADER].ljust(_LLMC_HEADER, b"\0")
    magic, version, tokens, width = struct.unpack_from("<4I", header)
    if magic == _LLMC_EVALUATION:
        raise SamplerConfigError(
            f"{path} holds llm.c's multiple-choice questions, and is not a file of tokens.\nMove it away, or give a "
            "pattern that leaves it out."
        )
    if magic not in (_AUTOMODEL, *(known for known, _ in _LLMC_WIDTHS)):
        fits = version in (1, 7) or (tokens and size - _LLMC_HEADER in (2 * tokens, 4 * tokens))
        if fits and size > _LLMC_HEADER and not any(header[32:]):  # As a bare array, its header would be trained on.
            raise damaged(path, f"it has a header like llm.c's, with the unknown magic number {magic}")
        return None
    width = width if (magic, version) == (_AUTOMODEL, 1) else _LLMC_WIDTHS.get((magic, version), 0)
    if width not in (2, 4):
        raise damaged(path, f"its header, of version {version}, gives no known width of a token")
    return _holding(data, tokens, Layout("llmc", f"<u{width}", _LLMC_HEADER))


def _npy(data: Glimpse) -> Layout | None:
    path, first = data.file.path, data.first
    if not first.startswith(b"\x93NUMPY"):
        if re.search(rb"^\x93NUM|'(descr|fortran_order|shape)'", first[:128]):
            raise damaged(path, "it has NumPy's header without its magic number")
        return None
    text = 10 if first[6:7] == b"\1" else 12
    start = text + int.from_bytes(first[8:text], "little")
    # NumPy's own parser evaluates the text, and a damaged one raises nearly anything.
    dtype = re.search(rb"'descr': *'([^']*)'", first[text:start])
    shape = re.search(rb"'shape': *\(([\d, ]{0,80})\)", first[text:start])
    if not dtype or not shape:
        raise damaged(path, "its header gives no plain type and shape")
    count = re.fullmatch(rb"(\d+), *", shape[1])
    if not count or not re.fullmatch(rb"\|[iu]1|<[iu][248]", dtype[1]):
        raise SamplerConfigError(
            f"{path} is an array of {dtype[1].decode('latin-1')!r} with shape ({shape[1].decode()}), and tokens are "
            "little-endian integers in one dimension.\nIf it holds tokens, save array.ravel().astype('<u4')."
        )
    return _holding(data, int(count[1]), Layout("npy", dtype[1].decode(), start))


def _bare(data: Glimpse, dtype: str | None) -> Layout:
    path = data.file.path
    if dtype is None:
        raise SamplerConfigError(
            f"{path} has no header that says how wide its tokens are.\n"
            + f"If it is half of a Megatron pair, {path[:-4]}.idx is missing. " * path.endswith(".bin")
            + "If it is a bare array, as OLMo and nanoGPT write, give the source a dtype, such as uint16 or uint32."
        )
    if data.file.size % np.dtype(dtype).itemsize:
        raise SamplerConfigError(
            f"{path} has {data.file.size:,} bytes, which is no whole number of {np.dtype(dtype)} tokens.\nCheck the "
            "dtype, or copy the file again."
        )
    return Layout("bare", dtype)


def _holding(data: Glimpse, tokens: int, layout: Layout) -> Layout:
    needed = layout.start + tokens * np.dtype(layout.dtype).itemsize
    if data.file.size != needed:
        raise damaged(data.file.path, f"it has {data.file.size:,} bytes, but its header needs {needed:,}")
    return layout
