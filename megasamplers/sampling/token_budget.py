"""Batches cut by a budget of tokens, and so of many sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megasamplers._values import flag
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.base import mismatch
from megasamplers.orders.packed import PackedOrder
from megasamplers.sampling.engine import Sampler
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Batches, Plan, layouts_after
from megasamplers.sampling.state import read_plan
from megasamplers.sampling.steps import Steps


class _PackedSteps(Steps):
    """Steps whose stages count in batches, seen from outside as positions among the samples."""

    def __init__(self, order: PackedOrder, steps: Steps) -> None:
        super().__init__(steps.stages, steps.cut)
        self.order, self.in_batches = order, steps

    def count(self, position: int) -> int:
        return self.in_batches.count(self.order._batch_at(position))

    def after(self, steps: int) -> int:
        return self.order._batch_start(self.in_batches.after(steps))

    def size_at(self, position: int) -> int:
        steps = self.count(position)
        first, last = self.in_batches.span(steps + 1)
        return self.order._batch_start(last) - self.order._batch_start(first)


@dataclass(frozen=True)
class PackedPlan(Plan):
    """A step gives each rank one whole batch."""

    order: PackedOrder
    steps: _PackedSteps

    def positions(self, share: range, start: int, stop: int) -> np.ndarray:
        """For the one step `[start, stop)`."""
        batch = self.order._batch_at(start) + share[0]
        return np.arange(min(self.order._batch_start(batch), stop), min(self.order._batch_start(batch + 1), stop))

    def batches(self, share: range, start: int, stop: int) -> Batches:
        step = self.steps.count(start)
        while start < stop:
            step += 1
            end = self.steps.after(step)
            yield end, self.order.take(self.positions(share, start, end)).tolist() or [-1]
            start = end


class TokenBudgetSampler(Sampler):
    """Batches of similar length, within `max_tokens` (count times longest length) and `max_sentences`.

    The stream of batches doesn't depend on the number of ranks. A step deals one to each rank, and batches left over at
    the end of an epoch open the next pass. `consumed_samples` counts the samples of all ranks. With `evaluation`, every
    pass uses each sample once, and a rank with no batch left gets the padding `[-1]`.

    >>> list(TokenBudgetSampler([5, 2, 3, 2, 5, 3], max_tokens=10, shuffle=False))
    [[1, 3, 2], [5, 0], [4]]
    """

    micro_batch_size = global_batch_size = None  # Training code looks for these. No one number would be true.

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        required_batch_size_multiple: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        endless: bool = False,
        oversized: str = "raise",
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        consumed_samples: int = 0,
        group: Any = None,
        evaluation: bool = False,
    ) -> None:
        order = PackedOrder(lengths, max_tokens, max_sentences, required_batch_size_multiple, shuffle, seed, oversized)
        self._configure(order, endless, evaluation)
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _configure(self, order: PackedOrder, endless: bool, evaluation: bool) -> None:
        self._endless, self._from_zero = flag("endless", endless), flag("evaluation", evaluation)
        if self._endless and self._from_zero:
            raise SamplerConfigError("endless and evaluation are both set, but an evaluation has to end. Choose one.")
        self._order, self.total_samples = order, order.total_samples

    @property
    def padding_waste(self) -> float:
        """The share of an epoch's tokens that are padding, when each batch is padded to its longest sample."""
        return self._order._waste

    @property
    def _filler(self) -> int:
        return int(self._order._sorted[0])  # The shortest: the last sample may be one that is too long to use.

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        order, epoch_end = self._order, "padded" if self._from_zero else "full"
        if past and past.epoch_end != epoch_end:
            raise mismatch("evaluation", not self._from_zero, self._from_zero)
        batch = order._batch_at(count)
        if order._batch_start(batch) != count:
            raise SamplerConfigError(
                f"consumed_samples={count} lies inside a batch, so it comes from other lengths, limits or seed.\n"
                f"The nearest counts that work are {order._batch_start(batch)} and {order._batch_start(batch + 1)}."
            )
        before = Steps(past.steps.stages if past else [(0, ranks)], order._batches if self._from_zero else None)
        steps = _PackedSteps(order, before.continued(batch, [(0, ranks)]))
        layouts = layouts_after(past.layouts if past else (), count, Layout(1, ranks, whole_steps=True))
        return PackedPlan(order, steps, layouts, epoch_end)

    def _read_plan(self, state: Mapping[str, Any]) -> Plan:
        def own_order(spec: Any) -> Order:
            """State holds only a digest of the lengths, so the order can be compared but not rebuilt."""
            for name, value in self._order._spec().items():
                saved = spec.get(name) if isinstance(spec, Mapping) else None
                if saved != value:
                    raise mismatch(name, saved, value)
            return self._order

        return read_plan(state, own_order)
