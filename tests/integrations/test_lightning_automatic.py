"""A Trainer with nothing added: a new run keeps its settings, and a resumed one is the rest of the unbroken run."""

import os
import pickle
import subprocess
import sys
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader

import megasamplers as ms
from tests.support.processes import run_ranks

EVERYTHING = bool(os.environ.get("MEGASAMPLERS_SWEEP"))
NO_STEPS = {"global_batch_size": None}
TOKENS = {"name": "token_budget", "max_tokens": 12, "micro_batch_size": None, "global_batch_size": None}


@pytest.fixture(scope="module")
def t():
    from tests.support import training

    return training


class Subclass(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch | {"y": batch["y"] + 1}


def plain(dataset, sampler):
    return DataLoader(dataset, batch_sampler=sampler)


def with_workers(dataset, sampler):
    return DataLoader(dataset, batch_sampler=sampler, num_workers=1)


def in_a_list(dataset, sampler):
    return [plain(dataset, sampler)]


def subclassed(dataset, sampler):
    return Subclass(dataset, batch_sampler=sampler, num_workers=1)


def as_sampler(dataset, sampler):
    class Batches:
        def __getitem__(self, indices):
            return torch.utils.data.default_collate([dataset[index] for index in indices])

    return DataLoader(Batches(), sampler=sampler, batch_size=None)


def stateful(dataset, sampler):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_sampler=sampler, num_workers=1)


def fit(t, case, folder=None, checkpoint=None, count=0, callbacks=(), **overrides):
    """`count` is what the model gives its sampler."""
    case = t.replace(case, sampler=case.sampler | {"consumed_samples": count})
    return t.fit(case, folder, checkpoint, callbacks, explicit=False, **overrides)


def count_in(checkpoint):
    return torch.load(checkpoint.path, weights_only=True)["consumed_samples"]


def check_resumes(t, case, unbroken, checkpoints):
    assert checkpoints
    for number, checkpoint in enumerate(checkpoints):
        resumed = fit(t, case, checkpoint=checkpoint.path, count=count_in(checkpoint) * (number % 2))
        t.check_same(unbroken, resumed, checkpoint.step, checkpoint.path)


# Each has the samples of its steps, by their number, as Lightning alone gives them. It makes no epoch longer than the
# first, so the third of "accumulation_1" is what the second left over.
CASES = {
    "steps_agree": ({"validates": True, "trainer": {"max_epochs": 3}}, [8] * 8),
    "nvidias_shuffle": ({"sampler": {"name": "random"}, "loader": ms.ResumableLoader}, [8] * 5),
    "accumulation_1": ({"accumulate": 1, "validates": True, "trainer": {"max_epochs": 3}}, [2] * 20),
    "no_global_batch": ({"sampler": NO_STEPS, "validates": True}, [8, 8, 6] * 2),
    "limit": ({"size": 40, "trainer": {"max_epochs": 2, "limit_train_batches": 10}}, [8, 8, 4] * 2),
    "limit_in_order": (
        {"size": 40, "sampler": {"name": "sequential"}, "trainer": {"max_epochs": 2, "limit_train_batches": 6}},
        [8, 4] * 2,
    ),
    "fraction": ({"size": 40, "trainer": {"max_epochs": 2, "limit_train_batches": 0.3}}, [8, 4] * 2),
    "workers": ({"loader": with_workers, "trainer": {"max_steps": 4}}, [8] * 4),
    "as_sampler": ({"loader": as_sampler}, [8] * 5),
    "list": ({"loader": in_a_list}, [8] * 5),
    "subclass": ({"loader": subclassed, "accumulate": 2}, [4] * 8),
    "torchdata": ({"loader": stateful, "trainer": {"max_steps": 3}}, [8] * 3),
    "dataloader_iter": (
        {"style": "iterator", "accumulate": 1, "sampler": {"rampup_batch_size": [4, 4, 12]}, "validates": True},
        [4, 4, 4, 8, 8, 8, 8],
    ),
    "manual": ({"style": "manual", "accumulate": 1}, [8] * 5),
    "reloaded": ({"trainer": {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}}, [8] * 5),
    "batch_sampler": ({"sampler": {"name": "random_batch"}, "accumulate": 1, "data_module": True}, [8] * 4),
    "short_last_step": ({"size": 20, "sampler": {"name": "sequential", "drop_last": False}}, [8, 8, 4] * 2),
    "validation_in_mid_step": (
        {"validates": True, "accumulate": 2, "trainer": {"max_epochs": 2, "val_check_interval": 3}},
        [4] * 8,
    ),
    "endless": ({"accumulate": 2, "size": 9, "sampler": TOKENS | {"endless": 1}, "trainer": {"max_steps": 4}}, None),
}


