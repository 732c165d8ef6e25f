"""Training code treats a sampler as a bag of attributes, as NVIDIA's are. This layer makes assignments take effect."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from megasamplers._values import MAX_GLOBAL_BATCH, all_or_nothing, flag, optional_whole, whole
from megasamplers.compat.own_loop import batches_from_own_loop
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.loading.frameworks import StatefulPass, batch_size_for_deepspeed, check_prepared, counting_arrivals
from megasamplers.orders import Order
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.ranks import Ranks
from megasamplers.sampling import dealer
from megasamplers.sampling.cursor import Cursor, Pass, Start
from megasamplers.sampling.fixed_size import ORIGINALS, FixedSizeSampler
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler
from megasamplers.sampling.schedule import BatchSchedule, as_schedule, checked_size
from megasamplers.sampling.skips import Skips
from megasamplers.sampling.token_budget import BudgetSampler

T = TypeVar("T")
_RANKS = ("data_parallel_rank", "data_parallel_size")
SIZES = (*_RANKS, "total_samples", "micro_batch_size", "global_batch_size")
_CONSTRUCTOR_ARGUMENTS = {
    *(*SIZES, *ORIGINALS, "order", "seed", "block_size", "layout", "skip_steps", "skip_samples", "rampup_batch_size"),
    *("drop_last", "shuffle", "weights", "changes", "lengths", "max_tokens", "max_sentences", "oversized", "endless"),
    *("required_batch_size_multiple", "evaluation", "batches_per_step"),
}


class derived(Generic[T]):
    """A property that subclasses may assign over, as they do with NVIDIA's plain attributes."""

    def __init__(self, compute: Any) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Assignable(Sampler):
    """Assigning one of `_settings` ends the pass. The new plan waits for the next use: more assignments may follow."""

    _settings: tuple[str, ...] = _RANKS
    _started = _edited = False
    _epoch: tuple[int, int] | None = None  # An assigned epoch, and the count at that moment.

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's subclass may have attributes of its own with these names.
        fixed = name in _CONSTRUCTOR_ARGUMENTS and type(self).__module__.startswith("megasamplers.")
        if fixed and self._started and name not in self._settings and not _equal(getattr(self, name, ...), value):
            raise AttributeError(
                f"Assigning {name} would not change the samples of this {type(self).__name__}. Build a new sampler "
                f"with the {name} that you want, and load this one's state_dict() to keep its position."
            )
        super().__setattr__(name, value)
        if name in self._settings and self._cursor.plan:
            self._edited = True
            self._cursor.end_pass()

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in ("sampler", "batch_size"):
                check_prepared(self)
            return (name == "batch_size" and batch_size_for_deepspeed(self)) or super().__getattribute__(name)

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        self._started = True
        super()._start(count, rank, size, group)

    def _planned(self) -> Cursor:
        cursor = self._cursor
        if self._edited:
            ranks, count = self._find_ranks(), cursor.step_start
            try:
                self._begin_at(ranks, count, cursor.plan if cursor.handed_out else self._past())
            except StateMismatchError:  # The caller wrote another seed or size, and so asked for another order.
                fresh = self._make_plan(ranks.size, count, None)
                same_steps = fresh.epoch_end == cursor.plan.epoch_end
                self._begin_at(ranks, count, replace(cursor.plan, order=fresh.order) if same_steps else None)
        return super()._planned()

    def _begin_at(
        self, ranks: Ranks, count: int, past: Plan | None, announce: bool = False, may_refuse: bool = True
    ) -> None:
        super()._begin_at(ranks, count, past, announce, may_refuse)
        self._edited = False
        if announce or not self._has_own_loop:  # Such a loop may write the count, and seed its shuffle by the epoch.
            self._epoch = None
        # Lightning copies a sampler's __dict__, so these stay in it, although properties answer for them.
        vars(self).update(zip(("consumed_samples", *_RANKS), (self._cursor.count, *ranks[:2]), strict=True))

    def __iter__(self) -> Iterator[list[int]]:
        return counting_arrivals(self._cursor, StatefulPass.over(self._cursor, self._walk))

    @property
    def _has_own_loop(self) -> bool:
        return has_own_loop(self)

    def _indices(self, plan: Plan, this: Pass) -> dealer.Indices:
        self._pass_begins(plan, this)
        batches = super()._indices(plan, this)
        return self._with_padding(plan, batches) if plan.epoch_end == "padded" else batches

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        if self._has_own_loop:
            return batches_from_own_loop(self._scout, plan, this, super()._batches(plan, this))
        self._pass_begins(plan, this)
        return super()._batches(plan, this)

    def _scout(self, count: int) -> Assignable:
        """A copy at `count`. What its loop does to its epoch is lost, so an assigned one moves with the position."""
        scout, epoch_at = copy.copy(self), self._cursor.plan.order.epoch_at
        vars(scout).update(_warned=True, _epoch=None)  # Its seeks are no resumes.
        scout.consumed_samples = count
        if self._epoch:
            scout.epoch = self._epoch[0] + epoch_at(count) - epoch_at(self._epoch[1])
        return scout

    def _pass_begins(self, plan: Plan, this: Pass) -> None:
        """A hook for the side effects that NVIDIA's classes have at this point."""

    def _with_padding(self, plan: Plan, batches: dealer.Indices) -> dealer.Indices:
        return ((count, [max(index, -1) for index in batch]) for count, batch in batches)

    order = derived[Order](lambda self: self._planned().plan.order)
    """The Order in force, with any skips cut out."""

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
        return self._found_ranks().rank if self._given_rank is None else whole("data_parallel_rank", self._given_rank)

    @data_parallel_rank.setter
    def data_parallel_rank(self, rank: int) -> None:
        self._given_rank = rank

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks that share each step, as given or as looked up."""
        return self._found_ranks().size if self._given_size is None else whole("data_parallel_size", self._given_size)

    @data_parallel_size.setter
    def data_parallel_size(self, size: int) -> None:
        self._given_size = size

    def _found_ranks(self) -> Ranks:
        self._planned()
        return self._ranks


class AssignableSizes(Assignable, FixedSizeSampler):
    _settings: tuple[str, ...] = SIZES

    micro_batch_times_data_parallel_size = derived[int](lambda self: self.micro_batch_size * self.data_parallel_size)
    """The samples in a round, which is one micro-batch on every rank."""

    @property
    def global_batch_size(self) -> Any:
        """The size of the step in progress, or else of the next. Assigning it ends the pass and keeps the order."""
        return self._size if isinstance(self._size, int) else self._planned().plan.steps.size_at(self.consumed_samples)

    @global_batch_size.setter
    def global_batch_size(self, size: BatchSchedule | int | None) -> None:
        cursor, before, self._size = self._cursor, self._size, checked_size("global_batch_size", size)
        if cursor.plan and cursor.count and before not in (None, self._size):
            # The steps so far had the old size, also if this object has handed out none.
            cursor.move(cursor.count, replace(cursor.plan, has_past=True))
        vars(self)["global_batch_size"] = self._size and as_schedule(self._size).size_at(cursor.count)

    def update_global_batch_size(self, new_global_batch_size: BatchSchedule | int) -> None:
        """Ends the running pass, and goes on from the last complete step in the same order with the new size.

        Raises:
            SamplerConfigError: If the ranks' micro-batches don't divide it. Nothing changes then.
        """
        cursor = self._planned()
        with all_or_nothing(self, cursor):
            self.global_batch_size = new_global_batch_size
            self._begin_at(self._ranks, cursor.step_start, cursor.plan)

    def _load(self, count: int, past: Plan | None) -> None:
        """A dataset whose rows have changed since the release that began a run goes back to that run's."""
        cursor = self._planned()
        dataset: Any = getattr(cursor.data, "dataset", None)
        if not (past and hasattr(type(dataset), "as_saved")) or (earlier := dataset.as_saved(past.data)) is None:
            return super()._load(count, past)
        with all_or_nothing(self, cursor, cursor.data, dataset):
            vars(dataset).update(vars(earlier))
            cursor.data.fingerprint = past.data
            self._resize(len(dataset))
            super()._load(count, past)

    def _resize(self, total_samples: int) -> None:
        vars(self)["total_samples"] = total_samples


