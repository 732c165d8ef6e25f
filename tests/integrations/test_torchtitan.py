"""`megasamplers torchtitan`, under torchtitan's real trainer."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.examples import commands, commands_in_help, example, under_torchrun
from tests.support.megatron_data import SOURCES
from tests.support.megatron_jobs import command, joined
from tests.support.processes import run_ranks
from tests.support.shards import write_shard
from tests.support.torchtitan_jobs import ARGUMENTS, EOS, TitanServer, launch, write_tokenizer

DATA = """
name: corpus
sources: {web: data/web, code: data/code}
weights: {web: 3, code: 1}
split: "80,20,0"
"""
SAVING = "--checkpoint.enable --checkpoint.interval 3"
VALIDATING = "--validator.enable --validator.freq 3 --validator.steps -1"
PIPELINE = "--parallelism.pipeline_parallel_schedule 1F1B --parallelism.pipeline_parallel_microbatch_size 2"
LENGTH = 5  # Of a document, without its EOS.


def documents(tokens):
    return [[*tokens[start : start + LENGTH], EOS] for start in range(0, len(tokens), LENGTH)]


@pytest.fixture(scope="module")
def titan():
    with TitanServer() as server:
        yield server


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Two shards a source. Apart from EOS no token occurs twice, and a document counts upwards."""
    monkeypatch.chdir(tmp_path)
    for name, tokens in SOURCES.items():
        for number, part in enumerate((tokens[:600], tokens[600:])):
            write_shard(f"data/{name}/{number}", documents(part))
    write_tokenizer("tokenizer")
    Path("data.yaml").write_text(DATA)


def losses(job, training=True, rank=0):
    mine = (note for note in job.notes if (note["rank"], note["training"]) == (rank, training))
    return {note["iteration"]: note["loss"] for note in mine if "loss" in note}


def fed(job, rank, training=True):
    return [
        note["tokens"]
        for note in job.notes
        if "tokens" in note and (note["rank"], note["training"]) == (rank, training)
    ]


def rows_with_labels(job, training=True):
    notes = (note for note in job.notes if "tokens" in note and note["training"] == training)
    return [row for note in notes for row in zip(note["tokens"], note["positions"], note["labels"], strict=True)]


def trained_on(*jobs):
    return [token for job in jobs for token in job.tokens() if token != EOS]


def assert_documents_are_apart(rows):
    for tokens, positions, labels in rows:
        # A document goes on with the next number, or with EOS after a multiple of LENGTH.
        due = [-100 if token in (EOS, 0) else token + 1 if token % LENGTH else EOS for token in tokens]
        assert labels == due
        for place in range(1, np.count_nonzero(tokens)):
            assert positions[place] == (positions[place - 1] + 1 if tokens[place] == due[place - 1] else 0)
        assert positions[0] == 0


def test_a_run_saved_on_two_ranks_resumes_on_one_with_the_same_losses_or_with_another_mix_or_length(titan):
    unbroken = titan.train("data.yaml num_workers=1", f"{SAVING} {VALIDATING}", ranks=2)
    assert [len(rows) for rows in unbroken.rows().values()] == [8] * 6
    assert_documents_are_apart(rows_with_labels(unbroken))
    shutil.rmtree("outputs/checkpoint/step-6")
    loading = f"{SAVING} --checkpoint.load_only"

    resumed = titan.train("data.yaml", f"{loading} {VALIDATING}")
    assert resumed.rows() == {step: unbroken.rows()[step] for step in (4, 5, 6)}
    assert losses(resumed) == pytest.approx({step: losses(unbroken)[step] for step in (4, 5, 6)}, rel=1e-6)
    assert losses(resumed, training=False) == pytest.approx({6: losses(unbroken, training=False)[6]}, rel=1e-6)

    write_shard("data/web/2", documents(SOURCES["math"][:100]))
    edited = titan.train("data.yaml weights={web:1,code:3}", f"{loading} --training.steps 16")
    before = [token for step in (1, 2, 3) for row in unbroken.rows()[step] for token in row if token != EOS]
    after = trained_on(edited)
    assert len({*before, *after}) == len(before) + len(after) and {*after} & {*SOURCES["math"]}
    assert sum(token in SOURCES["code"] for token in after) / len(after) == pytest.approx(0.75, abs=0.03)

    longer = titan.train("data.yaml longer_rows=join", f"{loading} --training.seq_len 16 --training.steps 8")
    after = trained_on(longer)
    assert len(longer.tokens()) == 5 * 8 * 16 and len({*before, *after}) == len(before) + len(after)

    assert "seed" in titan.refusal("data.yaml seed=1", loading)
    assert [*titan.train("data.yaml seed=1 strict=false", loading).rows()] == [4, 5, 6]
    code, output = command("show outputs/checkpoint/step-3 --step 2 --json")
    assert code == 0 and shown_rows(json.loads(output)) == unbroken.rows()[2]


