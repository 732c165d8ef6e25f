"""Packed rows: none cut, none lost, as few as best-fit-decreasing makes, and no document sees another."""

import numpy as np
import pytest
import torch

import megasamplers as ms
from tests.support.corpora import documents
from tests.support.processes import run_ranks
from tests.support.shards import write_shard


def best_fit_decreasing(lengths, room):
    rows = []
    for length in sorted(filter(None, lengths), reverse=True):
        fitting = [row for row in rows if sum(row) + length <= room]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return rows


@pytest.mark.parametrize("seed", range(60))
def test_rows_are_as_few_as_the_oracles_and_hold_each_token_once(seed, tmp_path):
    random = np.random.default_rng(seed)
    max_length, multiple = int(random.integers(4, 60)), int(random.choice([1, 1, 2, 4]))
    oversized, room = ("split", "truncate", "skip")[seed % 3], max_length // multiple * multiple
    docs = documents(int(random.integers(3, 150)), seed, longest=int(random.choice([5, 40, 130])), shortest=0)
    given = write_shard(tmp_path / "a", docs) if seed % 2 else docs  # A file's rows are counted before they are made.
    rows = ms.PackedDataset(given, max_length, oversized=oversized, multiple=multiple, document_range=(2, len(docs)))
    pieces = [
        (n, start, min(start + room, len(doc)))
        for n, doc in enumerate(docs)
        for start in range(0, len(doc), room)
        if n >= 2
    ]
    pieces = [
        piece
        for piece in pieces
        if {"split": True, "truncate": not piece[1], "skip": len(docs[piece[0]]) <= room}[oversized]
    ]
    padded = {piece: piece[2] - piece[1] + (piece[1] - piece[2]) % multiple for piece in pieces}
    assert len(rows) == len(best_fit_decreasing(padded.values(), room))
    for epoch in (0, 1):
        spans = [rows.spans(index, epoch) for index in range(len(rows))]
        assert sorted(span for row in spans for span in row) == pieces
        sizes = rows.row_sizes(np.arange(len(rows)), np.full(len(rows), epoch)).tolist() if spans else []
        assert sizes == [[sum(padded[span] ** power for span in row) for power in (1, 2)] for row in spans]
        assert all(size <= max_length for size, _ in sizes)
        for doc in range(len(docs)):
            assert rows.find(doc, epoch) == [
                index for index, row in enumerate(spans) if doc in [span[0] for span in row]
            ]
        for index, row in enumerate(spans):
            tokens = rows.get_in_epoch(index, epoch)["tokens"]
            assert tokens[tokens > 0].tolist() == [token for n, start, stop in row for token in docs[n][start:stop]]


def test_each_epoch_gives_other_partners():
    rows = ms.PackedDataset(documents(300), 32)
    partners = [{tuple(rows.spans(index, epoch)) for index in range(len(rows))} for epoch in (0, 1)]
    assert len(partners[0] & partners[1]) < len(rows) / 10


def test_a_document_that_does_not_fit_is_named():
    with pytest.raises(ms.SamplerConfigError, match="number 1, with 3"):
        ms.PackedDataset([[1], [1, 2, 3]], 2)


def test_context_parallelism_gets_both_kinds_of_edges():
    rows = ms.PackedDataset([[1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]], 16, multiple=4, pad_token=99)
    batch = rows.collate_fn([rows[0]])
    assert (batch["cu_seqlens"].tolist(), batch["cu_seqlens_padded"].tolist(), batch["max_seqlen"]) == (
        [0, 5, 11],
        [0, 8, 16],
        8,
    )
    assert batch["labels"][batch["loss_mask"] > 0].tolist() == [2, 3, 4, 5, 7, 8, 9, 10, 11]
    assert batch["position_ids"].tolist() == [[*range(8)] * 2]


