"""The launcher under the real pretrain() of megatron-core 0.19.2, judged by what the model is fed."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from tests.support.megatron_data import SOURCES, VOCABULARY, write_documents
from tests.support.megatron_jobs import CYCLIC, DATA, INTERLEAVED, RUN, command, joined, launch, repeats, until

pytestmark = pytest.mark.usefixtures("token_files")


@pytest.fixture(scope="module")
def halfway(server, tmp_path_factory):
    """The folder of RUN's checkpoint at iteration 6, made with these keys, and the job that made it."""

    @functools.cache
    def make(keys):
        saved = tmp_path_factory.mktemp("halfway")
        return saved, server.pretrain(f"{RUN} --save {saved} --exit-interval 6", keys=keys)

    return make


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        (RUN, 1),
        (CYCLIC, 2),
        # An epoch of 70 rows, which ends inside a step.
        (f"{CYCLIC} --data-path web code --split 20,40,40 --no-data-sharding", 1),
        (f"{RUN} --num-workers 1 --iterations-to-skip 3 --decrease-batch-size-if-needed --global-batch-size 9 "
         "--eval-global-batch-size 8", 1),
    ],
    ids=["single", "cyclic", "two epochs", "workers and Megatron's own skips"],
)  # fmt: skip
def test_with_no_keys_tokens_and_losses_are_stocks_even_with_dropout(server, stock, arguments, ranks):
    job = server.pretrain(arguments, ranks, keys="")
    assert job.notes == stock(arguments, ranks).notes
    assert 12 in job.seen("loss") and job.seen("loss", training=False)
    assert job.output.count("megasamplers: ") == 1 and "(edits are checked)" in job.output


@pytest.mark.parametrize(("form", "sizes"), [("torch", (1, 4)), ("torch_dist", (4, 1))])
@pytest.mark.quick
def test_a_cyclic_run_that_stock_began_goes_on_with_other_ranks_and_stock_loads_it_again(server, stock, form, sizes):
    run = f"{CYCLIC} --ckpt-format {form}"
    jobs = [server.pretrain(f"{run} {until(3)}", 2)]
    jobs += [server.pretrain(f"{run} {until(stop)}", ranks, keys="") for stop, ranks in zip((5, 9), sizes, strict=True)]
    assert "stock Megatron's checkpoint, made with data_parallel_size=2" in jobs[1].output
    assert "difference in the common state" not in jobs[1].output + jobs[2].output
    jobs.append(server.pretrain(f"{run} --load saved", 2))
    for training in (True, False):
        assert joined(*jobs, training=training) == stock(CYCLIC, 2).rows(training=training)

    assert command("check-resume saved --to data_parallel_size=2")[0] == 0
    code, output = command("check-resume saved/iter_0000003 --to data_parallel_size=4")
    assert (code, "original_data_parallel_size=2" in output) == (1, True)


@pytest.mark.parametrize(
    ("keys", "edit", "refusal"),
    [
        ("", "--data-path 1 web 3 code", "rows of web would come again"),
        ("", "--data-path 3.01 web 1 code", None),
        ("", "--train-iters 16", None),
        ("", "--train-iters 9", None),
        ("", "--train-iters 28", "shuffles web anew"),
        (None, "--data-path 1 web 3 code", "rows of web would come again"),
        (None, "--train-iters 16", None),
    ],
)
def test_an_edit_is_refused_if_stock_would_repeat_tokens_and_only_then(server, halfway, keys, edit, refusal):
    saved, first = halfway(keys)
    arguments = f"{RUN} {edit} --load {saved} --exit-interval 16"
    unchecked = server.pretrain(arguments)
    assert bool(repeats(first, unchecked)) == bool(refusal)
    if refusal:
        with pytest.raises(AssertionError, match=f"StateMismatchError: .*{refusal}"):
            server.pretrain(arguments, keys="")
    else:
        assert server.pretrain(arguments, keys="").seen() == unchecked.seen()


