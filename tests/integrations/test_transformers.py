"""SamplerTrainerMixin under the real Trainer. test_nemo_versions.py runs this file on the oldest release too."""

import itertools
import json
import multiprocessing
import shutil
import signal

import numpy as np
import pytest
import torch

import megasamplers as ms
from tests.support.peers import ROOT

RAMP = {"global_batch_size": 12, "rampup_batch_size": [4, 4, 16]}


@pytest.fixture(scope="module")
def f():
    from tests.support import fine_tuning

    return fine_tuning


def steps_of(f, count, size=22, **config):
    """The documents of each step, from the sampler alone."""
    config = {"name": "shuffled", "seed": 42, "micro_batch_size": 2, "global_batch_size": 8} | config
    steps = itertools.islice(ms.build_dataloader(range(size), config).global_batches(), count)
    return [sorted(f.DOCUMENTS[index] for batch in step for index in batch) for step in steps]


def rows_of(result):
    return [step.rows for step in result.steps.values()]


@pytest.mark.quick
def test_a_run_killed_in_each_epoch_resumes_on_one_process_and_on_two(f, tmp_path):
    unbroken = f.on_ranks(1, lambda: f.fit(tmp_path / "unbroken"))
    assert rows_of(unbroken) == steps_of(f, 8)  # 66 samples hold 8 steps.
    assert unbroken.epoch_ends == [2, 5, 8] and [unbroken.steps[end].epoch for end in (2, 5, 8)] == [1, 2, 3]
    assert [step.rate for step in unbroken.steps.values()] == pytest.approx([0.01 * (8 - n) / 8 for n in range(8)])
    assert {step.max_steps for step in unbroken.steps.values()} == {8}  # The progress bar's total.
    assert (unbroken.weights - torch.cat([each.flatten() for each in f.model().parameters()])).abs().max() > 0.01

    for kill_in in (2, 4, 8):
        job = multiprocessing.get_context("fork").Process(
            target=f.fit, args=(tmp_path / "killed", kill_in > 2 or None, kill_in)
        )
        job.start()
        job.join()
        assert job.exitcode == -signal.SIGKILL and not (tmp_path / f"killed/checkpoint-{kill_in}").exists()
    saved = (1, 2, 3, 7)  # In each epoch, and at the end of the first.
    for size in (1, 2):
        resumed = f.on_ranks(size, lambda: [f.fit(tmp_path, tmp_path / f"killed/checkpoint-{n}") for n in saved])
        for step, result in zip(saved, resumed, strict=True):
            f.check_same(unbroken, result, step)
    f.check_same(unbroken, f.on_ranks(1, lambda: f.fit(tmp_path, tmp_path / "unbroken/checkpoint-8")), 8)


def test_a_step_is_that_of_a_plain_trainer_on_the_same_samples(f, tmp_path):
    class InOrder(f.Trainer):
        def _get_train_sampler(self, *_):
            return range(24)

    options = {"size": 24, "args": {"save_strategy": "no"}}
    plain = f.on_ranks(1, lambda: f.fit(tmp_path, cls=InOrder, **options))
    ours = f.on_ranks(1, lambda: f.fit(tmp_path, sampler="sequential", **options))
    assert rows_of(ours) == rows_of(plain) and ours.epoch_ends == plain.epoch_ends
    assert torch.equal(ours.weights, plain.weights)


def test_three_epochs_of_1208_samples_are_113_steps_of_32(f, tmp_path):
    class Linear(torch.nn.Linear):
        def forward(self, input_ids):
            return {"loss": super().forward(input_ids.float()).square().mean()}

    def main(checkpoint=None):
        args = f.arguments(tmp_path, per_device_train_batch_size=16, gradient_accumulation_steps=2, save_steps=50)
        rows = [{"input_ids": [index + 1], "unused": "text"} for index in range(1208)]
        return f.result_of(f.Resumable(Linear(1, 1), args, train_dataset=rows), checkpoint)

    unbroken = f.on_ranks(1, main)
    assert (len(unbroken.steps), unbroken.epoch_ends) == (113, [37, 75, 113])
    f.check_same(unbroken, f.on_ranks(1, lambda: main(tmp_path / "checkpoint-50")), 50)