def case_named(t, name):
    return t.Case(**{"loader": plain} | CASES[name][0])


@pytest.mark.parametrize("name", CASES)
def test_a_new_run_keeps_its_settings_and_resumes_from_every_hook(t, tmp_path, name):
    case = case_named(t, name)
    unbroken = fit(t, case, tmp_path)
    assert CASES[name][1] in (None, [len(step) for step in unbroken.seen.values()])
    if not name.startswith(("limit", "fraction")):  # Those go back to the start of a step or of a pass.
        sampler = case.sampler_over(t.Rows(case.size))
        stream = chain.from_iterable(chain.from_iterable(sampler for _ in range(9)))
        assert list(unbroken.seen.values()) == [sorted(islice(stream, len(step))) for step in unbroken.seen.values()]
    check_resumes(t, case, unbroken, unbroken.checkpoints[:: 1 if EVERYTHING else 3])


@pytest.mark.parametrize(
    "name", ["accumulation_1", "no_global_batch", "limit", "limit_in_order", "fraction", "subclass"]
)
def test_settings_that_disagree_with_the_sampler_give_what_lightning_alone_gives(t, name):
    case = case_named(t, name)
    (model := case.make_model()), (trainer := case.make_trainer([]))
    trainer.callbacks = [each for each in trainer.callbacks if each.state_key != "SamplerCheckpoint"]
    trainer.fit(model)
    alone, watched = t.result_of(model, trainer), fit(t, case)
    t.check_same(alone, watched, 0)
    assert watched.validations == alone.validations


@pytest.mark.quick
def test_two_processes_and_one_resume_each_other_with_lightnings_default_for_distributed_samplers(t, tmp_path):
    names = ["steps_agree", "workers", "dataloader_iter"]
    cases = [*(case_named(t, name) for name in names), t.Case(size=24, sampler=NO_STEPS, loader=plain, accumulate=4)]
    cases += [t.Case(loader=plain, accumulate=2)]
    cases = [t.replace(case, trainer=case.trainer | {"use_distributed_sampler": True}) for case in cases]
    alone = [fit(t, case, tmp_path / f"one-{number}") for number, case in enumerate(cases)]

    def on_two(rank):
        for case, unbroken in zip(cases, alone, strict=True):
            check_resumes(t, case, unbroken, unbroken.checkpoints[4::7])
        return [fit(t, case, tmp_path / f"two-{number}") for number, case in enumerate(cases)]

    for case, unbroken, together in zip(cases, alone, run_ranks(2, on_two, timeout=400)[0], strict=True):
        check_resumes(t, case, unbroken, together.checkpoints[2::7])


def test_a_global_batch_that_the_run_has_kept_to_survives_other_processes(t, tmp_path):
    case = t.Case(sampler={"global_batch_size": 4}, accumulate=1, loader=plain)
    unbroken = run_ranks(2, lambda _: fit(t, case, tmp_path))[0]
    check_resumes(t, case, unbroken, unbroken.checkpoints[3:5])
    with pytest.raises(ms.SamplerConfigError, match="Set accumulate_grad_batches=2"):
        fit(t, t.replace(case, accumulate=4), checkpoint=unbroken.checkpoints[3].path)