@pytest.mark.parametrize("mask", [{"labels": [-100, -100, 3, 4]}, {"loss_mask": [0, 0, 1, 1]}], ids=str)
def test_prompt_masks_are_kept_and_no_label_points_across_documents(mask):
    docs = [{"input_ids": [1, 2, 3, 4], **mask}, {"input_ids": [5, 6]}]
    assert ms.PackedDataset(docs, 6, format="transformers")[0]["labels"].tolist() == [-100, -100, 3, 4, -100, 6]
    row = ms.PackedDataset(docs, 6)[0]
    assert (row["labels"].tolist(), row["loss_mask"].tolist()) == ([2, 3, 4, 4, 6, 6], [0, 1, 1, 0, 1, 0])


def packed_by_trl(docs, seq_length):
    import datasets
    import trl

    columns = {"input_ids": [doc.tolist() for doc in docs], "position_ids": [list(range(len(doc))) for doc in docs]}
    return trl.pack_dataset(datasets.Dataset.from_dict(columns), seq_length)


@pytest.mark.parametrize("removed", ["position_ids", "seq_lengths"])
@pytest.mark.parametrize(("max_length", "oversized"), [(64, "raise"), (13, "split"), (13, "truncate")])
def test_rows_that_trl_packed_keep_their_inner_edges(removed, max_length, oversized):
    docs = documents(30, longest=9)
    table, owner = packed_by_trl(docs, 24).remove_columns(removed), np.repeat(range(31), [1, *map(len, docs)])
    rows, for_transformers, plain = (
        ms.PackedDataset(data, max_length, oversized=oversized, format=format)
        for data, format in [(table, "megatron"), (table, "transformers"), (table["input_ids"][:], "megatron")]
    )
    assert rows.fingerprint == plain.fingerprint
    for row, other, expected in zip(rows, for_transformers, plain, strict=True):
        tokens = expected["tokens"].tolist()
        begins = np.diff(owner[tokens], prepend=-1) != 0
        edges = [*np.flatnonzero(begins), len(tokens)]
        assert row["tokens"].tolist() == tokens
        assert (
            row["cu_seqlens"].tolist() == row["cu_seqlens_padded"].tolist() == other["cu_seq_lens_q"].tolist() == edges
        )
        assert row["position_ids"].tolist() == [n for length in np.diff(edges) for n in range(length)]
        assert (row["loss_mask"].tolist(), row["max_seqlen"]) == ([*~begins[1:], 0], np.diff(edges).max())
        assert (owner[row["labels"].numpy()] == owner[tokens]).all()
        assert other["labels"].tolist() == np.where(begins, -100, tokens).tolist()


