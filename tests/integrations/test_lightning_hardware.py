"""A resume on other hardware needs no edit: accumulation, dropout, device meshes, and strategies that restore late."""

import json
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import megasamplers as ms
from tests.support.megatron_jobs import command
from tests.support.processes import run_ranks

RAMP = {"rampup_batch_size": [2, 2, 6]}  # Its first step is too small for two ranks.


@pytest.fixture(scope="module")
def t():
    from tests.support import training

    return training


def saver(t, folder):
    return t.pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def fit(t, model, folder=None, checkpoint=None, callback=None, **options):
    """With `accumulate_grad_batches` at its default."""
    callbacks = [callback or t.SamplerCheckpoint(), *([saver(t, folder)] if folder else [])]
    options = {"accumulate_grad_batches": 1, "enable_checkpointing": bool(folder)} | options
    trainer = model.case.make_trainer(callbacks, **options)
    trainer.fit(model, ckpt_path=checkpoint)
    assert trainer.accumulate_grad_batches == options["accumulate_grad_batches"]
    return t.result_of(model, trainer)


def test_accumulation_follows_from_the_sampler_in_time_for_a_schedulers_horizon(t, tmp_path):
    class Model(t.Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 6
            return super().configure_optimizers()

    case = t.Case(size=24, validates=True)
    unbroken = fit(t, Model(case), tmp_path)
    t.check_same(t.fit(case), unbroken, 0)
    t.check_same(unbroken, run_ranks(2, lambda _: fit(t, Model(case), checkpoint=tmp_path / "step=2.ckpt"))[0], 2)


def test_dropout_resumes_on_other_processes_if_micro_batches_are_seeded(t, tmp_path):
    masks = []

    class Model(t.Model):
        def loss(self, batch):
            masks.append(torch.rand(3))
            return super().loss(batch | {"x": torch.nn.functional.dropout(batch["x"])})

    def run(seed, **options):
        return fit(t, Model(t.Case()), callback=t.SamplerCheckpoint(micro_batch_seed=seed), **options)

    unbroken, checkpoint = run(5, folder=tmp_path), tmp_path / "step=1.ckpt"
    assert len(torch.stack(masks).unique(dim=0)) == len(masks) == 20
    for size in (1, 2):
        t.check_same(unbroken, run_ranks(size, lambda _: run(5, checkpoint=checkpoint))[0], 1)
    for seed in (6, None):
        assert run(seed, checkpoint=checkpoint).weight != pytest.approx(unbroken.weight, abs=1e-6)


def test_a_model_parallel_strategy_gives_its_mesh_and_restores_late(t, tmp_path):
    class Model(t.pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.case, self.layer, self.seen = t.Case(), torch.nn.Linear(3, 2, bias=False).double(), {}

        def configure_model(self):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

        def train_dataloader(self):
            return t.Case(sampler=RAMP).make_loader()

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # It builds the loader, before any checkpoint is read.
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch, batch_idx):
            self.seen.setdefault(self.global_step + 1, []).extend(batch["index"].tolist())
            return (self.layer(batch["x"]).sum(1) - batch["y"]).square().mean()

    def run(shape, checkpoint=None):
        strategy = t.pl.strategies.ModelParallelStrategy(*shape)
        strategy.cluster_environment = t.ForkedRanks()
        strategy._determine_device_ids = lambda: None
        options = {"accumulate_grad_batches": 1, "enable_checkpointing": not checkpoint, "strategy": strategy}
        callbacks = [t.SamplerCheckpoint(), *([] if checkpoint else [saver(t, tmp_path)])]
        t.Case().make_trainer(callbacks, **options).fit(model := Model(), ckpt_path=checkpoint)
        assert ms.build_sampler({"name": "shuffled", "micro_batch_size": 1}, 8).data_parallel_size == 2
        return model.seen, model.layer.weight.full_tensor().detach()

    def main(_):
        results = run((1, 2)), run((2, 1), tmp_path / "step=4.ckpt")
        with pytest.raises(ms.SamplerConfigError, match="global_batch_size=2|batch size"):
            run((2, 1))
        return results

    ((unbroken, weight), (first, resumed_weight)), ((peer, _), (second, _)) = run_ranks(2, main)
    assert unbroken == peer and list(first) == [step for step in unbroken if step > 4] != []
    assert all(sorted(first[step] + second[step]) == sorted(unbroken[step]) for step in first)
    torch.testing.assert_close(resumed_weight, weight, rtol=0, atol=1e-9)
    (shown,) = json.loads(command(f"show {tmp_path}/step=4.ckpt --step 5 --json")[1])["ranks"]  # It is a folder.
    assert [index for batch in shown["micro_batches"] for index in batch] == unbroken[5]


@pytest.mark.parametrize(("name", "sizes"), [("shuffled", (2, 4)), ("batch", (8, 1))])
def test_deepspeed_is_told_the_batch_size_and_the_accumulation(t, monkeypatch, name, sizes):
    """The strategy's own code writes the config. DeepSpeed itself needs a GPU, and is not installed."""
    for flag in ("_DEEPSPEED_AVAILABLE", "_DEEPSPEED_GREATER_EQUAL_0_16"):
        monkeypatch.setattr(f"lightning.pytorch.strategies.deepspeed.{flag}", True, raising=False)
    monkeypatch.setitem(sys.modules, "deepspeed", mock.MagicMock())
    strategy = t.pl.strategies.DeepSpeedStrategy(config={})
    model, callback = t.Model(t.Case(sampler={"name": name})), t.SamplerCheckpoint()
    trainer = t.pl.Trainer(accelerator="cpu", strategy=strategy, use_distributed_sampler=False, **t.QUIET)
    strategy.connect(model)
    trainer._data_connector.attach_data(model)
    callback.setup(trainer, model, "fit")
    strategy._init_config_if_needed()
    assert (strategy.config["train_micro_batch_size_per_gpu"], strategy.config["gradient_accumulation_steps"]) == sizes
    assert not hasattr(model.train_dataloader().batch_sampler, "batch_size")
