"""The definition of each kernel, in NumPy and torch. The C accelerator must give the same output."""

from __future__ import annotations

import numpy as np

_ROUNDS = 12
_FROZEN_RANDPERM = [4, 1, 7, 5, 3, 9, 0, 8, 6, 2]  # Ten entries, seed 0.


def randperm(size: int, seed: int) -> np.ndarray:
    """`torch.randperm(size)` from a CPU generator with that seed."""
    import torch

    def draw(size: int, seed: int) -> np.ndarray:
        generator = torch.Generator("cpu").manual_seed(seed)
        dtype = torch.int32 if size < 2**31 else torch.int64
        return torch.randperm(size, generator=generator, dtype=dtype, device="cpu").numpy()

    if draw(10, 0).tolist() != _FROZEN_RANDPERM:
        raise RuntimeError(
            f"torch {torch.__version__} has changed torch.randperm, so it would give another sample order. "
            "Reinstall megasamplers with a C compiler at hand: its accelerator keeps the original order."
        )
    return draw(size, seed)


def mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def first_bytes(values: np.ndarray, salt: int, out: np.ndarray, counts: np.ndarray) -> None:
    """Writes the highest byte of each `mix(salt + value)` to `out`, and adds how often each byte occurs to `counts`."""
    out[:] = mix(values.astype(np.uint64) + np.uint64(salt)) >> np.uint64(56)
    counts += np.bincount(out, minlength=256)


def _scramble(half: np.ndarray, keys: np.ndarray, round_: int) -> np.ndarray:
    low, high = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
    word = (half.astype(np.uint32) ^ (low + np.uint32(round_ * 0x9E3779B9 % 2**32))) * np.uint32(0x85EBCA6B)
    word = ((word ^ (word >> 16)) + high) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return (word ^ (word >> 16)).astype(np.int64)


def feistel(values: np.ndarray, size: int, keys: np.ndarray, inverse: bool = False) -> np.ndarray:
    """A keyed permutation of range(size), applied to each value.

    A value is a row and a column of a near-square grid. Each round shifts one by a hash of the other, which can be
    undone. A result in the grid's few spare cells is encrypted again until it is below `size`. Shifts are sums and
    not XORs so that any number of rows works, and so that odd permutations occur as often as even ones.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    rows, mask = ((size - 1) >> bits) + 1, (1 << bits) - 1
    sign = -1 if inverse else 1
    result, pending = values.copy(), np.arange(len(values))
    while len(pending):
        own_keys = keys if len(keys) == 1 else keys[pending]
        row, column = result[pending] >> bits, result[pending] & mask
        for round_ in range(_ROUNDS)[::sign]:
            if round_ % 2 == 0:
                row = (row + sign * (_scramble(column, own_keys, round_) * rows >> 32)) % rows
            else:
                column = (column + sign * _scramble(row, own_keys, round_)) & mask
        result[pending] = row << bits | column
        pending = pending[result[pending] >= size]
    return result


def cut_batches(lengths: np.ndarray, max_tokens: int, max_sentences: int, multiple: int) -> np.ndarray:
    """Where each batch ends, when each takes the longest run whose count times longest length fits the limits.

    A run of more than `multiple` is rounded down to a multiple. A sample that is too long by itself goes alone.
    """
    by_tokens = np.where(lengths > 0, max_tokens // np.maximum(lengths, 1), len(lengths))
    most_beside = np.minimum(by_tokens, max_sentences).tolist()
    ends, start = [], 0
    while start < len(lengths):
        count, room = 0, len(lengths) - start
        while count < room and count < (room := min(room, most_beside[start + count])):
            count += 1
        start += count - count % multiple if count > multiple else max(count, 1)
        ends.append(start)
    return np.array(ends, dtype=np.int64)


def cut_group(
    lengths: np.ndarray, key: int | None, first: int, begin: int, end: int, skip: int, wanted: int
) -> list[tuple[int, int, int, int]] | None:
    """Up to `wanted` tokens, after the first `skip`, of documents that are laid end to end in the order of `key`.

    The documents are numbered from `first`, and are stored from offset `begin` to `end`. The result is None if their
    lengths say otherwise. Each piece is a document, a start and a stop in it, and where that start is stored.
    """
    lengths = lengths.astype(np.int64)
    if lengths.min() < 0 or lengths.sum() != end - begin:
        return None
    order = np.arange(len(lengths))
    order = order if key is None else feistel(order, len(order), np.array([key], np.uint64))
    order = order[lengths[order] > 0]
    stops = np.cumsum(lengths[order]) - skip
    starts = stops - lengths[order]
    used = (stops > 0) & (starts < wanted)
    order, inside, stops = order[used], np.maximum(-starts[used], 0), np.minimum(stops, wanted)[used] - starts[used]
    stored = begin + (np.cumsum(lengths) - lengths)[order] + inside
    return list(zip((order + first).tolist(), inside.tolist(), stops.tolist(), stored.tolist(), strict=True))


def place_by_key(keys: np.ndarray, places: np.ndarray, table: np.ndarray, first: int) -> None:
    """One piece of a counting sort: `first + i` goes to `table[places[keys[i]]]`, and that place moves on by one."""
    order, counts = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=len(places))
    table[(places - np.cumsum(counts) + counts)[keys[order]] + np.arange(len(keys))] = order + first
    places += counts
