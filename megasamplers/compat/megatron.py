"""The samplers that Megatron-LM and Megatron Bridge have in common. `**extras` are those in `dropin.EXTRAS`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from megasamplers.compat import orderings
from megasamplers.compat.dropin import DropIn, RandomDropIn, SequentialDropIn
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.sampler import cursor_of

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class MegatronPretrainingSampler(SequentialDropIn):
    """`dataloader_type=single`: samples in order, of which the ranks take a micro-batch each in turn.

    Arguments and errors are as for `megasamplers.BaseMegatronSampler`. It also refuses a `consumed_samples` at or past
    the end of the dataset.

    >>> from megasamplers.compat import megatron_lm
    >>> list(megatron_lm.MegatronPretrainingSampler(8, 0, 2, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3], [6, 7]]
    """

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool = True,
        *,
        global_batch_size: Any = None,
        **extras: Any,
    ) -> None:
        self._configure(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, extras),
            global_batch_size=global_batch_size,
            drop_last=drop_last,
        )
        self._require_samples_left()


class MegatronPretrainingRandomSampler(RandomDropIn):
    """`dataloader_type=cyclic`: each rank shuffles its own bucket, or without `data_sharding` all share one shuffle.

    Arguments and errors are as for `megasamplers.MegatronVisionPretrainingRandomSampler`.

    >>> from megasamplers.compat import megatron_lm
    >>> list(megatron_lm.MegatronPretrainingRandomSampler(None, 8, 0, 2, 1, 2, data_sharding=True))
    [[4, 5], [7, 6]]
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
        *,
        global_batch_size: Any = None,
        seed: int = 0,
        **extras: Any,
    ) -> None:
        self.dataset = dataset
        self._set_shuffle(seed, data_sharding)
        self._configure(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, extras),
            global_batch_size=global_batch_size,
        )

    _ordering = orderings.Cyclic


def refuse_skip_steps(extras: dict[str, Any]) -> None:
    """For a builder that, like NVIDIA's, doesn't tell its sampler the global batch size."""
    if extras.get("skip_steps") is not None:
        raise SamplerConfigError(
            "skip_steps would count rounds here, because this sampler isn't told the global batch size.\n"
            "Give skip_samples=[[start, stop]], with positions counted in the run without skips."
        )


def loader_for(dataset: Any, sampler: DropIn, kind: Any = None, **options: Any) -> DataLoader[Any]:
    """A ResumableLoader, or a plain DataLoader for the ragged last batch that NVIDIA allows and the former refuses."""
    from torch.utils.data import DataLoader

    from megasamplers.loading.loader import ResumableLoader

    if (plan := cursor_of(sampler, planned=False).plan) and plan.ever_starves_a_rank(sampler.consumed_samples):
        return DataLoader(dataset, batch_sampler=sampler, **options)
    return (kind or ResumableLoader)(dataset, sampler, **options)
