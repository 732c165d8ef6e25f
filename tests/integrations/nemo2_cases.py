"""MegatronDataSampler, which exists on NeMo 2 only. test_nemo_versions.py runs this file there.

MegatronStrategy needs a GPU. The strategy here calls the data sampler as it does, through NeMo's own functions.
"""

import re

import pytest
import torch
from megatron.core import num_microbatches_calculator, parallel_state
from nemo import lightning as nl
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.megatron_parallel import MegatronStep
from nemo.lightning.pytorch.strategies.utils import setup_data_sampler
from nemo.utils import AppState
from omegaconf import OmegaConf

from megasamplers import ResumableLoader, SamplerConfigError, ShuffledOrder, build_dataloader, build_sampler
from megasamplers.integrations.lightning import SamplerCheckpoint
from megasamplers.integrations.nemo import MegatronDataSampler
from tests.support import training
from tests.support.examples import run_example
from tests.support.processes import run_ranks


class Strategy(training.DDPStrategy):
    data_sampler = None
    restore_checkpoint_after_setup = True
    process_dataloader = nl.MegatronStrategy.process_dataloader

    def setup(self, trainer):
        num_microbatches_calculator.destroy_num_microbatches_calculator()
        setup_data_sampler(trainer)
        super().setup(trainer)


class Model(training.Model):
    def training_step(self, dataloader_iter):
        sampler = self.trainer.strategy.data_sampler
        step = MegatronStep(self, dataloader_iter, None, False, step_i=self.global_step)
        step = sampler.on_megatron_step_start(step)
        sampler.on_megatron_microbatches_start(step)
        sampler.prev_global_batch_size = sampler.current_global_batch_size  # As NeMo's end of a step does.
        loss = torch.stack([self.loss(next(dataloader_iter)[0]) for _ in range(step.num_microbatches)]).mean()
        assert sampler.compute_consumed_samples(step.step_i + 1 - sampler.init_global_step) == self.delivered()
        return loss

    def delivered(self):
        return self.trainer.train_dataloader.consumed_samples


class Data(training.pl.LightningDataModule):
    """It saves and restores what NeMo's PreTrainingDataModule does."""

    def __init__(self, data_sampler, loader=None):
        super().__init__()
        self.data_sampler, self.loader = data_sampler, loader

    def train_dataloader(self):
        self.data_sampler.init_global_step = self.trainer.global_step
        return self.loader or WrappedDataLoader(mode="train", dataset=training.Rows(22))

    def state_dict(self):
        steps = self.trainer.global_step - self.data_sampler.init_global_step
        return {"consumed_samples": self.data_sampler.compute_consumed_samples(steps)}

    def load_state_dict(self, state):
        self.data_sampler.init_consumed_samples = state["consumed_samples"]


def on_ranks(size, function):
    def main(rank):
        parallel_state.initialize_model_parallel()
        AppState().data_parallel_size = size
        return function()

    return run_ranks(size, main)[0]


def fit(settings, folder=None, checkpoint=None, loader=None):
    saver, model = training.SaveEverywhere(folder), Model(training.Case())
    trainer = training.Case({"max_steps": 7}, accumulate=1).make_trainer(
        [saver] if folder else [], strategy=Strategy(cluster_environment=training.ForkedRanks())
    )
    data_sampler = MegatronDataSampler(seq_len=4, micro_batch_size=2, global_batch_size=8, **settings)
    trainer.fit(model, datamodule=Data(data_sampler, loader), ckpt_path=checkpoint)
    return training.result_of(model, trainer, saver.saved)


