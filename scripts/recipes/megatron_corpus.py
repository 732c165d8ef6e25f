"""Writes PREFIX.bin and PREFIX.idx: a toy corpus for megatron_gpt.py, whose documents count up from a random token."""

import argparse

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder


def write_corpus(prefix, documents=50, vocab_size=64):
    random, end_of_document = np.random.default_rng(0), vocab_size - 1
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for _ in range(documents):
        tokens = (random.integers(vocab_size) + np.arange(random.integers(8, 48))) % end_of_document
        builder.add_item(torch.tensor([*tokens, end_of_document]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    write_corpus(parser.parse_args().prefix)