@pytest.mark.parametrize(
    ("sampler", "args", "steps"),
    [
        ({"name": "shuffled", **RAMP}, {"gradient_accumulation_steps": 5}, 7),
        ({"name": "random_batch", "seed": 3}, {"max_steps": 5, "dataloader_num_workers": 1}, 5),
        ({"skip_steps": [2]}, {"num_train_epochs": 2.5, "data_seed": 5}, 5),
    ],
    ids=["ramp-up", "whole steps", "part of an epoch"],
)
def test_the_samplers_own_settings_win_and_resume_on_fewer_processes(f, tmp_path, sampler, args, steps):
    unbroken = f.on_ranks(2, lambda: f.fit(tmp_path, sampler=sampler, args=args))
    originals = {"original_data_parallel_size": 2, "seed": args.get("data_seed", 42)}
    assert rows_of(unbroken) == steps_of(f, steps, **originals | sampler)
    resumed = f.on_ranks(1, lambda: f.fit(tmp_path, tmp_path / "checkpoint-1", sampler=sampler, args=args))
    f.check_same(unbroken, resumed, 1)
    assert b"megasamplers" not in (tmp_path / "checkpoint-3/training_args.bin").read_bytes()


def test_a_token_budget_accumulates_and_resumes_on_two_processes(f, tmp_path):
    def main(checkpoint=None):
        text = f.text(30).add_column("length", [len(document) for document in f.DOCUMENTS[:30]])
        sampler = {"name": "token_budget", "max_tokens": 40, "lengths": "length"}
        return f.fit(tmp_path, checkpoint, train_dataset=text, sampler=sampler, args={"max_steps": 4})

    unbroken = f.on_ranks(1, main)
    config = {"name": "token_budget", "max_tokens": 40, "seed": 42, "lengths": list(map(len, f.DOCUMENTS[:30]))}
    steps = ms.build_dataloader(range(30), config, batches_per_step=4).global_batches(steps=4)
    assert rows_of(unbroken) == [sorted(f.DOCUMENTS[index] for batch in step for index in batch) for step in steps]
    f.check_same(unbroken, f.on_ranks(2, lambda: main(tmp_path / "checkpoint-2")), 2)


def test_another_global_batch_repeats_and_skips_nothing(f, tmp_path):
    f.on_ranks(1, lambda: f.fit(tmp_path, args={"max_steps": 3}))
    resumed = f.on_ranks(1, lambda: f.fit(tmp_path, True, args={"gradient_accumulation_steps": 3}))
    stream = [f.DOCUMENTS[index] for index in ms.ShuffledOrder(22, 42).take(range(24, 66))]
    assert rows_of(resumed) == [sorted(stream[start : start + 6]) for start in range(0, 42, 6)]
    assert (list(resumed.steps), resumed.steps[10].epoch) == (list(range(4, 11)), 3)


def test_dropout_resumes_on_other_processes_if_micro_batches_are_seeded(f, tmp_path):
    for seed in (7, None):
        options = {"dropout": 0.1, "micro_batch_seed": seed, "args": {"max_steps": 3}}
        unbroken = f.on_ranks(1, lambda: f.fit(tmp_path, **options))  # noqa: B023
        same, other = (f.on_ranks(n, lambda: f.fit(tmp_path, tmp_path / "checkpoint-1", **options)) for n in (1, 2))  # noqa: B023
        f.check_same(unbroken, same, 1)
        assert torch.allclose(other.weights, unbroken.weights, rtol=0, atol=1e-6) == (seed is not None)


def test_evaluation_and_saving_by_epoch_come_at_each_epochs_end(f, tmp_path):
    def main():
        args = {"eval_strategy": "epoch", "save_strategy": "epoch"}
        trainer = f.trainer_for(tmp_path, args=args, eval_dataset={"held_out": f.text(3)})
        trainer.train()
        assert (trainer.args.gradient_accumulation_steps, trainer.args.ignore_data_skip) == (4, False)
        return [entry["step"] for entry in trainer.state.log_history if "eval_held_out_loss" in entry]

    assert f.on_ranks(1, main) == [2, 5, 8]
    files = sorted(tmp_path.glob("checkpoint-*/sampler_state.json"))
    assert [json.loads(file.read_text())["consumed_samples"] for file in files] == [16, 40, 64]


@pytest.mark.parametrize("task", ["tokens", "regression"])
def test_evaluation_gives_what_one_plain_process_gives(f, tmp_path, task):
    from transformers import GPT2ForSequenceClassification

    def with_scores(rows):
        return f.pad(rows) | {"labels": torch.tensor([len(row["input_ids"]) / 10 for row in rows]).double()}

    def main(cls):
        model = f.model() if task == "tokens" else f.model(GPT2ForSequenceClassification, num_labels=1)
        trainer = cls(model, f.arguments(tmp_path), f.pad if task == "tokens" else with_scores)
        return trainer.evaluate(f.text(5))["eval_loss"], trainer.predict(f.text(5))

    loss, plain = f.on_ranks(1, lambda: main(f.Trainer))
    for size in (1, 2):
        our_loss, ours = f.on_ranks(size, lambda: main(f.Resumable))
        assert our_loss == pytest.approx(loss, abs=1e-6) and len(ours.predictions) == 5
        np.testing.assert_array_equal(ours.label_ids, plain.label_ids)
        np.testing.assert_allclose(ours.predictions, plain.predictions, atol=1e-9)