@pytest.mark.parametrize(
    "settings", [{"dataloader_type": "cyclic"}, {"sampler": {"name": "shuffled"}, "rampup_batch_size": [4, 4, 4]}]
)
def test_its_state_is_in_the_checkpoint_and_resumes_on_fewer_ranks(tmp_path, settings):
    unbroken = on_ranks(2, lambda: fit(settings, tmp_path))
    resumed = on_ranks(1, lambda: [fit(settings, checkpoint=each.path) for each in unbroken.checkpoints])
    for checkpoint, result in zip(unbroken.checkpoints, resumed, strict=True):
        training.check_same(unbroken, result, checkpoint.step, checkpoint.path)
        saved = torch.load(checkpoint.path, weights_only=True)
        trained = sum(len(indices) for step, indices in unbroken.seen.items() if step <= checkpoint.step)
        assert saved["Data"]["consumed_samples"] == saved["consumed_samples"] == trained


def test_a_checkpoint_with_only_the_data_modules_count_resumes(tmp_path):
    unbroken = on_ranks(1, lambda: fit({}, tmp_path))
    old = torch.load(next(each.path for each in unbroken.checkpoints if each.step == 1), weights_only=True)
    del old["callbacks"]["SamplerCheckpoint"], old["consumed_samples"]
    del old["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(old, tmp_path / "old.ckpt")
    training.check_same(unbroken, on_ranks(1, lambda: fit({}, checkpoint=tmp_path / "old.ckpt")), 1)


@pytest.mark.parametrize("kind", ["single", "cyclic", "batch"])
@pytest.mark.parametrize("mode", ["train", "validation", "test"])
def test_it_yields_the_batches_of_nemos_own_plug_in(kind, mode):
    def batches():
        loader = WrappedDataLoader(mode=mode, dataset=list(range(32)))
        found = []
        for cls in (nl.MegatronDataSampler, MegatronDataSampler):
            strategy = nl.MegatronStrategy(data_sampler=cls(4, 2, 8, dataloader_type=kind, init_consumed_samples=8))
            try:
                found.append([batch.tolist() for batch in strategy.process_dataloader(loader)])
            except (RuntimeError, AssertionError):  # Neither shuffles without drop_last, which testing turns off.
                found.append("refused")
        return found

    theirs, ours = on_ranks(2, batches)
    assert ours == theirs and (ours == "refused") == ((kind, mode) == ("cyclic", "test"))


def test_megatron_strategy_keeps_our_sampler():
    config = {"name": "shuffled", "micro_batch_size": 2, "global_batch_size": 8}
    strategy = nl.MegatronStrategy(data_sampler=MegatronDataSampler(4, 2, 8))
    loader, sampler = build_dataloader(range(22), config), build_sampler(config, 22)
    assert strategy.process_dataloader(loader) is loader
    rebuilt = strategy.process_dataloader(torch.utils.data.DataLoader(range(22), batch_sampler=sampler))
    assert isinstance(rebuilt, ResumableLoader) and rebuilt.batch_sampler is sampler


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"micro_batch_size": 4}, "has micro_batch_size=4 and yields micro-batches"),
        ({"name": "batch"}, "yields whole steps"),
        ({"global_batch_size": 4}, "global_batch_size=4, but Megatron's calculator has 8"),
    ],
)
def test_a_sampler_that_disagrees_with_megatron_is_refused(sampler, message):
    def refuse():
        with pytest.raises(SamplerConfigError, match=message):
            fit({}, loader=training.Case(sampler=sampler).make_loader())

    on_ranks(1, refuse)


def fit_with(data, size=1, trainer={"max_steps": 7}, **options):  # noqa: B006
    def main():
        model, strategy = Model(training.Case()), Strategy(cluster_environment=training.ForkedRanks())
        made = training.Case(trainer, accumulate=1).make_trainer([], strategy=strategy, **options)
        made.fit(model, datamodule=data)
        return training.result_of(model, made)

    return on_ranks(size, main)


