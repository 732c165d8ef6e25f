"""What the classes with NVIDIA's names share. Training code treats those as bags of attributes, so these are too."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from megasamplers._values import flag, suggestion, whole
from megasamplers.compat import orderings
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.attributes import derived
from megasamplers.sampling.plan import Pass, Plan, Start
from megasamplers.sampling.sampler import Sampler, has_own_loop
from megasamplers.sampling.schedule import ramped
from megasamplers.sampling.settings import ORIGINALS, Original, Settings
from megasamplers.sampling.skips import Skips

EXTRAS = (*ORIGINALS, "group", "skip_steps", "skip_samples")  # Keywords that every drop-in takes beyond NVIDIA's.
_OF_THE_ORDER = ("seed", "data_sharding", "shuffle", "pad_samples_to_global_batch_size")
_OF_THE_EPOCH = ("drop_last", "pad_samples_to_global_batch_size")


class DropIn(Sampler):
    drop_last = True
    """Whether an epoch leaves out the samples that don't fill its last step."""
    pad_samples_to_global_batch_size = False
    """Whether, without `drop_last`, that step is filled with padding."""

    _fixed = (*EXTRAS, "rampup_batch_size")  # Subclasses of NVIDIA's may use any other name.
    _ordering: type[orderings.Nvidia]
    _layout, _whole_steps, _passes_start = "contiguous", False, Start.LAST_STEP
    _size_after_ramp: int | None = None

    @cached_property
    def _settings(self) -> Settings:  # type: ignore[override]  # A subclass may assign before our constructor runs.
        choices = {name: getattr(self, name) for name in _OF_THE_ORDER if hasattr(type(self), name)}
        ordering = self._ordering(1, type(self).__name__, **choices)
        return Settings(
            ordering, 1, layout=self._layout, whole_steps=self._whole_steps, passes_start=self._passes_start
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OF_THE_ORDER:
            self._reorder(**{name: value})
        if name in _OF_THE_EPOCH:
            unless_dropped = "padded" if self.pad_samples_to_global_batch_size else "short"
            self._edit(epoch_end="full" if self.drop_last else unless_dropped)

    def _reorder(self, **changes: Any) -> None:
        self._edit(ordering=replace(cast(orderings.Nvidia, self._settings.ordering), **changes))

    def _configure(
        self,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        rank: int | None,
        size: int | None,
        extras: dict[str, Any],
        *,
        global_batch_size: Any = None,
        drop_last: Any = True,
        pad: Any = False,
        rampup_batch_size: Any = None,
    ) -> None:
        if name := min(extras.keys() - EXTRAS, default=None):
            raise TypeError(f"{type(self).__name__} takes no argument {name!r}.{suggestion(name, EXTRAS)}")
        self.total_samples = whole("total_samples", total_samples, 1)
        self.micro_batch_size = whole("micro_batch_size", micro_batch_size, 1)
        self.global_batch_size = global_batch_size
        self.drop_last = drop_last is not None and flag("drop_last", drop_last)
        self.pad_samples_to_global_batch_size = pad is not None and flag("pad_samples_to_global_batch_size", pad)
        step_size = self._settings.step_size
        if step_size is None and (self._whole_steps or self.pad_samples_to_global_batch_size):
            need = type(self).__name__ if self._whole_steps else "pad_samples_to_global_batch_size=True"
            raise SamplerConfigError(f"global_batch_size=None, but {need} needs one. Set it.")
        if rampup_batch_size is not None and step_size is not None:
            self._size_after_ramp = step_size if isinstance(step_size, int) else None
            self._edit(step_size=ramped(rampup_batch_size, step_size))
            self._reorder(ramps_up=True)
        skips = Skips(extras.get("skip_steps"), extras.get("skip_samples"))
        self._edit(original=Original.checked(*map(extras.get, ORIGINALS)), skips=skips)
        self._start(consumed_samples, rank, size, extras.get("group"))
        cursor = self._cursor
        if cursor.plan and not cursor.from_zero and cursor.plan.ever_starves_a_rank(cursor.count):
            warnings.warn(
                f"With drop_last=False, the last batch of total_samples={self.total_samples} leaves some rank an empty "
                "batch. Use padding (pad_samples_to_global_batch_size=True, or EvaluationSampler) or drop_last=True.",
                stacklevel=4,
            )

    def _seek(self, count: int, insist: bool = False) -> None:
        if not (self._cursor.plan and has_own_loop(self)):
            return super()._seek(count, insist)
        # A subclass with a loop of its own adds to the count as it goes. That is progress, and no new starting point.
        cursor = self._planned()
        if 0 < count - cursor.count <= cursor.plan.steps.size_at(cursor.count):
            cursor.move(count)
        else:
            super()._seek(count, insist=True)

    @property
    def global_batch_size(self) -> Any:
        """As it was given, which may be None. For a schedule, the size of the step in progress."""
        return self._size_after_ramp or (self._settings.step_size and super().global_batch_size)

    @global_batch_size.setter
    def global_batch_size(self, size: Any) -> None:
        Sampler.global_batch_size.fset(self, size)  # type: ignore[attr-defined]
        self._size_after_ramp = None
        self._reorder(ramps_up=False)

    # Private in NVIDIA's classes, but their subclasses read them.
    _global_batch_size = derived[int](lambda self: self.global_batch_size)
    _num_micro_batches = derived[int](lambda self: self.global_batch_size // self.micro_batch_times_data_parallel_size)
    _global_batch_size_on_this_data_parallel_rank = derived[int](
        lambda self: self.global_batch_size // self.data_parallel_size
    )


class SequentialDropIn(DropIn):
    _ordering: type[orderings.Nvidia] = orderings.InOrder
    _passes_start = Start.UNFINISHED_PASS

    def _require_samples_left(self) -> None:
        if self.consumed_samples >= self.total_samples:
            raise SamplerConfigError(
                f"There are no samples left to consume: consumed_samples={self.consumed_samples}, and "
                f"total_samples={self.total_samples}.\nTo go on in a later epoch, load the sampler's saved state."
            )

    def _share(self, plan: Plan) -> range:
        # NVIDIA's micro-batch loop asks get_start_end_idx, so an override has to count.
        asks = not (plan.layout.whole_steps or self._layout == "strided")
        return range(*self.get_start_end_idx()) if asks else super()._share(plan)

    def get_start_end_idx(self) -> tuple[int, int]:
        """This rank's slice of a round, or for a batch sampler a slice of a step as long as its share."""
        batch_sampler = self._whole_steps and self._layout == "strided"
        width = self._global_batch_size_on_this_data_parallel_rank if batch_sampler else self.micro_batch_size
        return self.data_parallel_rank * width, (self.data_parallel_rank + 1) * width


class RandomDropIn(DropIn):
    dataset: Any = None
    """The dataset that the sampler was given, or None. If it is a RandomSeedDataset, each pass sets its epoch."""
    data_sharding = True
    """Whether each rank shuffles a bucket of its own."""
    seed = 0
    """The seed of epoch 0. Each later epoch adds 1."""

    _ordering: type[orderings.Nvidia] = orderings.Shuffled
    _layout, _passes_start = "strided", Start.LAST_STEP

    last_batch_size = derived[int](lambda self: self.total_samples % self.micro_batch_times_data_parallel_size)
    """The samples that don't fill a round: `total_samples % (micro_batch_size x data_parallel_size)`."""

    def _set_shuffle(self, seed: int, data_sharding: bool = True) -> None:
        self.seed, self.data_sharding = whole("seed", seed, -(2**63), 2**64 - 1), flag("data_sharding", data_sharding)

    def _pass_begins(self, plan: Plan, this: Pass) -> None:
        self.epoch = plan.pass_epoch(this.start)
        # By name, so that NVIDIA's own wrapper is told as well.
        if any(cls.__name__ == "RandomSeedDataset" for cls in type(self.dataset).__mro__):
            self.dataset.set_epoch(self.epoch)
