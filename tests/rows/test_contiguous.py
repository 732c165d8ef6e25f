"""Contiguous rows and exclusions, on files in which token number n is n + 1."""

import numpy as np
import pytest

import megasamplers as ms
from megasamplers.rows.contiguous import ContiguousRows
from tests.documents.test_formats import as_arrays, opened
from tests.support.corpora import SENTENCES, documents, write_sentences
from tests.support.shards import write_shard

DOCS = documents(12)
MASKS = {"eod_mask_loss": True, "reset_position_ids": True, "reset_attention_mask": True, "create_attention_mask": True}


@pytest.fixture
def shard(tmp_path):
    return opened(write_shard(tmp_path / "a", DOCS))


def inputs_of(rows, index, epoch):
    stretches = rows.stretches([(index * rows.seq_length, (index + 1) * rows.seq_length)], epoch)
    return [(start, start + tokens - 1) for ((_, _, tokens, start),) in stretches]


@pytest.mark.parametrize("span", [None, (5, 48), (9, 17), (3, 4), (3, 3)])
@pytest.mark.parametrize("length", [1, 7, 42])
def test_an_epoch_gives_inputs_once_and_finds_their_rows(shard, span, length):
    rows, (first, stop) = ContiguousRows(shard, length, span=span), span or (0, shard.tokens)
    assert len(rows) == max(stop - first - 1, 0) // length
    for epoch in range(3):
        given = [rows.get_in_epoch(index, epoch) for index in range(len(rows))]
        inputs = [(row["tokens"] - 1).tolist() for row in given]
        assert inputs == [
            [n for pair in inputs_of(rows, index, epoch) for n in range(*pair)] for index in range(len(rows))
        ]
        assert all(row["labels"].equal(row["tokens"] + 1) for row in given)
        assert len({n for row in inputs for n in row if first <= n < stop - 1}) == len(rows) * length
        for start in range(60):
            for end in (start, start + 1, start + 9, 999):
                holding = [i for i, row in enumerate(inputs) if any(start <= n + k < end for n in row for k in (0, 1))]
                found = {token // length for pair in rows.places(start, end, epoch) for token in range(*pair)}
                assert sorted(found - {len(rows)}) == holding


def test_offsets_follow_the_seed_the_epoch_and_the_content_alone(tmp_path):
    def starts(name, tokens, format="npy", **options):
        rows = ContiguousRows(opened(write_shard(tmp_path / name, [tokens], format)), 7, **options)
        return [inputs_of(rows, 0, epoch)[0][0] for epoch in (0, 1, 2, 0)]

    tokens = np.arange(5000)
    assert starts("a", tokens) == starts("b", tokens, "megatron") == [562, 300, 852, 562]
    assert starts("a", tokens) not in (starts("c", tokens + 1), starts("d", tokens, seed=1))
    assert starts("a", tokens, offsets=False) == [0] * 4


@pytest.mark.parametrize("options", [{}, {"pad_token": 4}, {"eod_token": 9, "pad_token": 15, **MASKS}])
def test_without_offsets_they_are_the_unshuffled_chunked_rows(tmp_path, options):
    shard = opened(write_shard(tmp_path / "a", [*DOCS, [-1, *range(9)]]))
    ours = as_arrays(ContiguousRows(shard, 7, offsets=False, **options))
    chunked = as_arrays(ms.ChunkedDataset(shard, 7, shuffle=False, **options))
    np.testing.assert_equal(ours, chunked)
    assert [(key, one.dtype) for key, one in ours[0].items()] == [(key, one.dtype) for key, one in chunked[0].items()]


def test_a_seam_begins_a_document(shard):
    rows = ContiguousRows(
        shard.excluding([(31, 32)], 99), 6, span=(0, 40), offsets=False, eod_token=99, pad_token=3, **MASKS
    )
    row = as_arrays([rows.row_from([(0, 2), (30, 33), (10, 11)], 0)])[0]
    assert (row["tokens"].tolist(), row["labels"].tolist()) == ([1, 2, 31, 99, 33, 11], [2, 0, 99, 33, 34, 12])
    assert (row["loss_mask"].tolist(), row["position_ids"].tolist()) == ([1, 0, 0, 0, 1, 1], [0, 1, 0, 1, 0, 0])
    assert (~row["attention_mask"][0]).sum(axis=1).tolist() == [1, 2, 1, 2, 1, 1]


def test_sizes_follow_the_documents_where_attention_does(shard):
    rows, owner = ContiguousRows(shard, 16, eod_token=0, **MASKS), np.repeat(range(12), [*map(len, DOCS)])
    parts = [[np.bincount(owner[slice(*pair)]) for pair in inputs_of(rows, index, 1)] for index in range(len(rows))]
    sizes = rows.row_sizes(np.arange(len(rows)), np.ones(len(rows), int))
    assert sizes.tolist() == [[16, sum((part**2).sum() for part in row)] for row in parts]


def test_excluded_tokens_are_replaced_in_every_kind_of_row(shard):
    less = shard.excluding([(20, 30), (3, 4)], 999).excluding([(25, 41), (0, 1)], 999)
    gone = [1, 4, *range(21, 42)]
    for kind in (ContiguousRows, ms.ChunkedDataset, ms.PackedDataset):
        for row, whole in zip(as_arrays(kind(less, 24)), as_arrays(kind(shard, 24)), strict=True):
            for key in ("tokens", "labels"):
                assert row[key].tolist() == np.where(np.isin(whole[key], gone), 999, whole[key]).tolist()
            assert row["loss_mask"].tolist() == (whole["loss_mask"] * (row["labels"] != 999)).tolist()
    assert ms.PackedDataset(less, 24).fingerprint == ms.PackedDataset(shard.name, 24).fingerprint
    with pytest.raises(ms.SamplerConfigError, match="can't be excluded"):
        shard.excluding([(0, shard.tokens + 1)], 0)


def test_an_excluded_sentence_is_replaced_in_its_joined_document(tmp_path):
    shard = opened(write_sentences(tmp_path / "a"))
    (row,) = ms.PackedDataset(shard.excluding([(shard.edge(1), shard.edge(2))], 7), 999)
    first, second, third = SENTENCES[0]
    assert row["tokens"][: row["cu_seqlens"][1]].tolist() == [*first, *[7] * len(second), *third]


def test_megatrons_padding_index_gives_a_row_with_no_loss(shard):
    for rows in (ContiguousRows(shard, 24), ms.ChunkedDataset(shard, 24), ms.PackedDataset(shard, 24)):
        assert (rows[None]["loss_mask"].any(), rows[0]["loss_mask"].any()) == (False, True)
        assert rows[None]["tokens"].equal(rows[0]["tokens"])
    assert set(ms.PackedDataset(shard, 24, format="transformers")[None]["labels"].tolist()) == {-100}
