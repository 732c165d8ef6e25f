"""The order of a shard's rows in one epoch, and what is left after some. Released output depends on all of it.

A lane is a run of neighbouring rows. Round r gives row r of every lane, in an order of the lanes that is new in each
round, so what is left is always the tail of each lane. The rows that are left over form one short lane. All values are
arrays, so rows of many shards are worked out together.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from megasamplers.kernels import twin
from megasamplers.orders.base import groups
from megasamplers.orders.keyed import derive, permute

LANES = 2**16  # A source has at least so many, unless it has fewer rows.
LANE_TOKENS = 2**20  # The most in a lane.
# In place of a lane's length. Both have lanes of one row.
SHUFFLED = 0  # A dataset's own rows, as a ShuffledOrder gives them.
MEGATRON = -2  # A GPTDataset's rows, which it has shuffled itself.
_SWAPS = 24


class Lanes(NamedTuple):
    rows: np.ndarray
    lane: np.ndarray
    keys: np.ndarray

    def rows_at(self, turns: np.ndarray) -> np.ndarray:
        """The row that is given at each turn."""
        rounds, places, lanes = self.rounds_at(turns)
        return self.shuffled(places, lanes, rounds) * self.width + rounds

    def turns_of(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `rows_at`."""
        (whole, short), (lanes, rounds) = np.divmod(self.rows, self.width), np.divmod(rows, self.width)
        places = self.shuffled(lanes, whole + (rounds < short), rounds, inverse=True)
        return rounds * whole + np.minimum(rounds, short) + places

    @property
    def width(self) -> np.ndarray:
        return np.maximum(self.lane, 1)

    def rounds_at(self, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each turn's round, its place in that, and how many lanes the round has."""
        whole, short = np.divmod(self.rows, self.width)
        early = turns < short * (whole + 1)  # While the short lane lasts.
        rounds, places = np.divmod(np.where(early, turns, turns - short), whole + early)
        return rounds, places, whole + early

    def shuffled(self, places: np.ndarray, lanes: np.ndarray, rounds: np.ndarray, inverse: bool = False) -> np.ndarray:
        """The lane at each place of a round."""
        found = places.copy()
        if len(these := np.flatnonzero(self.lane > 0)):
            keys, swaps = derive(self.keys[these], rounds[these]), range(_SWAPS)[:: -1 if inverse else 1]
            found[these] = _swapped(places[these], lanes[these], keys, swaps)
        if len(these := np.flatnonzero(self.lane == SHUFFLED)):
            for size, alike in groups(lanes[these]):
                keys = self.keys[some := these[alike]]
                found[some] = permute(places[some], size, keys if (keys != keys[0]).any() else keys[:1], inverse)
        return found


class Tails(NamedTuple):
    """What is left of a stream of tokens: the lanes' tails, laid end to end in the present round's order.

    The short lane's tail comes last, with the tokens that follow it and that no row holds.
    """

    rows: np.ndarray
    lane: np.ndarray
    keys: np.ndarray
    length: np.ndarray  # The tokens in a row.
    taken: np.ndarray
    round: np.ndarray
    whole: np.ndarray  # How many lanes are not short.
    passed: np.ndarray  # How many of those have given their row in this round.
    short_place: np.ndarray  # In this round, or `whole` if it has no row in it.

    @classmethod
    def of(cls, lanes: Lanes, length: np.ndarray, taken: np.ndarray) -> Tails:
        (rounds, places, count), whole = lanes.rounds_at(taken), lanes.rows // lanes.width
        short_place = np.where(count > whole, lanes.shuffled(count - 1, count, rounds, inverse=True), whole)
        return cls(*lanes, length, taken, rounds, whole, places - (short_place < places), short_place)

    def at(self, places: np.ndarray) -> Tails:
        return Tails(*(values[places] for values in self))

    def behind(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ranges of what is left, as ranges of the stream: for each piece, the range that it is of, and its ends."""
        first = self._tail_at(starts)
        owners, later = _spread(self._tail_at(stops - 1) - first + 1)
        own, tails = self.at(owners), first[owners] + later
        begins, ends = own._begin(tails), np.where(tails < own.whole, own._begin(tails + 1), stops[owners])
        shift = own._origin(tails) - begins
        return owners, np.maximum(starts[owners], begins) + shift, np.minimum(stops[owners], ends) + shift

    def ahead(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The other way round, without the parts that have been given."""
        owners, rows = rows_in(starts, stops, self.length)
        own = self.at(owners)
        lanes, inside = Lanes(*own[:3]), np.minimum(rows, own.rows - 1)
        is_left = (rows >= own.rows) | (lanes.turns_of(inside) >= own.taken)
        places = lanes.shuffled(np.minimum(rows // lanes.width, own._lanes - 1), own._lanes, own.round, inverse=True)
        tails = np.where(rows // lanes.width < own.whole, places - (places > own.short_place), own.whole)
        shift = own._begin(tails) - own._origin(tails)
        starts, stops = (
            np.maximum(starts[owners], rows * own.length),
            np.minimum(stops[owners], (rows + 1) * own.length),
        )
        return (starts + shift)[is_left], (stops + shift)[is_left]

    def shorter_than(self, tokens: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """The share of the `rest` that lies in tails of fewer tokens."""
        early, late = self._begin(self.passed), self._begin(self.whole)
        short = early * (self._longer - self.length < tokens) + (late - early) * (self._longer < tokens)
        return (short + (rest - late) * (rest - late < tokens)) / rest

    @property
    def _longer(self) -> np.ndarray:
        """The tail of a lane whose turn in this round is still to come."""
        return (np.maximum(self.lane, 1) - self.round) * self.length

    @property
    def _lanes(self) -> np.ndarray:
        return self.whole + (self.round < self.rows % np.maximum(self.lane, 1))

    def _begin(self, tails: np.ndarray) -> np.ndarray:
        """Among what is left."""
        return tails * self._longer - np.minimum(tails, self.passed) * self.length

    def _tail_at(self, tokens: np.ndarray) -> np.ndarray:
        early = tokens // np.maximum(self._longer - self.length, 1)
        late = np.minimum((tokens + self.passed * self.length) // self._longer, self.whole)
        return np.where(tokens < self._begin(self.passed), early, late)

    def _origin(self, tails: np.ndarray) -> np.ndarray:
        """Where each tail begins in the stream."""
        lanes, places = Lanes(*self[:3]), np.minimum(tails + (tails >= self.short_place), self._lanes - 1)
        rows = lanes.shuffled(places, self._lanes, self.round) * lanes.width + self.round + (tails < self.passed)
        of_whole_lanes = self.whole * self.round + self.passed
        return np.where(tails < self.whole, rows, self.whole * lanes.width + self.taken - of_whole_lanes) * self.length


def rows_in(starts: np.ndarray, stops: np.ndarray, length: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that hold part of each range of tokens: for each, which range, and its number."""
    first = starts // length
    owners, later = _spread((stops - 1) // length - first + 1)
    return owners, first[owners] + later


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _swapped(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray, swaps: range) -> np.ndarray:
    """The swap-or-not shuffle of Hoang, Morris and Rogaway. Unlike Feistel's, it takes a size for each value."""
    values, sizes = values.astype(np.uint64), sizes.astype(np.uint64)
    for swap in swaps:
        key = twin.mix(keys + np.uint64(swap))
        partners = key % sizes + sizes - values
        partners = np.minimum(partners, partners - sizes)  # Below zero, it wraps round to a huge number.
        values = np.where(twin.mix(key + np.maximum(values, partners)) >> np.uint64(63), partners, values)
    return values.astype(np.int64)
