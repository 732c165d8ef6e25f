"""ShuffledOrder can never be changed, so it has to pass for a uniformly random permutation now.

Each statistic is a chi-square as a z-score. The seeds are fixed, so nothing here is flaky, and a true shuffle stays
below the limit with odds of about a thousand to one over all the statistics together.
"""

import itertools
import math
from collections import Counter

import numpy as np
import pytest

import megasamplers as ms
from megasamplers import kernels
from megasamplers.kernels import twin
from megasamplers.orders import keyed, shuffled

LIMIT = 5
COUNT = 2**16
SIZES = [2**20, 2**20 + 1, 10**6 + 3, 2**32 + 1, 10**12, 2**60 - 1]
STRIDES = [1, 2, 8, 1000, 2**10, 2**16, 2**20, 2**30]


def z_score(cells, categories):
    expected = len(cells) / categories
    chi_square = ((np.bincount(cells, minlength=categories) - expected) ** 2 / expected).sum()
    spread = 2 / (9 * (categories - 1))  # Wilson and Hilferty's cube root makes it normal.
    return ((chi_square / (categories - 1)) ** (1 / 3) - 1 + spread) / math.sqrt(spread)


def top(values, size):
    return (values / size * 16).astype(np.int64).clip(max=15)


def relation(first, second, size):
    """The strongest sign that two runs of values have to do with each other."""
    difference = (second - first) % size
    return max(
        z_score(first % 16 * 16 + second % 16, 256),
        z_score(first % 7 * 7 + second % 7, 49),
        z_score(top(first, size) * 16 + top(second, size), 256),
        z_score(first % 16 * 16 + top(second, size), 256),
        z_score(top(difference, size) * 16 + difference % 16, 256),
    )


def structure(size):
    """The strongest relation between a position and its sample, or between samples a stride apart."""
    order, random = ms.ShuffledOrder(size, seed=11), np.random.default_rng(0)
    worst = -math.inf
    for stride in (stride for stride in STRIDES if stride < size // 4):
        positions = np.unique(random.integers(size - stride, size=COUNT))
        worst = max(worst, relation(order.take(positions), order.take(positions + stride), size))
        run = order.take(range(0, min(size, COUNT * stride), stride))
        if len(run) >= 2**13:
            worst = max(worst, relation(run[:-1:2], run[1::2], size))
    positions = np.unique(random.integers(size, size=COUNT))
    return max(worst, relation(positions, order.take(positions), size))


def kinship(size):
    """The strongest relation between any two of several seeds and epochs, and the most samples that two share."""
    runs = [
        ms.ShuffledOrder(size, seed).take(range(epoch * size, epoch * size + COUNT))
        for seed, epoch in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2**32, 0)]
    ]
    pairs = list(itertools.combinations(runs, 2))
    return max(relation(a, b, size) for a, b in pairs), max((a == b).sum() for a, b in pairs)


def pairs_over_keys(size, first, second):
    """How far from independent two positions' samples are, over many epochs of a small order."""
    order, starts = ms.ShuffledOrder(size, seed=5), np.arange(40 * size, dtype=np.int64) * size
    difference = (order.take(starts + second) - order.take(starts + first)) % size
    return z_score(difference - 1, size - 1)


@pytest.mark.parametrize("size", sorted({2**k + offset for k in range(1, 18) for offset in (-1, 0, 1)}))
def test_it_is_a_bijection_at_and_beside_each_power_of_two(size):
    for block_size in (1, 7, 300):
        epochs = ms.ShuffledOrder(size, 3, block_size).take(range(2 * size)).reshape(2, size)
        assert (np.sort(epochs) == np.arange(size)).all()


