"""The packed order is made in pieces. Here it meets its definition, which is written whole, and its promised costs."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megasamplers import ShuffledOrder, TokenBudgetSampler
from megasamplers.kernels import twin
from megasamplers.orders.budget import batches, by_length
from megasamplers.orders.budget import order as packed
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.budget.pieces import Cache
from megasamplers.orders.keyed import derive


def batches_by_definition(order, lengths, epoch):
    samples = np.flatnonzero((lengths <= order.max_tokens) | (order.oversized == "alone"))
    ties = derive(~derive(order.seed, epoch), samples) if order.shuffle else samples
    samples = samples[np.lexsort((ties, lengths[samples]))]
    limits = order.max_tokens, order.max_sentences or 2**62, order.required_batch_size_multiple
    cut = np.split(samples, twin.cut_batches(lengths[samples], *limits)[:-1])
    turns = range(epoch * len(cut), (epoch + 1) * len(cut))
    return [cut[number] for number in ShuffledOrder(len(cut), order.seed).take(turns)] if order.shuffle else cut


def check(order, lengths, random):
    for epoch in (2, 0, 10**9):
        expected = batches_by_definition(order, lengths, epoch)
        samples, starts = np.concatenate(expected), order.epoch_start(epoch) + np.cumsum([0, *map(len, expected)])
        for number in random.integers(len(expected), size=20).tolist():  # Before anything has been read in order.
            batch = epoch * len(expected) + number
            assert order.batches.start(batch) == starts[number]
            assert order.batches.at(int(starts[number])) == order.batches.at(int(starts[number + 1]) - 1) == batch
        offsets = random.permutation(len(samples))
        assert np.array_equal(order.take(starts[0] + offsets), samples[offsets])
        assert order.locate(samples[offsets[0]], epoch) == starts[0] + offsets[0]
    padded = sum(len(batch) * lengths[batch].max() for batch in expected)
    assert order.padding_waste == pytest.approx(1 - lengths[samples].sum() / padded)


@pytest.mark.parametrize("seed", range(40))
def test_tiny_pieces_give_the_order_of_the_definition(seed, monkeypatch):
    sizes = {(packed, "_CHUNK"): 16, (by_length, "_CHUNK"): 50, (by_length, "_FEW"): 8, (by_length, "_MANY"): 30}
    for (module, name), size in (sizes | {(batches, "_BLOCK"): 4}).items():
        monkeypatch.setattr(module, name, size)
    random = np.random.default_rng(seed)
    scale = int(random.choice([1, 10**6]))
    lengths = np.r_[1, random.geometric(random.choice([1, 0.3, 0.02]), 400) - seed % 2] * scale
    limits = int(random.choice([6, 40, 300])) * scale, random.choice([None, 7]), int(random.choice([1, 3, 8]))
    check(BudgetOrder(lengths, *limits, seed % 5 > 0, seed, random.choice(["skip", "alone"])), lengths, random)


def test_pieces_of_the_real_size_do_too():
    random = np.random.default_rng(0)
    lengths = random.lognormal(5, 1, 600_000).astype(int).clip(1, 150)  # Half of them are equal.
    check(BudgetOrder(lengths, 4096, None, 8, True, 1, "raise"), lengths, random)


def test_a_first_batch_sorts_little_and_epochs_in_turn_sort_nothing_twice(monkeypatch):
    hashed = []
    monkeypatch.setattr(by_length, "derive", lambda key, labels: hashed.append(np.size(labels)) or derive(key, labels))
    order = BudgetOrder(np.full(10**6, 100), 1000, None, 1, True, 0, "raise")
    positions = [range(order.epoch_start(epoch), order.epoch_start(epoch) + 10) for epoch in range(3)]
    first, work = [order.take(each).tolist() for each in positions], sum(hashed)
    assert 0 < work < 30_000
    assert [order.take(each).tolist() for each in positions * 5] == first * 5
    assert sum(hashed) == work


@pytest.mark.parametrize("max_tokens", [1, 1000])
def test_the_sampler_keeps_4_bytes_a_sample_however_many_batches_and_needs_8_to_start(max_tokens):
    lengths = np.ones(4 * 10**6, np.uint16)
    tracemalloc.start()
    try:
        sampler = TokenBudgetSampler(lengths, max_tokens=max_tokens)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(sampler) == len(lengths) // max_tokens
    assert kept < 4.5 * len(lengths) and peak < 9 * len(lengths)


def test_threads_can_share_an_order_and_a_copy_leaves_its_pieces_behind():
    lengths, positions = np.arange(50_000) % 40, np.arange(500_000)
    order, other = (BudgetOrder(lengths, 100, None, 1, True, 0, "raise") for _ in range(2))
    size = len(pickle.dumps(order))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            np.concatenate(list(pool.map(order.take, np.split(positions, 100)))), other.take(positions)
        )
    assert len(pickle.dumps(order)) == size


def test_a_cache_drops_what_was_used_longest_ago():
    cache, made = Cache(25_000), []
    for key in "abacab":
        cache.get(key, lambda key=key: made.append(key) or (np.zeros(10_000, np.uint8),))
    assert made == ["a", "b", "c", "b"]
