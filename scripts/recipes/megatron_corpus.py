"""Writes PREFIX.bin and PREFIX.idx: a toy corpus for megatron_gpt.py, whose documents count up from a random token."""

import argparse

import numpy as np

from megasamplers import write_documents


def write_corpus(prefix, documents=50, vocab_size=64):
    random, end_of_document = np.random.default_rng(0), vocab_size - 1
    runs = (random.integers(vocab_size) + np.arange(random.integers(8, 48)) for _ in range(documents))
    write_documents(prefix, ([*(run % end_of_document), end_of_document] for run in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    write_corpus(parser.parse_args().prefix)