def test_validation_gives_each_held_out_row_once_and_none_of_the_trainings(titan):
    job = titan.train(
        "data.yaml weights=null",
        f"{VALIDATING} --training.steps 3 --training.local_batch_size 12 --training.global_batch_size 24",
        ranks=2,
    )
    assert job.rows(training=False)[1] == job.rows(training=False)[3]
    rows = rows_with_labels(job, training=False)
    real = [row for row in rows if max(row[2]) > 0]
    assert len(real) < len(rows) and len(real) == 2 * (3 * 17 + 29)  # Two passes, over 144, 144, 144 and 240 tokens.
    assert_documents_are_apart(real)
    held_out = {token for shard in ((481, 601), (1401, 1601), (2081, 2201), (2681, 2801)) for token in range(*shard)}
    seen = [token for tokens, _, _ in real for token in tokens if token != EOS]
    assert len(seen) == 2 * len({*seen}) and {*seen} <= held_out and held_out.isdisjoint(trained_on(job))


@pytest.mark.parametrize(
    ("parallelism", "peers"),
    [("tensor_parallel_degree 2", [(0, 1), (2, 3)]), (f"pipeline_parallel_degree 2 {PIPELINE}", [(0, 2), (1, 3)])],
    ids=["tensor", "pipeline"],
)
def test_ranks_that_share_a_model_get_the_same_rows_and_resume_without_it(titan, parallelism, peers):
    """The 80 held-out rows end within a pass through the pipeline, which torchtitan would drop if it weren't padded."""
    run = f"{SAVING} {VALIDATING} --checkpoint.interval 1 --validator.freq 2 --training.steps 2"
    run += " --training.local_batch_size 12 --training.global_batch_size 24"
    job = titan.train("data.yaml", f"{run} --parallelism.{parallelism}", ranks=4)
    for one, peer in peers:
        assert fed(job, one) == fed(job, peer) and fed(job, one, False) == fed(job, peer, False) != []
    job.notes = [note for note in job.notes if note["rank"] in {peer for _, peer in peers}]
    assert len({*trained_on(job)}) == len(trained_on(job)) and len(job.tokens()) == 2 * 24 * 8

    shutil.rmtree("outputs/checkpoint/step-2")
    resumed = titan.train("data.yaml", run)
    assert resumed.rows() == {2: job.rows()[2]}
    for training in (True, False):
        assert losses(resumed, training) == pytest.approx({2: losses(job, training, rank=3)[2]}, rel=1e-5)


def test_packed_rows_are_padded_and_excluded_tokens_have_no_loss(titan):
    arguments = "--training.seq_len 16 --training.steps 2 --training.global_batch_size -1"
    rows = rows_with_labels(titan.train("data.yaml packing=best_fit", arguments, ranks=2))
    assert len(rows) == 2 * 4 and {tuple(positions) for _, positions, _ in rows} == {(*range(6), *range(6), *range(4))}
    assert_documents_are_apart(rows)

    Path("hidden.yaml").write_text(DATA + "exclude: {data/code/0: all, data/code/1: ['0:288']}")
    job = titan.train("hidden.yaml weights={web:0,code:1}", "--training.steps 4")
    labels = {label for _, _, labels in rows_with_labels(job) for label in labels}
    assert labels - {-100, EOS} <= {*range(2441, 2681)} and job.tokens().count(EOS) > len(job.tokens()) / 3


def test_documents_may_run_together(titan):
    job = titan.train("data.yaml reset_position_ids=false eod_mask_loss=false", "--training.steps 1")
    assert all(positions == [*range(8)] and min(labels) > 0 for _, positions, labels in rows_with_labels(job))


def test_a_checkpoint_of_torchtitans_own_loader_gives_only_its_model(titan):
    Path("text").mkdir()
    Path("text/data.json").write_text('{"text": "1"}\n' * 200)
    titan.train(None, f"{SAVING} --training.steps 3 --dataloader.dataset_path text")
    assert "saved with torchtitan's own loader" in titan.refusal("data.yaml", SAVING, ranks=2)
    assert "first tokens again" in titan.refusal("data.yaml", f"{SAVING} --checkpoint.exclude_from_loading dataloader")

    remedy = (
        f"--checkpoint.initial_load_path {Path.cwd()}/outputs/checkpoint/step-3 --checkpoint.initial_load_model_only"
    )
    warm, cold = titan.train("data.yaml", f"{SAVING} --dump_folder new {remedy}"), titan.train("data.yaml")
    assert warm.rows() == cold.rows() and losses(warm)[1] != losses(cold)[1]


