"""SamplerCheckpoint's counts and logging, and checkpoints from elsewhere."""

import pytest
import torch

from megasamplers import StateMismatchError, build_dataloader

IN_ORDER = {"name": "sequential"}


@pytest.fixture(scope="module")
def t():
    from tests.support import training

    return training


def checkpoints(t, folder, case, **options):
    """Runs with Lightning's own ModelCheckpoint at every step."""
    saver = t.pl.callbacks.ModelCheckpoint(folder, "{step}-{consumed_samples}", save_top_k=-1, **options)
    return t.fit(case, callbacks=[saver], enable_checkpointing=True)


def edited(path, target, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, target)
    return target


def as_from_before(checkpoint):
    del checkpoint["callbacks"]["SamplerCheckpoint"], checkpoint["consumed_samples"]
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]


@pytest.fixture(scope="module")
def run(t, tmp_path_factory):
    """The case, its unbroken result, and its checkpoint after step 3."""
    folder, case = tmp_path_factory.mktemp("run"), t.Case(trainer={"max_epochs": 3})
    return case, checkpoints(t, folder, case, every_n_train_steps=1), folder / "step=3-consumed_samples=24.0.ckpt"


def test_the_checkpoint_of_step_3_holds_and_is_named_after_24_samples(run):
    checkpoint = torch.load(run[2], weights_only=True)
    assert checkpoint["consumed_samples"] == 24
    assert checkpoint["callbacks"]["SamplerCheckpoint"]["sampler"]["consumed_samples"] == 24


def test_a_run_that_drops_its_limit_goes_on_to_the_end_of_that_pass(t, tmp_path):
    first = t.fit(t.Case(size=64, trainer={"max_epochs": 1, "limit_train_batches": 8}), tmp_path)
    assert t.fit(t.Case(size=64), checkpoint=first.checkpoints[-1].path).steps == 8


@pytest.mark.parametrize("limit", [1.0, 1000])
def test_what_an_epoch_left_over_does_not_become_an_epoch_at_a_smaller_size(t, tmp_path, limit):
    first = t.fit(t.Case(trainer={"max_epochs": 1}), tmp_path / "first")  # 16 of 22 samples.
    smaller = t.Case({"max_epochs": 3, "limit_train_batches": limit}, {"global_batch_size": 4}, accumulate=2)
    for number, checkpoint in enumerate(each for each in first.checkpoints if each.step == 2):
        resumed = t.fit(smaller, tmp_path / str(number), checkpoint.path)
        assert list(resumed.epochs.values()) == [1] * 7 + [2] * 5  # Up to 44 samples, and to 64.
    t.check_resumes(smaller, resumed, resumed.checkpoints[::4])


def test_a_count_above_2_to_the_24_is_logged_exactly(t, tmp_path):
    class Endless(t.Rows):
        def __len__(self):
            return 2**25

    loader = build_dataloader(Endless(0), IN_ORDER, micro_batch_size=1, consumed_samples=2**24)
    trainer = t.Case(trainer={"max_steps": 1}, accumulate=1).make_trainer([t.SamplerCheckpoint()])
    trainer.fit(t.Model(t.Case()), loader)
    assert trainer.callback_metrics["consumed_samples"].item() == 2**24 + 1


def test_after_5_steps_and_after_2_more_micro_batches_both_go_on_at_40(t, tmp_path):
    case = t.Case(size=64, sampler=IN_ORDER, trainer={"max_steps": 6})
    saved = [each for each in t.fit(case, tmp_path).checkpoints if each.step == 5]
    for checkpoint in (saved[0], saved[2]):
        assert t.fit(case, checkpoint=checkpoint.path).seen == {6: list(range(40, 48))}