class AssignableBudget(Assignable, BudgetSampler):
    micro_batch_size = global_batch_size = None
    """None. Training code looks for the sizes, but no one number would be true."""

    def _configure(
        self, order: BudgetOrder, endless: bool, evaluation: bool, batches_per_step: int | None, skips: Skips
    ) -> None:
        endless, evaluation = flag("endless", endless), flag("evaluation", evaluation)
        if endless and evaluation:
            raise SamplerConfigError("endless and evaluation are both set, but an evaluation has to end. Choose one.")
        if skips and evaluation:
            raise SamplerConfigError("An evaluation uses every sample. Remove skip_steps and skip_samples from it.")
        self._order, self.total_samples, self._skips = order, order.total_samples, skips
        self._batches_per_step = optional_whole("batches_per_step", batches_per_step, 1, MAX_GLOBAL_BATCH)
        self._cursor = Cursor(Start.ZERO if evaluation else Start.LAST_STEP, endless)

    @property
    def padding_waste(self) -> float:
        """The share of an epoch's tokens that are padding, when each batch is padded to its longest sample."""
        return self._order.padding_waste


def has_own_loop(sampler: Sampler) -> bool:
    return type(sampler).__iter__ is not Assignable.__iter__


def ignores_the_plan(sampler: Sampler) -> bool:
    """Whether some `__iter__` of its own never names another `__iter__`, and so can't be calling ours."""
    loops = (vars(cls)["__iter__"] for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
    own = takewhile(lambda loop: loop is not Assignable.__iter__, loops)
    return any("__iter__" not in inspect.unwrap(loop).__code__.co_names for loop in own)


def _equal(one: Any, other: Any) -> bool:
    return type(one) is type(other) and one == other
