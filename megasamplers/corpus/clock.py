"""Turns trained samples into tokens and back, over every length that a run has had."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

from megasamplers._values import pairs, shown, whole
from megasamplers.errors import NoTokensError, SamplerConfigError


class Clock(NamedTuple):
    lengths: tuple[tuple[int, int], ...] = ()  # Each with the count that it holds from. Empty if rows have no length.

    @classmethod
    def read(cls, saved: Any) -> Clock:
        lengths = [(whole("a count", n), whole("a length", length, 1)) for n, length in pairs("seq_lengths", saved)]
        if lengths and (lengths[0][0] or any(now[0] <= before[0] for before, now in pairwise(lengths))):
            raise SamplerConfigError(f"the counts in seq_lengths={shown(saved)} must start at 0 and ascend.")
        return cls(tuple(lengths))

    def continued(self, count: int, length: int | None) -> Clock:
        """This clock up to `count`, and rows of that length from there."""
        earlier = tuple(entry for entry in self.lengths if entry[0] < count)
        if length is None:
            return Clock()
        return Clock(earlier if earlier and earlier[-1][1] == length else (*earlier, (count if earlier else 0, length)))

    @property
    def length(self) -> int:
        """Today's."""
        if not self.lengths:
            raise NoTokensError("The corpus's rows have no one length, so tokens can't be counted. Set seq_length.")
        return self.lengths[-1][1]

    def tokens(self, count: int) -> int:
        """In the first `count` samples."""
        earlier = sum((min(stop, count) - min(start, count)) * n for (start, n), (stop, _) in pairwise(self.lengths))
        return earlier + self.length * max(count - self.lengths[-1][0], 0)

    def floor(self, tokens: int) -> int:
        """The most samples that hold no more than that."""
        start, length = next(entry for entry in reversed(self.lengths) if self.tokens(entry[0]) <= tokens)
        return start + (tokens - self.tokens(start)) // length

    def ceil(self, tokens: int) -> int:
        """The fewest that hold at least that."""
        return self.floor(tokens - 1) + 1 if tokens else 0
