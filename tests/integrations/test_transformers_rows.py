"""Chunked and packed rows under SamplerTrainerMixin. test_nemo_versions.py runs this on the oldest release too."""

import numpy as np
import pytest
import torch

import megasamplers as ms
from tests.support.corpora import write_pair


@pytest.fixture(scope="module")
def f():
    from tests.support import fine_tuning

    return fine_tuning


def llama(f):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=f.VOCABULARY, initializer_range=0.5, **sizes)).double()


def test_a_corpus_comes_from_the_config_and_resumes_with_another_mix(f, tmp_path):
    web, code = (write_pair(tmp_path / f"source{n}", list(map(np.array, f.DOCUMENTS[n:60:2]))) for n in (0, 1))

    def main(checkpoint=None, weights=(3, 1)):
        sampler = {"name": "corpus", "data_path": [weights[0], web, weights[1], code], "seq_length": 8}
        return f.result_of(f.Resumable(f.model(), f.arguments(tmp_path, max_steps=4), sampler=sampler), checkpoint)

    unbroken = f.on_ranks(1, main)
    config = {"name": "corpus", "data_path": [3, web, 1, code], "seq_length": 8, "seed": 42, "micro_batch_size": 8}
    expected = [sorted(next(step)["tokens"].tolist()) for step in ms.build_dataloader(None, config).global_batches(4)]
    assert [step.rows for step in unbroken.steps.values()] == expected
    f.check_same(unbroken, f.on_ranks(2, lambda: main(tmp_path / "checkpoint-2")), 2)
    edited = f.on_ranks(1, lambda: main(tmp_path / "checkpoint-2", (1, 3)))
    rows = [tuple(row) for step in (*expected[:2], *(step.rows for step in edited.steps.values())) for row in step]
    assert len(set(rows)) == 32 and edited.steps[3].rows != expected[2]


def test_chunked_rows_are_shifted_once_with_any_collator(f, tmp_path):
    from transformers import default_data_collator

    def main():
        rows, model = ms.ChunkedDataset(f.DOCUMENTS[:4], 8), f.model()
        tokens = torch.stack([row["tokens"] for row in rows])
        expected = model(tokens, labels=tokens).loss.item()
        for collator in (None, default_data_collator):
            trainer = f.Resumable(model, f.arguments(tmp_path), collator)
            assert trainer.evaluate(ms.Corpus({"a": rows}, {"a": 1}))["eval_loss"] == pytest.approx(expected, abs=1e-5)

    f.on_ranks(1, main)


@pytest.mark.parametrize("format", ["transformers", "megatron"])
def test_packed_rows_train_as_their_documents_do_one_by_one(f, tmp_path, format):
    def main(packed):
        rows = ms.PackedDataset(f.DOCUMENTS[:12], 42, format=format)
        args = f.arguments(tmp_path, max_steps=2, save_strategy="no")
        if not packed:
            sampler = {"micro_batch_size": 3, "global_batch_size": 12}
            return f.result_of(f.Resumable(llama(f), args, f.pad, f.text(12), sampler=sampler)).weights
        assert len(rows) == 4
        trainer = f.Resumable(llama(f), args, train_dataset=ms.Corpus({"a": rows}), sampler={"global_batch_size": 4})
        return f.result_of(trainer).weights

    torch.testing.assert_close(f.on_ranks(2, lambda: main(True)), f.on_ranks(1, lambda: main(False)), rtol=0, atol=1e-5)


def test_packed_rows_resume_in_a_later_epoch_and_evaluate_alike_on_two_processes(f, tmp_path):
    def main(checkpoint=None):
        rows = ms.PackedDataset(f.DOCUMENTS[:48], 48, format="transformers")
        trainer = f.Resumable(llama(f), f.arguments(tmp_path, num_train_epochs=2), train_dataset=rows)
        held_out = ms.PackedDataset(f.DOCUMENTS[:5], 20, format="transformers")
        return f.result_of(trainer, checkpoint), trainer.evaluate(held_out)["eval_loss"]

    unbroken, loss = f.on_ranks(1, main)
    resumed, resumed_loss = f.on_ranks(2, lambda: main(tmp_path / "checkpoint-2"))
    f.check_same(unbroken, resumed, 2)
    assert unbroken.epoch_ends == [1, 3] and resumed_loss == pytest.approx(loss, abs=1e-5)


