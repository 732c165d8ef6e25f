import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import megasamplers as ms
from megasamplers.documents import writing
from megasamplers.documents.shards import find_shards
from tests.support.corpora import documents
from tests.support.examples import run_example


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(prefix):
    return [document.tolist() for document in ms.IndexedDocuments(prefix)]


@pytest.mark.parametrize(
    ("first", "dtype", "stored"),
    [(1, None, np.uint16), (65_500, None, np.int32), (1, "int32", np.int32), (2**40, np.int64, np.int64)],
)
def test_the_pair_equals_megatrons_builders_files(first, dtype, stored, monkeypatch):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    monkeypatch.setattr(writing, "_BLOCK", 7)
    docs = [*documents(30, first_token=first), np.arange(0), np.arange(3)]
    builder = IndexedDatasetBuilder("theirs.bin", stored)
    for doc in docs:
        builder.add_document(doc, [len(doc)])
    builder.finalize("theirs.idx")
    kinds = (list, torch.tensor, np.asarray, iter)
    ms.write_documents(Path("new/ours.bin"), (kinds[n % 4](doc) for n, doc in enumerate(docs)), dtype)
    assert sorted(os.listdir("new")) == ["ours.bin", "ours.idx"]
    for suffix in (".bin", ".idx"):
        assert Path(f"new/ours{suffix}").read_bytes() == Path(f"theirs{suffix}").read_bytes()


def test_the_example():
    run_example("write_documents", write_documents=ms.write_documents, IndexedDocuments=ms.IndexedDocuments)


@pytest.mark.parametrize(
    ("docs", "dtype", "message"),
    [
        ([[1], [-1]], None, "Document 1 has tokens from -1"),
        ([[2**31]], None, "wider dtype"),
        ([[65_536]], "uint16", "only 0 to 65535"),
        ([[1.5]], None, "integers"),
        (["text"], None, "megasamplers tokenize"),
        ([1, 2], None, "one list"),
        ([[[1], [2, 3]]], None, "one list"),
        ([[1]], "uint32", "not one of Megatron's.*int32"),
        ([], None, "no tokens"),
    ],
)
def test_bad_input_leaves_the_old_pair(docs, dtype, message):
    ms.write_documents("a", [[7]])
    with pytest.raises(ms.SamplerConfigError, match=message):
        ms.write_documents("a", docs, dtype)
    assert (sorted(os.listdir()), read("a")) == (["a.bin", "a.idx"], [[7]])


def test_a_second_writer_is_refused():
    def docs():
        yield [1]
        with pytest.raises(ms.SamplerConfigError, match="Another process is writing a"):
            ms.write_documents("a", [[3]])
        yield [2]

    ms.write_documents("a", docs())
    assert read("a") == [[1], [2]]


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_between_the_renames_leaves_a_folder_that_is_a_source(renames, old):
    for name in ("a", "b")[: 1 + old]:
        ms.write_documents(f"web/{name}", [[1, 2]])
    if not (child := os.fork()):
        calls, replace = iter(range(9)), Path.replace
        Path.replace = lambda *paths: replace(*paths) if next(calls) < renames else signal.raise_signal(signal.SIGKILL)
        try:
            ms.write_documents("web/b", [[3], [4]])
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert [shard.name for shard in find_shards("web")] == ["web/a"]
    ms.write_documents("web/b", [[5]])
    assert (sorted(os.listdir("web")), read("web/b")) == (["a.bin", "a.idx", "b.bin", "b.idx"], [[5]])


def test_memory_grows_with_neither_tokens_nor_documents(monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK", 100)
    tracemalloc.start()
    try:
        ms.write_documents("a", (np.full(20, 7 * n) for n in range(10_000)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 70_000  # A list of their lengths would take more.
