"""The rows for --dataloader-inter-document-masking, against GPTDataset's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megasamplers import ChunkedDataset, Corpus, IndexedDocuments, SamplerConfigError
from megasamplers.rows import apart
from tests.support.megatron_data import write_documents
from tests.support.megatron_jobs import RUN, until
from tests.support.shards import write_shard

pytestmark = pytest.mark.usefixtures("token_files")


def rows_of(path, seq_length, offsets=False, **options):
    keys = {"sources": {"web": path}, "seq_length": seq_length, "inter_document_masking": True}
    rows = Corpus.from_config(keys | options).shards.datasets[0]
    rows.offsets = offsets
    return rows


def compare_with_gpt_dataset():
    """With Megatron's shuffles off, its rows are ours in a file's order."""
    from megatron.core.datasets import gpt_dataset as gpt
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    gpt._build_document_index = lambda documents, *_: documents
    gpt._build_shuffle_index = lambda samples, *_: np.arange(samples)
    tokenizer = SimpleNamespace(eod=30, vocab_size=4096, unique_identifiers={})
    write_documents("short", np.arange(300) % 31, longest=6)
    for prefix, length, masks in [("web", 8, False), ("web", 2, False), ("short", 16, False), ("short", 7, True)]:
        options = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), masks)
        options |= {"create_attention_mask": masks, "inter_document_masking": True}
        config = gpt.GPTDatasetConfig(0, length, ([prefix], None), split="1,0,0", tokenizer=tokenizer, **options)
        documents = IndexedDataset(prefix)
        theirs = gpt.GPTDataset(documents, prefix, np.arange(len(documents), dtype=np.int32), None, Split.train, config)
        chunked = ChunkedDataset(prefix, length, shuffle=False, eod_token=30, **options)
        contiguous = rows_of(prefix, length, eod_token=30, **options)
        assert len(theirs) == len(chunked) > 10
        for index in range(len(theirs)):
            for row in (chunked[index], contiguous[index]):
                torch.testing.assert_close(row, theirs[index], rtol=0, atol=0)


def test_rows_are_those_of_gpt_dataset(server):
    server.run(1, compare_with_gpt_dataset)


@pytest.mark.parametrize("begun_by", ["", "stock"])
def test_under_pretrain_every_part_has_its_documents_edges(server, begun_by):
    run = f"{RUN} --dataloader-inter-document-masking"
    if begun_by:
        server.pretrain(f"{run} {until(1)}")
    job = server.pretrain(f"{run} {until(4)}", keys="name=corpus")
    firsts = {int(document[0]) for name in ("web", "code") for document in IndexedDocuments(name)}
    for note in (note for note in job.notes if "tokens" in note):
        for tokens, edges in zip(note["tokens"], note["cu_seqlens"], strict=True):
            starts = [at for at, token in enumerate(tokens) if not at or token in firsts]
            assert edges == starts + [8] * (9 - len(starts))
    assert 4 in job.rows("cu_seqlens") and job.rows("cu_seqlens", training=False)


@pytest.mark.parametrize("format", ["megatron", "datatrove"])
def test_edges_are_found_in_a_long_and_uneven_table_and_a_seam_is_one(format, monkeypatch):
    monkeypatch.setattr(apart, "_WINDOW", 4)
    lengths = [1] * 60 + [300, 0, 0, 2] + [40] * 5 + [3, 0, 1] * 30
    edges = np.cumsum(lengths)
    rows = rows_of(write_shard("one", np.split(np.arange(edges[-1]), edges[:-1]), format), 20, offsets=True)
    seams = 0
    for epoch in range(3):
        for row in (rows.get_in_epoch(index, epoch) for index in range(len(rows))):
            tokens = row["tokens"].tolist()
            starts = [at for at, token in enumerate(tokens) if not at or token in edges or not token]
            assert row["cu_seqlens"].tolist() == starts + [20] * (21 - len(starts))
            seams += 0 in tokens[1:]
    assert seams
    row = rows_of(rows.file.name, 20).row_from([(100, 105), (200, 215)], 0)  # Both lie in one document.
    assert (row["cu_seqlens"][:4].tolist(), row["max_seqlen"]) == ([0, 5, 20, 20], 15)
    assert row["position_ids"].tolist() == [*range(5), *range(15)]


def test_a_row_of_a_prefix_from_several_ranges_has_each_seam_as_an_edge():
    rows = ChunkedDataset([[1, 2, 3], [4, 5, 6, 7], [8, 9]], 6, shuffle=False, inter_document_masking=True)
    row = rows.row_from([(1, 3), (4, 8)], 0)
    assert (row["tokens"].tolist(), row["cu_seqlens"].tolist()) == ([2, 3, 5, 6, 7, 8], [0, 2, 5, 6, 6, 6, 6])


def test_a_file_without_a_table_goes_by_eod_token():
    name = write_shard("one", [[1, 2, 9], [3, 9], [4, 5, 6, 7, 9]], "npy")
    assert rows_of(name, 7, eod_token=9).row_from([(0, 6), (7, 8)], 0)["cu_seqlens"].tolist() == [
        0,
        3,
        5,
        6,
        7,
        7,
        7,
        7,
    ]
    with pytest.raises(SamplerConfigError, match="has no table of documents. To keep them apart, give eod_token"):
        rows_of(name, 7)
