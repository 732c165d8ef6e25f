"""The samplers and `add_megatron_sampler` of NeMo 2's `nemo.lightning.data`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from megasamplers._values import choice, flag
from megasamplers.compat import nemo
from megasamplers.compat.dropin import DropIn
from megasamplers.compat.megatron import loader_for, refuse_skip_steps
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.options import options_of
from megasamplers.sampling.planning import make_plan

__all__ = [
    "BaseMegatronSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "add_megatron_sampler",
]


class BaseMegatronSampler(nemo.BaseMegatronSampler):
    """Its `len()` is a whole epoch wherever it stands, because Lightning subtracts its own progress from it.

    Arguments and errors are as for `megasamplers.BaseMegatronSampler`.

    >>> from megasamplers.compat import nemo2
    >>> len(nemo2.BaseMegatronSampler(8, 6, 2, data_parallel_rank=0, data_parallel_size=1))
    4
    """

    def __len__(self) -> int:
        plan = make_plan(self._settings, self.data_parallel_size, 0, None)
        return plan.count_batches(0, plan.pass_stop(0))


class MegatronPretrainingSampler(nemo.MegatronPretrainingSampler, BaseMegatronSampler):
    """NeMo's sequential sampler, with the whole-epoch `len()`. It refuses a bare count past the dataset's end.

    Arguments and errors are as for `megasamplers.BaseMegatronSampler`.

    >>> from megasamplers.compat import nemo2
    >>> list(nemo2.MegatronPretrainingSampler(8, 4, 2, data_parallel_rank=0, data_parallel_size=1))
    [[4, 5], [6, 7]]
    """

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        super()._start(count, rank, size, group)
        self._require_samples_left()


class MegatronPretrainingRandomSampler(nemo.MegatronPretrainingRandomSampler, BaseMegatronSampler):
    """NeMo's random sampler. Its `len()` is that of the running pass, or else of the next.

    Arguments and errors are as for `megasamplers.MegatronPretrainingRandomSampler`.

    >>> from megasamplers.compat import nemo2
    >>> list(nemo2.MegatronPretrainingRandomSampler(8, 0, 2, data_parallel_rank=1, data_parallel_size=2))
    [[4, 5], [7, 6]]
    """

    __len__ = DropIn.__len__


def add_megatron_sampler(
    dataloader: DataLoader[Any],
    micro_batch_size: int,
    global_batch_size: int,
    rampup_batch_size: list[int] | None = None,
    consumed_samples: int = 0,
    dataloader_type: str = "single",
    drop_last: bool = True,
    pad_samples_to_global_batch_size: bool = False,
    dataloader_mode: str = "train",
    rank: int | None = 0,
    world_size: int | None = 1,
    **extras: Any,
) -> DataLoader[Any]:
    """A loader like `dataloader` with a Megatron sampler: a ResumableLoader for training, and otherwise a plain one.

    The other arguments and the errors are as for `megasamplers.BaseMegatronSampler`.

    Args:
        dataloader: Gives the dataset and the options.
        dataloader_type: "single", "cyclic" or "batch".
        dataloader_mode: "train", "validation", "test" or "predict".
        rank: The data-parallel rank. With None it is looked up.
        world_size: The data-parallel size, likewise.

    >>> [batch.tolist() for batch in add_megatron_sampler(DataLoader(range(8)), 2, 4, rank=1, world_size=2)]
    [[2, 3], [6, 7]]
    """
    dataset: Any = dataloader.dataset
    kind = choice("dataloader_type", dataloader_type, ("single", "cyclic", "batch"))
    mode = choice("dataloader_mode", dataloader_mode, ("train", "validation", "test", "predict"))
    sizes, ranks = (len(dataset), consumed_samples, micro_batch_size), (rank, world_size)
    sampler: DropIn
    if kind == "single":
        pad = pad_samples_to_global_batch_size
        sampler = MegatronPretrainingSampler(
            *sizes, *ranks, drop_last, global_batch_size, rampup_batch_size, pad, **extras
        )
    elif kind == "cyclic":
        refuse_skip_steps(extras)
        sampler = MegatronPretrainingRandomSampler(*sizes, *ranks, drop_last, **extras)
    else:
        pad = not flag("drop_last", drop_last)
        sampler = nemo.MegatronPretrainingBatchSampler(*sizes, global_batch_size, *ranks, drop_last, pad, **extras)

    options = options_of(dataloader)
    if mode == "train":
        return loader_for(dataset, sampler, **options)
    # Validation must begin at the same sample each time, and NeMo's datasets spot padding by its negative index.
    return DataLoader(dataset, batch_sampler=sampler if mode == "validation" else _recording(sampler), **options)


def _recording(sampler: DropIn) -> Any:
    """Lightning's test and predict loops ask the sampler which indices each batch had."""
    try:
        from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
    except ImportError as error:
        raise SamplerConfigError('The test and predict modes need Lightning: install the extra "lightning".') from error
    return _IndexBatchSamplerWrapper(sampler)  # type: ignore[arg-type]
