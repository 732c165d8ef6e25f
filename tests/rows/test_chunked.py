"""Chunked rows, with megatron-core's GPTDataset as the oracle."""

import itertools
import types

import numpy as np
import pytest
import torch

import megasamplers as ms
from megasamplers import kernels
from tests.support.corpora import documents, write_pair

FLAGS = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask")


def megatrons(prefix, seq_length, split="1,0,0", pad=None, eod=0, **flags):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    tokenizer = types.SimpleNamespace(eod=eod, vocab_size=10**6, unique_identifiers={})
    if pad is not None:
        tokenizer.pad = pad
    flags = dict.fromkeys(FLAGS, False) | flags
    config = GPTDatasetConfig(0, seq_length, blend=([prefix], None), split=split, tokenizer=tokenizer, **flags)
    return BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()


@pytest.fixture
def unshuffled(monkeypatch):
    from megatron.core.datasets import gpt_dataset

    monkeypatch.setattr(gpt_dataset, "_build_document_index", lambda documents, *_: documents.copy())
    monkeypatch.setattr(gpt_dataset, "_build_shuffle_index", lambda count, *_: np.arange(count))


@pytest.mark.parametrize("values", list(itertools.product([False, True], repeat=4)), ids=str)
def test_unshuffled_rows_and_masks_are_gpt_datasets(tmp_path, unshuffled, values):
    flags = dict(zip(FLAGS, values, strict=True))
    prefix = write_pair(tmp_path / "a", [np.append(doc, 0) for doc in documents(60, shortest=0)])
    theirs = megatrons(prefix, 16, **flags)[0]
    ours = ms.ChunkedDataset(theirs.dataset, 16, shuffle=False, eod_token=0, **flags)
    assert len(ours) == len(theirs) > 30
    for index in range(len(ours)):
        torch.testing.assert_close(ours[index], theirs[index], rtol=0, atol=0)


@pytest.mark.parametrize(("in_data", "pad_token"), [(7, 7), (0, 0), (-1, -1), (-1, None), (0, None)])
@pytest.mark.parametrize("masks", [False, True])
def test_padding_in_the_data_is_masked_as_in_gpt_dataset(tmp_path, unshuffled, in_data, pad_token, masks):
    docs = [np.append(doc, [9] + [in_data] * (len(doc) % 4)) for doc in documents(30, first_token=10)]
    prefix, flags = write_pair(tmp_path / "a", docs), dict.fromkeys(FLAGS, masks)
    theirs = megatrons(prefix, 8, pad=pad_token, eod=9, **flags)[0]
    config = {"name": "corpus", "data_path": prefix, "seq_length": 8, "micro_batch_size": 1, "shuffle": False}
    (ours,) = ms.build_sampler(config, None, eod_token=9, pad_token=pad_token, **flags).corpus.sources.values()
    theirs.masks_and_position_ids_are_cacheable = False  # Its cache would keep the first row's padding for all.
    torch.testing.assert_close(list(ours), [theirs[n] for n in range(len(theirs))], rtol=0, atol=0)
    assert ours.fingerprint == ms.ChunkedDataset(prefix, 8, shuffle=False).fingerprint


@pytest.mark.parametrize("make", [ms.ChunkedDataset, ms.PackedDataset])
def test_no_negative_token_reaches_the_model(make):
    row = make([[5, -1, 6, -100, 7]], 4 if make is ms.ChunkedDataset else 5, pad_token=3)[0]
    assert [row[key][:4].tolist() for key in ("tokens", "labels", "loss_mask")] == [
        [5, 0, 6, 0],
        [0, 6, 0, 7],
        [0, 1, 0, 1],
    ]


@pytest.mark.parametrize("split", ["969,30,1", "90,5,5", "0.7, 0.2, 0.1", "1,1,1", "98,2"])
@pytest.mark.parametrize("count", [2510, 3333])
def test_the_parts_have_megatrons_boundaries_and_rows(tmp_path, unshuffled, split, count):
    prefix = write_pair(tmp_path / "a", documents(count, shortest=5))
    for part, theirs in zip(("train", "valid", "test"), megatrons(prefix, 8, split), strict=True):
        if theirs is not None:
            (ours,) = ms.Corpus.from_data_path(prefix, 8, split=split, part=part, shuffle=False).sources.values()
            assert (ours.document_range, len(ours)) == ((theirs.indices[0], theirs.indices[-1] + 1), len(theirs))
            assert all(torch.equal(ours[n]["labels"], theirs[n]["labels"]) for n in range(0, len(ours), 7))
            assert ours.spans(0)[0][0] == theirs.indices[0]


