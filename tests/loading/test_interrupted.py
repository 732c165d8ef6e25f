"""Ctrl-C, and the end of a script."""

import os
import signal
import subprocess
import sys
import time

import pytest

import megasamplers as ms
from tests.support.processes import run_ranks


def ctrl_c():
    """As a terminal does it: to the script and to its workers."""
    os.killpg(0, signal.SIGINT)
    time.sleep(60)


class Interrupting:
    def __init__(self, switch):
        self.switch = switch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 6 and self.switch.exists():
            while not self.switch.read_text():
                time.sleep(0.01)
            self.switch.unlink()
            time.sleep(0.2)  # So that the script is most likely waiting for this batch. Either way it must go on.
            ctrl_c()
        return index


@pytest.mark.parametrize(("when", "dispatch"), [("waiting", False), ("waiting", True), ("training", False)])
def test_after_ctrl_c_persistent_workers_are_replaced_and_no_sample_is_lost(when, dispatch, tmp_path):
    switch = tmp_path / "switch"
    if when == "waiting":
        switch.touch()

    def script(_):
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        config = {"name": "sequential", "micro_batch_size": 2, "num_workers": 2, "persistent_workers": True}
        loader, seen = ms.build_dataloader(Interrupting(switch), config, collate_fn=list), []
        loader = ms.DispatchLoader(loader) if dispatch else loader
        with pytest.raises(KeyboardInterrupt):
            for batch in loader:
                seen += batch
                if len(seen) == 4:
                    ctrl_c() if when == "training" else switch.write_text("now")
        return seen + [index for _ in range(2) for batch in loader for index in batch]

    assert run_ranks(1, script, process_group=False) == [2 * list(range(16))]


HOLDS_A_PASS = """
import torch
import megasamplers as ms
resumable = ms.build_dataloader(range(40), {"name": "shuffled", "micro_batch_size": 2})
passes = [iter(ms.DispatchLoader(one)) for one in (resumable, torch.utils.data.DataLoader(range(40)))]
print([len(next(one)) for one in passes])
"""


def test_a_script_that_ends_in_the_middle_of_a_dispatched_pass_ends_quietly(plain_python):
    result = subprocess.run([sys.executable, "-c", HOLDS_A_PASS], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[2, 1]\n", "")
