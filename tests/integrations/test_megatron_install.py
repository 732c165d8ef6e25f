"""install() in scripts of other kinds: with external loaders, for Bridge 0.6.2, and for an unknown Megatron."""

import json
import os
import runpy
import shlex
import subprocess
import sys

import pytest

from megasamplers import BatchSchedule
from tests.support import bridge_script
from tests.support.megatron_data import SOURCES
from tests.support.megatron_jobs import ARGUMENTS, RUN, SCRIPT, command, joined, launch, repeats, until
from tests.support.peers import ROOT

pytestmark = pytest.mark.usefixtures("token_files")


def _with_external_iterators(resume):
    """A script of the kind that users wrote before there was a launcher."""
    import megasamplers as ms
    from megasamplers.integrations.megatron import external_iterator, install

    script = runpy.run_path(SCRIPT)

    def provider(sizes):
        sizes_of = {"micro_batch_size": 2, "global_batch_size": 8}
        datasets = zip(script["datasets"](sizes), ("sequential", "evaluation", "sequential"), strict=True)
        return [
            external_iterator(ms.build_dataloader(dataset, {"name": name, **sizes_of})) for dataset, name in datasets
        ]

    if resume:
        install()
    script["train"](provider)


def test_an_external_iterator_is_never_left_at_the_start_and_validates_as_stock(server, stock):
    def run(stop, resume, more=""):
        arguments = f"{ARGUMENTS} {RUN} --dataloader-type external {until(stop)} {more}"
        return server.run(1, _as_script, arguments, _with_external_iterators, resume)

    first = run(5, True)
    with pytest.raises(AssertionError, match="from iteration 5, but the external_iterator is at sample 0"):
        run(12, False)
    second = run(12, True)
    assert joined(first, second) == stock(RUN, 1).rows()
    assert second.seen(training=False)[8] == stock(RUN, 1).seen(training=False)[8]


def _with_a_dataset_of_its_own():
    import torch

    from megasamplers.integrations.megatron import install

    def row(index):
        tokens = torch.full([8], index)
        return {"tokens": tokens, "labels": tokens, "position_ids": torch.arange(8), "loss_mask": torch.ones(8)}

    install(skip_steps=[2])
    runpy.run_path(SCRIPT)["train"](lambda sizes: [tuple(map(row, range(size))) for size in sizes])


def test_a_scripts_own_dataset_is_asked_for_as_many_more_samples_as_are_skipped(server):
    job = server.run(1, _as_script, f"{ARGUMENTS} {RUN}", _with_a_dataset_of_its_own)
    assert job.tokens()[::8] == [*range(8), *range(16, 104)]
    assert "edits are not checked" in job.output


def _as_script(arguments, function, *others):
    sys.argv = [SCRIPT, *shlex.split(arguments)]
    function(*others)


def _install_after(change):
    from megatron.training import training

    from megasamplers.integrations.megatron import install

    vars(training).update({change: lambda dataset, consumed_samples, group=None: None})
    install()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("build_pretraining_data_loader", r"takes \(dataset, consumed_samples, group\)"),
        ("build_train_valid_test_data_loaders", "doesn't call build_train_valid_test_datasets"),
    ],
)
def test_a_megatron_with_other_patch_points_is_refused(server, name, reason):
    with pytest.raises(AssertionError, match=f"doesn't recognise this version of Megatron: {name} {reason}"):
        server.run(1, _install_after, name)


def test_bridge_has_stocks_tokens_and_goes_on_with_more_ranks_than_it_has_files_for(server):
    def run(ranks, keys, stop, data_path="3 web 1 code"):
        return server.run(ranks, bridge_script.train, keys, data_path, "cyclic", stop)

    whole = run(2, None, None).rows()
    jobs = [run(2, None, 3)]
    with pytest.raises(AssertionError, match="(?s)StateMismatchError: The cyclic order .* original_data_parallel_size"):
        run(1, {}, 5)
    jobs += [run(1, {"original_data_parallel_size": 2}, 5), run(2, {"skip_steps": 8}, 9)]
    assert [*joined(*jobs).values()] == [whole[n] for n in range(1, 11) if n != 8]
    assert json.loads(command("plan saved --json")[1])["steps_done"] == 9
    with pytest.raises(AssertionError, match="StateMismatchError: .* would come again"):
        run(1, {"skip_steps": 8}, None, "1 web 3 code")
    assert [*run(1, None, None).rows()] == [10, 11, 12]


