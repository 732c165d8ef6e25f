import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from megasamplers import SamplerConfigError, kernels
from megasamplers.compat.fairseq import batch_by_size
from tests.support import peers


def as_lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    ("lengths", "max_tokens", "multiple", "sizes"),
    [
        ([2, 2, 3, 3, 5, 5], 10, 1, [3, 2, 1]),
        ([1] * 11, 7, 4, [4, 4, 3]),
        ([1] * 6 + [8], 8, 4, [4, 2, 1]),
        ([1] * 10, 100, 4, [8, 2]),
        ([4] * 10, 32, 8, [8, 2]),
    ],
)
def test_worked_examples_have_fairseqs_batch_sizes(lengths, max_tokens, multiple, sizes):
    batches = batch_by_size(range(len(lengths)), lengths.__getitem__, None, max_tokens, None, multiple)
    assert [len(batch) for batch in batches] == sizes
    assert all(batch.dtype == np.int64 for batch in batches)


@pytest.mark.parametrize("accelerator", [kernels.native, None], ids=["accelerator", "twin"])
def test_batches_equal_compiled_fairseqs_over_a_dense_grid(accelerator, monkeypatch):
    monkeypatch.setattr(kernels, "native", accelerator)
    random = np.random.default_rng(0)
    grid = itertools.product([1, 2, 3, 9, 42], [-1, 0, 9, 10, 25, 64], [-1, 0, 1, 3, 8], [1, 2, 3, 4, 8], range(3))
    for count, max_tokens, max_sentences, multiple, arrangement in grid:
        sizes = random.integers(0, 10, count)
        indices = [random.permutation(count), sizes.argsort(), (-sizes).argsort()][arrangement]
        limits = max_tokens, max_sentences, multiple
        expected = as_lists(peers.fairseq().batch_by_size_vec(indices, sizes[indices], *limits))
        assert as_lists(batch_by_size(indices, None, sizes[indices], *limits)) == expected, (sizes[indices], limits)
        assert as_lists(batch_by_size(indices, sizes.__getitem__, None, *limits)) == expected, (sizes[indices], limits)


@pytest.mark.parametrize(
    "choose",
    [
        lambda random: random.permutation(20_000),
        lambda random: random.permutation(20_000)[:15_000],
        lambda random: random.permutation(20_000)[:5000],
        lambda random: random.integers(0, 20_000, 30_000),
        lambda random: random.integers(-9000, 9000, 10_000),
    ],
    ids=["all", "most", "few", "repeats", "negative"],
)
def test_the_function_is_asked_about_the_given_indices_only(choose):
    random = np.random.default_rng(1)
    sizes, indices = random.integers(1, 100, 20_000), choose(random)
    known = {index: sizes[index] for index in indices.tolist()}
    expected = peers.fairseq().batch_by_size_fn(indices, known.__getitem__, 1000, 16, 4)
    assert as_lists(batch_by_size(indices, known.__getitem__, None, 1000, 16, 4)) == as_lists(expected)


@pytest.mark.parametrize("form", [list, tuple, iter, torch.tensor, lambda values: np.array(values, np.int32)])
def test_indices_and_lengths_may_be_any_iterable(form):
    assert as_lists(batch_by_size(form([7, 5, 6]), None, form([2, 2, 4]), max_tokens=4.0)) == [[7, 5], [6]]


@pytest.mark.parametrize("kind", [float, np.float32, np.uint8, torch.tensor, lambda n: torch.tensor(float(n))])
def test_the_function_may_return_any_whole_number(kind):
    assert as_lists(batch_by_size([1, 2, 4], kind, max_tokens=4)) == [[1, 2], [4]]


def test_no_indices_give_no_batches():
    assert batch_by_size([], None, max_tokens=8) == batch_by_size([], None, [], max_tokens=8) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4, 9], None, [3, 518], 512), r"1 of 2 samples are longer than max_tokens=512.*indices \[9\]"),
        (([0, 1], None, [3], 8), "num_tokens_vec has 1 entries, but indices has 2"),
        (([0, 1], None, None, 8), "num_tokens_fn=None must be a function"),
        (([0, 1], [3, 2.5].__getitem__, None, 8), r"num_tokens_fn\(1\)=2.5 is not a whole number"),
        (([0, 1], [3, -2].__getitem__, None, 8), r"num_tokens_fn\(1\)=-2 is too small"),
        (([0, 1], {0: 3}.get, None, 8), r"num_tokens_fn\(1\)=None is not a number"),
        (([0.5], None, [3], 8), "indices=.* must be a flat list"),
        ((3, None, [3], 8), "indices=3 must be a flat list"),
        (([0], None, [3], 8, None, 0), "required_batch_size_multiple=0 is too small"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(SamplerConfigError, match=message):
        batch_by_size(*arguments)


def test_it_needs_neither_torch_nor_infinibatch():
    script = (
        "import sys; sys.modules.update(torch=None, infinibatch=None)\n"
        "from megasamplers.compat.fairseq import BaseBatchGen, batch_by_size\n"
        "print(len(batch_by_size(range(6), lambda index: 2, max_tokens=4)), BaseBatchGen().epoch)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 1\n"


def test_the_benchmark_times_both_forms():
    script = peers.ROOT / "scripts/benchmarks/batch_by_size.py"
    command = [sys.executable, script, "--samples", "20000", "--max-tokens", "4096", "--repeats", "1", "--json"]
    rows = json.loads(subprocess.check_output(command))
    assert [row["lengths"] for row in rows] == ["num_tokens_vec", "num_tokens_fn"]
    assert rows[0]["batches"] == rows[1]["batches"] > 100
