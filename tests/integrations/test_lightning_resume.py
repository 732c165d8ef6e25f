"""A resumed Trainer against an unbroken one, from checkpoints saved in every hook."""

import functools
import os

import pytest

from megasamplers import SamplerConfigError, ShuffledOrder
from tests.support.processes import run_ranks

# By default a process count resumes from some of the checkpoints. With this variable, all resume from all.
EVERYTHING = bool(os.environ.get("MEGASAMPLERS_SWEEP"))

RAMP = {"rampup_batch_size": [4, 4, 12]}
TOKENS = {"name": "token_budget", "max_tokens": 12, "micro_batch_size": None, "global_batch_size": None}
CASES = {
    "epochs_of_unequal_length": {"validates": True, "trainer": {"max_epochs": 3}},
    "max_steps_and_a_data_module": {"trainer": {"max_steps": 6}, "data_module": True, "sampler": {"name": "random"}},
    "workers": {"trainer": {"max_steps": 4}, "sampler": {"num_workers": 1}},
    "limit_train_batches": {"validates": True, "trainer": {"max_epochs": 3, "limit_train_batches": 8}, "size": 30},
    "validation_across_epochs": {
        "validates": True,
        "trainer": {"max_steps": 7, "val_check_interval": 12, "check_val_every_n_epoch": None},
    },
    "dataloader_iter": {"style": "iterator", "accumulate": 1, "validates": True, "sampler": RAMP},
    "ramp_up": {"validates": True, "sampler": RAMP, "trainer": {"max_epochs": 2, "val_check_interval": 8}},
    "batch_sampler": {"accumulate": 1, "sampler": {"name": "random_batch"}, "validates": True},
    "token_budget_in_steps": {"sampler": TOKENS | {"batches_per_step": 4, "skip_steps": [2]}, "size": 30},
    "dataloader_iter_with_accumulation": {"style": "iterator_of_one"},
    "manual_optimization": {"style": "manual", "accumulate": 1},
    "fractions": {
        "validates": True,
        "size": 54,
        "trainer": {"max_epochs": 2, "limit_train_batches": 0.7, "val_check_interval": 0.5},
    },
    "reloaded_loaders": {"trainer": {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}},
    "short_last_step": {"size": 20, "sampler": {"name": "sequential", "drop_last": False}, "validates": True},
}
ELASTIC = list(CASES) if EVERYTHING else list(CASES)[:9]
# Without batches_per_step, a token budget's steps are the same only on as many ranks.
CASES |= {
    "token_budget": {"accumulate": 1, "size": 12, "sampler": TOKENS},
    "endless_token_budget": {
        "accumulate": 1,
        "trainer": {"max_steps": 5},
        "size": 9,
        "sampler": TOKENS | {"endless": 1},
    },
}


@pytest.fixture(scope="module")
def training():
    from tests.support import training

    return training


@pytest.fixture(scope="module")
def unbroken(training, tmp_path_factory):
    return functools.cache(lambda name: training.fit(training.Case(**CASES[name]), tmp_path_factory.mktemp(name)))


def some(checkpoints, offset):
    return checkpoints if EVERYTHING else checkpoints[offset::5]


@pytest.mark.parametrize("name", CASES)
def test_one_process_resumes_from_every_checkpoint(training, unbroken, name):
    training.check_resumes(training.Case(**CASES[name]), unbroken(name), unbroken(name).checkpoints)


def test_two_processes_resume_from_one_or_two_and_one_resumes_from_two(training, unbroken, tmp_path):
    alone = {name: unbroken(name) for name in ELASTIC}

    def on_two(rank):
        results = {}
        for name in [*ELASTIC, "token_budget"]:
            case = training.Case(**CASES[name])
            results[name] = training.fit(case, tmp_path / name)
            training.check_resumes(case, results[name], some(results[name].checkpoints, 2))
            if name in alone:
                training.check_resumes(case, alone[name], some(alone[name].checkpoints, 3))
        return results

    together = run_ranks(2, on_two, timeout=550)[0]
    for name in ELASTIC:
        training.check_resumes(training.Case(**CASES[name]), together[name], some(together[name].checkpoints, 1))


@pytest.mark.parametrize(
    ("name", "sizes", "epochs", "validations"),
    [
        ("epochs_of_unequal_length", [8] * 8, [0, 0, 1, 1, 1, 2, 2, 2], [2, 5, 8]),
        ("limit_train_batches", [8] * 6, [0, 0, 1, 1, 2, 2], [2, 4, 6]),
        ("validation_across_epochs", [8] * 7, [0, 0, 1, 1, 1, 2, 2], [3, 6]),
        ("ramp_up", [4, 4, 4, 8, 8, 8, 8], [0, 0, 0, 0, 1, 1, 1], [2, 4, 6]),
        ("dataloader_iter", [4, 4, 4, 8, 8, 8, 8], [0, 0, 0, 0, 1, 1, 1], [4, 7]),
        ("fractions", [8] * 8, [0, 0, 0, 0, 1, 1, 1, 1], [2, 4, 6, 8]),
        ("reloaded_loaders", [8] * 5, [0, 0, 1, 1, 1], []),
        ("workers", [8] * 4, [0, 0, 1, 1], []),
    ],
)
def test_an_unbroken_run_follows_the_stream_and_validates_on_time(unbroken, name, sizes, epochs, validations):
    run, order = unbroken(name), ShuffledOrder(CASES[name].get("size", 22))
    steps = [sorted(order.take(range(sum(sizes[:i]), sum(sizes[: i + 1]))).tolist()) for i in range(len(sizes))]
    assert (list(run.seen.values()), list(run.epochs.values()), run.validations) == (steps, epochs, validations)


def test_the_batch_that_lightning_reads_ahead_of_an_endless_loader_is_trained_on(training, unbroken):
    loader = training.Case(**CASES["endless_token_budget"]).make_loader()
    batches = [sorted(batch["index"].tolist()) for batch, _ in zip(loader, range(5), strict=False)]
    assert list(unbroken("endless_token_budget").seen.values()) == batches


def test_a_token_budget_accumulates_its_batches_per_step(training, unbroken):
    batches = iter(training.Case(sampler=TOKENS | {"endless": True}, size=30).make_loader())
    steps = [sorted(index for _ in range(4) for index in next(batches)["index"].tolist()) for _ in range(4)]
    assert list(unbroken("token_budget_in_steps").seen.values()) == [steps[0], *steps[2:]]
    with pytest.raises(SamplerConfigError, match="accumulate_grad_batches=4, or .* batches_per_step=2"):
        training.fit(training.Case(**CASES["token_budget_in_steps"], accumulate=2))


@pytest.mark.parametrize("style", ["iterator", "iterator_of_one", "batch"])
def test_every_way_to_accumulate_a_ramp_up_gives_the_weights_of_whole_batches(training, style):
    whole = training.fit(training.Case(sampler=RAMP | {"name": "batch"}, accumulate=1))
    case = training.Case(sampler=RAMP | {"name": "sequential"}, style=style, accumulate=1 if style == "iterator" else 4)
    training.check_same(whole, training.fit(case), 0)


@pytest.mark.quick
def test_a_ramp_up_resumes_on_ranks_that_its_first_size_is_too_small_for(training, tmp_path):
    case = training.Case(sampler={"global_batch_size": "0:2 4:8"}, trainer={"max_steps": 6})
    alone = training.fit(case, tmp_path)
    later = [each for each in alone.checkpoints if each.step == 2][:2]
    run_ranks(2, lambda rank: training.check_resumes(case, alone, later))
