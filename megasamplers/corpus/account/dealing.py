"""How a source deals its turns to its shards."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from megasamplers.orders.mix import Mix


class Dealer:
    """Deals in proportion to what each shard has left, so that all end together. Whole epochs follow."""

    def __init__(self, shards: np.ndarray, left: np.ndarray, rows: np.ndarray) -> None:
        self.shards, self._left, self._rows = shards, left, rows
        self._all_left, self._all_rows = int(left.sum()), int(rows.sum())

    @cached_property
    def _rest(self) -> Mix:
        return Mix([0], self._left.astype(object)[None], carry=False)

    @cached_property
    def _whole(self) -> Mix:
        is_whole = np.array_equal(self._left, self._rows)  # Not the sums: Megatron may leave a file several epochs.
        return self._rest if is_whole else Mix([0], self._rows.astype(object)[None], carry=False)

    def deal(self, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each turn, its shard and how many earlier turns went there."""
        places, taken, later = np.empty_like(turns), np.empty_like(turns), turns >= self._all_left
        if not later.all():
            places[~later], taken[~later] = self._rest.deal(turns[~later])
        if later.any():
            epochs, inside = np.divmod(turns[later] - self._all_left, self._all_rows)
            found, inside = self._whole.deal(inside)
            places[later], taken[later] = found, self._left[found] + epochs * self._rows[found] + inside
        return self.shards[places], taken

    def taken(self, turns: int) -> tuple[np.ndarray, np.ndarray]:
        """What that many turns take from each shard, and leave. An epoch begins only with its first row."""
        if turns <= self._all_left:
            return (taken := self._rest.counts(turns)), self._left - taken
        epochs, last = divmod(turns - self._all_left - 1, self._all_rows)
        inside = self._whole.counts(last + 1)
        return self._left + epochs * self._rows + inside, self._rows - inside

    def turn_of(self, shard: int, taken: int) -> int:
        place = int(np.argmax(self.shards == shard))
        epochs, inside = divmod(taken - int(self._left[place]), int(self._rows[place]))
        if epochs < 0:
            return self._rest.position_of(place, taken) or 0
        return self._all_left + epochs * self._all_rows + (self._whole.position_of(place, inside) or 0)
