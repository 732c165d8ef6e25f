"""Drives every path of the accelerator without torch, for a build with sanitizers. Prints which build that was."""

import numpy as np

from megasamplers import kernels
from megasamplers.kernels import twin

random = np.random.default_rng(0)

for size in (1, 2, 191, 192, 193, 623, 624, 625, 5000):
    expected = list(range(size))
    for i, draw in enumerate(np.random.RandomState(9).randint(2**32, size=size, dtype=np.uint32).tolist()):
        j = i + draw % (size - i)
        expected[i], expected[j] = expected[j], expected[i]
    permutation = kernels.Randperm(size, 9)
    for stop in (size // 3, size // 2, size - 1):
        assert permutation.take(np.arange(stop + 1)).tolist() == expected[: stop + 1]

table = np.zeros(214_748_364, np.uint32)  # The smallest size for the inside-out form, on the heap that ASan watches.
kernels.native.randperm(table, np.zeros(625, np.uint32), 0, 1)
assert np.count_nonzero(table[:1000]) > 990

for size in (1, 2, 5, 257, 1024, 1025, 10**6, 2**32 + 1, 10**12, 2**62 - 1, 2**62):
    for count in (0, 1, 255, 256, 257, 1000):
        values = np.append(random.integers(size, size=count), size - 1)[-count:][:count]
        for keys in (random.integers(2**64, size=n, dtype=np.uint64) for n in {1, count}):
            encrypted = kernels.feistel(values, size, keys)
            assert (encrypted == twin.feistel(values, size, keys)).all()
            assert (twin.feistel(encrypted, size, keys, inverse=True) == values).all()

for _ in range(500):
    lengths = random.integers(0, random.choice([3, 20, 2**62]), size=random.integers(60))
    limits = (
        int(random.choice([1, 10, 40, 2**63 - 1])),
        int(random.choice([1, 5, 2**63 - 1])),
        int(random.integers(1, 6)),
    )
    assert kernels.cut_batches(lengths, *limits).tolist() == twin.cut_batches(lengths, *limits).tolist()

for _ in range(300):
    lengths = random.integers(-(random.random() < 0.05), random.choice([2, 9, 2**31]), size=random.integers(1, 2049))
    total, key = int(lengths.sum()), [None, int(random.integers(2**64, dtype=np.uint64))][random.integers(2)]
    cut = (
        key,
        7,
        2**40,
        2**40 + total + (random.random() < 0.05),
        int(random.integers(abs(total) + 1)),
        int(2 ** random.uniform(0, 42)),
    )
    assert kernels.cut_group(lengths, *cut) == twin.cut_group(lengths, *cut)

for kernel in (kernels, twin):
    keys, table = random.integers(50, size=1000), np.zeros(1000, np.uint32)
    places = np.cumsum(np.bincount(keys)) - np.bincount(keys)
    for first in (0, 500):
        kernel.place_by_key(keys[first : first + 500], places, table, first)
    assert table.tolist() == np.argsort(keys, kind="stable").tolist()

for count in (0, 1, 1000):
    values, salt = random.integers(2**62, size=count), int(random.integers(2**64, dtype=np.uint64))
    ours, twins = ((np.zeros(count, np.uint8), np.ones(256, np.int64)) for _ in range(2))
    kernels.first_bytes(values, salt, *ours)
    twin.first_bytes(values, salt, *twins)
    assert all(map(np.array_equal, ours, twins))

words, numbers, key = np.zeros(625, np.uint32), np.zeros(4, np.int64), np.zeros(1, np.uint64)
for function, arguments in [
    ("randperm", (words[:4].copy(), words[:9], 0, 1)),
    ("randperm", (words[:4].copy(), words, 0, 5)),
    ("randperm", (numbers, words, 0, 1)),
    ("feistel", (numbers + 5, 5, key)),
    ("feistel", (numbers - 1, 5, key)),
    ("feistel", (numbers[::2], 5, key)),
    ("feistel", (numbers, 0, key)),
    ("feistel", (numbers, 5, key[:0])),
    ("cut_group", (bytes(4 * 2049), True, 0, 0, 0, 0, 0, 1)),
    ("cut_group", (bytes(4), True, 0, 0, 0, 0, -1, 1)),
    ("place_by_key", (numbers + 4, numbers.copy(), words.copy(), 0)),
    ("place_by_key", (numbers, numbers + 623, words.copy(), 0)),
    ("first_bytes", (numbers, 0, np.zeros(3, np.uint8), np.zeros(256, np.int64))),
    ("first_bytes", (numbers, 0, np.zeros(4, np.uint8), np.zeros(255, np.int64))),
    ("cut_batches", (numbers, numbers[:2].copy(), 1, 1, 1)),
    ("cut_batches", (numbers, numbers.copy(), 1, 1, 0)),
]:
    try:
        getattr(kernels.native, function)(*arguments)
    except (TypeError, ValueError):
        continue
    raise AssertionError(f"{function} took {arguments}")

print(kernels.native.__file__)
