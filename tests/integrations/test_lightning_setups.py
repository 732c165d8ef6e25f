"""Set-ups that SamplerCheckpoint refuses, and ResumableLoaders in evaluation."""

import subprocess
import sys

import pytest
import torch

from megasamplers import EvaluationSampler, ResumableLoader, SamplerConfigError, build_dataloader
from tests.support.processes import run_ranks

IN_ORDER = {"name": "sequential"}


@pytest.fixture(scope="module")
def t():
    from tests.support import training

    return training


# Set-ups that would be silently wrong


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"accumulate": 2}, "Set accumulate_grad_batches=4, or give the sampler global_batch_size=4"),
        ({"sampler": {"name": "batch"}}, "Set accumulate_grad_batches=1"),
        ({"style": "iterator", "accumulate": 3}, "Set accumulate_grad_batches=4"),
        ({"style": "iterator_of_one", "accumulate": 1}, "end at consumed_samples=8, but the loader is at 2"),
        ({"trainer": {"max_epochs": 1, "limit_train_batches": 5}}, "multiple of 4, such as 8"),
        ({"trainer": {"max_epochs": 1, "overfit_batches": 4}}, "Set overfit_batches=0"),
        ({"sampler": {"name": "evaluation"}}, "is for evaluation"),
        ({"sampler": {"data_parallel_rank": 0, "data_parallel_size": 2}, "accumulate": 2}, "has rank 0 of 1"),
    ],
)
def test_settings_that_disagree_with_the_sampler_are_refused(t, case, message):
    with pytest.raises(SamplerConfigError, match=message):
        t.fit(t.Case(**case))


@pytest.mark.parametrize(
    ("hook", "act", "message"),
    [
        ("on_train_batch_start", lambda model: -1, "cut short"),
        ("on_train_epoch_start", lambda model: setattr(model.trainer, "accumulate_grad_batches", 2), "batches=2, but"),
        ("on_train_epoch_start", lambda model: setattr(model.trainer.train_dataloader, "consumed_samples", 8), "at 8"),
        ("train_dataloader", lambda model: torch.utils.data.DataLoader(range(8)), "gave a DataLoader"),
        ("train_dataloader", lambda model: [model.case.make_loader()] * 2, "gave a list"),
    ],
)
def test_a_module_that_works_against_the_sampler_is_refused(t, hook, act, message):
    case = t.Case()
    model = type("Odd", (t.Model,), {hook: lambda self, *_: act(self)})(case)
    trainer = case.make_trainer([t.SamplerCheckpoint()])
    with pytest.raises(SamplerConfigError, match=message):
        trainer.fit(model)


def test_loops_of_an_unknown_shape_are_refused(t):
    class Rename(t.pl.Callback):
        def on_train_start(self, trainer, *_):
            del trainer.fit_loop._data_fetcher.fetched

    with pytest.raises(SamplerConfigError, match="unknown shape: no fit_loop._data_fetcher.fetched"):
        t.Case().make_trainer([Rename(), t.SamplerCheckpoint()]).fit(t.Case().make_model())


def test_a_manual_optimizer_step_inside_a_global_batch_is_refused(t):
    case = t.Case(style="manual", accumulate=1)
    model = case.make_model()
    model.micro_batches = lambda: 1
    with pytest.raises(SamplerConfigError, match="stepped inside the global batch of samples 0 to 8"):
        case.make_trainer([t.SamplerCheckpoint()]).fit(model)


def test_wrong_ranks_are_refused_on_both_processes(t):
    def refuse(rank):
        alone = t.Case(sampler={"data_parallel_rank": 0, "data_parallel_size": 1})
        with pytest.raises(SamplerConfigError, match="disagree about the ranks"):
            t.fit(alone, explicit=False, use_distributed_sampler=True)
        with pytest.raises(SamplerConfigError, match="disagree about the ranks"):
            t.fit(t.Case(sampler={"data_parallel_rank": 0, "data_parallel_size": 2}))

    run_ranks(2, refuse)


def test_a_missing_lightning_names_the_extra():
    code = "import sys; sys.modules['lightning'] = None; import megasamplers.integrations.lightning"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: megasamplers.integrations.lightning needs" in error and '".[lightning]"' in error


# Evaluation


def test_validate_test_and_predict_see_each_sample_once_with_or_without_the_callback(t):
    def loader(*_):
        return ResumableLoader(t.Rows(5), EvaluationSampler(5, micro_batch_size=2))

    class Model(t.pl.LightningModule):
        def predict_step(self, batch, batch_idx):
            self.real += batch["index"][~batch["is_padding"]].tolist()

        validation_step = test_step = predict_step
        val_dataloader = test_dataloader = predict_dataloader = loader

    def evaluate(rank):
        found = []
        for method in ("validate", "test", "predict"):
            for callbacks, given in (([], loader()), ([t.SamplerCheckpoint()], None)):
                model, trainer = Model(), t.pl.Trainer(callbacks=callbacks, **t.QUIET, **t.on_these_ranks())
                model.real = []
                getattr(trainer, method)(model, given)
                found.append(model.real)
        return found

    assert evaluate(0) == [[0, 1, 2, 3, 4]] * 6
    assert run_ranks(2, evaluate) == [[[0, 1, 4]] * 6, [[2, 3]] * 6]


def test_validation_with_a_training_sampler_does_not_drift_or_share_the_training_loader(t):
    case, seen = t.Case(validates=True), []
    model, loader = case.make_model(), case.make_loader()
    model.validation_step = lambda batch, batch_idx: seen.append(batch["index"].tolist())
    trainer = case.make_trainer([t.SamplerCheckpoint()], num_sanity_val_steps=1, limit_val_batches=1)
    trainer.fit(model, loader, build_dataloader(t.Rows(8), IN_ORDER, micro_batch_size=2))
    assert seen == [[0, 1]] * 3
    with pytest.raises(SamplerConfigError, match="EvaluationSampler of its own"):
        case.make_trainer([t.SamplerCheckpoint()]).fit(model, loader, loader)
