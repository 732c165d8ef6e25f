"""The names of `megatron.training.datasets.data_samplers`."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from megasamplers._values import choice, flag, suggestion
from megasamplers.compat.dropin import EXTRAS, DropIn, SequentialDropIn
from megasamplers.compat.megatron import (
    MegatronPretrainingRandomSampler,
    MegatronPretrainingSampler,
    loader_for,
    refuse_skip_steps,
)
from megasamplers.datasets.seeded import MegatronRandomSeedDataset as RandomSeedDataset
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import OPTIONS
from megasamplers.megatron_data.calculator import split_of
from megasamplers.sampling.attributes import derived
from megasamplers.sampling.dealer import Indices
from megasamplers.sampling.plan import Pass, Plan, Start

__all__ = [
    "HybridCPMegatronPretrainingSampler",
    "MegatronFullValidationSampler",
    "MegatronPretrainingRandomSampler",
    "MegatronPretrainingSampler",
    "RandomSeedDataset",
    "build_pretraining_data_loader",
]


class HybridCPMegatronPretrainingSampler(MegatronPretrainingSampler):
    """The sequential sampler, yielding all of a rank's micro-batches of a step as one batch.

    Arguments and errors are as for `MegatronPretrainingSampler`.

    >>> list(HybridCPMegatronPretrainingSampler(8, 0, 2, 8, data_parallel_rank=1, data_parallel_size=2))
    [[2, 3, 6, 7]]
    """

    _whole_steps = True

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        global_batch_size: int,
        data_parallel_rank: int | None,
        data_parallel_size: int | None,
        drop_last: bool = True,
        **extras: Any,
    ) -> None:
        super().__init__(
            *(total_samples, consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size, drop_last),
            global_batch_size=global_batch_size,
            **extras,
        )

    num_micro_batches = derived[int](lambda self: self._num_micro_batches)
    """The micro-batches of one rank in a step."""

    def get_start_end_idx_global_batch(self) -> tuple[list[int], list[int]]:
        """Where each of this rank's micro-batches starts in a step, and where each ends."""
        start, end = self.get_start_end_idx()
        rounds = range(0, self.global_batch_size, self.micro_batch_times_data_parallel_size)
        return [offset + start for offset in rounds], [offset + end for offset in rounds]


class MegatronFullValidationSampler(SequentialDropIn):
    """Every sample once, one at a time and without padding. Low ranks may get one batch more: Megatron expects that.

    Arguments and errors are as for `megasamplers.BaseMegatronSampler`.

    >>> list(MegatronFullValidationSampler(3, data_parallel_rank=0, data_parallel_size=2))
    [[0], [2]]
    """

    _passes_start = Start.ZERO

    def __init__(
        self, total_samples: int, data_parallel_rank: int | None, data_parallel_size: int | None, **extras: Any
    ) -> None:
        self._configure(total_samples, 0, 1, data_parallel_rank, data_parallel_size, extras, drop_last=False)

    def __len__(self) -> int:
        return len(range(self.data_parallel_rank, self.total_samples, self.data_parallel_size))

    def _indices(self, plan: Plan, this: Pass) -> Indices:
        return (entry for entry in super()._indices(plan, this) if entry[1])


_SETTINGS: dict[str, Any] = {
    "dataloader_type": "single",
    "micro_batch_size": None,
    "global_batch_size": None,
    "eval_micro_batch_size": None,
    "eval_global_batch_size": None,
    "data_sharding": True,
    "hybrid_context_parallel": False,
    "full_validation": False,
    "num_workers": 0,
    "exit_signal_handler": False,
    "exit_signal": None,
}
_RANKS = ("data_parallel_rank", "data_parallel_size")


