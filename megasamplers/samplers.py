"""This package's own samplers. Those with NVIDIA's names are in `compat`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megasamplers._values import choice, shown, whole
from megasamplers.compat.assignable import SIZES, AssignableBudget, AssignableSizes
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import spec_of
from megasamplers.orders.fitted import fitted
from megasamplers.orders.packed import PackedOrder
from megasamplers.sampling.costs import Costs, Lengths, row_sizes_of
from megasamplers.sampling.cursor import Start
from megasamplers.sampling.layout import LAYOUTS, Layout
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import ceil_div


class PretrainingSampler(AssignableSizes):
    """Yields this rank's micro-batches of `order`, in whole steps. It is a DataLoader's `batch_sampler`.

    `layout` is "contiguous", "strided", "mixed" or "balanced". The default is strided for NVIDIA's two shuffles and
    otherwise contiguous. "balanced" goes by `lengths`, or else the loader's dataset, and the model's `hidden_size`.
    The `original_*` sizes number the steps before a bare count. They have no effect on the order.

    >>> list(PretrainingSampler(SequentialOrder(10), micro_batch_size=2, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3], [6, 7]]
    """

    _settings = tuple(name for name in SIZES if name != "total_samples")  # That is the order's.

    def __init__(
        self,
        order: Order,
        *,
        micro_batch_size: int,
        global_batch_size: BatchSchedule | int | None = None,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        consumed_samples: int = 0,
        group: Any = None,
        layout: str | None = None,
        original_data_parallel_size: int | None = None,
        original_micro_batch_size: int | None = None,
        original_global_batch_size: BatchSchedule | int | None = None,
        skip_steps: Any = None,
        skip_samples: Any = None,
        lengths: Any = None,
        hidden_size: int = 4096,
    ) -> None:
        if not isinstance(order, Order) or order.pads:
            raise SamplerConfigError(f"order={shown(order)} must be an order, such as ShuffledOrder(total_samples).")
        spec_of(order)  # A user's order that can't be saved must say so now, and not at the first checkpoint.
        self._order, self.total_samples = order, order.total_samples
        self._layout = choice("layout", layout or ("strided" if order.strided else "contiguous"), LAYOUTS)
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        self._set_originals(original_data_parallel_size, original_micro_batch_size, original_global_batch_size)
        self._skips, self._hidden_size = Skips(skip_steps, skip_samples), whole("hidden_size", hidden_size, 0, 2**24)
        if lengths is not None:
            self._costs = Costs(Lengths(lengths, order.total_samples), self._hidden_size)
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _order_for(self, layout: Layout, count: int) -> Order:
        return self._order

    def _attach(self, dataset: Any, identity: Any) -> None:
        super()._attach(dataset, identity)
        if not self._costs and (self._layout == "balanced" or hasattr(type(dataset), "row_sizes")):
            self._costs, cursor = Costs(row_sizes_of(dataset), self._hidden_size), self._cursor
            cursor.move(cursor.count, cursor.plan and replace(cursor.plan, costs=self._costs))


class EvaluationSampler(AssignableSizes):
    """Every sample once and in order, from 0 on every pass. The last step is filled with -1, so ranks stay equal.

    A ResumableLoader turns each -1 into a real sample that is marked as padding.

    >>> list(EvaluationSampler(5, micro_batch_size=2, data_parallel_rank=0, data_parallel_size=2))
    [[0, 1], [4, -1]]
    """

    _passes_start = Start.ZERO

    def __init__(
        self,
        total_samples: int,
        *,
        micro_batch_size: int,
        global_batch_size: int | None = None,
        data_parallel_rank: int | None = None,
        data_parallel_size: int | None = None,
        consumed_samples: int = 0,
        group: Any = None,
    ) -> None:
        self.total_samples = whole("total_samples", total_samples, 1)
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        if isinstance(self._size, BatchSchedule):
            raise SamplerConfigError(f"global_batch_size={self._size} is a schedule. Give evaluation one size.")
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _epoch_end(self) -> str:
        return "padded"

    def _order_for(self, layout: Layout, count: int) -> Order:
        size, total = self._schedule(layout).size_at(0), self.total_samples
        return fitted(self._unpadded_order(), total, [(0, ceil_div(total, size) * size)])

    def _unpadded_order(self) -> Order:
        return SequentialOrder(self.total_samples)


class TokenBudgetSampler(AssignableBudget):
    """Batches of similar length, within `max_tokens` (count times longest length) and `max_sentences`.

    The stream of batches doesn't depend on the number of ranks, which take them in turn. A step is `batches_per_step`
    of them, on any number of ranks that divides it, or by default one for each rank. Batches left over at the end of an
    epoch open the next pass. `consumed_samples` counts the samples of all ranks. `skip_steps` and `skip_samples` are as
    in PretrainingSampler, and must cover whole batches. With `evaluation`, every pass uses each sample once, and a rank
    with no batch left gets the padding `[-1]`.

    >>> list(TokenBudgetSampler([5, 2, 3, 2, 5, 3], max_tokens=10, shuffle=False))
    [[1, 3, 2], [5, 0], [4]]
    """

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
        batches_per_step: int | None = None,
        skip_steps: Any = None,
        skip_samples: Any = None,
    ) -> None:
        order = PackedOrder(lengths, max_tokens, max_sentences, required_batch_size_multiple, shuffle, seed, oversized)
        self._configure(order, endless, evaluation, batches_per_step, Skips(skip_steps, skip_samples))
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)
