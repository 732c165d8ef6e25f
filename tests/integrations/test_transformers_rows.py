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