def test_a_last_checkpoint_with_only_the_model_is_named_and_an_earlier_one_loads(titan):
    """The file also has a key for Megatron's launcher, and each validation stops early."""
    run = f"{SAVING} {VALIDATING} --validator.steps 2 --checkpoint.last_save_model_only --training.steps 4"
    first = titan.train("data.yaml allow=[logits]", run)
    assert first.rows(training=False)[1] == first.rows(training=False)[3]
    assert "last_save_model_only" in titan.refusal("data.yaml", run).rpartition("error: ")[2]
    assert titan.train("data.yaml", f"{run} --checkpoint.load_step 3").rows() == {4: first.rows()[4]}


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ("data.yaml seq_length=16", "", "seq_length=16, but torchtitan has 8"),
        ("data.yaml global_batch_size=8", "--training.global_batch_size -1", "torchtitan has a global batch of 2"),
        ("data.yaml split=null", "--validator.enable", "split"),
        ("data.yaml name=shuffled", "", "corpus"),
        ("data.yaml consumed_samples=8", "", "decide consumed_samples"),
        ("data.yaml reset_position_ids=false reset_attention_mask=true", "", "can't differ"),
        ("", "", "needs data_path or sources"),
    ],
)
def test_refusals(titan, keys, arguments, message):
    assert message in titan.refusal(keys, arguments).rpartition("error: ")[2]


@pytest.mark.parametrize(
    ("version", "message"), [(None, "not installed"), ("0.4.0", "is version 0.4.0"), ("0.3.0", "has other loaders")]
)
def test_another_torchtitan_is_refused(version, message, monkeypatch):
    if version:
        Path("torchtitan/components").mkdir(parents=True)
        Path("torchtitan/__init__.py").write_text(f"__version__ = {version!r}")
    monkeypatch.syspath_prepend(Path.cwd())
    ((code, output),) = run_ranks(1, lambda _: command("torchtitan data.yaml"), process_group=False)
    assert code == 2 and message in output and "torchtitan==0.3.0" in output


def test_the_commands_in_the_guide_and_in_help(titan):
    """Arguments are added that make the job fit a CPU."""
    for number, name in enumerate(("web", "code")):
        write_shard(f"data/{name}/2", documents(range(1 + 1000 * number, 1001 + 1000 * number)) * 2)
    Path("data.yaml").write_text(example("titan-data"))
    (guide,), ((*in_help, _, _, _, _),) = commands("titan-launcher"), commands_in_help("torchtitan")
    for words, more in ((guide, "--training.steps 1"), (in_help, "--training.steps 2")):
        ranks, given = under_torchrun(words)
        assert given[:3] == ["-m", "megasamplers", "torchtitan"]
        small = ARGUMENTS.replace("--training.global_batch_size 8", "")
        job = titan.run(ranks, launch, shlex.join(given[3:]), f"{small} {more}")
        assert len(job.rows()[1]) == (16 if words is guide else 4) and bool(job.rows(training=False)) == (
            words is guide
        )


def shown_rows(report):
    """From the documents that `show` names, and what `files` wrote."""
    rows = []
    for row in (row for rank in report["ranks"] for batch in rank["sources"] for row in batch):
        stored = documents(SOURCES[row["source"]][600 * int(os.path.basename(row["shard"])) :])
        rows.append(
            [token for one in row["documents"] for token in stored[one["document"]][one["start"] : one["stop"]]]
        )
    return sorted(row[:8] for row in rows)  # It also names the last label.


def test_one_file_of_three_stages_gives_the_commands_megatron_and_torchtitan_the_same_steps(titan, server):
    """Each trainer has a seed of its own, Megatron has a split too, and all three have other numbers of ranks."""
    Path("data.yaml").write_text("""
        name: corpus
        sources: {web: data/web, code: data/code, math: data/math}
        weights: {web: 3, code: 1}
        stages: {150: {web: 1, code: 1, math: 2}, 384: {math: 1}}
        train_tokens: 576
        split: "80,10,10"
        seq_length: 8
        micro_batch_size: 2
        global_batch_size: 8
    """)
    ours = titan.train("data.yaml", "--training.steps 9", ranks=2).rows()
    theirs = server.pretrain("--global-batch-size 8 --train-iters 9 --split 50,25,25 --seed 7", keys="data.yaml")
    assert joined(theirs) == ours and [*ours] == [*range(1, 10)]
    counts = []
    for step, rows in ours.items():
        code, output = command(f"show data.yaml data_parallel_size=4 --step {step} --json")
        assert code == 0 and shown_rows(json.loads(output)) == rows
        counts.append([sum(min(row) in tokens for row in rows) for tokens in SOURCES.values()])
    assert counts == [[6, 2, 0]] * 3 + [[2, 2, 4]] * 3 + [[0, 0, 8]] * 3

    code, output = command("plan data.yaml data_parallel_size=4 --json")
    plan = json.loads(output)
    assert (code, plan["steps"], [mix["first_step"] for mix in plan["mixes"]]) == (0, 9, [1, 4, 7])
    assert [source["tokens_drawn"] for source in plan["sources"]] == (8 * np.sum(counts, axis=0)).tolist()
