"""This package's own samplers. Those with NVIDIA's names are in `compat`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from megasamplers._values import choice, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import spec_of
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.fitted import fitted
from megasamplers.sampling.attributes import ARGUMENTS
from megasamplers.sampling.costs import Costs, Lengths
from megasamplers.sampling.layout import LAYOUTS
from megasamplers.sampling.plan import Start
from megasamplers.sampling.sampler import Sampler
from megasamplers.sampling.schedule import BatchSchedule, checked_size
from megasamplers.sampling.settings import Given, Ordering, Original, Settings, Situation
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.steps import ceil_div
from megasamplers.sampling.token_budget import budget_settings


class PretrainingSampler(Sampler):
    """Yields this rank's micro-batches of `order`, as lists of indices. It is a DataLoader's `batch_sampler`.

    A step holds the same samples on any number of ranks. One `for` loop, a pass, gives about one epoch and never stops
    inside a step: samples that don't fill one open the next pass.

    Args:
        order: Which sample comes at each position, such as `ShuffledOrder(len(dataset))`.
        micro_batch_size: The samples in one batch of one rank.
        global_batch_size: The samples of all ranks in a step: a number, or a BatchSchedule or its text. By default,
            one micro-batch for each rank.
        data_parallel_rank: By default from `group`, else from Megatron, the trainer's mesh or `torch.distributed`.
        data_parallel_size: Likewise. Give both or neither.
        consumed_samples: Where to start, counted over all ranks.
        group: The data-parallel process group or DeviceMesh.
        layout: Which of a step's samples a rank gets: runs ("contiguous"), in turn ("strided"), at random ("mixed") or
            by cost ("balanced"). The default is strided for NVIDIA's two shuffles, and otherwise contiguous.
        original_data_parallel_size: The size that the run began with, for a resume from `consumed_samples` alone.
            Here it only numbers the earlier steps, and has no effect on the order.
        original_micro_batch_size: Likewise.
        original_global_batch_size: Likewise.
        skip_steps: Steps to leave out, such as `[41200, "41300-41310"]`, numbered as in the run without skips.
        skip_samples: The same as half-open ranges of positions, such as `[[4096, 8192]]`.
        lengths: Each sample's tokens, for "balanced". By default they come from the loader's dataset.
        hidden_size: The model's, by which "balanced" weighs attention against the rest.

    Raises:
        SamplerConfigError: For a bad argument, such as a global batch that the ranks' micro-batches don't divide.

    >>> list(PretrainingSampler(SequentialOrder(10), micro_batch_size=2, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        order: Order | Ordering,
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
        if not isinstance(order, Ordering):
            if not isinstance(order, Order) or order.pads:
                raise SamplerConfigError(
                    f"order={shown(order)} must be an order, such as ShuffledOrder(total_samples)."
                )
            spec_of(order)  # An order that can't be saved must say so now, and not at the first checkpoint.
            layout, order = layout or ("strided" if order.strided else None), Given(order)
        hidden_size = whole("hidden_size", hidden_size, 0, 2**24)
        self._settings = Settings(
            order,
            whole("micro_batch_size", micro_batch_size, 1),
            checked_size("global_batch_size", global_batch_size),
            layout=choice("layout", layout or "contiguous", LAYOUTS),
            original=Original.checked(
                original_data_parallel_size, original_micro_batch_size, original_global_batch_size
            ),
            skips=Skips(skip_steps, skip_samples),
            costs=None if lengths is None else Costs(Lengths(lengths, order.total_samples), hidden_size),
            hidden_size=hidden_size,
        )
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)


@dataclass(frozen=True)
class Padded(Given):
    """An evaluation's: one epoch of the order, filled up to whole steps."""

    def order(self, at: Situation) -> Order:
        size, total = at.settings.schedule(at.layout).size_at(0), self.total_samples
        return fitted(self.given, total, [(0, ceil_div(total, size) * size)])


class EvaluationSampler(Sampler):
    """Every sample once and in order, from 0 on every pass. The last step is filled with -1, so ranks stay equal.

    A ResumableLoader turns each -1 into a real sample that is marked as padding. The other arguments and the errors
    are as for `PretrainingSampler`.

    Args:
        total_samples: The size of the dataset.
        global_batch_size: One size, and no schedule.
        consumed_samples: Has no effect.

    >>> list(EvaluationSampler(5, micro_batch_size=2, data_parallel_rank=0, data_parallel_size=2))
    [[0, 1], [4, -1]]
    """

    _fixed = ARGUMENTS - {"total_samples", "micro_batch_size", "global_batch_size"}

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
        if isinstance(size := checked_size("global_batch_size", global_batch_size), BatchSchedule):
            raise SamplerConfigError(f"global_batch_size={size} is a schedule. Give evaluation one size.")
        ordering = Padded(self._order_of(whole("total_samples", total_samples, 1)))
        micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self._settings = Settings(ordering, micro_batch_size, size, epoch_end="padded", passes_start=Start.ZERO)
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    def _order_of(self, total_samples: int) -> Order:
        return SequentialOrder(total_samples)


class TokenBudgetSampler(Sampler):
    """Batches of samples of similar length, each within a budget of tokens.

    The stream of batches doesn't depend on the number of ranks, which take them in turn. Batches left over at the end
    of an epoch open the next pass. `micro_batch_size` and `global_batch_size` are None. The other arguments are as for
    `PretrainingSampler`, except that counts and skips must cover whole batches.

    Args:
        lengths: One for each sample: a list, an array, a memory map or a tensor.
        max_tokens: The limit on a batch's size times its longest length, for one rank.
        max_sentences: The limit on a batch's size. Set at least one of the two.
        required_batch_size_multiple: A batch with more samples than this is rounded down to a multiple.
        shuffle: Whether each epoch reorders the batches and samples of equal length. If not, short ones come first.
        seed: Chooses those shuffles.
        endless: One pass that never ends. It costs no memory, and `len()` raises TypeError.
        oversized: For a sample over `max_tokens`: "raise" at construction, "skip" it, or batch it "alone".
        evaluation: Every pass uses each sample once, and a rank with no batch left gets the padding `[-1]`.
        batches_per_step: The batches of all ranks in a step, which then holds the same ones on any number of ranks
            that divides it. By default, one for each rank.

    Raises:
        SamplerConfigError: For a bad argument, a sample that is too long, or a count that lies inside a batch.

    >>> list(TokenBudgetSampler([5, 2, 3, 2, 5, 3], max_tokens=10, shuffle=False))
    [[1, 3, 2], [5, 0], [4]]
    """

    _fixed = ARGUMENTS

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
        order = BudgetOrder(lengths, max_tokens, max_sentences, required_batch_size_multiple, shuffle, seed, oversized)
        self._settings = budget_settings(order, endless, evaluation, batches_per_step, Skips(skip_steps, skip_samples))
        self._start(consumed_samples, data_parallel_rank, data_parallel_size, group)

    @property
    def padding_waste(self) -> float:
        """The share of an epoch's tokens that are padding, when each batch is padded to its longest sample."""
        return self._settings.ordering.given.padding_waste  # type: ignore[attr-defined]
