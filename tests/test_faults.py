"""Short forms of scripts/faults.py."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from tests.support.examples import commands, example, shape_of
from tests.support.rehearsal import Command

SCRIPT = Path(__file__).parents[1] / "scripts" / "faults.py"


def faults(folder, *arguments):
    with Command([sys.executable, SCRIPT, *arguments], folder) as command:
        status = command.finish()
        assert command.leftovers() == []
    assert "steps that differ" in command.stdout, command.stderr
    return status, command.stdout


@pytest.mark.long
def test_no_sample_is_repeated_or_missed_through_kills_at_random_moments(tmp_path):
    status, printed = faults(tmp_path, "--kills=9")
    assert status == 0, printed
    assert re.search(r"samples repeated +0\nsamples missed +0\nsteps that differ +0\n", printed)
    assert printed.count("into checkpoint write") == 3
    assert len(set(re.findall(r"ranks=\d", printed))) > 1


@pytest.mark.long
def test_the_same_kills_with_a_bare_count_are_caught(tmp_path):
    status, printed = faults(tmp_path, "--kills=2", "--bare-count")
    assert status == 1
    assert re.search(r"samples repeated +[1-9]\d*\nsamples missed +[1-9]", printed)


@pytest.mark.long
def test_no_token_is_repeated_or_lost_through_kills_edits_and_skips(tmp_path):
    ((_, script, *arguments),) = commands("faults")
    status, printed = faults(tmp_path, *arguments, "--kills=12")
    assert status == 0 and SCRIPT.match(script), printed
    assert shape_of(example("faults-report")) in shape_of(printed)
    assert re.search(r"tokens repeated +0\ntokens lost +0\n", printed)
    assert re.search(r"[1-9]\d* edits to the weights, [1-9]\d* to the list of sources; [1-9]\d* steps skipped", printed)
    assert len(set(re.findall(r"ranks=\d", printed))) > 1


@pytest.mark.parametrize(
    ("steps", "repeated", "lost"),
    [([[0, 1], [2, 3], [0, 1]], 0, 0), ([[0, 1], [1, 2]], 1, 1), ([[0, 1], [2, 0], [1, 2]], 1, 1), ([[0, 0]], 1, 0)],
)
def test_the_ledger_sees_a_token_that_comes_early_or_never(monkeypatch, steps, repeated, lost):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    ledger = importlib.import_module("faulting.corpus").Ledger([4] * 5)
    for tokens in steps:
        ledger.enter([tokens], {"web": 1})
    assert (len(ledger.repeated), len(ledger.lost)) == (repeated, lost)


@pytest.mark.long
def test_edits_with_a_bare_count_are_caught(tmp_path):
    status, printed = faults(tmp_path, "--sampler=corpus", "--kills=1", "--bare-count")
    assert status == 1
    assert re.search(r"tokens repeated +[1-9]\d*\ntokens lost +[1-9]", printed)
