"""Short forms of scripts/faults.py."""

import contextlib
import re
import sys
from pathlib import Path

import pytest

from tests.support.examples import commands, example, shape_of
from tests.support.lives import Life, WrongTokensError
from tests.support.rehearsal import Command

SCRIPT = Path(__file__).parents[1] / "scripts" / "faults.py"


def faults(folder, *arguments):
    with Command([sys.executable, SCRIPT, *arguments], folder) as command:
        status = command.finish()
        assert command.leftovers() == []
    return status, command.stdout + command.stderr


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
def test_no_token_comes_early_or_is_lost_through_kills_and_edits(tmp_path):
    ((_, script, *arguments),) = commands("faults")
    status, printed = faults(tmp_path, *arguments, "--kills=40")
    assert status == 0 and SCRIPT.match(script), printed
    assert shape_of(printed).endswith(shape_of(example("faults-report")))
    assert "40 kills: 12 in a checkpoint write" in printed
    kinds = "on several ranks, with workers, on a bucket, added, removed, new lengths, steps skipped, of them packed"
    for kind in kinds.split(", "):
        assert re.search(rf"[1-9]\d* {kind}", printed), printed


@pytest.mark.long
def test_edits_with_a_bare_count_are_caught(tmp_path):
    status, printed = faults(tmp_path, "--sampler=corpus", "--kills=40", "--jobs=1", "--bare-count")
    assert status == 1 and "came early" in printed, printed


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("fault", [None, "repeated", "lost", "lost elsewhere"])
def test_the_ledger_sees_a_token_that_comes_early_or_never(tmp_path, is_packed, fault):
    life = Life(tmp_path, 0, is_packed)
    first, second = (sorted(life.shards[number].unseen) for number in life.listed("a"))
    length, spare = (1, 0) if is_packed else (life.length, 1)
    rows = [one[at : at + length] for one in (first, second) for at in range(0, len(one) - spare - length + 1, length)]
    wrong = {"repeated": [rows[0], *rows], "lost": rows[:2] + rows[3:], "lost elsewhere": rows[:-1]}
    with pytest.raises(WrongTokensError, match="came early") if fault else contextlib.nullcontext():
        for row in [*wrong.get(fault, rows), rows[0]]:
            life.take_in_any_order([row]) if is_packed else life.take(row)
