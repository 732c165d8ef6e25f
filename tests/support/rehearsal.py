"""Runs the rehearsal's parts for tests, and looks for what they leave behind."""

import contextlib
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from megasamplers.rehearse.rank import run_rank
from megasamplers.rehearse.records import read_steps
from megasamplers.rehearse.report import Report, compare
from megasamplers.rehearse.scenario import plan_scenario
from megasamplers.rehearse.settings import read_settings
from tests.support.processes import run_ranks

SMALL = ("data.max_samples=100", "sampler.num_workers=0", "resume.ranks=1")


def scenario_of(*overrides, folder=None):
    return plan_scenario(read_settings(overrides), folder)


def weights_in(checkpoint):
    return torch.load(checkpoint, weights_only=True)["model"]


def train_forked(job, ranks, checkpoint):
    """Trains to the job's end, and returns the steps that the ranks recorded."""
    torch.optim.AdamW([torch.zeros(1)]).step()  # So that the ranks inherit its imports.
    folder = Path(tempfile.mkdtemp(dir=checkpoint.parent))
    run_ranks(ranks, lambda rank: run_rank(job, folder, checkpoint, rank, ranks), process_group=False)
    return read_steps(folder, ranks)


def rehearse_forked(folder, *overrides):
    scenario = scenario_of(*SMALL, *overrides, folder=folder)
    unbroken, killed, resumed = scenario.unbroken, scenario.killed, scenario.resumed
    expected = train_forked(unbroken.job, unbroken.ranks, folder / "unbroken.pt")
    saved_step = killed.job.hold_after_step - 1
    actual = train_forked(replace(killed.job, steps=saved_step), killed.ranks, folder / "resumed.pt")
    actual += train_forked(resumed.job, resumed.ranks, folder / "resumed.pt")
    found = compare(expected, actual, weights_in(folder / "unbroken.pt"), weights_in(folder / "resumed.pt"))
    return Report(scenario, saved_step, expected, actual, found)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


class Command:
    """A command with a working and a temporary folder of its own, whose descendants can be found by a mark."""

    def __init__(self, arguments, folder):
        self.cwd, self.temporary = folder / "é cwd", folder / "é tmp"
        self.cwd.mkdir(exist_ok=True)
        self.temporary.mkdir()
        self._mark = f"MEGASAMPLERS_TEST_MARK={folder}\0".encode()
        self.process = subprocess.Popen(
            arguments,
            cwd=self.cwd,
            env={**os.environ, "TMPDIR": str(self.temporary), "MEGASAMPLERS_TEST_MARK": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=500)
        return self.process.returncode

    def processes(self):
        """The command and all that descends from it, by id."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def listening(self):
        """The addresses that those processes listen on, in the kernel's hexadecimal."""
        sockets = set()
        for pid in self.processes():
            with contextlib.suppress(OSError):
                sockets |= {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
        tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}

    def leftovers(self):
        return [*self.processes(), *self.cwd.iterdir(), *self.temporary.iterdir()]