@pytest.mark.parametrize(("count", "seq_length"), [(1, 3), (2, 1), (57, 7), (1024, 64), (3100, 33), (3100, 12000)])
@pytest.mark.parametrize("native", [kernels.native, None], ids=["as built", "twin"])
def test_each_epoch_is_the_documents_end_to_end_and_spans_and_find_say_where(count, seq_length, native, monkeypatch):
    docs = documents(count + 4, shortest=0 if count > 2 else 9)
    expected = ms.ChunkedDataset(docs, seq_length, document_range=(3, count + 3)).spans(-1, 1)
    monkeypatch.setattr(kernels, "native", native)
    rows = ms.ChunkedDataset(docs, seq_length, document_range=(3, count + 3))
    assert (len(rows), rows.spans(-1, 1)) == ((sum(map(len, docs[3:-1])) - 1) // seq_length, expected)
    for epoch in (0, 1):
        stream, holders, last = [], {}, None
        for index in range(len(rows)):
            row, spans = rows.get_in_epoch(index, epoch), rows.spans(index, epoch)
            text = [token for doc, start, stop in spans for token in docs[doc][start:stop].tolist()]
            assert (row["tokens"].tolist(), row["labels"].tolist()) == (text[:-1], text[1:])
            assert len(text) == seq_length + 1 and last in (None, text[0])
            stream, last = stream + text[:-1], text[-1]
            for doc, _, _ in spans:
                holders.setdefault(doc, []).append(index)
        assert len(set(stream)) == len(stream)
        assert np.count_nonzero(np.diff(stream) != 1) < len(holders)  # No document is in two pieces.
        assert all(rows.find(doc, epoch) == holders.get(doc, []) for doc in range(0, count + 4, 1 + count // 90))


@pytest.mark.parametrize("count", [1, 2, 1025])
def test_no_tail_is_left_out_of_every_epoch(count):
    docs = documents(count, shortest=14)
    rows = ms.ChunkedDataset(docs, 11)
    assert (sum(map(len, docs)) - 1) % 11
    seen = {
        (doc, n) for e in range(20) for i in range(len(rows)) for doc, *ends in rows.spans(i, e) for n in range(*ends)
    }
    assert len(seen) == sum(map(len, docs))


def test_epochs_and_seeds_give_other_neighbours():
    spans = {
        str(ms.ChunkedDataset(documents(99), 40, seed=seed).spans(0, epoch)) for seed in (0, 1) for epoch in (0, 1)
    }
    assert len(spans) == 4


def test_a_row_shares_no_memory_with_another_or_between_its_keys():
    rows = ms.ChunkedDataset(documents(9), 5)
    expected, row = {key: value.clone() for key, value in rows[0].items()}, rows[0]
    for key in row:
        assert torch.equal(row[key], expected[key])
        row[key].fill_(-1)
    torch.testing.assert_close(rows[0], expected)


def test_hugging_face_datasets_and_lists_give_the_same_rows():
    import datasets

    docs = [doc.tolist() for doc in documents(50)]
    table = datasets.Dataset.from_dict({"input_ids": docs[::-1], "text": [""] * 50}).select(range(49, -1, -1))
    transformed = datasets.Dataset.from_dict({"n": range(50)}).with_transform(
        lambda b: {"input_ids": [docs[n] for n in b["n"]]}
    )
    forms = [table, table.with_format("torch"), transformed, [{"input_ids": torch.tensor(doc)} for doc in docs]]
    for make in (ms.ChunkedDataset, ms.PackedDataset):
        expected = make(docs, 20)
        for rows in (make(form, 20) for form in forms):
            assert (rows.fingerprint, [row["labels"].tolist() for row in rows]) == (
                expected.fingerprint,
                [row["labels"].tolist() for row in expected],
            )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ms.ChunkedDataset(["some text"], 2), "not tokens"),
        (lambda: ms.ChunkedDataset([1, 2, 3], 2), "not tokens"),
        (lambda: ms.ChunkedDataset({"train": [[1]]}, 2), "one split"),
        (lambda: ms.ChunkedDataset([[1, 2, 3]], 2, eod_mask_loss=True), "needs eod_token"),
        (lambda: ms.ChunkedDataset([[1, 2, 3]], 2, lengths=[4])[0], "document 0 is not 4 tokens"),
        (lambda: ms.PackedDataset([{"input_ids": [1, 0], "attention_mask": [1, 0]}], 2)[0], "padding=False"),
        (lambda: ms.ChunkedDataset([[1, 2, 3]], 0), "seq_length"),
        (lambda: ms.ChunkedDataset([[1, 2, 3]], 2, eod_token=3, pad_token=3), "also eod_token"),
        (lambda: ms.ChunkedDataset([{"input_ids": [1, 2, 3], "loss_mask": [1]}], 2)[0], "one value for each token"),
        (lambda: ms.ChunkedDataset([{"input_ids": [4, 7, 1, 9], "labels": [7, 1, 9, -100]}], 2)[0], "shifted already"),
        (lambda: ms.PackedDataset([{"input_ids": [4, 7, 1, 9], "labels": [7, 1, 9, 0]}], 4)[0], "shifted already"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        build()


@pytest.mark.parametrize("column", ["labels", "loss_mask", "completion_mask", "assistant_masks"])
def test_prompts_have_no_loss_and_move_no_token(column):
    import datasets

    docs = [doc.tolist() for doc in documents(20)]
    masks = [None] + [
        [(n if column == "labels" else 1) if n % 3 else -100 * (column == "labels") for n in doc] for doc in docs[1:]
    ]
    table, plain = datasets.Dataset.from_dict({"input_ids": docs, column: masks}), ms.ChunkedDataset(docs, 7)
    for rows in (ms.ChunkedDataset(table, 7), ms.ChunkedDataset(table.to_list(), 7)):
        assert rows.fingerprint == plain.fingerprint
        for row, expected in zip(rows, plain, strict=True):
            has_loss = (expected["labels"] % 3 > 0) | (expected["labels"] <= docs[0][-1])
            torch.testing.assert_close(row, expected | {"loss_mask": has_loss.float()})


def test_an_ordered_dataset_holds_what_the_loader_would_give_however_long_it_is():
    corpus = ms.Corpus({name: ms.ChunkedDataset(documents(9, len(name)), 8) for name in ("a", "bb")}, {"a": 3, "bb": 1})
    loader = ms.build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 1})
    expected = [next(step)["tokens"][0].tolist() for step in loader.global_batches(steps=60)]
    for length in (20, 60):
        assert [
            row["tokens"].tolist() for row in ms.OrderedDataset(corpus, loader.batch_sampler.order, length)
        ] == expected[:length]