def test_what_would_let_documents_attend_to_each_other_is_refused(f, tmp_path):
    def main():
        packed = ms.PackedDataset(f.DOCUMENTS, 48, format="transformers")
        masked = ms.ChunkedDataset(f.DOCUMENTS, 8, eod_token=1, reset_attention_mask=True)
        for rows, collator, message in [
            (packed, lambda rows: f.pad([{"input_ids": row["input_ids"]} for row in rows]), "Leave data_collator out"),
            (masked, None, "Set reset_position_ids=True"),
        ]:
            with pytest.raises(ms.SamplerConfigError, match=message):
                f.Resumable(f.model(), f.arguments(tmp_path), collator, rows).train()

    f.on_ranks(1, main)


def like_flash(module, query, key, value, mask, position_ids=None, cu_seq_lens_q=None, **_):
    """Knows of edges what flash attention knows, by the rule that transformers has for it."""
    from transformers.modeling_flash_attention_utils import _is_packed_sequence

    places = torch.arange(query.shape[2])
    document = torch.zeros_like(places)
    if cu_seq_lens_q is not None:
        assert len(query) == 1 and cu_seq_lens_q[-1] == len(places) and cu_seq_lens_q.dtype == torch.int32
        document = torch.bucketize(places, cu_seq_lens_q, right=True)
    elif _is_packed_sequence(position_ids, len(query)):
        document = (position_ids[0] == 0).cumsum(0)
    seen = (document == document[:, None]) & (places <= places[:, None])
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2), None


def with_edges(f, seq_length=24, documents=12):
    ended = [[*document, 0] for document in f.DOCUMENTS[:documents]]
    return ms.ChunkedDataset(ended, seq_length, eod_token=0, reset_position_ids=True)


def test_chunked_documents_stay_apart_under_flash_attention_and_predictions_keep_their_rows(f, tmp_path):
    from transformers import AttentionInterface

    def main(attention, micro_batch_size):
        AttentionInterface.register("varlen", like_flash)
        model, rows = llama(f), with_edges(f)
        model.config._attn_implementation = attention
        args = f.arguments(tmp_path, max_steps=1, save_strategy="no")
        trainer = f.Resumable(model, args, train_dataset=rows, sampler={"micro_batch_size": micro_batch_size})
        batch = next(iter(trainer.get_train_dataloader()))
        assert batch["input_ids"].shape == (1, 24 * micro_batch_size)
        assert batch["max_length_q"] == batch["max_length_k"] == batch["position_ids"].max() + 1
        return f.result_of(trainer).weights, trainer.predict(rows)

    (weights, expected), (flat_weights, result) = (
        f.on_ranks(1, lambda: main("sdpa", 1)),
        f.on_ranks(2, lambda: main("varlen", 4)),
    )
    torch.testing.assert_close(flat_weights, weights, rtol=0, atol=1e-5)
    assert result.predictions.shape == (len(with_edges(f)), 24, f.VOCABULARY)
    np.testing.assert_allclose(result.predictions, expected.predictions, atol=1e-4)
    np.testing.assert_array_equal(result.label_ids, expected.label_ids)


def test_long_rows_are_not_joined_for_attention_that_scores_every_pair(f, tmp_path):
    def main():
        trainer = f.Resumable(llama(f), f.arguments(tmp_path), train_dataset=with_edges(f, 2048, None))
        return next(iter(trainer.get_train_dataloader()))["input_ids"].shape

    assert f.on_ranks(1, main) == (2, 2048)


