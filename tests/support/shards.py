"""Token files in each format, without their writers' imports. tests/documents/test_formats.py compares the two."""

import struct
from pathlib import Path

import numpy as np

FORMATS = ("megatron", "datatrove", "llmc", "npy", "bare")


def write_shard(path, documents, format="megatron", dtype="uint32"):
    """Gives the name that find_shards does. Megatron has no uint32, and gets int32. A bare array is named as OLMo's."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dtype = np.dtype("int32" if (format, dtype) == ("megatron", "uint32") else dtype)
    lengths = np.array([len(document) for document in documents], "<i8")
    tokens = np.concatenate([np.empty(0, dtype), *documents], dtype=dtype, casting="unsafe")
    name = str(path) + {"megatron": "", "datatrove": ".ds", "llmc": ".bin", "npy": ".npy", "bare": ".npy"}[format]
    if format == "megatron":
        code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}[dtype.name]
        header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(lengths) + 1)
        tables = lengths.astype("<i4"), (lengths.cumsum() - lengths) * dtype.itemsize, np.arange(len(lengths) + 1)
        Path(f"{name}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
        tokens.tofile(f"{name}.bin")
    elif format == "llmc":
        magic = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype.name]
        Path(name).write_bytes(struct.pack("<3i", *magic, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())
    elif format == "npy":
        np.save(name, tokens)
    else:
        tokens.tofile(name)
    if format == "datatrove":
        lengths.cumsum().tofile(f"{name}.index")
        Path(f"{name}.metadata").write_text(f"tokenizer|{dtype.itemsize}\n{len(tokens)}\n{len(tokens)} T")
    return name


APART = 10**6  # Token n of shard s is s x APART + n, so every token says where it is from.


def write_unique(path, number, tokens, format="megatron", document=37):
    """A shard whose tokens no other has, in documents of one length."""
    values = number * APART + np.arange(tokens)
    return write_shard(path, np.split(values, range(document, tokens, document)), format)