def test_the_callback_may_be_added_or_dropped_at_a_restart(t, tmp_path):
    derived = t.Case(accumulate=1, loader=plain)
    unbroken = t.fit(derived, tmp_path / "with")
    check_resumes(t, derived, unbroken, unbroken.checkpoints[5:7])
    for case in (derived, t.Case(loader=plain), t.Case(sampler=NO_STEPS, loader=plain)):
        unbroken = fit(t, case, tmp_path / "without")
        t.check_resumes(case, unbroken, unbroken.checkpoints[5:7])


@pytest.fixture(scope="module")
def at_56(t, tmp_path_factory):
    case = t.Case(size=100, sampler={"name": "random"}, loader=plain, trainer={"max_epochs": 1})
    unbroken = fit(t, case, tmp_path_factory.mktemp("run"))
    return case, unbroken, next(each.path for each in unbroken.checkpoints if each.step == 7)


def edited(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path := f"{path}.edited")
    return path


def as_from_nvidias_sampler(checkpoint):
    del checkpoint["callbacks"]["SamplerCheckpoint"], checkpoint["consumed_samples"]
    checkpoint["loops"]["fit_loop"]["state_dict"].clear()


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("count", [80, 24])
def test_a_count_that_contradicts_the_checkpoint_is_refused(t, at_56, count, explicit):
    case = t.replace(at_56[0], sampler={"name": "random", "consumed_samples": count})
    with pytest.raises(
        ms.StateMismatchError, match=f"consumed_samples={count}, but the checkpoint is at 56.\n.*skip_steps"
    ):
        t.fit(case, checkpoint=at_56[2], explicit=explicit)


def test_a_count_that_was_right_at_the_last_restart_may_stay_in_the_config(t, at_56, tmp_path):
    case, unbroken, path = at_56
    later = next(each for each in fit(t, case, tmp_path, path, count=56).checkpoints if each.step == 9)
    t.check_same(unbroken, fit(t, case, checkpoint=later.path, count=56), 9)


def test_a_checkpoint_of_nvidias_sampler_resumes_by_the_models_count_and_other_ranks_are_noticed(t, at_56):
    case, unbroken, path = at_56
    path = edited(path, as_from_nvidias_sampler)
    t.check_same(unbroken, fit(t, case, checkpoint=path, count=56), 7)
    with pytest.raises(ms.StateMismatchError, match="the data would start again"):
        fit(t, case, checkpoint=path)

    def on_two(rank):
        with pytest.raises(ms.StateMismatchError, match="original_data_parallel_size"):
            fit(t, case, checkpoint=path, count=56)
        told = t.replace(case, sampler={"name": "random", "original_data_parallel_size": 1})
        t.check_same(unbroken, fit(t, told, checkpoint=path, count=56), 7)

    run_ranks(2, on_two)


def test_a_count_with_no_checkpoint_trains_on_the_rest_of_the_run(t):
    for accumulate in (4, 1):
        case = t.Case(size=96, loader=plain, accumulate=accumulate, validates=True)
        resumed = fit(t, case, count=56)
        assert sorted(resumed.stream()) == sorted(fit(t, case).stream()[56:])
        assert len(resumed.validations) == 2


@pytest.mark.parametrize(
    "drop",
    [
        lambda checkpoint: checkpoint["loops"]["fit_loop"].pop("epoch_loop.batch_progress"),
        lambda checkpoint: checkpoint["loops"]["fit_loop"].pop("epoch_progress"),
    ],
)
def test_a_model_that_drops_lightnings_progress_resumes(t, at_56, drop):
    case, unbroken, path = at_56
    t.check_same(unbroken, fit(t, case, checkpoint=edited(path, drop), count=56), 7)