def test_models_that_ignore_the_edges_of_documents_are_refused_on_every_process(f, tmp_path):
    import transformers

    sizes = {"vocab_size": f.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    configs = [
        transformers.Lfm2Config(**sizes, **heads, layer_types=["conv", "full_attention"]),
        transformers.MptConfig(**sizes, n_heads=2),
        transformers.BloomConfig(**sizes, n_head=2),
    ]
    torch.manual_seed(0)
    models = [transformers.AutoModelForCausalLM.from_config(config) for config in configs]
    packed = ms.PackedDataset(f.DOCUMENTS[:24], 48, format="transformers")

    def main():
        args = f.arguments(tmp_path, max_steps=1, save_strategy="no")
        for model in models:
            for rows in (packed, with_edges(f)):
                with pytest.raises(ms.SamplerConfigError, match=f"(?s){type(model).__name__} .*a row of its own"):
                    f.Resumable(model, args, train_dataset=rows).train()
            with pytest.raises(ms.SamplerConfigError, match="a row of its own"):
                f.Resumable(model, args).evaluate(packed)
        assert f.Resumable(f.model(), args, train_dataset=packed).train().global_step == 1

    f.on_ranks(2, main)


@pytest.mark.parametrize("additive", [False, True])
def test_a_collator_that_makes_its_own_mask_is_tried_with_such_a_mask(f, tmp_path, additive):
    rows = ms.PackedDataset(f.DOCUMENTS[:4], 48, format="transformers")

    def with_mask(some):
        batch = rows.collate_fn(some)
        document = (batch["position_ids"][0] == 0).cumsum(0)
        seen = (document == document[:, None]).tril()[None, None]
        return batch | {"attention_mask": (~seen * -1e9).double() if additive else seen}

    def main():
        losses = [f.Resumable(llama(f), f.arguments(tmp_path), each).evaluate(rows) for each in (None, with_mask)]
        assert losses[0]["eval_loss"] == pytest.approx(losses[1]["eval_loss"])

    f.on_ranks(1, main)


def test_a_model_is_tried_once_and_trains_as_if_it_never_was(f, tmp_path):
    def main(tries):
        from megasamplers.integrations.transformers import run

        model, modes = llama(f), []
        model.register_buffer("calls", torch.zeros(()))

        def noisy(module, args, output):
            modes.append(module.training)
            model.calls += 1
            return output + torch.rand(()) * module.training

        model.lm_head.register_forward_hook(noisy)
        if not tries:
            run.check_edges = lambda *_: None
        trainer = f.Resumable(
            model, f.arguments(tmp_path, max_steps=1, save_strategy="no"), train_dataset=with_edges(f)
        )
        trainer.train()
        first = modes.count(False)
        weights = f.result_of(trainer).weights
        assert modes.count(False) == first and bool(first) == tries
        return weights, model.calls, torch.get_rng_state()

    torch.testing.assert_close(f.on_ranks(1, lambda: main(True)), f.on_ranks(1, lambda: main(False)), rtol=0, atol=0)


def test_steps_and_batches_with_no_target_have_a_finite_loss(f, tmp_path):
    prompts = [{"input_ids": [n] * 40, "labels": [-100] * 35 + [n] * 5} for n in range(1, 9)]
    answered = [{"input_ids": list(range(n, n + 32))} for n in (1, 2)]

    def rows(documents):
        return ms.PackedDataset(documents, 32, format="transformers", oversized="truncate")

    def main():
        model = llama(f)
        step = next(ms.build_dataloader(rows(prompts), {"name": "shuffled", "micro_batch_size": 2}).global_batches())
        assert model(**next(step), num_items_in_batch=step.loss_tokens()).loss == 0
        args = f.arguments(tmp_path, max_steps=1, save_strategy="no", logging_nan_inf_filter=False)
        trainer = f.Resumable(model, args, train_dataset=rows(prompts))
        assert trainer.train().training_loss == 0 and all(each.isfinite().all() for each in model.parameters())
        both = ms.Corpus({"a": rows(prompts), "b": rows(answered)})
        assert trainer.evaluate(both)["eval_loss"] == pytest.approx(trainer.evaluate(rows(answered))["eval_loss"])
        assert trainer.predict(rows(prompts)).metrics["test_loss"] == 0

    for size in (1, 2):
        f.on_ranks(size, main)
