import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("plain_python")

PLAN = ["plan", "name=shuffled", "total_samples=9", "micro_batch_size=1"]
LONG = ["show", "name=shuffled", "total_samples=9999", "micro_batch_size=9999", "--step", "1", "--json"]


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--version"], ["plan", "--help"], PLAN, LONG], ids=" ".join)
def test_output_on_a_full_disk_is_one_line_and_exit_2(arguments, unbuffered):
    command, environment = [sys.executable, "-m", "megasamplers", *arguments], {"PYTHONUNBUFFERED": unbuffered}
    with open("/dev/full", "w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=os.environ | environment, text=True)
    assert (result.returncode, result.stderr) == (2, "error: Can't write the output: No space left on device.\n")


def test_the_exit_code_holds_when_the_error_cannot_be_written_either():
    with open("/dev/full", "w") as full:
        assert subprocess.call([sys.executable, "-m", "megasamplers", *PLAN], stdout=full, stderr=full) == 2