def test_without_a_global_batch_the_commands_and_skips_go_by_the_trainers_steps(t, tmp_path):
    from tests.support.megatron_jobs import command

    case = t.Case(size=64, sampler=NO_STEPS, loader=plain, trainer={"max_steps": 6})
    unbroken = fit(t, case, tmp_path)
    path = next(each.path for each in unbroken.checkpoints if each.step == 2)
    assert "Step 4: positions 24 to 31" in command(f"show {path} --step 4")[1]
    skipping = t.replace(case, sampler=NO_STEPS | {"skip_steps": [4]}, trainer={"max_steps": 5})
    for start, first in ((None, 1), (path, 3)):
        assert list(fit(t, skipping, checkpoint=start).seen.values()) == [
            unbroken.seen[step] for step in range(first, 7) if step != 4
        ]
    with pytest.raises(ms.SamplerConfigError, match="skip_steps counts the sampler's global batches"):
        fit(t, t.Case(sampler={"skip_steps": [2]}, accumulate=1, loader=plain))


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Shuffling(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda rows, sampler: Shuffling(rows, batch_sampler=sampler), "may have dropped or reordered"),
        (lambda rows, sampler: [plain(rows, sampler), DataLoader(range(11))], "can't be resumed exactly"),
        (lambda rows, sampler: Wrapping(plain(rows, sampler)), "can't be resumed exactly"),
        (lambda rows, sampler: plain(rows, Wrapping(sampler)), "can't be resumed exactly"),
    ],
)
def test_what_cannot_be_made_exact_trains_and_is_refused_at_a_resume(t, tmp_path, loader, message):
    case = t.Case(loader=loader, trainer={"max_steps": 2})
    path = next(each.path for each in fit(t, case, tmp_path).checkpoints if each.step == 1)
    with pytest.raises(ms.StateMismatchError, match=message):
        fit(t, case, checkpoint=path, count=8)


def test_a_subclass_with_a_loop_of_its_own_that_keeps_no_count_trains_and_resumes(t, tmp_path):
    class Backwards(ms.BaseMegatronSampler):
        def __iter__(self):
            return ([21 - index, 20 - index] for index in range(self.consumed_samples, 16, 2))

    def loader(rows, sampler):
        return plain(rows, Backwards(22, sampler.consumed_samples, 2, 0, 1, global_batch_size=8))

    unbroken = fit(t, t.Case(loader=loader), tmp_path)
    assert list(unbroken.seen.values()) == [list(range(14, 22)), list(range(6, 14))] * 2
    path = next(each.path for each in unbroken.checkpoints if each.step == 1)
    assert fit(t, t.Case(loader=loader, trainer={"max_epochs": 1}), checkpoint=path).seen == {2: unbroken.seen[2]}


def test_an_epoch_that_the_model_cuts_short_goes_on_and_resumes(t, tmp_path, monkeypatch):
    monkeypatch.setattr(t.Model, "on_train_batch_start", lambda self, batch, number: -1 if number == 5 else None)
    case = t.Case(size=40, loader=plain, trainer={"max_epochs": 3})
    unbroken = fit(t, case, tmp_path)
    assert unbroken.steps == 3
    resumed = fit(t, case, checkpoint=next(each.path for each in unbroken.checkpoints if each.hook == "epoch_end"))
    assert resumed.seen[3] == unbroken.seen[3]


@pytest.mark.parametrize("explicit", [False, True])
def test_what_a_tuner_or_a_look_at_the_first_step_has_read_is_still_trained_on(t, tmp_path, explicit):
    case = t.Case(size=64, trainer={"max_steps": 3, "default_root_dir": tmp_path})
    for read in ("look", "tuner"):
        model, loader = case.make_model(), case.make_loader()
        trainer = case.make_trainer([t.SamplerCheckpoint()] * explicit)
        if read == "look":
            next(loader.global_batches())
        else:
            model.lr = 0.1
            t.pl.tuner.Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
            model.seen = {}
        trainer.fit(model, loader)
        assert t.result_of(model, trainer).seen == t.fit(case).seen


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("growth", [0, 8])
def test_a_loader_for_each_epoch_resumes_on_that_epochs_data(t, tmp_path, monkeypatch, every, growth):
    def train_dataloader(model):
        stage = model.current_epoch // every
        rows = [t.Rows(0)[index + 100 * stage] for index in range(16 + growth * stage)]
        return plain(rows, model.case.sampler_over(rows))

    monkeypatch.setattr(t.Model, "train_dataloader", train_dataloader)
    case = t.Case(trainer={"max_epochs": 3, "reload_dataloaders_every_n_epochs": every})
    unbroken = fit(t, case, tmp_path)
    assert len({*unbroken.stream()}) == {1: 48 + 3 * growth, 2: 32 + growth}[every]
    for checkpoint in (each for each in unbroken.checkpoints if each.hook != "batch_end"):
        t.check_same(unbroken, fit(t, case, checkpoint=checkpoint.path), checkpoint.step, checkpoint.path)


