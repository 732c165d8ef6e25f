"""scripts/check-device passes on the CPU, and each of its checks notices a bug."""

import subprocess
import sys

import pytest

from tests.support.peers import ROOT

# One process for all three runs, because the imports take most of the time. The ranks are forked, so they get the bugs.
PROGRAM = """
import runpy, sys
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "megatron", "nemo", "datasets"]))  # It must do without them.
main = runpy.run_path(sys.argv[1])["main"]
print("exit", main(["--device", "cpu"]), end="\\n\\f", flush=True)

from megasamplers.loading import global_batch, loader
from megasamplers.sampling.sampler import Sampler
Sampler.load_state_dict = lambda *_, **__: None
loader._on_cpu = lambda begin: begin()
global_batch.GlobalBatch.loss_tokens = lambda step: sum(map(global_batch._loss_tokens, step))
print("exit", main(["--device", "cpu"]), flush=True)

import torch
torch.cuda.is_available = lambda: False
main(["--device", "cuda"])
"""


def verdicts(output):
    return [line.split(":")[0] for line in output.splitlines() if line.startswith(("ok:", "FAILED:", "exit "))]


@pytest.mark.long
def test_it_passes_on_the_cpu_fails_on_bugs_and_never_takes_the_cpu_for_a_gpu(tmp_path):
    command = [sys.executable, "-c", PROGRAM, ROOT / "scripts/check-device"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    sound, _, broken = result.stdout.partition("\f")
    assert verdicts(sound) == [*["ok"] * 6, "exit 0"], sound + result.stderr
    assert "Not checked: anything on a GPU" in sound
    assert verdicts(broken) == [*["FAILED"] * 6, "exit 1"], broken
    assert (result.returncode, "finds no GPU" in result.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