@pytest.mark.parametrize("name", ["shuffled", "corpus", "sequential", "random"])
def test_bridges_batch_type_trains_on_whole_steps_under_any_name(server, name):
    whole, pulled_once = (
        server.run(1, bridge_script.train, {"name": name}, "3 web 1 code", kind, None, 3, (4, 16))
        for kind in ("single", "batch")
    )
    assert pulled_once.seen() == whole.seen() and [*map(len, whole.rows().values())] == [16] * 3


def _until_hybrid_context_parallelism_pulls(keys):
    """Its scheduler needs GPUs and packed rows, so this takes its place. It pulls once for each step."""
    from megatron.training import training

    def scheduler(iterator, config):
        print("pulled", [[row["tokens"].tolist() for row in next(iterator)] for _ in range(2)])
        sys.exit()

    training.HybridCPDataLoaderWrapper = scheduler
    training.get_args = lambda get=training.get_args: vars(get()).update(hybrid_context_parallel=True) or get()
    launch(RUN, keys)


def test_hybrid_context_parallelism_gets_whole_steps_under_a_name(server, stock):
    output = server.run(1, _until_hybrid_context_parallelism_pulls, "name=sequential").output
    steps = [[row for batch in stock(RUN, 1).seen()[step] for row in batch] for step in (1, 2)]
    assert f"pulled {steps}" in output


def test_bridge_goes_on_with_an_edited_corpus(server):
    keys = {"name": "corpus", "eod_mask_loss": True}
    edits = (("3 web 1 code", 6), ("1 web 3 math", None))
    jobs = [server.run(1, bridge_script.train, keys, data_path, "single", stop) for data_path, stop in edits]
    assert ([*joined(*jobs)], repeats(*jobs), max(jobs[1].tokens()) in SOURCES["math"]) == ([*range(1, 13)], 0, True)


def test_a_script_imports_megatron_itself_and_that_is_when_it_is_checked(tmp_path):
    for package in ("core", "training"):
        (tmp_path / "megatron" / package).mkdir(parents=True)
        (tmp_path / "megatron" / package / "__init__.py").touch()
    (tmp_path / "a=b.py").write_text(
        "import sys\nprint(sys.argv, 'megatron.core' in sys.modules)\nimport megatron.training"
    )
    line = [sys.executable, "-m", "megasamplers", "megatron", "skip_steps=3", "a=b.py", "--lr", "x=1"]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.stdout == "['a=b.py', '--lr', 'x=1'] False\n"
    assert "doesn't recognise this version of Megatron: megatron.training doesn't import" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "There is no script"),
        ("name=shuffled pretrain_gtp.py", "pretrain_gtp.py is not a file"),
        (f"skip_step=4 {SCRIPT}", "Did you mean skip_steps?"),
        (f"consumed_samples=4 {SCRIPT}", "comes from Megatron's own arguments"),
        (f"log_sources=true {SCRIPT}", "Give name=corpus too"),
        (f"block_size=4 {SCRIPT}", "It is a setting of name=shuffled"),
        (f"allow=[logit] {SCRIPT}", "logits"),
        (f"original_data_path={{web:3}} {SCRIPT}", "must be a list of words"),
        (f"name=evaluation {SCRIPT}", "evaluation"),
        (SCRIPT, "neither megatron.training nor megatron.bridge"),  # The installed wheel is too old to have them.
    ],
)
def test_the_launcher_refuses_bad_input_before_the_script_runs(monkeypatch, words, message):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path[:])
    code, output = command(f"megatron {words}")
    assert (code, output.startswith("error: "), message in output) == (2, True, True), output


def _recipe(*overrides):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.argv = [str(ROOT / "scripts/recipes/megatron_gpt.py"), *overrides]
    runpy.run_path(sys.argv[0], run_name="__main__")


def test_the_recipe_ramps_up_under_a_megatron_that_has_no_ramp_up(server):
    output = server.run(1, _recipe, "data=web", "checkpoint=gpt.pt", "vocab_size=2048", "steps=12").output
    counts = [json.loads(line)["consumed_samples"] for line in output.splitlines() if line.startswith("{")]
    assert counts == [BatchSchedule.rampup(4, 4, 96, 16).consumed_after(step) for step in range(1, 13)]