def test_a_model_may_log_its_own_count_and_work_it_out_from_its_steps(t, tmp_path, monkeypatch):
    def log(model, *_):
        model.log("consumed_samples", model.global_step * 8.0, prog_bar=True)

    monkeypatch.setattr(t.Model, "on_train_batch_end", log)
    case = case_named(t, "no_global_batch")
    unbroken = fit(t, case, tmp_path)
    checkpoint = next(each for each in unbroken.checkpoints if each.step == 4)  # After a step of 6.
    t.check_same(unbroken, fit(t, case, checkpoint=checkpoint.path, count=32), 4)


def test_a_second_fit_may_have_other_data(t):
    trainer, model = t.Case(trainer={"max_epochs": 1}).make_trainer([]), t.Case().make_model()
    trainer.fit(model, t.Case(size=24).make_loader())
    trainer.fit_loop.max_epochs, model.seen = 2, {}
    trainer.fit(model, t.Case(size=48).make_loader())
    assert sorted(chain.from_iterable(model.seen.values())) == list(range(48))


def test_a_second_trainer_goes_on_where_the_first_stopped(t):
    case, seen = t.Case(size=64, trainer={"max_steps": 2}, loader=with_workers), []
    loader = case.make_loader()
    for _ in range(2):
        case.make_trainer([]).fit(model := case.make_model(), loader)
        seen += chain.from_iterable(model.seen.values())
    assert seen == ms.ShuffledOrder(64).take(range(32)).tolist()


def test_a_trainer_can_be_pickled_for_spawned_processes(t):
    trainer = pickle.loads(pickle.dumps(t.Case().make_trainer([])))
    trainer.fit(model := t.Case(loader=plain).make_model())
    assert len(model.seen) == 5


OTHERS = """
import pathlib, sys, torch
import {package} as pl
from {package}.demos.boring_classes import BoringModel

QUIET = dict(enable_progress_bar=False, enable_model_summary=False)

def fit(loader, checkpoint=None):
    seen = []
    model = BoringModel()
    model.on_train_batch_start = lambda batch, _: seen.append(int(batch[0, 0]))
    saver = pl.callbacks.ModelCheckpoint(".", "{{step}}", every_n_train_steps=1, save_top_k=-1)
    trainer = pl.Trainer(max_epochs=1, logger=False, limit_val_batches=0, callbacks=[saver], **QUIET)
    trainer.fit(model, loader, ckpt_path=checkpoint)
    return trainer, seen

rows = torch.arange(6.0)[:, None].expand(6, 32)
trainer, _ = fit(torch.utils.data.DataLoader(rows))
print(sorted(name for name in sys.modules if name.startswith("megasamplers")))
saved = torch.load("step=2.ckpt")
for path in pathlib.Path().glob("*.ckpt"):
    path.unlink()
print("consumed_samples" in saved, len(saved["callbacks"]), "process_dataloader" in vars(trainer.strategy))

from megasamplers import MegatronPretrainingSampler
for checkpoint in (None, "step=2.ckpt"):
    sampler = MegatronPretrainingSampler(6, 0, 1, 0, 1)
    print(fit(torch.utils.data.DataLoader(rows, batch_sampler=sampler), checkpoint)[1])
"""


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_each_package_finds_the_hook_which_leaves_other_trainers_alone(tmp_path, package):
    alone = "import sys; sys.modules['lightning'] = None" if package == "pytorch_lightning" else ""
    code = alone + OTHERS.format(package=package)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    lines = [
        str(["megasamplers", "megasamplers._lightning_hook", "megasamplers._lightning_parts"]),
        "False 1 False",
        "[0, 1, 2, 3, 4, 5]",
        "[2, 3, 4, 5]",
    ]
    assert done.stdout.splitlines()[-4:] == lines, done.stderr[-3000:]
