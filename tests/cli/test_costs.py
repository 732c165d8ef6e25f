"""Work that must not grow with the square of its input. It is counted, not timed."""

import json
import random

import pytest

import megasamplers as ms
from megasamplers import kernels
from megasamplers.cli import main
from megasamplers.orders.base import SkippingOrder


def counting(monkeypatch, owner, name, measure):
    counts, original = [], getattr(owner, name)

    def counted(self, *arguments):
        result = original(self, *arguments)
        counts.append(measure(self, *arguments))
        return result

    monkeypatch.setattr(owner, name, counted)
    return counts


def test_skips_from_300_restarts_equal_cutting_one_at_a_time_and_are_not_copied_at_each(monkeypatch):
    rng, steps = random.Random(0), list(range(9000))
    skips = {restart: rng.sample(range(1, 7000), 3) for restart in range(300)}
    for numbers in skips.values():
        for number in sorted(numbers, reverse=True):
            del steps[number - 1]
    held = counting(monkeypatch, SkippingOrder, "__init__", lambda order, *_: len(order.ranges))
    order = ms.build_sampler({"name": "sequential", "micro_batch_size": 1, "skip_steps": skips}, 9000).order
    assert order.take(range(len(steps))).tolist() == steps
    assert 900 <= sum(held) < 900 * 20  # One at a time, it is 900 * 150.


@pytest.mark.parametrize(("samples", "reads"), [(4, 4), (200, 1)])
def test_samples_that_are_located_together_share_each_permutation(samples, reads, monkeypatch, capsys):
    size = 2**18 + 1000  # So that some indices have the same low bits.
    order, indices = ms.BucketedOrder(size, 1), range(0, 5 * samples, 5)
    stream = order.take(range(2 * size))
    expected = [(stream == index).nonzero()[0].tolist() for index in indices]
    made = counting(monkeypatch, kernels.Randperm, "__init__", lambda *_: 1)
    read = counting(monkeypatch, kernels.Randperm, "take", lambda _, offsets: len(offsets))
    run = ["name=random", f"total_samples={size}", "micro_batch_size=1", "--epochs", "2", "--json"]
    assert main(["locate", *run, *map(str, indices)]) == 0
    found = [[seen["position"] for seen in one["seen"]] for one in json.loads(capsys.readouterr().out)["samples"]]
    assert found == expected
    assert len(made) == 2 and sum(read) <= 2 * reads * size