@pytest.mark.parametrize(
    "size", [2**k + offset for k in (31, 32, 40, 61) for offset in (-1, 0, 1)] + [2**62 - 1, 2**62]
)
def test_it_is_invertible_at_sizes_too_large_to_enumerate(size):
    for block_size in (1, 1000):
        order = ms.ShuffledOrder(size, 3, block_size)
        for position in (0, size // 3, size - 1):
            assert order.locate(order.take([position]).item()) == position


def test_all_120_orders_of_five_samples_are_equally_likely_over_seeds():
    counts = Counter(tuple(ms.ShuffledOrder(5, seed).take(range(5)).tolist()) for seed in range(12_000))
    assert len(counts) == 120
    assert abs(z_score(np.repeat(np.arange(120), list(counts.values())), 120)) < 3


@pytest.mark.parametrize("size", [257, 512, 1024])
def test_odd_permutations_are_as_likely_as_even_ones(size):
    epochs = ms.ShuffledOrder(size).take(range(200 * size)).reshape(200, size)
    odd = sum(int(np.triu(epoch[:, None] > epoch).sum()) % 2 for epoch in epochs)
    assert 70 < odd < 130


@pytest.mark.parametrize("size", SIZES)
def test_residues_differences_and_ranges_show_no_structure_at_any_stride(size):
    assert structure(size) < LIMIT


@pytest.mark.parametrize("size", SIZES)
def test_epochs_and_seeds_are_unrelated(size):
    strongest, shared = kinship(size)
    assert strongest < LIMIT
    assert shared <= 3


@pytest.mark.parametrize("size", [100, 257, 272, 513, 1025])
def test_small_orders_keep_no_pair_of_positions_together(size):
    assert max(pairs_over_keys(size, 0, other) for other in (1, 16, 32, size - 1)) < LIMIT


@pytest.mark.parametrize("rounds", [2, 3])
def test_these_tests_reject_a_cipher_with_too_few_rounds(rounds, monkeypatch):
    monkeypatch.setattr(kernels, "native", None)
    monkeypatch.setattr(twin, "_ROUNDS", rounds)
    assert max(structure(2**20), *(pairs_over_keys(257, 0, other) for other in (1, 32))) > LIMIT


def test_these_tests_reject_a_round_function_whose_low_bits_never_mix(monkeypatch):
    monkeypatch.setattr(kernels, "native", None)
    monkeypatch.setattr(twin, "_scramble", lambda half, keys, n: (half * 0x85EBCA6B + n + int(keys[0]) % 99) % 2**32)
    assert structure(2**20) > LIMIT


def test_these_tests_reject_keys_made_by_adding_seed_and_epoch(monkeypatch):
    monkeypatch.setattr(shuffled, "derive", lambda seed, epochs: keyed.derive(0, seed + epochs))
    assert kinship(2**20)[0] > LIMIT


def test_blocks_keep_neighbours_together_and_are_shuffled_inside_and_out():
    order = ms.ShuffledOrder(1003, block_size=10)
    epochs = order.take(range(2006)).reshape(2, -1)
    for epoch in epochs:
        blocks = [block for block, _ in itertools.groupby((epoch // 10).tolist())]
        assert sorted(blocks) == list(range(101)) != blocks
        assert len({tuple(epoch[epoch // 10 == block] % 10) for block in blocks}) > 95
    assert (epochs[0] // 10 != epochs[1] // 10).mean() > 0.9


def test_no_sample_is_left_out_and_partners_change():
    group = [
        ms.PretrainingSampler(ms.ShuffledOrder(10), micro_batch_size=2, data_parallel_rank=rank, data_parallel_size=2)
        for rank in range(2)
    ]
    batches = [batch for _ in range(50) for sampler in group for batch in sampler]
    assert Counter(index for batch in batches for index in batch) == dict.fromkeys(range(10), 50)
    assert len({frozenset(batch) for batch in batches}) > 40


def test_a_dataset_smaller_than_a_step_is_served_across_epochs():
    sampler = ms.PretrainingSampler(ms.ShuffledOrder(3), micro_batch_size=4)
    assert Counter(index for _ in range(3) for batch in sampler for index in batch) == {0: 4, 1: 4, 2: 4}
