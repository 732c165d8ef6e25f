"""scripts/recipes/nemo_model.py, killed and started again."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.peers import ROOT

RECIPE = str(ROOT / "scripts" / "recipes" / "nemo_model.py")
EXACT = ["trainer.precision=64-true", "+trainer.enable_progress_bar=false"]


def run_forked(folder, killed_after=None):
    """The recipe as a script on one process. A fork saves importing NeMo again."""
    from nemo.core import ModelPT

    def kill(self, *_):
        if self.global_step == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)

    def main():
        os.chdir(folder)
        sys.argv, ModelPT.on_after_backward = [RECIPE, "trainer.devices=1", *EXACT], kill
        runpy.run_path(RECIPE, run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    return process.exitcode


def last_checkpoint(folder):
    (path,) = folder.glob("nemo_experiments/recipe/checkpoints/*-last.ckpt")
    return torch.load(path, weights_only=False)


@pytest.mark.long
def test_the_recipe_killed_on_one_process_ends_on_two_with_the_same_weights(tmp_path_factory):
    unbroken, broken = tmp_path_factory.mktemp("unbroken"), tmp_path_factory.mktemp("broken")
    assert run_forked(unbroken) == 0
    assert run_forked(broken, killed_after=25) == -signal.SIGKILL
    assert last_checkpoint(broken)["global_step"] == 20

    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, RECIPE, "trainer.devices=2", *EXACT]
    done = subprocess.run(command, cwd=broken, env=loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]

    expected, found = last_checkpoint(unbroken), last_checkpoint(broken)
    layouts = found["callbacks"]["SamplerCheckpoint"]["sampler"]["layouts"]
    assert [layout["data_parallel_size"] for _, layout in layouts] == [1, 2]
    assert (found["global_step"], found["consumed_samples"]) == (expected["global_step"], expected["consumed_samples"])
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=1e-9)
