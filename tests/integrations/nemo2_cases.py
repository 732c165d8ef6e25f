"""MegatronDataSampler, which exists on NeMo 2 only. test_nemo_versions.py runs this file there.

MegatronStrategy needs a GPU. The strategy here calls the data sampler as it does, through NeMo's own functions.
"""

import pytest
import torch
from megatron.core import num_microbatches_calculator, parallel_state
from nemo import lightning as nl
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.megatron_parallel import MegatronStep
from nemo.lightning.pytorch.strategies.utils import setup_data_sampler
from nemo.utils import AppState

from megasamplers import ResumableLoader, SamplerConfigError, build_dataloader, build_sampler
from megasamplers.integrations.nemo import MegatronDataSampler
from tests.support import training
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
            fit({}, loader=training.Case(sampler=sampler).loader())

    on_ranks(1, refuse)
