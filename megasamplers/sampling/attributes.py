"""What users read and assign on a sampler. An assignment takes effect or raises: none is accepted and then ignored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from megasamplers._values import all_or_nothing, whole
from megasamplers.orders import Order
from megasamplers.ranks import Ranks
from megasamplers.sampling.cursor import Cursor
from megasamplers.sampling.schedule import BatchSchedule, checked_size
from megasamplers.sampling.settings import ORIGINALS, Settings

T = TypeVar("T")

# Arguments of some sampler, which somebody may take for attributes.
ARGUMENTS = {
    *("total_samples", "micro_batch_size", "global_batch_size", *ORIGINALS, "order", "seed", "block_size", "layout"),
    *("skip_steps", "skip_samples", "rampup_batch_size", "drop_last", "shuffle", "weights", "changes", "lengths"),
    *("max_tokens", "max_sentences", "oversized", "endless", "required_batch_size_multiple", "evaluation"),
    "batches_per_step",
}


class derived(Generic[T]):
    """A property that a subclass may hide with an attribute of its own."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Attributes:
    """The members of `Sampler` that translate between attributes and its frozen settings."""

    _fixed: Collection[str] = ARGUMENTS - {"micro_batch_size", "global_batch_size"}
    _built = False
    _epoch: tuple[int, int] | None = None  # An assigned epoch, and the count at that moment.

    if TYPE_CHECKING:
        _settings: Settings
        _ranks: Ranks
        _planned: Callable[[], Cursor]
        _edit: Callable[..., None]
        _seek: Callable[..., None]
        _begin_at: Callable[..., None]

        @property
        def _cursor(self) -> Cursor: ...

    def __init_subclass__(cls) -> None:
        """While it is being built, a subclass may give itself attributes of any name."""
        if constructor := vars(cls).get("__init__"):

            @functools.wraps(constructor)
            def build(self: Attributes, *arguments: Any, **keywords: Any) -> None:
                constructor(self, *arguments, **keywords)
                self._built = type(self).__init__ is build

            cls.__init__ = build  # type: ignore[method-assign, assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            is_ours = isinstance(getattr(type(self), name, None), property)
            if self._built and (is_ours or name not in vars(self)):
                if type(now := getattr(self, name, ...)) is type(value) and now == value:
                    return
                raise AttributeError(
                    f"Assigning {name} would not change the samples of this {type(self).__name__}. Build a new sampler "
                    f"with the {name} that you want, and load this one's state_dict() to keep its position."
                )
            if is_ours:
                return
        super().__setattr__(name, value)

    def _mirror(self) -> None:
        """Wrappers copy a sampler's `__dict__`, as Lightning's does. So it has these, although properties answer."""
        plan, count, settings = self._cursor.plan, self._cursor.count, self._settings
        size = settings.micro_batch_size and settings.step_size and plan.steps.size_at(count)
        vars(self).update(
            consumed_samples=count, data_parallel_rank=self._ranks.rank, data_parallel_size=self._ranks.size
        )
        vars(self).update(
            total_samples=self.total_samples, micro_batch_size=self.micro_batch_size, global_batch_size=size
        )

    order = derived[Order](lambda self: self._planned().plan.order)
    """The Order in force, with any skips cut out."""

    micro_batch_times_data_parallel_size = derived[int](lambda self: self.micro_batch_size * self.data_parallel_size)
    """The samples in a round, which is one micro-batch on every rank."""

    @property
    def total_samples(self) -> int:
        """The size of the dataset."""
        return self._settings.ordering.total_samples

    @total_samples.setter
    def total_samples(self, total: int) -> None:
        self._edit(ordering=self._settings.ordering.resized(total))

    @property
    def consumed_samples(self) -> int:
        """The samples handed out to all ranks together. Writing it seeks."""
        return self._cursor.consumed_samples

    @consumed_samples.setter
    def consumed_samples(self, count: int) -> None:
        self._seek(whole("consumed_samples", count))

    @property
    def epoch(self) -> int:
        """The epoch that `consumed_samples` lies in, unless one has been assigned.

        On NVIDIA's random samplers it is that of the latest pass, as it is there.
        """
        return self._epoch[0] if self._epoch else self._planned().plan.order.epoch_at(self.consumed_samples)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch, self.consumed_samples

    @property
    def data_parallel_rank(self) -> int:
        """This process's rank, as given or as looked up."""
        given = self._settings.data_parallel_rank
        return self._found_ranks().rank if given is None else whole("data_parallel_rank", given)

    @data_parallel_rank.setter
    def data_parallel_rank(self, rank: int) -> None:
        self._edit(data_parallel_rank=rank)

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks that share each step, as given or as looked up."""
        given = self._settings.data_parallel_size
        return self._found_ranks().size if given is None else whole("data_parallel_size", given)

    @data_parallel_size.setter
    def data_parallel_size(self, size: int) -> None:
        self._edit(data_parallel_size=size)

    def _found_ranks(self) -> Ranks:
        self._planned()
        return self._ranks

    @property
    def micro_batch_size(self) -> Any:
        """The samples in one batch of one rank. For a token budget it is None: no one number would be true."""
        return self._settings.micro_batch_size

    @micro_batch_size.setter
    def micro_batch_size(self, size: int) -> None:
        self._edit(micro_batch_size=whole("micro_batch_size", size, 1))

    @property
    def global_batch_size(self) -> Any:
        """The size of the step in progress, or else of the next. Assigning it ends the pass and keeps the order."""
        if self._settings.micro_batch_size is None:
            return None
        size = self._settings.step_size
        return size if isinstance(size, int) else self._planned().plan.steps.size_at(self.consumed_samples)

    @global_batch_size.setter
    def global_batch_size(self, size: BatchSchedule | int | None) -> None:
        cursor, before = self._cursor, self._settings.step_size
        self._edit(step_size=checked_size("global_batch_size", size))
        if cursor.plan and cursor.count and before not in (None, self._settings.step_size):
            # The steps so far had the old size, also if this object has handed out none.
            cursor.move(cursor.consumed_samples, replace(cursor.plan, has_past=True))

    def update_global_batch_size(self, new_global_batch_size: BatchSchedule | int) -> None:
        """Ends the running pass, and goes on from the last complete step in the same order with the new size.

        Raises:
            SamplerConfigError: If the ranks' micro-batches don't divide it. Nothing changes then.
        """
        cursor = self._planned()
        with all_or_nothing(self, cursor):
            self.global_batch_size = new_global_batch_size
            self._begin_at(self._ranks, cursor.step_start, cursor.plan)