@pytest.mark.parametrize("by_schedule", [True, False])
def test_3_steps_of_4_and_2_of_8_make_28_samples_and_the_next_step_is_6(t, tmp_path, by_schedule):
    def last(size, steps, start=None):
        case = t.Case({"max_steps": steps}, IN_ORDER | {"global_batch_size": size}, 64, 2 if size == 4 else 4)
        return t.fit(case, tmp_path / str(steps), start)

    third = None if by_schedule else last(4, 3).checkpoints[-1].path
    size = "0:4 12:8" if by_schedule else 8
    fifth = last(size, 5, third).checkpoints[-1].path
    assert torch.load(fifth, weights_only=True)["consumed_samples"] == 28
    assert last(size, 6, fifth).seen == {6: list(range(28, 36))}


def test_a_run_resumed_at_step_800_reaches_step_1000_with_the_same_learning_rates(t, tmp_path):
    case = t.Case({"max_steps": 1000}, IN_ORDER | {"micro_batch_size": 1}, 8040, 8)
    unbroken = checkpoints(t, tmp_path, case, every_n_train_steps=800)
    resumed = t.fit(case, checkpoint=tmp_path / "step=800-consumed_samples=6400.0.ckpt")
    t.check_same(unbroken, resumed, 800)
    assert list(resumed.rates) == list(range(801, 1001))


@pytest.mark.parametrize("steps", [5, 6])
def test_a_run_that_max_steps_ended_goes_on_in_the_same_epoch(t, run, tmp_path, steps):
    case, unbroken, _ = run
    model, trainer = case.make_model(), case.make_trainer([t.SamplerCheckpoint()], max_steps=steps)
    trainer.fit(model)
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    t.check_same(unbroken, t.fit(case, checkpoint=tmp_path / "end.ckpt"), steps)


def test_a_second_call_of_fit_goes_on_with_a_new_loader(t, run):
    model, trainer = run[0].make_model(), run[0].make_trainer([t.SamplerCheckpoint()], max_steps=4)
    trainer.fit(model)
    trainer.fit_loop.epoch_loop.max_steps = 8
    trainer.fit(model)
    assert t.result_of(model, trainer).seen == run[1].seen


def test_a_checkpoint_saved_for_an_exception_in_a_steps_last_batch_repeats_that_step(t, run, tmp_path):
    class Fail(t.pl.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step == 3:
                raise OSError("lost a disk")

    case, unbroken, _ = run
    with pytest.raises(OSError, match="lost a disk"):
        t.fit(case, callbacks=[Fail(), t.pl.callbacks.OnExceptionCheckpoint(tmp_path, "x")], enable_checkpointing=True)
    t.check_same(unbroken, t.fit(case, checkpoint=tmp_path / "x.ckpt"), 3)


def test_a_run_told_to_stop_in_mid_accumulation_resumes_from_its_validation(t, tmp_path):
    class Stop(t.pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = (trainer.global_step, batch_idx) == (3, 5)

    case = t.Case(validates=True, sampler={"num_workers": 1, "persistent_workers": True})
    unbroken, stopped = t.fit(case), t.fit(case, tmp_path, callbacks=[Stop()])
    assert [each.hook for each in stopped.checkpoints[-2:]] == ["validation_end", "epoch_end"]
    for checkpoint in stopped.checkpoints[-2:]:
        t.check_same(unbroken, t.fit(case, checkpoint=checkpoint.path), 3)


def test_a_resumed_run_logs_the_count_under_the_same_step_numbers(t, run, tmp_path):
    def logged(checkpoint):
        rows, logger = [], t.pl.loggers.CSVLogger(tmp_path)
        logger.log_metrics = lambda metrics, step: rows.append((step, metrics["consumed_samples"]))
        t.fit(run[0], checkpoint=checkpoint, logger=logger, log_every_n_steps=1)
        return rows

    assert logged(run[2]) == logged(None)[3:] == [(step, 8 * step + 8) for step in range(3, 8)]


def test_a_callback_given_to_a_second_trainer_starts_again(t, run):
    callback = t.SamplerCheckpoint()
    for _ in range(2):
        model, trainer = run[0].make_model(), run[0].make_trainer([callback], enable_progress_bar=True)
        trainer.fit(model)
        t.check_same(run[1], t.result_of(model, trainer), 0)


def test_fast_dev_run_takes_one_whole_step(t):
    assert len(t.fit(t.Case(), fast_dev_run=True).stream()) == 8


def test_the_trainer_of_pytorch_lightning_resumes_too(t, run):
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        loss, training_step, configure_optimizers = t.Model.loss, t.Model.training_step, t.Model.configure_optimizers

    model = Model()
    model.case, model.weight = run[0], torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
    model.seen, model.rates, model.epochs, model.validations = {}, {}, {}, []
    options = {"max_epochs": 3, "accumulate_grad_batches": 4, "accelerator": "cpu", **t.QUIET}
    trainer = pytorch_lightning.Trainer(callbacks=[t.SamplerCheckpoint()], **options)
    trainer.fit(model, run[0].make_loader(), ckpt_path=run[2])
    t.check_same(run[1], t.result_of(model, trainer), 3)


# Checkpoints from elsewhere


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("gpt--step=3-consumed_samples=24.0-last.ckpt", {}),
        ("consumed_samples=16.0.ckpt", {"consumed_samples": 24}),
        ("last.ckpt", {"TheDataModule": {"consumed_samples": 24}}),
    ],
)
def test_a_checkpoint_with_only_a_count_resumes(t, run, tmp_path, name, stored):
    path = edited(run[2], tmp_path / name, lambda old: (as_from_before(old), old.update(stored)))
    t.check_same(run[1], t.fit(run[0], checkpoint=path), 3)