def test_inner_edges_that_cannot_be_kept_are_refused():
    with pytest.raises(ms.SamplerConfigError, match="packed already"):
        ms.PackedDataset(packed_by_trl(documents(9), 24), 24, multiple=2)
    with pytest.raises(ms.SamplerConfigError, match="packed already"):
        ms.PackedDataset([{"input_ids": [1, 2, 3], "position_ids": [0, 0, 1]}], 4, multiple=2)[0]
    with pytest.raises(ms.SamplerConfigError, match="seq_lengths of document 0 doesn't add up"):
        ms.PackedDataset([{"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}], 4)[0]


@pytest.mark.parametrize(("format", "edges"), [("megatron", "cu_seqlens"), ("transformers", "cu_seq_lens_k")])
def test_a_padding_row_has_no_loss_and_keeps_the_edges_whole(format, edges):
    rows = ms.PackedDataset([[1, 2, 3]] * 3, 4, format=format)
    steps = list(ms.build_dataloader(rows, {"name": "evaluation", "micro_batch_size": 2}).global_batches(epochs=1))
    assert [step.loss_tokens() for step in steps] == [4, 2]
    batch = steps[1].micro_batches[0]
    assert (batch[edges].tolist(), batch[edges].dtype, batch["labels"].shape) == ([0, 3, 6], torch.int32, (1, 6))


def test_a_sampler_that_collates_a_whole_step_is_refused():
    with pytest.raises(ms.SamplerConfigError, match="packed rows can't be parted"):
        ms.build_dataloader(
            ms.PackedDataset([[1, 2]] * 4, 2), {"name": "batch", "micro_batch_size": 1, "global_batch_size": 2}
        )


def small_model(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=400, initializer_range=0.5, attn_implementation=attention, **sizes))


@pytest.mark.parametrize(("attention", "multiple"), [("sdpa", 1), ("eager", 4)])
def test_a_real_model_gives_the_same_summed_loss_as_on_each_document_alone(attention, multiple):
    model, docs = small_model(attention), [torch.tensor(doc)[None] for doc in documents(25, shortest=2)]
    expected = sum(model(input_ids=doc, labels=doc, num_items_in_batch=1).loss.item() for doc in docs)
    corpus = ms.Corpus({"a": ms.PackedDataset([doc[0] for doc in docs], 32, format="transformers", multiple=multiple)})
    loader = ms.build_dataloader(corpus, {"name": "evaluation", "micro_batch_size": 3})
    losses = [
        sum(model(**batch | change, num_items_in_batch=1).loss.item() for batch in loader)
        for change in ({}, {"use_cache": True})
    ]
    assert losses[0] == pytest.approx(expected, rel=1e-5)
    assert losses[1] != pytest.approx(expected, rel=1e-3)


def test_megatrons_batches_build_packed_seq_params_and_agree_with_a_block_diagonal_mask():
    from megatron.core.packed_seq_params import PackedSeqParams

    docs = documents(12, shortest=2, longest=9)
    owner = torch.repeat_interleave(torch.tensor([1, *map(len, docs)]))
    batch = next(
        iter(ms.build_dataloader(ms.PackedDataset(docs, 24, multiple=2), {"name": "shuffled", "micro_batch_size": 3}))
    )
    names = {"cu_seqlens_{}": "cu_seqlens", "cu_seqlens_{}_padded": "cu_seqlens_padded", "max_seqlen_{}": "max_seqlen"}
    params = PackedSeqParams(
        qkv_format="thd", **{name.format(side): batch[key] for name, key in names.items() for side in ("q", "kv")}
    )
    tokens, attend = batch["tokens"][0], torch.nn.functional.scaled_dot_product_attention
    values = torch.randn(len(owner), 4, generator=torch.Generator().manual_seed(0))[tokens][None]
    masked = attend(values, values, values, attn_mask=(owner[tokens][:, None] == owner[tokens]).tril())
    places = [
        slice(start, start + n)
        for start, n in zip(params.cu_seqlens_q_padded, params.cu_seqlens_kv.diff(), strict=False)
    ]
    by_edges = [attend(*[values[:, place]] * 3, is_causal=True) for place in places]
    torch.testing.assert_close(torch.cat(by_edges, 1), masked[:, tokens > 0])
    assert params.max_seqlen_q == params.cu_seqlens_q_padded.diff().max()


def test_a_token_mean_loss_has_the_same_gradients_on_any_number_of_ranks():
    rows, model = ms.PackedDataset(documents(30), 24, format="transformers"), small_model().double()

    def main(rank):
        config = {"name": "shuffled", "micro_batch_size": 1, "global_batch_size": 8, "layout": "balanced"}
        step = next(ms.build_dataloader(rows, config).global_batches())
        tokens, parallel = step.loss_tokens(), torch.nn.parallel.DistributedDataParallel(model)
        for batch in step:
            (parallel(**batch, num_items_in_batch=tokens).loss * torch.distributed.get_world_size()).backward()
        return tokens, model.lm_head.weight.grad

    alone, *others = (result for size in (1, 2, 4) for result in run_ranks(size, main))
    for other in others:
        torch.testing.assert_close(other, alone, rtol=1e-4, atol=1e-6)


def test_loss_tokens_refuses_a_group_of_another_size():
    config = {"name": "shuffled", "micro_batch_size": 1, "data_parallel_rank": 0, "data_parallel_size": 2}
    with pytest.raises(ms.SamplerConfigError, match="shared by 2 ranks"):
        next(ms.build_dataloader(ms.PackedDataset(documents(9), 20), config).global_batches()).loss_tokens()
