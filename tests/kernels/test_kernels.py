"""The accelerator against its twin, and against torch."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megasamplers import kernels
from megasamplers.kernels import twin
from tests.support.peers import ROOT

INSIDE_OUT_FROM = 214_748_364


def test_the_accelerator_was_built():
    assert kernels.native is not None


@pytest.mark.parametrize("size", [1, 2, 3, 623, 624, 625, 1249, 100_000, 2**20 + 1])
@pytest.mark.parametrize("seed", [0, 2**32 + 5, -1])
def test_a_permutation_read_in_pieces_equals_torchs(size, seed):
    expected = torch.randperm(size, generator=torch.Generator().manual_seed(seed)).numpy()
    permutation, stops = kernels.Randperm(size, seed), np.sort(np.random.default_rng(size).integers(size, size=9))
    for stop in [0, *stops, size - 1]:
        assert permutation.take(np.array([stop])) == expected[stop]
    assert (permutation.take(np.arange(size)) == expected).all()


@pytest.mark.long
@pytest.mark.parametrize("size", [INSIDE_OUT_FROM - 1, INSIDE_OUT_FROM])
def test_it_is_exact_on_both_sides_of_the_size_at_which_torch_changes_algorithm(size):
    expected, permutation = twin.randperm(size, 7), kernels.Randperm(size, 7)
    for start in range(0, size, 2**22):
        assert (permutation.take(np.arange(start, min(start + 2**22, size))) == expected[start : start + 2**22]).all()


def test_only_the_swaps_up_to_the_position_are_made():
    permutation = kernels.Randperm(10**6, 0)
    permutation.take(np.arange(10))
    assert 10 <= np.count_nonzero(permutation._table) <= 20
    assert permutation._table.nbytes == 4 * 10**6


def test_threads_can_share_a_permutation():
    permutation, parts = kernels.Randperm(2**21, 1), np.split(np.arange(2**21), 64)
    with ThreadPoolExecutor(4) as pool:
        assert (np.concatenate(list(pool.map(permutation.take, parts))) == twin.randperm(2**21, 1)).all()


def test_the_twin_refuses_a_torch_whose_randperm_has_changed(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda size, **_: torch.arange(size))
    with pytest.raises(RuntimeError, match="has changed torch.randperm"):
        twin.randperm(100, 0)


@pytest.mark.long
def test_the_accelerator_and_its_twin_agree_under_sanitizers(tmp_path):
    package = tmp_path / "megasamplers"
    shutil.copytree(ROOT / "megasamplers", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    source, include = package / "kernels" / "_native.c", sysconfig.get_path("include")
    flags = ["-O2", "-g", "-Wall", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["gcc", "-shared", "-fPIC", *flags, f"-I{include}", source, "-o", source.with_suffix(".so")], check=True
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python keeps memory until it exits, and its own allocator would hide overruns.
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    environment = {**os.environ, **environment, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, ROOT / "tests/kernels/exercise.py"], env=environment, text=True)
    assert output.strip() == str(source.with_suffix(".so"))


@pytest.mark.long
def test_the_core_tests_pass_on_the_twin_alone():
    environment = {**os.environ, "MEGASAMPLERS_NO_ACCELERATOR": "1"}
    assert "Python twin" in subprocess.check_output(
        [sys.executable, "-m", "megasamplers", "--version"], env=environment, text=True
    )
    files = ["test_frozen.py", "orders/test_orders.py", "sampling/test_token_budget.py", "compat/test_differences.py"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        *(f"tests/{file}" for file in files),
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
