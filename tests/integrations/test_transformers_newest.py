"""SamplerTrainerMixin with what needs a recent transformers: TRL's SFTTrainer, and tensor parallelism."""

import pytest
import torch

import megasamplers as ms


@pytest.fixture(scope="module")
def f():
    from tests.support import fine_tuning

    return fine_tuning


def test_an_sft_trainer_tokenises_text_and_resumes_on_two_processes(f, tmp_path, monkeypatch):
    from trl import SFTConfig, SFTTrainer

    monkeypatch.setattr(SFTTrainer, "_send_telemetry", lambda self: None)

    class ResumableSFT(f.SamplerTrainerMixin, SFTTrainer):
        pass

    def main(checkpoint=None):
        args = f.arguments(tmp_path, SFTConfig, max_length=6, num_train_epochs=2, gradient_checkpointing=False)
        model, text = f.model(vocab_size=len(f.TOKENIZER), n_embd=4), f.text(14).remove_columns("input_ids")
        trainer = ResumableSFT(model, args, train_dataset=text, processing_class=f.TOKENIZER)
        return f.result_of(trainer, checkpoint), trainer.evaluate(text.select(range(5)))["eval_loss"]

    unbroken, loss = f.on_ranks(1, main)
    assert (len(unbroken.steps), unbroken.epoch_ends) == (3, [1, 3])
    resumed, resumed_loss = f.on_ranks(2, lambda: main(tmp_path / "checkpoint-2"))
    f.check_same(unbroken, resumed, 2)
    assert resumed_loss == pytest.approx(loss, abs=1e-5)


def test_the_sampling_strategy_is_honoured_or_refused(f, tmp_path):
    def fit(strategy, checkpoint=None, **options):
        return f.fit(tmp_path, checkpoint, args={"train_sampling_strategy": strategy, "max_steps": 4}, **options)

    def main():
        unbroken = fit("sequential")
        expected = [sorted(f.DOCUMENTS[n % 22] for n in range(start, start + 8)) for start in range(0, 32, 8)]
        assert [step.rows for step in unbroken.steps.values()] == expected
        f.check_same(unbroken, fit("sequential", tmp_path / "checkpoint-3"), 3)
        mix = ms.Corpus({"a": [{"input_ids": [1]}], "b": [{"input_ids": [2]}]}, {"a": 9, "b": 1})
        for strategy, options in [
            ("group_by_length", {}),
            ("batch_rebalance", {}),
            ("sequential", {"train_dataset": mix}),
        ]:
            with pytest.raises(ms.SamplerConfigError, match=f"asks for the order {strategy}"):
                fit(strategy, **options)
        budget = {"name": "token_budget", "max_tokens": 40, "lengths": list(map(len, f.DOCUMENTS[:22]))}
        assert len(fit("group_by_length", sampler=budget).steps) == 4

    f.on_ranks(1, main)


def test_experts_that_round_differently_are_not_taken_for_a_leak(f, tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    def main():
        sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
        experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        rows = ms.PackedDataset([[5, 6, 7, 8, 9], [10, 20, 30, 11]], 16, format="transformers")
        for seed in range(8):
            torch.manual_seed(seed)
            model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_key_value_heads=2, **sizes, **experts))
            assert f.Resumable(model, f.arguments(tmp_path)).evaluate(rows)["eval_loss"] > 0

    f.on_ranks(1, main)


def test_mamba_is_refused_whoever_has_packed_the_rows(f, tmp_path):
    from transformers import DataCollatorWithFlattening, MambaConfig, MambaForCausalLM

    def main():
        args, collator = f.arguments(tmp_path, max_steps=1, save_strategy="no"), DataCollatorWithFlattening()
        mamba = MambaForCausalLM(MambaConfig(vocab_size=f.VOCABULARY, hidden_size=8, num_hidden_layers=1))
        for data in ((collator, f.text(8)), (None, ms.PackedDataset(f.DOCUMENTS[:24], 48, format="transformers"))):
            with pytest.raises(ms.SamplerConfigError, match="doesn't keep the documents of a row apart"):
                f.Resumable(mamba, args, *data).train()
        assert f.Resumable(f.model(), args, collator, f.text(8)).train().global_step == 1

    f.on_ranks(1, main)


def test_tensor_parallel_peers_get_the_same_data(f, tmp_path, monkeypatch):
    from accelerate import Accelerator
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=2 * f.VOCABULARY, **sizes)).save_pretrained(tmp_path)

    def main():
        options = {}
        if f.ranks() > 1:
            monkeypatch.setattr(Accelerator, "multi_device", True)  # It allows a mesh on GPUs only.
            options["distributed_config"] = DistributedConfig(tp_size=2)
        args = f.arguments(tmp_path, gradient_accumulation_steps=2, max_steps=2, save_strategy="no")
        trainer = f.Resumable(LlamaForCausalLM.from_pretrained(tmp_path, **options), args, f.pad, f.text(22))
        recorder = f.Recorder(trainer)
        trainer.train()
        packed = ms.PackedDataset(f.DOCUMENTS[:5], 48, format="transformers")
        assert f.Resumable(trainer.model, args).evaluate(packed)["eval_loss"] > 0  # Both peers try the model.
        return [step.rows for step in recorder.steps.values()], trainer.predict(f.text(5))

    (alone, expected), (together, result) = f.on_ranks(1, main), f.on_ranks(2, main)
    assert together == [sorted(rows * 2) for rows in alone]
    assert result.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], abs=1e-4)
    torch.testing.assert_close(result.predictions, expected.predictions, rtol=0, atol=1e-4)