def test_a_checkpoint_saved_without_the_callback_resumes_from_the_loaders_state(t, run, tmp_path):
    path = edited(run[2], tmp_path / "x.ckpt", lambda old: (old["callbacks"].clear(), old.pop("consumed_samples")))
    t.check_same(run[1], t.fit(run[0], checkpoint=path), 3)


def test_a_count_that_float32_rounded_is_restored_from_the_step(t, run, tmp_path):
    class Many(t.Rows):
        def __len__(self):
            return 2**30

    steps = 2**24 + 1
    path = edited(run[2], tmp_path / "consumed_samples=50331652.0.ckpt", as_from_before)
    checkpoint = torch.load(path, weights_only=True) | {"global_step": steps}
    checkpoint["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"][
        "total"
    ] = {
        "ready": steps,
        "completed": steps,
    }
    torch.save(checkpoint, path)
    for given in (0, 50331652):
        loader = build_dataloader(Many(0), IN_ORDER, micro_batch_size=3, consumed_samples=given)
        trainer = t.Case(trainer={"max_steps": steps + 1}, accumulate=1).make_trainer([])
        trainer.fit(model := t.Model(t.Case()), loader, ckpt_path=path)
        assert model.seen == {steps + 1: [3 * steps, 3 * steps + 1, 3 * steps + 2]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (as_from_before, "at step 3, but its checkpoint has no sampler state"),
        (lambda old: old["loops"]["fit_loop"].pop("epoch_loop.batch_progress"), "unknown shape"),
        (lambda old: old["loops"]["fit_loop"]["epoch_progress"]["total"].update(skipped=0), "unknown shape"),
        (lambda old: old["callbacks"]["SamplerCheckpoint"].update(epoch=-1), "damaged"),
    ],
)
def test_a_checkpoint_that_does_not_say_where_to_go_on_is_refused(t, run, tmp_path, change, message):
    with pytest.raises(StateMismatchError, match=message):
        t.fit(run[0], checkpoint=edited(run[2], tmp_path / "last.ckpt", change))


def test_another_seed_is_refused_unless_strict_is_off(t, run):
    case = t.Case({"max_steps": 4}, {"seed": 1})
    with pytest.raises(StateMismatchError, match="seed"):
        t.fit(case, checkpoint=run[2])
    model = case.make_model()
    case.make_trainer([t.SamplerCheckpoint(strict=False)]).fit(model, ckpt_path=run[2])
    assert sorted(model.seen[4]) == t.fit(case).seen[4]
