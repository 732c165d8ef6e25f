"""Several sources mixed by weight."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from megasamplers._values import listed, number, pairs, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders.base import Order, as_skipping, groups, mismatch
from megasamplers.orders.mix import Mix

MAX_SOURCES = 100_000
_MAX_NESTING = 16  # Keeps the state within its limit of 64 levels.


class BlendedOrder(Order):
    """Draws from each order in proportion to its weight. Indices count through the sources as in a ConcatDataset.

    A source that runs out goes on to its own next epoch. An epoch of the blend, which sets the length of one loop over
    a sampler, is as many positions as the sources have samples.

    Args:
        orders: One for each source.
        weights: One for each source. They are kept as whole numbers in lowest terms, so 0.1 : 0.3 is 1 : 3.
        changes: Maps a position to the weights that hold from there on. Every source goes on where it was.
        names: Label the sources in reports and in saved state.

    Raises:
        SamplerConfigError: If the lists differ in length, a weight is negative, or all are 0.

    >>> BlendedOrder([SequentialOrder(10), SequentialOrder(2)], [1, 1]).take(range(8)).tolist()
    [0, 10, 1, 11, 2, 10, 3, 11]
    """

    kind = "blended"
    arguments = ("orders", "weights", "changes", "names")

    def __init__(
        self,
        orders: Sequence[Order],
        weights: Sequence[float],
        changes: Mapping[int, Sequence[float]] | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        self.orders: tuple[Order, ...] = tuple(listed("orders", orders))
        whole("the number of sources in the blend", len(self.orders), 1, MAX_SOURCES)
        for order in self.orders:
            if not isinstance(order, Order) or order.pads:
                raise SamplerConfigError(f"orders holds {shown(order)}. Give one order for each source.")
        self._nesting: int = 1 + max(getattr(getattr(order, "order", order), "_nesting", 0) for order in self.orders)
        whole("the nesting of blends in blends", self._nesting, 1, _MAX_NESTING)
        self.names = None if names is None else tuple(str(name) for name in self._per_source("names", names))
        self.offsets = [0, *accumulate(order.total_samples for order in self.orders)]
        self.total_samples = whole("total_samples", self.offsets[-1])

        stages = {0: self._in_lowest_terms("weights", weights)}
        given = changes.items() if isinstance(changes, Mapping) else pairs("changes", changes or ())
        later = {whole("a position in changes", key): self._in_lowest_terms(f"changes[{key}]", w) for key, w in given}
        if len(later) != len(given):
            raise SamplerConfigError("changes names one position twice. Give each position one list of weights.")
        stages.update(sorted(later.items()))
        self.weights, self.changes = stages[0], tuple(stages.items())[1:]
        self._mix = Mix(list(stages), np.array(list(stages.values()), object), carry=False)

    def _per_source(self, name: str, values: Any) -> list[Any]:
        result = listed(name, values)
        if len(result) != len(self.orders):
            raise SamplerConfigError(f"{name} has {len(result)} entries, but there are {len(self.orders)} sources.")
        return result

    def _in_lowest_terms(self, name: str, weights: Any) -> tuple[int, ...]:
        """Whole numbers in the exact ratio of the decimals given, so that 0.1 : 0.3 and 1 : 3 are the same blend."""
        ratios = [number(name, weight).as_integer_ratio() for weight in self._per_source(name, weights)]
        scale = math.lcm(*{denominator for _, denominator in ratios})
        scaled = [numerator * (scale // denominator) for numerator, denominator in ratios]
        if min(scaled) < 0 or max(scaled) == 0:
            raise SamplerConfigError(f"{name}={shown(weights)} must have no negative weight, and one above zero.")
        common = math.gcd(*scaled)
        if max(scaled) // common >= 10**399:
            raise SamplerConfigError(f"{name}={shown(weights)} spans too many digits. Use 0 for a source left out.")
        return tuple(weight // common for weight in scaled)

    def drawn(self, position: int) -> np.ndarray:
        """How many samples each source gives before `position`."""
        return self._mix.counts(position)

    def source_of(self, index: int) -> int:
        """The number, from 0, of the source that holds sample `index`."""
        return bisect_right(self.offsets, index) - 1

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        sources, turns = self._mix.deal(positions)
        for which, places in groups(sources):
            turns[places] = self.orders[which].indices_at(turns[places]) + self.offsets[which]
        return turns

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        sources, turns = self._mix.deal(positions)
        for which, places in groups(sources):
            turns[places] = self.orders[which].sample_epochs(turns[places])
        return turns

    def position_of(self, index: int, epoch: int) -> int | None:
        source = self.source_of(index)
        turn = self.orders[source].position_of(index - self.offsets[source], epoch)
        return None if turn is None else self._mix.position_of(source, turn)

    def mixes_alike(self, saved: Order, start: int, stop: int) -> bool:
        return isinstance(saved, type(self)) and self._mix.deals_like(saved._mix, start, stop)  # noqa: SLF001

    def continuing(self, saved: Order, position: int) -> Order:
        if not isinstance(saved, BlendedOrder):
            raise mismatch("the kind of order", saved.kind, self.kind)
        if len(saved.orders) > len(self.orders):
            raise mismatch("the number of sources", len(saved.orders), len(self.orders))
        names, in_use = self.names or range(len(self.orders)), set(self.names or ())
        # A new name is harmless: data gets moved. An old name in another place means that sources were swapped.
        if any(was != now and was in in_use for was, now in zip(saved.names or (), names, strict=False)):
            raise mismatch("the order of the sources", saved.names, self.names)
        # A source added at the end, with no weight in the past, leaves the tree's past as it was.
        added = (0,) * (len(self.orders) - len(saved.orders))
        past = [(start, weights + added) for start, weights in _stages_before(saved, position)]
        if past != _stages_before(self, position):
            raise mismatch(f"the weights before position {position}", past, _stages_before(self, position))
        orders = list(self.orders)
        for source, (earlier, drawn) in enumerate(zip(saved.orders, saved.drawn(position).tolist(), strict=True)):
            try:
                if orders[source] != earlier:
                    orders[source] = as_skipping(orders[source]).continuing(earlier, drawn)
            except StateMismatchError as error:
                raise StateMismatchError(f"In source {names[source]} of the blend: {error}") from None
        return BlendedOrder(orders, self.weights, dict(self.changes), names=self.names)


def _stages_before(blend: BlendedOrder, position: int) -> list[tuple[int, tuple[int, ...]]]:
    return [stage for stage in ((0, blend.weights), *blend.changes) if stage[0] < position]