def test_finetuning_starts_afresh_and_strict_false_goes_on_regardless(server, stock, halfway):
    load = f"{RUN} --load {halfway('')[0]}"
    assert server.pretrain(f"{load} --finetune", keys="").seen() == stock(RUN, 1).seen()
    job = server.pretrain(f"{load} --seed 7", keys="strict=false")
    assert min(job.seen()) == 7 and "edits are checked" not in job.output
    assert "any of the 48 samples trained on so far may repeat (The seed of web was 1234" in job.output


@pytest.mark.parametrize("parallelism", ["--tensor-model-parallel-size 2", INTERLEAVED], ids=["tensor", "interleaved"])
def test_model_parallel_runs_save_and_go_on_though_some_ranks_have_no_dataset(server, stock, parallelism):
    jobs = [server.pretrain(f"{CYCLIC} {parallelism} {until(stop)}", 2, keys="") for stop in (5, 12)]
    assert jobs[1].output.count("goes on from the checkpoint's state") == 1
    for key in ("tokens", "labels"):  # The first stage has the one, and the last stage the other.
        assert joined(*jobs, key=key) == stock(CYCLIC, 1).rows(key)


def test_a_step_schedule_is_followed_through_a_takeover_and_a_skip_counts_its_iterations(server, stock):
    run = f"{DATA} --step-batch-size-schedule '0:4 100:8' --train-samples 92 --eval-global-batch-size 4"
    whole = stock(run, 1).rows()
    jobs = [server.pretrain(f"{run} {until(2)}"), server.pretrain(f"{run} {until(6)}", 2, keys="")]
    assert joined(*jobs) == {iteration: whole[iteration] for iteration in range(1, 7)}
    assert (len(whole[3]), len(whole[4])) == (4, 8)
    assert server.pretrain(f"{run} --load saved", keys="skip_steps=7").rows()[7] == whole[8]


def test_iterations_keep_their_numbers_if_stock_changed_the_batch_size_on_the_way(server, stock):
    server.pretrain(f"{RUN} --global-batch-size 4 {until(2)}")
    server.pretrain(f"{RUN} {until(3)}")  # So iteration 4 has what was the third of RUN.
    rows, whole = server.pretrain(f"{RUN} {until(5)}", keys="skip_steps=5").rows(), stock(RUN, 1).rows()
    assert rows == {4: whole[3], 5: whole[5]}
    assert "batch sizes" in command("show saved --step 2")[1]


@pytest.mark.parametrize("run", [RUN, CYCLIC], ids=["single", "cyclic"])
def test_a_skip_added_at_a_restart_leaves_validation_alone_and_ends_on_new_data(server, stock, run):
    keys = ["", "skip_steps=[7-8]", "skip_steps=[7-8]"]
    jobs = [server.pretrain(f"{run} {until(stop)}", keys=one) for stop, one in zip((6, 11, 12), keys, strict=True)]
    rows, whole = joined(*jobs), stock(run, 1)
    assert [*rows.values()][:10] == [whole.rows()[n] for n in range(1, 13) if n not in (7, 8)]
    assert (len(rows), repeats(*jobs)) == (12, 0)
    assert joined(*jobs[:2], training=False) == {n: whole.rows(training=False)[n] for n in (4, 8)}


def test_phases_and_full_validation_of_several_sets_are_as_stock(server):
    run = (
        "--valid-data-path code math --multiple-validation-sets --full-validation --eval-interval 100 "
        "--global-batch-size 8 --train-samples 64 --phase-transition-iterations 3 --micro-batch-size 8"
    )
    results = []
    for keys in (None, ""):
        shutil.rmtree("saved", ignore_errors=True)
        stages = [("web", 100), ("code", 5), ("code", 100)]
        jobs = [server.pretrain(f"{run} --train-data-path {path} {until(stop)}", keys=keys) for path, stop in stages]
        results.append([job.notes for job in jobs])
    assert results[0] == results[1]
    assert [[*job.seen()] for job in jobs] == [[1, 2, 3], [4, 5], [6, 7, 8]] and jobs[-1].seen(training=False)


