"""scripts/recipes/nemo_model.py and the guide's own model, killed and started again."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.examples import blocks, commands
from tests.support.peers import ROOT

RECIPE = str(ROOT / "scripts" / "recipes" / "nemo_model.py")
EXACT = ["++trainer.precision=64-true", "+trainer.enable_progress_bar=false"]


def run_forked(folder, killed_after=None, command=(RECIPE, "trainer.devices=1")):
    """The recipe as a script on one process. A fork saves importing NeMo again."""
    from nemo.core import ModelPT

    def kill(self, *_):
        if self.global_step == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)

    def main():
        os.chdir(folder)
        sys.argv, ModelPT.on_after_backward = [*command, *EXACT], kill
        torch.manual_seed(0)
        runpy.run_path(command[0], run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    return process.exitcode


def last_checkpoint(folder):
    (path,) = folder.glob("**/checkpoints/*-last.ckpt")
    return torch.load(path, weights_only=False)


@pytest.mark.long
def test_the_recipe_killed_on_one_process_ends_on_two_with_the_same_weights(tmp_path_factory):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    assert run_forked(unbroken) == 0
    assert run_forked(broken, killed_after=25) == -signal.SIGKILL
    assert last_checkpoint(broken)["global_step"] == 20

    check_ends_alike(unbroken, broken, [RECIPE, "trainer.devices=2"])


@pytest.mark.long
def test_so_does_the_guides_hand_written_model(tmp_path_factory):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    for folder in (unbroken, broken):
        for _, kind, name, text in blocks(ROOT / "docs/nemo.md"):
            if kind == "title":
                (folder / name).write_text(text)
    (_, *first), (_, *second) = commands("nemo-by-hand")
    assert run_forked(unbroken, None, first) == 0
    assert run_forked(broken, 7, first) == -signal.SIGKILL
    assert last_checkpoint(broken)["consumed_samples"] == 56
    check_ends_alike(unbroken, broken, second)
    assert last_checkpoint(broken)["consumed_samples"] == 96


def check_ends_alike(unbroken, broken, command):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run([sys.executable, *command, *EXACT], cwd=broken, env=loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]

    expected, found = last_checkpoint(unbroken), last_checkpoint(broken)
    layouts = found["callbacks"]["SamplerCheckpoint"]["sampler"]["layouts"]
    assert [layout["data_parallel_size"] for _, layout in layouts] == [1, 2]
    assert (found["global_step"], found["consumed_samples"]) == (expected["global_step"], expected["consumed_samples"])
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=1e-9)
