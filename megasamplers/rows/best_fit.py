"""Best-fit-decreasing on a histogram of lengths. Released rows depend on every choice here.

Rows with the same lengths so far are handled together, so the work grows with the distinct lengths, and not with the
documents. The result has no entry for a row or a document, and yet any row can be read from it at once.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator

import numpy as np


class BestFit:
    """A tree of placements. Each puts `each` documents of one size into each of `rows` rows, which it takes from the
    rows of its parent, or opens if it has none. The rows that nothing took from a placement are finished.

    A *slot* is a document's place when all are sorted from the largest size down. Placements use slots in that order.
    """

    def __init__(self, sizes: list[int], counts: list[int], capacity: int) -> None:
        """There are `counts[i]` documents of `sizes[i]`, and the sizes descend."""
        table = np.array(_place(sizes, counts, capacity), np.int64).reshape(-1, 8).T
        self._parent, self._first_row, self._rows, self._size, self._each, tokens, squares, self._taken = table
        self._totals = np.stack([tokens, squares], axis=1)
        self._slots = np.concatenate([[0], np.cumsum(self._rows * self._each)])
        self._finished = np.concatenate([[0], np.cumsum(self._rows - self._taken)])
        self.rows = int(self._finished[-1])

    def slots_of(self, row: int) -> Iterator[tuple[int, range]]:
        """Each size in a row, with its slots."""
        node = bisect_right(self._finished, row) - 1
        inside = row - int(self._finished[node]) + int(self._taken[node])
        while node >= 0:
            each = int(self._each[node])
            first = int(self._slots[node]) + inside * each
            yield int(self._size[node]), range(first, first + each)
            node, inside = int(self._parent[node]), inside + int(self._first_row[node])

    def row_of(self, slot: int) -> int:
        node = bisect_right(self._slots, slot) - 1
        inside = (slot - int(self._slots[node])) // int(self._each[node])
        while inside < self._taken[node]:
            node = int(np.flatnonzero((self._parent == node) & (self._first_row <= inside))[-1])
            inside -= int(self._first_row[node])
        return int(self._finished[node]) + inside - int(self._taken[node])

    def totals(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the sum of its sizes and the sum of their squares."""
        return self._totals[np.searchsorted(self._finished, rows, "right") - 1]


def rows_needed(sizes: list[int], counts: list[int], capacity: int) -> int:
    """`BestFit.rows`, several times sooner: it only counts the rows that have each amount of room."""
    spaces, rows_with, opened = [capacity], {capacity: sum(counts)}, 0
    for size, left in zip(sizes, counts, strict=True):
        while left:
            space = spaces[best := bisect_left(spaces, size)]
            each = space // size if space // size < left else left
            rows, there = left // each, rows_with[space]
            if rows < there:
                rows_with[space] = there - rows
            else:
                rows = there
                del rows_with[space], spaces[best]
            if space == capacity:
                opened += rows
            left, space = left - rows * each, space - each * size
            if space in rows_with:
                rows_with[space] += rows
            else:
                rows_with[space] = rows
                insort(spaces, space)
    return opened


def _place(sizes: list[int], counts: list[int], capacity: int) -> list[list[int]]:
    """Each placement as: parent, first row among the parent's, rows, size, each, tokens, squares, rows taken."""
    placements: list[list[int]] = []
    spaces: list[int] = []  # Sorted: the room that some unfinished row has left.
    with_space: dict[int, list[int]] = {}  # The placements whose rows have that room.
    for size, left in zip(sizes, counts, strict=True):
        while left:
            best = bisect_left(spaces, size)
            space = spaces[best] if best < len(spaces) else capacity
            # A row that has just taken a document is the best fit for the next one too, until it is full.
            each = min(space // size, left)
            parent, first, rows, tokens, squares = -1, 0, left // each, 0, 0
            if best < len(spaces):
                parent = with_space[space][-1]
                _, _, there, _, _, tokens, squares, first = placements[parent]
                rows = min(rows, there - first)
                placements[parent][-1] += rows
                if first + rows == there:
                    with_space[space].pop()
                    if not with_space[space]:
                        del with_space[space], spaces[best]
            left, space = left - rows * each, space - each * size
            if space not in with_space:
                insort(spaces, space)
            with_space.setdefault(space, []).append(len(placements))
            placements.append([parent, first, rows, size, each, tokens + each * size, squares + each * size**2, 0])
    return placements
