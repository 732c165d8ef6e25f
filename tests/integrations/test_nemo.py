"""SamplerDataMixin on a real ModelPT. test_nemo_versions.py runs this file on NeMo 2.7 as well."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import types
import warnings

import pytest
import torch
from hydra import compose, initialize
from omegaconf import OmegaConf

from megasamplers import (
    EvaluationSampler,
    MegatronPretrainingRandomSampler,
    PackedDataset,
    SamplerConfigError,
    SequentialOrder,
    ShuffledOrder,
    build_dataloader,
    build_sampler,
)
from tests.support.corpora import documents, write_pair, write_sources
from tests.support.examples import example
from tests.support.peers import ROOT
from tests.support.processes import run_ranks

SIZES = {"micro_batch_size": 2, "global_batch_size": 8}
CONFIGS = {
    "sampler_node": {"train_ds": {"sampler": {"name": "shuffled", **SIZES}}, "validation_ds": {"num_workers": 0}},
    "deferred": {
        "train_ds": {"sampler": "random", "defer_setup": True},
        "validation_ds": {"defer_setup": True},
        **SIZES,
    },
    "megatron_style": {"data": {"dataloader_type": "cyclic"}, "rampup_batch_size": [4, 4, 12], **SIZES},
}


@pytest.fixture(scope="module")
def n():
    from tests.support import nemo_models

    return nemo_models


def forked(size, function):
    """exp_manager sets up logging for the whole process, and allows that only once."""

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        return function()

    return run_ranks(size, main, process_group=size > 1)[0]


@pytest.mark.parametrize(
    ("name", "before", "after"), [("sampler_node", 1, 2), ("deferred", 2, 1), ("megatron_style", 2, 2)]
)
@pytest.mark.quick
def test_exp_manager_resumes_exactly_on_another_number_of_processes(n, tmp_path_factory, name, before, after):
    cfg, folder = CONFIGS[name], tmp_path_factory.mktemp("run")
    unbroken = forked(before, lambda: n.fit(cfg))
    forked(before, lambda: n.fit(cfg, folder, crash_after=3))
    resumed = forked(after, lambda: n.fit(cfg, folder))
    n.training.check_same(unbroken, resumed, 3)
    assert resumed.validations == [step for step in unbroken.validations if step >= 3] != []


@pytest.mark.parametrize(
    ("node", "before", "after"),
    [
        ({"num_workers": 0}, 1, 1),
        ({"num_workers": 2, "defer_setup": True}, 1, 2),
        ({"num_workers": 1, "ours": 1}, 2, 1),
    ],
    ids=str,
)
def test_a_model_that_builds_its_own_sampler_resumes_with_nothing_added(n, tmp_path_factory, node, before, after):
    def fit(size, *folder, **options):
        options |= {"model": n.HandWritten, "max_steps": 15, "use_distributed_sampler": True, "limit_val_batches": 0}
        return forked(size, lambda: n.fit({"train_ds": node}, *folder, **options))

    folder, unbroken = tmp_path_factory.mktemp("run"), fit(before)
    assert len({index for step in range(1, 13) for index in unbroken.seen[step]}) == 96
    fit(before, folder, crash_after=7)
    n.training.check_same(unbroken, fit(after, folder), 7)


def packed_model(n):
    class Model(n.Model):
        def build_dataset(self, config, split):
            return PackedDataset([[n] * (9 + n % 8) for n in range(24)], 16)

        def loss(self, batch):
            index = batch["tokens"].unique_consecutive()
            return super().loss({"index": index, "x": torch.ones(1, 3).double(), "y": index.double()})

    return Model


def test_drop_last_is_honoured_and_packed_rows_are_shuffled(n):
    run = n.fit({"train_ds": {"drop_last": False}, **SIZES}, max_epochs=1)
    assert run.stream() == list(range(22))
    for node, kind in (({}, ShuffledOrder), ({"shuffle": False}, SequentialOrder)):
        assert isinstance(packed_model(n)({"train_ds": node, **SIZES})._train_dl.batch_sampler.order, kind)


@pytest.mark.parametrize("name", ["drop_last", "packed"])
def test_a_run_that_release_0_2_began_under_those_settings_keeps_its_order(n, name):
    folder = ROOT / "tests/fixtures/released-0.2"
    cfg = {"train_ds": {"drop_last": False} if name == "drop_last" else {}, **SIZES}
    model = packed_model(n) if name == "packed" else None
    resumed = n.fit(cfg, checkpoint=folder / f"nemo-{name}.ckpt", model=model)
    assert list(resumed.seen.values()) == json.loads((folder / "nemo.json").read_text())[name]


def test_a_corpus_refuses_fill_in_the_middle(n, tmp_path):
    data = {"data_prefix": write_sources(tmp_path, web=9), "seq_length": 4, "sampler": "corpus", "add_fim": True}
    model = corpus_model(n)({"data": data, **SIZES})
    with pytest.raises(SamplerConfigError, match="add_fim"):
        model.setup_training_data(model.cfg.data)


def test_a_model_built_before_the_process_group_gets_each_rank_its_share(n, tmp_path):
    model = n.Model({"train_ds": {"sampler": "random"}, **SIZES})

    def train(rank):
        model.set_trainer(trainer := n.trainer_for(max_epochs=1))
        trainer.fit(model)
        return [index for indices in model.seen.values() for index in indices]

    for rank, seen in enumerate(run_ranks(2, train)):
        assert seen == sum(MegatronPretrainingRandomSampler(22, 0, 2, rank, 2, global_batch_size=8), [])  # noqa: RUF017


@pytest.mark.parametrize("stored", [True, False])
def test_an_old_checkpoint_resumes_from_its_count_on_other_ranks(n, tmp_path_factory, stored):
    cfg, folder = {"data": {"dataloader_type": "cyclic"}, **SIZES}, tmp_path_factory.mktemp("run")
    unbroken = forked(2, lambda: n.fit(cfg, folder))
    old = torch.load(folder / "checkpoints" / "step=3-consumed_samples=24.0.ckpt", weights_only=False)
    del old["callbacks"]["SamplerCheckpoint"], old["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    if not stored:
        del old["consumed_samples"]
    folder = tmp_path_factory.mktemp("old") / "checkpoints"
    folder.mkdir()
    torch.save(old, folder / ("gpt-last.ckpt" if stored else "gpt--step=3-consumed_samples=24.0-last.ckpt"))
    resumed = forked(1, lambda: n.fit(cfg | {"original_data_parallel_size": 2}, folder.parent))
    n.training.check_same(unbroken, resumed, 3)


@pytest.mark.parametrize(
    ("cfg", "options", "steps"),
    [
        (CONFIGS["sampler_node"], {}, 8),
        (CONFIGS["sampler_node"], {"limit_train_batches": 4}, 3),
        (CONFIGS["sampler_node"], {"max_steps": 5}, 5),
        (CONFIGS["megatron_style"], {}, 9),
        ({"data": {"dataloader_type": "batch"}, **SIZES}, {"accumulate": 1}, 6),
        ({"train_ds": {"sampler": {"name": "token_budget", "max_tokens": 30}}, **SIZES}, {"accumulate": 1}, 9),
    ],
)
def test_the_scheduler_is_given_the_number_of_steps_that_the_run_takes(n, cfg, options, steps):
    model = n.Model(cfg, trainer := n.trainer_for(**options))
    trainer.fit(model)
    assert trainer.lr_scheduler_configs[0].scheduler.max_steps == trainer.global_step == steps
    assert "max_steps" not in model.cfg.optim.sched


def test_a_resume_that_no_longer_ends_with_the_saved_schedule_warns(n, tmp_path):
    def fit(size, step=None, callbacks=()):
        cfg = {"train_ds": {"sampler": "shuffled"}, **SIZES, "global_batch_size": size}
        trainer = n.trainer_for(callbacks, accumulate=1, enable_checkpointing=bool(callbacks))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(n.Model(cfg, trainer), ckpt_path=step and tmp_path / f"step={step}.ckpt")
        return trainer.global_step, [str(each.message) for each in caught if "schedule ends" in str(each.message)]

    saver = n.training.pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    assert fit(8, callbacks=[saver]) == (8, [])
    for step in (2, 3, 8):  # At an epoch's end, inside one, and at the run's end.
        assert fit(8, step) == (8, [])
    for size, step in ((4, 2), (16, 3)):
        end, (message,) = fit(size, step)
        assert "ends at step 8, but" in message and f"max_epochs=3 ends at step {end}." in message


def test_a_horizon_in_the_config_is_kept(n):
    optim = n.OPTIM | {"sched": {"name": "CosineAnnealing", "max_steps": 99}}
    model = n.Model(CONFIGS["sampler_node"] | {"optim": optim}, n.trainer_for())
    assert model.setup_optimization()[1]["scheduler"].max_steps == 99


@pytest.mark.parametrize(
    ("cfg", "expected"),
    [
        ({"train_ds": {}, **SIZES}, {"name": "sequential", **SIZES}),
        ({"train_ds": {}, "data": {"dataloader_type": "cyclic"}, **SIZES}, {"name": "random", **SIZES}),
        (
            {"train_ds": {"batch_size": 3, "shuffle": True, "seed": 5}},
            {"name": "shuffled", "seed": 5, "micro_batch_size": 3},
        ),
        ({"train_ds": {"global_batch_size": 4}, **SIZES}, {"name": "sequential", **SIZES, "global_batch_size": 4}),
        ({"train_ds": {}, "sampler": {"name": "random", "seed": 3}, **SIZES}, {"name": "random", "seed": 3, **SIZES}),
        (
            {"train_ds": {"sampler": {"name": "shuffled", "global_batch_size": None}}, **SIZES},
            {"name": "shuffled", **SIZES},
        ),
    ],
)
def test_the_sampler_comes_from_a_sampler_node_or_nemos_own_keys(n, cfg, expected):
    sampler, wanted = n.Model(cfg).train_dataloader().batch_sampler, build_sampler(expected, 22)
    assert (sampler.state_dict(), list(sampler)) == (wanted.state_dict(), list(wanted))


def test_validation_and_test_see_every_sample_once(n):
    model = n.Model(CONFIGS["sampler_node"] | {"test_ds": {"batch_size": 4, "num_workers": 1, "defer_setup": True}})
    n.trainer_for().validate(model, verbose=False)
    n.trainer_for().test(model, verbose=False)
    assert model.evaluated == [0, 1, 2, 3, 4] * 2
    assert isinstance(model.val_dataloader().batch_sampler, EvaluationSampler)
    assert (len(model.val_dataloader()), len(model.test_dataloader()), model.test_dataloader().num_workers) == (3, 2, 1)


def test_data_can_be_set_up_by_hand_and_uses_the_datasets_collate_fn(n):
    class Indices(list):
        collate_fn = tuple

    model = n.Model({})
    model.build_dataset = lambda config, split: Indices(range(4))
    model.setup_training_data({"sampler": "shuffled", "micro_batch_size": 4})
    assert list(model.train_dataloader()) == [tuple(ShuffledOrder(4).take(range(4)))]
    assert model.cfg.train_ds.sampler == "shuffled"


def test_mistakes_in_the_model_are_refused(n):
    with pytest.raises(SamplerConfigError, match="Did you mean seed"):
        n.Model({"train_ds": {"sampler": {"name": "shuffled", "sead": 1}}, **SIZES})
    with pytest.raises(SamplerConfigError, match="Set accumulate_grad_batches=4"):
        n.fit(CONFIGS["deferred"], accumulate=2)
    with pytest.raises(SamplerConfigError, match="ModelPT hides"):
        type("Backwards", (n.ModelPT, n.SamplerDataMixin), {})({})
    forgetful = type("Forgetful", (n.Model,), {"configure_callbacks": lambda self: []})
    with pytest.raises(SamplerConfigError, match="super\\(\\).configure_callbacks"):
        n.trainer_for().fit(forgetful(CONFIGS["deferred"]))


def test_a_missing_nemo_names_the_extra():
    code = "import sys; sys.modules['nemo'] = None; import megasamplers.integrations.nemo"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: megasamplers.integrations.nemo needs" in error and '".[nemo]"' in error


def test_the_models_values_win_over_the_defaults_of_hydras_group_but_not_over_what_is_set(n):
    def loaders(*overrides, **cfg):
        with initialize(version_base="1.3"):
            sampler = OmegaConf.to_container(compose(overrides=["+sampler=shuffled", *overrides]).sampler)
        model = n.Model({"train_ds": {"sampler": sampler}, "validation_ds": {}, **cfg})
        both = model.train_dataloader(), model.val_dataloader()
        return [(loader.batch_sampler.micro_batch_size, loader.num_workers) for loader in both]

    assert loaders(micro_batch_size=4, num_workers=1) == [(4, 1), (4, 1)]
    given = loaders("sampler.micro_batch_size=1", "sampler.num_workers=2", micro_batch_size=4, num_workers=1)
    assert given[0] == (1, 2)
    assert loaders() == [(1, 0), (1, 0)]


def test_a_fine_tuning_config_is_read_and_resumes_with_dropout_and_no_edit(n, tmp_path_factory, monkeypatch):
    def loss(model, batch):
        return n.training.Model.loss(model, batch | {"x": torch.nn.functional.dropout(batch["x"])})

    monkeypatch.setattr(n.Model, "loss", loss)
    data = {"train_ds": {"size": 12, "shuffle": True, **SIZES}, "validation_ds": {"micro_batch_size": 5}}
    cfg, folder = {"data": data, "micro_batch_seed": 1}, tmp_path_factory.mktemp("run")
    model = n.Model(cfg, trainer := n.trainer_for(accumulate=1))
    trainer.fit(model)
    assert model.seen[1] == ShuffledOrder(12).take(range(8)).tolist()
    assert (len(model.val_dataloader()), model.cfg.get("train_ds")) == (1, None)
    forked(1, lambda: n.fit(cfg, folder, crash_after=2, accumulate=1))
    n.training.check_same(n.training.result_of(model, trainer), forked(2, lambda: n.fit(cfg, folder, accumulate=1)), 2)


def corpus_model(n):
    class Model(n.Model):
        build_dataset = n.SamplerDataMixin.build_dataset

        def loss(self, batch):
            x = (batch["tokens"][:, :3] % 7).double() / 7
            return super().loss({"index": batch["tokens"].flatten(), "x": x, "y": batch["dataset_id"].double()})

        def validation_step(self, batch, batch_idx):
            self.evaluated += batch["tokens"][~batch["is_padding"]].tolist()

        test_step = validation_step

    return Model


def test_a_corpus_needs_no_build_dataset_and_resumes_after_a_kill(n, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("run")
    web, code = write_sources(tmp_path_factory.mktemp("data"), web=40, code=20)
    data = {"data_prefix": [3, web, 1, code], "splits_string": "8,1,1", "seq_length": 4, "sampler": "corpus"}
    cfg = {"data": data, "seed": 5, "rampup_batch_size": [4, 4, 8], **SIZES}
    monkeypatch.setattr(n, "Model", corpus_model(n))

    def rows(part, **options):
        config = {"name": "corpus", "data_path": [3, web, 1, code], "split": "8,1,1", "seq_length": 4, "seed": 5}
        return build_dataloader(None, config, part=part, micro_batch_size=2, **options)

    def killed():
        def kill(self, trainer, *_):
            if trainer.global_step == self.step:
                os.kill(os.getpid(), signal.SIGKILL)

        monkeypatch.setattr(n.Crash, "on_train_batch_start", kill)
        n.fit(cfg, folder, crash_after=3, accumulate=1, max_steps=6)

    unbroken = forked(1, lambda: n.fit(cfg, accumulate=1, max_steps=6))
    steps = rows("train", global_batch_size=8, rampup_batch_size=[4, 4, 8]).global_batches(steps=6)
    assert unbroken.seen == {s.step: sorted(torch.cat([b["tokens"] for b in s]).flatten().tolist()) for s in steps}
    (job := multiprocessing.get_context("fork").Process(target=killed)).start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    n.training.check_same(unbroken, forked(2, lambda: n.fit(cfg, folder, accumulate=1, max_steps=6)), 3)

    for part, run in (("valid", n.trainer_for().validate), ("test", n.trainer_for().test)):
        run(model := n.Model(cfg), verbose=False)
        assert model.evaluated == [row for b in rows(part) for row in b["tokens"][~b["is_padding"]].tolist()] != []


def test_the_guides_corpus_gives_all_three_splits(n, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for seed, name in enumerate(("web", "code")):
        write_pair(f"data/{name}", documents(1000, seed, shortest=4100, longest=4200))
    model = corpus_model(n)({**OmegaConf.create(example("nemo-corpus")), **SIZES})
    model.setup_training_data(model.cfg.data)
    model.setup_validation_data(model.cfg.data)
    model.setup_test_data(model.cfg.data)
    loaders = model.train_dataloader(), model.val_dataloader(), model.test_dataloader()
    assert [next(iter(loader))["tokens"].shape for loader in loaders] == [(2, 4096)] * 3
    assert [len(loader.dataset) // 10 for loader in loaders[1:]] == [6, 0]


def test_a_corpus_takes_nemos_other_keys_also_beside_hydras_group(n, tmp_path):
    (web,) = write_sources(tmp_path, web=40)
    with initialize(version_base="1.3"):
        sampler = OmegaConf.to_container(compose(overrides=["+sampler=corpus"]).sampler)
    data = {"data_prefix": [web], "splits_string": "9,1,0", "eod_mask_loss": True, "sampler": sampler}
    model = corpus_model(n)({"data": data, "encoder_seq_length": 4, "seed": 5, **SIZES})
    model.tokenizer = types.SimpleNamespace(eos_id=7)
    model.setup_training_data(model.cfg.data)
    model.setup_test_data(model.cfg.data)
    (rows,) = model.train_dataloader().dataset.sources.values()
    assert (rows.seq_length, rows.seed, rows.eod_mask_loss, rows.eod_token, model._test_dl) == (4, 5, True, 7, None)
    with pytest.raises(SamplerConfigError, match="Write build_dataset"):
        corpus_model(n)({"train_ds": {"sampler": "shuffled"}, **SIZES})


def test_a_missing_value_that_nothing_reads_does_no_harm(n):
    model = n.Model({"data": {"data_prefix": "???", "train_ds": {"file_names": "???", "size": 9}}, **SIZES})
    model.setup_training_data(model.cfg.data.train_ds)
    assert len(model.train_dataloader().dataset) == 9
