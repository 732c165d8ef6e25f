"""The command as a user runs it, with real processes and signals."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from megasamplers.cli import main
from tests.support.examples import commands, example, shape_of
from tests.support.peers import ROOT
from tests.support.rehearsal import Command, wait_for

LOOPBACK = {"0100007F", "00000000000000000000000001000000"}
LONG_AND_LEAN = ("ranks=1", "train.epochs=1000", "train.kill_after_step=15000")


def rehearse(folder, *arguments):
    return Command([sys.executable, "-m", "megasamplers", "rehearse", *arguments], folder)


def wait_until_training(command):
    def training():
        assert command.process.poll() is None, command.process.communicate()
        return len(list(command.temporary.glob("*/*/rank-0.jsonl"))) == 2

    wait_for(training)


@pytest.mark.long
def test_the_default_rehearsal_agrees_listens_only_on_loopback_and_leaves_nothing(tmp_path):
    ((program, *arguments),) = commands("rehearse")
    with Command([Path(sys.executable).with_name(program), *arguments], tmp_path) as command:
        addresses = set()
        while command.process.poll() is None:
            addresses |= command.listening()
            time.sleep(0.1)
        assert command.finish() == 0, command.stderr
        assert command.leftovers() == []
    assert addresses and addresses <= LOOPBACK
    assert "SIGKILL after step 8; its last checkpoint is of step 6" in command.stderr
    assert re.search(
        r"unbroken +steps 1-32 on 2 ranks.*\nkilled +steps 1-8 on 2.*\nresumed +steps 7-32 on 4", command.stdout
    )
    assert re.search(r"samples repeated +0\nsamples missed +0\nsteps that differ +0\n", command.stdout)
    assert shape_of(command.stdout).endswith(shape_of(example("rehearse-report")))
    first, last = map(float, re.search(r"loss +from (\S+) to (\S+)", command.stdout).groups())
    assert last < 0.7 * first


@pytest.mark.long
def test_a_bare_count_on_other_ranks_shows_its_repeats_and_exits_1(tmp_path):
    text = tmp_path / "mes données [v2].txt"
    text.write_text("".join(f"Línea {number} del texto.\r\n" for number in range(1000)), encoding="utf-8-sig")
    arguments = (f"data.path={text}", "data.max_samples=2.56e2", "resume.bare_count=true", "--json", "resume.ranks=1.0")
    (run,), (test,) = commands("clone")
    assert test in (ROOT / ".ci/run").read_text()
    with Command([ROOT / run, *arguments], tmp_path) as command:
        assert command.finish() == 1, command.stderr
        assert command.leftovers() == []
    report = json.loads(command.stdout)

    # NVIDIA's order, worked out anew: 96 samples of two buckets before the checkpoint, then the rest of one bucket.
    half, full = (torch.randperm(n, generator=torch.Generator().manual_seed(0)).tolist() for n in (128, 256))
    repeats = len({bucket + index for bucket in (0, 128) for index in half[:48]} & {*full[96:]})
    assert (report["data"], report["checkpoint_step"], report["agree"]) == (str(text), 3, False)
    assert report["samples_repeated"] == report["samples_missed"] == repeats > 0
    assert (report["steps_that_differ"], report["first_step_that_differs"]) == (13, 4)
    assert report["weight_difference"] > 1e-3


def test_ctrl_c_during_training_leaves_nothing(tmp_path):
    with rehearse(tmp_path, *LONG_AND_LEAN) as command:
        wait_until_training(command)
        assert len(command.processes()) >= 7  # The command, and twice a group's leader, a rank and its worker.
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
        assert command.leftovers() == []
    assert "Traceback" not in command.stderr


def test_sigterm_while_ranks_are_starting_leaves_nothing(tmp_path):
    with rehearse(tmp_path, *LONG_AND_LEAN) as command:
        wait_for(lambda: len(command.processes()) > 1)
        command.process.terminate()
        assert command.finish() == 143
        assert command.leftovers() == []


def test_a_rank_that_dies_is_reported_and_leaves_nothing(tmp_path):
    with rehearse(tmp_path, *LONG_AND_LEAN) as command:
        wait_until_training(command)
        children = psutil.Process(command.process.pid).children()
        next(child for child in children if os.getpgid(child.pid) != child.pid).kill()
        assert command.finish() == 1
        assert command.leftovers() == []
    assert re.search(r"error: The \w+ run failed after step \d+: rank 0 ended with SIGKILL", command.stderr)
    assert command.stdout == ""


def test_no_rank_outlives_a_command_that_gets_sigkill(tmp_path):
    with rehearse(tmp_path, *LONG_AND_LEAN) as command:
        wait_until_training(command)
        command.process.kill()
        wait_for(lambda: not command.processes(), 60)


def test_a_ranks_error_is_shown(monkeypatch, capsys):
    monkeypatch.setattr("megasamplers.rehearse.rank.train", lambda *_: 1 / 0)
    assert main(["rehearse", "ranks=1"]) == 1
    assert re.search(r"(?s)rank 0 ended with status 1\. It printed:.*ZeroDivisionError", capsys.readouterr().err)


def test_a_run_that_takes_no_step_is_given_up(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    handler, environment = signal.getsignal(signal.SIGTERM), dict(os.environ)
    assert main(["rehearse", "timeout=0"]) == 1
    assert "took no step for timeout=0 seconds" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    assert (signal.getsignal(signal.SIGTERM), dict(os.environ)) == (handler, environment)


def test_help_lists_the_settings_with_their_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["rehearse", "--help"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("--json", "bare_count: false", "global_batch_size: 32", "Exit status"))