def test_metrics_by_batch_see_each_row_once_and_the_last_batch(f, tmp_path):
    def main():
        calls = []

        def metrics(prediction, compute_result):
            calls.append((len(prediction.predictions), compute_result))
            return {}

        f.trainer_for(tmp_path, args={"batch_eval_metrics": True}, compute_metrics=metrics).evaluate(f.text(5))
        return calls

    assert f.on_ranks(2, main) == [(4, False), (1, True)]


def test_a_checkpoint_without_state_is_refused_and_the_remedy_works(f, tmp_path):
    def main():
        f.fit(tmp_path, cls=f.Trainer, args={"max_steps": 2})
        with pytest.raises(ms.StateMismatchError, match="add consumed_samples=16 to sampler="):
            f.fit(tmp_path, True)
        assert rows_of(f.fit(tmp_path, True, sampler={"consumed_samples": 16})) == steps_of(f, 8)[2:]

        with pytest.raises(ms.StateMismatchError, match="seed"):
            f.fit(tmp_path, tmp_path / "checkpoint-6", args={"seed": 1})
        reseeded = f.fit(tmp_path, tmp_path / "checkpoint-6", args={"seed": 1}, strict_resume=False)
        assert rows_of(reseeded) == steps_of(f, 8, seed=1)[6:]
        (tmp_path / "checkpoint-8/sampler_state.json").write_text("{")
        with pytest.raises(ms.StateMismatchError, match="damaged"):
            f.fit(tmp_path, True)

    f.on_ranks(1, main)


def test_a_checkpoint_from_inside_a_step_goes_back_to_its_start(f, tmp_path):
    def main():
        trainer = f.trainer_for(tmp_path, args={"save_strategy": "no", "max_steps": 3})

        class OnSignal(f.TrainerCallback):  # As the Trainer's just-in-time checkpoints do.
            def on_pre_optimizer_step(self, *_, **__):
                trainer._save_checkpoint(trainer.model, None)

        trainer.add_callback(OnSignal)
        unbroken = f.result_of(trainer)
        f.check_same(unbroken, f.fit(tmp_path, tmp_path / "checkpoint-1", args={"max_steps": 3}), 1)

    f.on_ranks(1, main)


