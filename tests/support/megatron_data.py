"""Small .bin/.idx pairs in which no token occurs twice, so that a repeated token is repeated data."""

import struct

import numpy as np

VOCABULARY = 4096
SOURCES = {"web": range(1, 1601), "code": range(1601, 2801), "math": range(2801, 4001)}


def write_documents(prefix, tokens, seed=0, longest=20, signed=False):
    tokens = np.array(tokens, np.int16 if signed else np.uint16)
    edges = np.cumsum(np.random.default_rng(seed).integers(2, longest, len(tokens)))
    starts = np.concatenate([[0], edges[edges < len(tokens)]])
    lengths = np.diff([*starts, len(tokens)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 3 if signed else 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype("<i4"), (2 * starts).astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as file:
        file.write(header + b"".join(array.tobytes() for array in arrays))
    tokens.tofile(f"{prefix}.bin")
    return str(prefix)


def write_sources(folder):
    for name, tokens in SOURCES.items():
        write_documents(folder / name, tokens)
