import contextlib
import importlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from megasamplers import BatchSchedule
from tests.support import peers
from tests.support.examples import commands
from tests.support.processes import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::megatron")

RECIPES = peers.ROOT / "scripts" / "recipes"
WRITE_CORPUS, TRAIN = commands("megatron-recipe")


@contextlib.contextmanager
def torchrun(processes, *overrides):
    """The recipe's output, step by step. Leaving the block kills whatever is still running."""
    command = [Path(sys.executable).with_name(TRAIN[0]), *TRAIN[1:], *overrides]
    command[command.index("--nproc-per-node") + 1] = str(processes)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as run:
        try:
            yield run, (json.loads(line) for line in run.stdout if line.startswith(b"{"))
        finally:
            if run.poll() is None:
                for process in [*psutil.Process(run.pid).children(recursive=True), run]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def unbroken(_, steps):
    """The same script in a fork, which saves importing Megatron again."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sys.path.insert(0, str(RECIPES))
    sys.argv = [str(RECIPES / "megatron_gpt.py"), "data=corpus", "checkpoint=unbroken.pt", f"steps={steps}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return [json.loads(line) for line in output.getvalue().splitlines() if line.startswith("{")]


@pytest.mark.long
def test_the_recipe_killed_on_two_processes_ends_on_one_as_if_it_had_never_stopped(tmp_path, monkeypatch):
    importlib.import_module("megatron.core")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scripts").symlink_to(RECIPES.parent)  # As in a checkout.
    monkeypatch.setattr(sys, "argv", WRITE_CORPUS[1:])
    runpy.run_path(sys.argv[0], run_name="__main__")

    with torchrun(2) as (_, records):
        before = [next(records) for _ in range(10)]  # Well into the ramp-up.
    schedule = BatchSchedule.rampup(4, 4, 96, 16)
    saved = schedule.steps_in(torch.load("gpt.pt", weights_only=True)["loader"]["consumed_samples"])
    with torchrun(1, f"steps={saved + 10}") as (run, records):
        after = list(records)
        assert run.wait() == 0

    (expected,) = run_ranks(1, unbroken, saved + 10, process_group=False)
    assert [record["consumed_samples"] for record in expected] == [
        schedule.consumed_after(n + 1) for n in range(saved + 10)
    ]
    assert saved >= 9 and expected[-1]["loss"] < expected[0]["loss"] - 0.1
    for records, reference in ((before, expected[:10]), (after, expected[saved:])):
        assert records == [pytest.approx(record, abs=1e-4) for record in reference]
    resumed, whole = (torch.load(name, weights_only=True)["model"] for name in ("gpt.pt", "unbroken.pt"))
    torch.testing.assert_close(resumed, whole, atol=1e-5, rtol=0)