def build_pretraining_data_loader(dataset: Any, consumed_samples: int, *, args: Any = None, **settings: Any) -> Any:
    """Megatron-LM's builder, with no need for its global arguments. For training it gives a ResumableLoader.

    Each of Megatron's settings comes from a keyword, else from `args`, else from Megatron's `get_args()` if that is
    set up.

    Args:
        dataset: Anything that can be indexed. None gives None.
        consumed_samples: Where to start, counted over all ranks.
        args: A namespace of Megatron's settings, such as `micro_batch_size` and `dataloader_type`.
        **settings: Any of those. The ranks, the samplers' extra keywords, `seed` and DataLoader's other options
            come only from here.

    Raises:
        SamplerConfigError: For a bad or missing setting.
        TypeError: For an unknown keyword.

    >>> [batch.tolist() for batch in build_pretraining_data_loader(range(8), 4, micro_batch_size=2, pin_memory=False)]
    [[4, 5], [6, 7]]
    """
    known = (*_SETTINGS, *_RANKS, *EXTRAS, *OPTIONS, "seed")
    if name := min(settings.keys() - known, default=None):
        raise TypeError(f"build_pretraining_data_loader takes no argument {name!r}.{suggestion(name, known)}")
    if dataset is None:
        return None
    args = args or global_args()
    # Megatron's own args hold only the last size of a ramp-up, and its samplers take no notice of them.
    steps_given = "global_batch_size" in settings
    options = {name: settings.pop(name) for name in OPTIONS.keys() & settings.keys() - _SETTINGS.keys()}
    values = {name: settings.pop(name, getattr(args, name, default)) for name, default in _SETTINGS.items()}
    kind = choice("dataloader_type", values["dataloader_type"], ("single", "cyclic", "external"))
    if kind == "external":
        return dataset

    split = split_of(dataset)
    micro, whole_step = (
        (values[f"eval_{name}"] if split in ("valid", "test") else None) or values[name]
        for name in ("micro_batch_size", "global_batch_size")
    )
    ranks = settings.pop(_RANKS[0], None), settings.pop(_RANKS[1], None)
    seed = settings.pop("seed", 0)
    hybrid = flag("hybrid_context_parallel", values["hybrid_context_parallel"])
    sampler: DropIn
    if split == "valid" and flag("full_validation", values["full_validation"]):
        sampler = MegatronFullValidationSampler(len(dataset), *ranks, **settings)
    elif micro is None:
        raise SamplerConfigError("micro_batch_size is not set. Pass it by keyword, or pass Megatron's args as args=.")
    elif kind == "single" and hybrid:
        sampler = HybridCPMegatronPretrainingSampler(
            len(dataset), consumed_samples, micro, whole_step, *ranks, **settings
        )
    else:
        if not steps_given:
            refuse_skip_steps(settings)
        settings["global_batch_size"] = whole_step if steps_given else None
        sizes = (len(dataset), consumed_samples, micro, *ranks)
        if kind == "single":
            sampler = MegatronPretrainingSampler(*sizes, **settings)
        else:
            sampler = MegatronPretrainingRandomSampler(dataset, *sizes, values["data_sharding"], seed=seed, **settings)

    exit_signal = values["exit_signal"] if values["exit_signal_handler"] else None
    options["worker_init_fn"] = functools.partial(_start_worker, exit_signal, options.get("worker_init_fn"))
    defaults = {"pin_memory": True, "persistent_workers": bool(values["num_workers"])}
    options = {**defaults, "collate_fn": list if hybrid else None, "num_workers": values["num_workers"], **options}
    if isinstance(sampler, MegatronFullValidationSampler):
        return DataLoader(dataset, batch_sampler=sampler, **options)
    return loader_for(dataset, sampler, _SavingLoader, **options)


class _SavingLoader(ResumableLoader):
    """Given `args.dataloader_save`, Megatron calls `save_state` on what `iter()` gave it."""

    def save_state(self) -> dict[str, Any]:
        return self.state_dict()

    def restore_state(self, state: Mapping[str, Any], strict: bool = True) -> None:
        self.load_state_dict(unwrapped_state(state), strict)

    def __iter__(self) -> Any:
        return _SavingPass(super().__iter__(), self)


class _SavingPass(Iterator[Any]):
    def __init__(self, batches: Generator[Any, None, None], loader: _SavingLoader) -> None:
        self._batches, self.close, self.save_state = batches, batches.close, loader.save_state

    def __next__(self) -> Any:
        return next(self._batches)


def unwrapped_state(state: Any) -> Any:
    """A state, from itself or from the contents of the file that Megatron wrote it to."""
    return state["dataloader_state_dict"] if isinstance(state, Mapping) and "dataloader_state_dict" in state else state


def global_args() -> Any:
    with contextlib.suppress(KeyError, AssertionError):  # Megatron asserts when its arguments aren't parsed yet.
        return sys.modules["megatron.training"].get_args()


def _start_worker(exit_signal: int | None, then: Callable[[int], None] | None, worker: int) -> None:
    """Megatron's workers let go of the GPU, so that a stuck one can't hold its memory, and outlive the exit signal."""
    with contextlib.suppress(FileNotFoundError):
        for entry in list(os.scandir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith("/dev/nvidia"):
                    os.close(int(entry.name))
    if exit_signal is not None:
        signal.signal(exit_signal, lambda *_: None)
    if then:
        then(worker)
