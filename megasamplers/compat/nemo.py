"""NeMo's samplers, with NeMo's signatures. `**extras` are the keywords in `dropin.EXTRAS`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from megasamplers.compat import orderings
from megasamplers.compat.dropin import RandomDropIn, SequentialDropIn
from megasamplers.sampling.attributes import derived
from megasamplers.sampling.dealer import Indices
from megasamplers.sampling.plan import Plan


class BaseMegatronSampler(SequentialDropIn):
    """The base of NeMo's samplers that yield micro-batches. A subclass may bring its own `__iter__`.

    All samplers with NVIDIA's names take NVIDIA's arguments and give the same indices. They also have the members of
    PretrainingSampler, and with saved state they resume on any number of ranks.

    A sequential sampler over 9 samples that starts at count 1, with steps of 4, gives samples 1 to 8, and its next
    epoch starts at sample 0. A count in the dropped tail starts the next epoch. So does one past the end, except in
    classes where NVIDIA's raise "no samples left".

    Under a ResumableLoader, a subclass's own `__iter__` has three rules:

    - It runs on a shallow copy, so what it assigns is lost. An epoch that you assign from outside moves on with the
      position, until state is loaded.
    - Each batch must be one micro-batch, or in a batch sampler one step. The loader raises if you cut, join or repeat
      batches, or yield none at an epoch's end. If your loop keeps no count, that shows only when it ends.
    - Skips, `original_*` and state from other ranks need it to wrap `super().__iter__()`. Otherwise they are refused.

    Args:
        total_samples: The size of the dataset.
        consumed_samples: Where to start, counted over all ranks.
        micro_batch_size: The samples in one batch of one rank.
        data_parallel_rank: With None, it comes from `group`, Megatron, the trainer's mesh or `torch.distributed`.
        data_parallel_size: Likewise.
        drop_last: Whether an epoch leaves out the samples that don't fill its last step.
        global_batch_size: The samples of all ranks in a step. None, where allowed, is one micro-batch for each.
        rampup_batch_size: Megatron's `[start, increment, samples]`, which ends at `global_batch_size`.
        pad_samples_to_global_batch_size: Without `drop_last`, fills the last step with padding.
        **extras: `group`, `skip_steps` and `skip_samples`, as in PretrainingSampler. To resume from `consumed_samples`
            alone with other sizes, give those that the run began with: `original_data_parallel_size`,
            `original_micro_batch_size` and `original_global_batch_size`.

    Raises:
        SamplerConfigError: For a bad argument, sizes that don't divide, or a dataset too small for one step.

    >>> class Backwards(BaseMegatronSampler):
    ...     def __iter__(self):
    ...         return (batch[::-1] for batch in super().__iter__())
    >>> list(Backwards(4, 0, 2, data_parallel_rank=0, data_parallel_size=1))
    [[1, 0], [3, 2]]
    """

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool = True,
        global_batch_size: int | None = None,
        rampup_batch_size: list[int] | None = None,
        pad_samples_to_global_batch_size: bool | None = False,
        **extras: Any,
    ) -> None:
        self._configure(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, extras),
            global_batch_size=global_batch_size,
            drop_last=drop_last,
            pad=pad_samples_to_global_batch_size,
            rampup_batch_size=rampup_batch_size,
        )


class MegatronPretrainingSampler(BaseMegatronSampler):
    """Samples in order: rank 0 takes the first micro-batch, rank 1 the next, and so on. Padding is -1, -2, ...

    Arguments and errors are as for `BaseMegatronSampler`.

    >>> list(MegatronPretrainingSampler(10, 0, 2, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3], [6, 7]]
    """

    def _get_padding_indices(self, pad_samples_num: int) -> Iterable[Any]:
        return range(-1, -1 - pad_samples_num, -1)

    def _with_padding(self, plan: Plan, batches: Indices) -> Indices:
        padding: list[Any] = []
        for count, batch in batches:
            if batch[-1] < 0 and not padding:
                epoch = plan.order.epoch_at(count - 1)
                length = plan.order.epoch_start(epoch + 1) - plan.order.epoch_start(epoch)
                padding = list(self._get_padding_indices(length - self.total_samples))
            yield count, [index if index >= 0 else padding[-1 - index] for index in batch]


class MegatronCorePretrainingSampler(MegatronPretrainingSampler):
    """The sequential sampler with None as padding, for which Megatron Core's GPTDataset masks the loss.

    Arguments and errors are as for `BaseMegatronSampler`.

    >>> list(MegatronCorePretrainingSampler(3, 0, 2, 0, 1, False, 2, pad_samples_to_global_batch_size=True))
    [[0, 1], [2, None]]
    """

    def _get_padding_indices(self, pad_samples_num: int) -> Iterable[Any]:
        return [None] * pad_samples_num


class MegatronPretrainingRandomSampler(RandomDropIn, BaseMegatronSampler):
    """Each rank shuffles its own bucket of the dataset, anew in each epoch. For a new run, prefer ShuffledOrder.

    The order depends on the sizes that the run began with, so to change them, load saved state or give the
    `original_*` sizes. The other arguments and the errors are as for `BaseMegatronSampler`.

    Args:
        pad_samples_to_global_batch_size: Must be False: it can't pad.
        seed: That of epoch 0. Each later epoch adds 1.

    >>> list(MegatronPretrainingRandomSampler(8, 0, 2, data_parallel_rank=1, data_parallel_size=2))
    [[4, 5], [7, 6]]
    """

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool = True,
        global_batch_size: int | None = None,
        pad_samples_to_global_batch_size: bool | None = False,
        seed: int = 0,
        **extras: Any,
    ) -> None:
        self._set_shuffle(seed, self.data_sharding)
        super().__init__(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size),
            *(drop_last, global_batch_size, None, pad_samples_to_global_batch_size),
            **extras,
        )


class MegatronVisionPretrainingRandomSampler(MegatronPretrainingRandomSampler):
    """The random sampler, or without `data_sharding` one shuffle of the whole dataset.

    The other arguments and the errors are as for `MegatronPretrainingRandomSampler`.

    Args:
        dataset: If it is a RandomSeedDataset, each pass sets its epoch.
        data_sharding: Whether each rank shuffles a bucket of its own.

    >>> list(MegatronVisionPretrainingRandomSampler(None, 4, 0, 2, 0, 1, data_sharding=False))
    [[0, 1], [3, 2]]
    """

    def __init__(
        self,
        dataset: Any,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        data_sharding: bool,
        drop_last: bool = True,
        global_batch_size: int | None = None,
        pad_samples_to_global_batch_size: bool | None = False,
        *,
        seed: int = 0,
        **extras: Any,
    ) -> None:
        self.dataset, self.data_sharding = dataset, data_sharding
        super().__init__(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size),
            *(drop_last, global_batch_size, pad_samples_to_global_batch_size, seed),
            **extras,
        )


class BaseMegatronBatchSampler(SequentialDropIn):
    """The base of NeMo's samplers that yield a rank's whole share of each step, for the trainer to cut up.

    A subclass may bring its own `__iter__`. Arguments and errors are as for `BaseMegatronSampler`.

    >>> list(BaseMegatronBatchSampler(8, 0, 1, 4, data_parallel_rank=0, data_parallel_size=2, drop_last=True))
    [[0, 2], [4, 6]]
    """

    _layout = "strided"
    _whole_steps = True

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        global_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool,
        pad_samples_to_global_batch_size: bool = False,
        **extras: Any,
    ) -> None:
        self._configure(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, extras),
            global_batch_size=global_batch_size,
            drop_last=drop_last,
            pad=pad_samples_to_global_batch_size,
        )


class MegatronPretrainingBatchSampler(BaseMegatronBatchSampler):
    """A rank's whole share of each step, from the samples in order, with the ranks taking turns. Padding is -1.

    Arguments and errors are as for `BaseMegatronSampler`.

    >>> list(MegatronPretrainingBatchSampler(8, 0, 1, 4, data_parallel_rank=1, data_parallel_size=2, drop_last=True))
    [[1, 3], [5, 7]]
    """


class MegatronPretrainingRandomBatchSampler(RandomDropIn, BaseMegatronBatchSampler):
    """The random sampler's order, a step at a time. An epoch leaves out what doesn't fill a global batch.

    Arguments and errors are as for `MegatronPretrainingRandomSampler`.

    >>> list(MegatronPretrainingRandomBatchSampler(8, 0, 2, 8, 1, 2, drop_last=True))
    [[4, 5, 7, 6]]
    """

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        global_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool,
        pad_samples_to_global_batch_size: bool = False,
        seed: int = 0,
        **extras: Any,
    ) -> None:
        self._set_shuffle(seed)
        super().__init__(
            *(total_samples, consumed_samples, micro_batch_size, global_batch_size),
            *(data_parallel_rank, data_parallel_size, drop_last, pad_samples_to_global_batch_size),
            **extras,
        )

    _ordering = orderings.ShuffledSteps

    last_batch_size = derived[int](
        lambda self: (
            self.total_samples % self._settings.original_schedule(self._planned().plan.layout).thresholds[-1][1]
        )
    )
    """The samples that don't fill a global batch of the size that the run began with."""