def test_a_callback_that_ends_epochs_early_costs_no_step(f, tmp_path):
    class EndsEpochs(f.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop |= state.global_step in (1, 3)

    def main():
        unbroken = f.fit(tmp_path, callbacks=[EndsEpochs])
        assert rows_of(unbroken) == steps_of(f, 8) and unbroken.epoch_ends == [1, 2, 3, 5, 8]
        f.check_same(unbroken, f.fit(tmp_path, tmp_path / "checkpoint-4", callbacks=[EndsEpochs]), 4)

    f.on_ranks(1, main)


def test_what_a_subclass_asks_of_the_trainers_loaders_is_not_ignored(f, tmp_path):
    class Own(f.Resumable):
        sampler_fn = None

        def get_train_dataloader(self):
            return self._get_dataloader(f.text(12), "Training", 1, self.sampler_fn, True)

        def _get_eval_sampler(self, dataset):
            return [0, 1]

    def main():
        trainer = f.trainer_for(tmp_path, cls=Own, args={"max_steps": 2})
        assert rows_of(f.result_of(trainer)) == steps_of(f, 2, size=12, global_batch_size=4)
        assert trainer.evaluate(f.text(5))["eval_loss"] == trainer.evaluate(f.text(2))["eval_loss"]
        assert "eval_loss" not in f.trainer_for(tmp_path).evaluate([])
        trainer.sampler_fn = lambda dataset: range(len(dataset))
        with pytest.raises(ms.SamplerConfigError, match="orders its data by itself"):
            trainer.train()

    f.on_ranks(1, main)


def test_a_resume_with_other_sources_asks_for_max_steps(f, tmp_path):
    def main():
        rows = [{"input_ids": document} for document in f.DOCUMENTS[:20]]
        f.fit(tmp_path, train_dataset=ms.Corpus({"a": rows[:8]}))
        with pytest.raises(ms.SamplerConfigError, match="Set max_steps in TrainingArguments"):
            f.fit(tmp_path, True, train_dataset=ms.Corpus({"a": rows[:8], "b": rows[8:]}))

    f.on_ranks(1, main)


def own_loader(f, cls):
    class Own(cls):
        def get_train_dataloader(self):
            config = {"name": "shuffled", "seed": 42, "micro_batch_size": 2, "global_batch_size": 8}
            return ms.build_dataloader([{"input_ids": row} for row in f.DOCUMENTS[:22]], config, collate_fn=f.pad)

    return Own


def test_a_plain_trainer_with_our_loader_is_refused_and_the_mixin_takes_that_loader(f, tmp_path):
    def main():
        class Prepares(own_loader(f, f.Trainer)):
            def get_train_dataloader(self):
                return self.accelerator.prepare(super().get_train_dataloader())

        for plain in (own_loader(f, f.Trainer), Prepares):
            with pytest.raises(ms.SamplerConfigError, match="SamplerTrainerMixin"):
                f.fit(tmp_path, cls=plain, args={"max_steps": 1})
        unbroken = f.fit(tmp_path, cls=own_loader(f, f.Resumable))
        assert rows_of(unbroken) == steps_of(f, 8)
        mixed_in = type("MixedIn", (f.SamplerTrainerMixin, own_loader(f, f.Trainer)), {})
        f.check_same(unbroken, f.fit(tmp_path, tmp_path / "checkpoint-4", cls=mixed_in, train_dataset=None), 4)

    f.on_ranks(1, main)


def test_a_plain_trainer_that_prepares_our_sampler_sees_every_sample_or_is_refused(f, tmp_path):
    def fit(checkpoint=None, **ranks):
        class Own(f.Trainer):
            def get_train_dataloader(self):
                sampler = ms.build_sampler({"name": "shuffled", "micro_batch_size": 2, **ranks}, 16)
                rows = [{"input_ids": row} for row in f.DOCUMENTS[:16]]
                return self.accelerator.prepare(
                    torch.utils.data.DataLoader(rows, batch_sampler=sampler, collate_fn=f.pad)
                )

        return rows_of(f.fit(tmp_path, checkpoint, cls=Own, args={"num_train_epochs": 2}))

    def main():
        with pytest.raises(ms.SamplerConfigError, match="(?s)a second time.*SamplerTrainerMixin"):
            fit()
        alone = {"data_parallel_rank": 0, "data_parallel_size": 1}
        steps = fit(**alone)
        assert sorted(steps[0] + steps[1]) == sorted(f.DOCUMENTS[:16])
        with pytest.raises(ms.SamplerConfigError, match="doesn't restore the position"):
            fit(tmp_path / "checkpoint-3", **alone)

    f.on_ranks(2, main)


@pytest.mark.parametrize("name", ["default", "sequential-strategy", "grouped-strategy"])
def test_a_released_checkpoint_goes_on_in_its_own_order(f, tmp_path, name):
    released = ROOT / f"tests/fixtures/released-0.2/trainer-{name}"
    run = json.loads((released / "run.json").read_text())

    def resume(step):
        trainer = f.trainer_for(tmp_path, args={"max_steps": 5}, sampler=run["sampler"])
        vars(trainer.args).update(run["args"])  # The oldest Trainer has no such argument.
        steps = rows_of(f.result_of(trainer, tmp_path / f"checkpoint-{step}"))
        return [sorted(map(f.DOCUMENTS.index, rows)) for rows in steps]

    def main():
        f.fit(tmp_path, args={"max_steps": 2})  # For the weights and the Trainer's own state.
        shutil.copy(released / "sampler_state.json", tmp_path / "checkpoint-2")
        assert (resume(2), resume(4)) == (run["steps_after"], run["steps_after"][2:])

    f.on_ranks(1, main)


def test_what_would_go_wrong_is_refused(f, tmp_path):
    class Peek(f.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            next(iter(train_dataloader))

    def main():
        for options, message in [
            ({"callbacks": [Peek]}, "Don't read from the training loader"),
            ({"train_dataset": f.text(4).to_iterable_dataset(), "args": {"max_steps": 1}}, "without streaming=True"),
            ({"cls": type("Own", (f.Resumable,), {"_get_train_sampler": lambda *_: [0]})}, "orders its data by itself"),
            ({"size": 2}, "leaves no whole step"),
            ({"sampler": {"name": "evaluation"}}, "with a training sampler"),
            ({"sampler": {"data_parallel_size": 2}}, "data_parallel_size=2, but this is process 0"),
        ]:
            with pytest.raises(ms.SamplerConfigError, match=message):
                f.fit(tmp_path, **options)
        with pytest.raises(ms.SamplerConfigError, match="Trainer hides"):
            type("Backwards", (f.Trainer, f.SamplerTrainerMixin), {})

    f.on_ranks(1, main)
