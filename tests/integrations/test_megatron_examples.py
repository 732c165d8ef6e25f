"""The docs' Megatron commands, under the real pretrain(). Arguments are added that make the job fit a CPU."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from megasamplers.integrations.megatron import install
from tests.support.examples import commands, commands_in_help, example, run_example, under_torchrun
from tests.support.megatron_data import SOURCES, write_documents
from tests.support.megatron_jobs import ARGUMENTS, RUN, SCRIPT, TINY_MODEL, command, repeats, until

pytestmark = pytest.mark.usefixtures("token_files")


def launched(server, words, more):
    """pretrain_gpt.py is not in Megatron's wheel, so the tests' own script takes its place."""
    ranks, given = under_torchrun(words)
    script = next(place for place, word in enumerate(given) if word.endswith("pretrain_gpt.py"))
    assert given[:3] == ["-m", "megasamplers", "megatron"]
    return server.pretrain(f"{shlex.join(given[script + 1 :])} {more}", ranks, keys=shlex.join(given[3:script]))


def test_the_readmes_command(server):
    ((*words, usual),) = commands("one-command")
    job = launched(server, words, f"{RUN} --micro-batch-size 1 --train-iters 2")
    assert usual == "..." and "single order over" in job.output and "data_parallel_size=8" in job.output
    assert len(job.tokens()) == len({*job.tokens()}) == 2 * 8 * 8


def test_the_readmes_file(server):
    Path("data.yaml").write_text(example("readme-data"))
    for name, tokens in zip(("web", "code", "books"), SOURCES.values(), strict=True):
        Path("data", name).mkdir(parents=True)
        write_documents(f"data/{name}/0", tokens)
    ((*words, _),) = commands("readme-launcher")
    job = launched(server, words, "--split 80,10,10 --micro-batch-size 1 --global-batch-size 40 --train-iters 1")
    assert [len({*job.tokens()} & {*tokens}) for tokens in SOURCES.values()] == [28 * 8, 12 * 8, 0]


def test_the_command_that_takes_a_job_over(server):
    ((*words, _),), run = (
        commands("takeover"),
        "--split 80,10,10 --micro-batch-size 1 --global-batch-size 8 --train-iters 4",
    )
    first = server.pretrain(f"--data-path 0.7 web 0.3 code {run} {until(2)}")
    second = launched(server, words, f"{run} --load saved")
    assert [*second.rows()] == [3, 4] and repeats(first, second) == 0 and "what Megatron has left" in second.output


def test_the_commands_in_help(server):
    more = "web --split 80,10,10 --micro-batch-size 1 --global-batch-size 8 --train-iters 41201 --exit-interval 1"
    plain, with_keys = (launched(server, words[:-1], more).output for words in commands_in_help("megatron"))
    assert "single order over" in plain and "name=corpus over" in with_keys and "skipping 8 samples" in with_keys


def test_the_guides_command_and_the_one_that_shows_its_iteration(server):
    for name in ("web", "code"):  # Enough for a test part of 0.1%.
        write_documents(name, range(50_000), longest=40)
    (words,), ((_, *show),) = commands("launcher"), commands("show")
    job = launched(server, words, f"{TINY_MODEL} --micro-batch-size 1 --global-batch-size 8 --exit-interval 1")
    assert len(job.rows()[1]) == 8
    code, output = command(shlex.join(show))
    assert code == 0 and "text" in output and "skip_samples=[[329592,329600]]" in output


def with_install(name):
    def pretrain(*_):
        sys.argv = [SCRIPT, *ARGUMENTS.split(), *RUN.split(), "--train-iters", "41201", "--exit-interval", "1"]
        runpy.run_path(SCRIPT, run_name="__main__")

    if name == "guide":
        run_example("install-keys")
        pretrain()
    else:
        run_example("install", install=install, pretrain=pretrain)


@pytest.mark.parametrize("name", ["guide", "docstring"])
def test_install(server, name):
    assert "skipping 8 samples" in server.run(1, with_install, name).output