def test_a_checkpoint_for_a_rerun_is_at_megatrons_count_though_the_step_was_read(server, stock):
    arguments = f"{RUN} --rerun-mode validate_results --ckpt-format torch_dist {until(5)} --hidden-dropout 0"
    with pytest.raises(AssertionError, match="exit code 16"):  # Megatron wants to try the step on another GPU.
        server.pretrain(f"{arguments} --attention-dropout 0", keys="", DOUBTED_ITERATION="3")
    assert json.loads(command("plan saved --json")[1])["consumed_samples"] == 16
    resumed = server.pretrain(f"{arguments} --rerun-mode disabled", keys="").seen()
    assert resumed == {iteration: stock(RUN, 1).seen()[iteration] for iteration in (3, 4, 5)}


@pytest.mark.quick
def test_a_corpus_goes_on_with_other_weights_sources_length_and_ranks_and_repeats_no_token(server):
    edits = [
        (until(6), 2, ""),
        (f"--data-path 1 web 3 code --train-iters 28 {until(12)} {INTERLEAVED}", 2, ""),
        (f"--data-path 2 math 1 web --train-iters 24 {until(24)}", 1, ""),
    ]
    run = f"{RUN} --ckpt-format torch_dist --num-layers 4 --no-load-optim --eod-mask-loss"
    jobs = [server.pretrain(f"{run} {edit}", ranks, keys=f"name=corpus {keys}") for edit, ranks, keys in edits]
    assert ([*joined(*jobs)], repeats(*jobs)) == ([*range(1, 25)], 0)
    shares = [[sum(token in SOURCES[name] for token in job.tokens()) // 8 for name in SOURCES] for job in jobs]
    assert shares == [pytest.approx(rows, abs=2) for rows in ([36, 12, 0], [12, 36, 0], [32, 0, 64])]
    held_out = {token for rows in joined(*jobs, training=False).values() for row in rows for token in row}
    assert held_out and not held_out & {token for job in jobs for token in job.tokens()}
    assert jobs[1].output.count("megasamplers: ") == 1
    assert not [*Path().rglob("*.npy")]  # Megatron built no index.


def test_a_corpus_resumes_as_if_it_had_never_stopped_and_is_not_mixed_up_with_megatrons_order(server, halfway):
    (saved, first), whole = halfway("name=corpus"), server.pretrain(RUN, keys="name=corpus")
    second = server.pretrain(f"{RUN} --load {saved}", 2, keys="name=corpus")
    for training in (True, False):
        assert joined(first, second, training=training) == whole.rows(training=training)
    for made_with, keys, message in (
        (None, "name=shuffled", "began this run in its own"),
        ("name=corpus", "", "kind of"),
    ):
        with pytest.raises(AssertionError, match=f"StateMismatchError: .*{message}"):
            server.pretrain(f"{RUN} --load {halfway(made_with)[0]}", keys=keys)
    assert min(server.pretrain(f"{RUN} --load {halfway(None)[0]}", keys="name=corpus strict=false").rows()) == 7


@pytest.mark.parametrize("sets", ["code math", "3 code 1 math"])
def test_a_corpus_validates_in_full_on_each_set_of_its_own(server, sets):
    paths = f"--train-data-path web --valid-data-path {sets} --multiple-validation-sets --full-validation"
    sizes = "--global-batch-size 1 --micro-batch-size 1 --train-iters 1 --seq-length 100 --max-position-embeddings 100"
    rows = server.pretrain(f"{paths} {sizes}", keys="name=corpus").seen(training=False)[1]
    tokens = [token for (row,) in rows for token in row]
    assert len(tokens) == len({*tokens}) == 2200
    assert {*tokens[:1100]} < {*SOURCES["code"]} and {*tokens[1100:]} < {*SOURCES["math"]}


def test_a_corpus_job_that_forgets_its_name_where_a_phase_begins_is_refused(server):
    run = f"{DATA} --train-samples 96 --global-batch-size 8 --phase-transition-iterations 3 {until(100)}"
    server.pretrain(run, keys="name=corpus")
    with pytest.raises(AssertionError, match="StateMismatchError: .*saved with name=corpus"):
        server.pretrain(run, keys="")


def test_a_phase_added_after_a_change_of_batch_size_is_as_stock_and_one_added_in_the_past_is_refused(server):
    run = "--data-path web --split 80,10,10 --train-samples 96 --global-batch-size 8"
    server.pretrain(f"{run} --global-batch-size 4 {until(2)}", keys="")
    server.pretrain(f"{run} {until(3)}", keys="")
    phase = f"{run} --load saved --exit-interval 5 --phase-transition-iterations"
    added = f"{phase} 3 --data-path code"
    assert server.pretrain(added, keys="").seen() == server.pretrain(added).seen()
    with pytest.raises(AssertionError, match="StateMismatchError: The checkpoint is at sample 16"):
        server.pretrain(f"{phase} 2", keys="")


def as_converted(path):
    import torch

    checkpoint = torch.load(path, weights_only=False)
    vars(checkpoint["args"]).update(consumed_train_samples=0, train_iters=None, data_path=None, mock_data=True)
    torch.save(checkpoint, path)


def test_a_converters_checkpoint_has_had_no_data_so_any_order_goes_on_from_it(server, stock):
    server.pretrain(f"{RUN} {until(1)}")
    server.run(1, as_converted, "saved/iter_0000001/mp_rank_00/model_optim_rng.pt")
    run = f"{RUN} --load saved --exit-interval 2"
    assert server.pretrain(run, keys="").seen() == {2: stock(RUN, 1).seen()[2]}
    assert [*server.pretrain(run, keys="name=corpus").seen()] == [2]


def test_a_skip_hits_its_iteration_after_strict_false_with_another_batch_size(server, halfway):
    run = f"{RUN} --global-batch-size 4 --train-iters 24 --load {halfway(None)[0]} --exit-interval 9"
    plain, cut = (
        server.pretrain(run, keys=f"name=shuffled strict=false {keys}").rows() for keys in ("", "skip_steps=8")
    )
    assert (cut[7], cut[8]) == (plain[7], plain[9])


def _without_a_pad_token(arguments, keys):
    from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer

    del NullTokenizer.pad_id
    launch(arguments, keys)


@pytest.mark.parametrize("script", [_without_a_pad_token, launch], ids=["no pad token", "it ends documents too"])
def test_a_corpus_takes_minus_one_for_padding_where_megatron_does(server, script):
    eod = VOCABULARY - 1
    write_documents("padded", [5, 6, -1, -1, eod, 7, -1, 8] * 20, longest=10**6, signed=True)
    run = f"--train-data-path padded --eval-iters 0 --global-batch-size 2 --train-iters 1 --null-tokenizer-pad-id {eod}"
    ours, theirs = (server.run(1, script, run, keys) for keys in ("name=corpus", None))
    assert ours.notes == theirs.notes and ours.seen("counted") == {1: [10]}


@pytest.mark.parametrize(("option", "key"), [("--null-tokenizer-pad-id 7", ""), ("", "pad_token=7")])
def test_a_corpus_masks_the_tokenizers_padding_and_its_key_keeps_megatrons_held_out_files(server, option, key):
    write_documents("padded", [5, 7] * 400)
    paths = "--train-data-path web --valid-data-path padded --test-data-path padded"
    run = f"{paths} --global-batch-size 2 --train-iters 1 {option}"
    job = server.pretrain(run, keys=f"name=corpus data_path=padded {key}")
    for training in (True, False):
        labels = [label for row in job.seen("labels", training)[1][0] for label in row]
        assert ({*labels}, job.seen("counted", training)[1][0]) == ({0, 5}, labels.count(5))