def test_a_fine_tuning_module_doesnt_replace_it():
    class FineTuning(Data):
        def setup(self, stage):
            self.data_sampler = nl.MegatronDataSampler(4, 2, 8, dataloader_type="batch")

    shuffled = MegatronDataSampler(4, 2, 8, sampler={"name": "shuffled"})
    assert fit_with(FineTuning(shuffled)).seen == on_ranks(1, lambda: fit({"sampler": "shuffled"})).seen

    data = FineTuning(ours := MegatronDataSampler(4, 2, 8))
    data.trainer = training.pl.Trainer(**training.QUIET)
    data.setup("fit")
    assert data.data_sampler is ours and ours.dataloader_type == "batch"
    data.trainer = None  # The user's own assignments hold.
    data.setup("fit")
    assert type(data.data_sampler) is nl.MegatronDataSampler
    assert not hasattr(training.pl.LightningDataModule(), "data_sampler")


def test_io_dump_records_it_and_the_callback(tmp_path, monkeypatch):
    monkeypatch.setattr(nl.Trainer, "_io_dump_yaml", lambda *_, **__: {})  # That part needs NeMo-Run, for the model.
    data_sampler = MegatronDataSampler(4, 2, 8, sampler=OmegaConf.create({"name": "shuffled", "seed": 3}))
    strategy, callbacks = nl.MegatronStrategy(data_sampler=data_sampler), [SamplerCheckpoint(strict=False)]
    nl.Trainer(accelerator="cpu", strategy=strategy, callbacks=callbacks, logger=False).io_dump(tmp_path, [])
    loaded = nl.io.load(tmp_path)
    ours = loaded.strategy.data_sampler
    assert (type(ours), ours.global_batch_size, ours.sampler) == (MegatronDataSampler, 8, dict(data_sampler.sampler))
    assert not loaded.callbacks[0]._strict


def test_use_distributed_sampler_may_stay_on():
    data = Data(MegatronDataSampler(4, 2, 8), training.Case().make_loader())
    assert fit_with(data, 2, use_distributed_sampler=True).seen == fit_with(data).seen


def test_an_evaluation_loader_without_a_mode_is_padded():
    class Tester(Model):
        def test_step(self, batch, batch_idx):
            self.seen.setdefault(1, []).extend(batch["index"][~batch["is_padding"]].tolist())

    def main():
        model, strategy = Tester(training.Case()), Strategy(cluster_environment=training.ForkedRanks())
        strategy.data_sampler = MegatronDataSampler(4, 2, 8)
        trainer = training.Case().make_trainer([], strategy=strategy)
        trainer.test(model, torch.utils.data.DataLoader(training.Rows(5)), verbose=False)
        return training.result_of(model, trainer).seen

    assert on_ranks(2, main) == {1: [0, 1, 2, 3, 4]}


@pytest.mark.parametrize(("limit", "epochs"), [(3, [0, 0, 0, 1, 1, 1]), (1.0, [0, 0, 0, 0, 1, 1]), (0.5, [0, 0, 1, 1])])
def test_a_ramp_up_goes_on_and_limit_train_batches_is_in_steps(limit, epochs):
    class PreTraining(Data):
        def reconfigure_limit_batches(self):  # As NeMo's does.
            given, batches = self.trainer.limit_train_batches, num_microbatches_calculator.get_num_microbatches()
            self.trainer.limit_train_batches = given * batches if isinstance(given, int) else int(22 * given)

    data = PreTraining(MegatronDataSampler(4, 2, 8, [2, 2, 6], sampler="shuffled"))
    assert list(fit_with(data, trainer={"max_epochs": 2}, limit_train_batches=limit).epochs.values()) == epochs


def test_the_docstrings_example_and_the_repr():
    made = []
    run_example(
        "MegatronDataSampler",
        MegatronDataSampler=MegatronDataSampler,
        MegatronStrategy=lambda **given: made.append(nl.MegatronStrategy(**given)),
    )
    loader = made[0].data_sampler.transform_dataloader(torch.utils.data.DataLoader(range(999)))
    assert (loader.batch_sampler.order, loader.batch_sampler.global_batch_size) == (ShuffledOrder(999), 256)
    assert re.fullmatch(r"MegatronDataSampler\(.*global_batch_size=256.*\)", repr(made[0].data_sampler))


def test_the_guides_example():
    assert on_ranks(1, lambda: len(run_example("nemo-2")["loader"])) == 8
