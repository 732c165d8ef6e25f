"""The rehearsal's trainer on two torchrun nodes, one of which is lost."""

import contextlib
import json
import subprocess
import uuid
import warnings
from dataclasses import replace

import pytest
import torch

from megasamplers.rehearse.records import count_steps, read_steps
from megasamplers.rehearse.report import compare
from tests.support.rehearsal import scenario_of, train_forked, wait_for, weights_in
from tests.support.torchrun import Torchrun


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def joined_namespaces():
    """Two network namespaces with a cable between them, and no link to anything else."""
    names = [f"megasamplers-{uuid.uuid4().hex[:12]}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for host, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{host}/30", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
            ip("netns", "exec", name, "true")
        yield names


@pytest.fixture
def namespaces():
    """Their names, or None for each where they can't be made."""
    with contextlib.ExitStack() as stack:
        try:
            names = stack.enter_context(joined_namespaces())
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"No network namespaces ({error}), so both nodes are on loopback.", stacklevel=1)
            names = [None, None]
        yield names


@pytest.mark.long
def test_a_run_that_loses_a_node_goes_on_with_the_other_to_the_same_steps(tmp_path, namespaces):
    job, checkpoint = scenario_of("data.max_samples=200").unbroken.job, tmp_path / "checkpoint.pt"

    def node(namespace, job, folder, nodes):
        network = {"prefix": ("ip", "netns", "exec", namespace), "interface": "cable"} if namespace else {}
        return Torchrun(job, tmp_path / folder, checkpoint, nodes, **network)

    endless = replace(job, steps=10**9)  # The loss comes whenever it comes, and the run mustn't be over by then.
    with node(namespaces[0], endless, "both", 2) as lost, node(namespaces[1], endless, "both", 2) as survivor:
        wait_for(lambda: count_steps(tmp_path / "both", 2) >= 4 or lost.poll() or survivor.poll())
        lost.kill()
        wait_for(survivor.poll)  # It finds out for itself, and fails.
    before = read_steps(tmp_path / "both", 2)
    assert len(before) >= 4, lost.output() + survivor.output()
    if namespaces[1]:
        (cable,) = json.loads(ip("-n", namespaces[1], "-json", "-stats", "link", "show", "cable"))
        assert cable["stats64"]["rx"]["bytes"] > 4 * sum(weight.nbytes for weight in weights_in(checkpoint).values())

    saved_step = torch.load(checkpoint, weights_only=True)["step"]
    job = replace(job, steps=saved_step + 8)  # More than an epoch.
    with node(namespaces[1], job, "alone", 1) as survivor:
        wait_for(lambda: survivor.poll() is not None)
    assert survivor.poll() == 0, survivor.output()

    actual = before[:saved_step] + read_steps(tmp_path / "alone", 1)
    expected = train_forked(job, 2, tmp_path / "unbroken.pt")
    found = compare(expected, actual, weights_in(tmp_path / "unbroken.pt"), weights_in(checkpoint))
    assert [len(step.samples) for step in actual] == [32] * job.steps
    assert found.within(1e-9), found
