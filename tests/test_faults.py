"""Short forms of scripts/faults.py."""

import re
import sys
from pathlib import Path

from tests.support.rehearsal import Command, wait_for

SCRIPT = Path(__file__).parents[1] / "scripts" / "faults.py"


def faults(folder, *arguments):
    with Command([sys.executable, SCRIPT, *arguments], folder) as command:
        status = command.finish()
        wait_for(lambda: not command.leftovers(), 10)  # A worker that has been sent SIGKILL takes a moment to go.
    assert "samples repeated" in command.stdout, command.stderr
    return status, command.stdout


def test_no_sample_is_repeated_or_missed_through_kills_at_random_moments(tmp_path):
    status, printed = faults(tmp_path, "--kills=9")
    assert status == 0, printed
    assert re.search(r"samples repeated +0\nsamples missed +0\nsteps that differ +0\n", printed)
    assert printed.count("into checkpoint write") == 3
    assert len(set(re.findall(r"ranks=\d", printed))) > 1


def test_the_same_kills_with_a_bare_count_are_caught(tmp_path):
    status, printed = faults(tmp_path, "--kills=2", "--bare-count")
    assert status == 1
    assert re.search(r"samples repeated +[1-9]\d*\nsamples missed +[1-9]", printed)
