"""Small corpora in which every token is unique, so that a repeat or a loss can't hide."""

import struct

import numpy as np


def documents(count, seed=0, first_token=1, longest=20, shortest=1):
    lengths = np.random.default_rng(seed).integers(shortest, longest + 1, count)
    return np.split(np.arange(first_token, first_token + lengths.sum()), np.cumsum(lengths)[:-1])


def write_pair(prefix, docs):
    """The files of Megatron's builder, without its import. tests/documents/test_indexed.py checks that they are."""
    lengths = np.array([len(doc) for doc in docs], "<i4")
    starts = 4 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, len(docs), len(docs) + 1)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(header + lengths.tobytes() + starts.tobytes() + np.arange(len(docs) + 1, dtype="<i8").tobytes())
    np.concatenate(docs).astype("<i4").tofile(f"{prefix}.bin")
    return str(prefix)


def write_sources(folder, **counts):
    """The tokens of source number n, from 1, are in the nth million."""
    return [
        write_pair(folder / name, documents(count, number, number * 10**6))
        for number, (name, count) in enumerate(counts.items(), 1)
    ]


# Without a random generator, because released state was saved over them.
SENTENCES = [
    [list(range(100 * n + 10 * k, 100 * n + 10 * k + 2 + (n + k) % 4)) for k in range(3)] for n in range(1, 11)
]


def write_sentences(prefix, docs=SENTENCES):
    """As `preprocess_data.py --split-sentences` does."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for doc in docs:
        builder.add_document([token for sentence in doc for token in sentence], [len(sentence) for sentence in doc])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)
