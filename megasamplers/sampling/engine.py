"""The one cursor that every sampler is: a Plan, a position in it, and the rules for passes, seeks and state."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Generic, TypeVar

from megasamplers._values import MAX_SAMPLES, flag, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.ranks import NoGroupYetError, Ranks, find_ranks
from megasamplers.sampling.passes import Pass, Span
from megasamplers.sampling.plan import Batches, Plan
from megasamplers.sampling.state import read_count, read_plan, write_state

logger = logging.getLogger("megasamplers")
T = TypeVar("T")


class derived(Generic[T]):
    """A property that subclasses may assign over, as they do with NVIDIA's plain attributes."""

    def __init__(self, compute: Any) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Sampler:
    """A subclass stores its settings, says in `_make_plan` what plan they give, and calls `_start`."""

    total_samples: int
    consumed_samples: int = 0  # Grows as batches are handed out. Writing it seeks.

    _settings: tuple[str, ...] = ()  # The attributes that `_make_plan` reads. Writing one leads to a new plan.
    _rewinds = False  # Whether an unfinished pass begins again, and doesn't go on from its last complete step.
    _from_zero = False  # Whether every pass is the first epoch, whatever was read, written or loaded before.
    _endless = False

    _given_rank: int | None = None
    _given_size: int | None = None
    _ranks: Ranks | None = None
    _built: Plan | None = None
    _stale = True  # Whether a setting has changed since the plan was built.
    _has_past = False  # Whether the plan holds history that the settings and a count would not give again.
    _running: Span | None = None
    _last_pass: Span | None = None  # Since the last seek.
    _handed_out = False
    _epoch_given_at = 0  # The count when `epoch` was last assigned.

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        """The plan for this many ranks from `count` on, which continues `past` if there is one. Changes nothing."""
        raise NotImplementedError

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        if group is not None:  # Ask it now and let it go, because a group can't be pickled.
            rank, size, _ = find_ranks(rank, size, group)
        self._given_rank, self._given_size = rank, size
        self.consumed_samples = count
        with contextlib.suppress(NoGroupYetError):  # NeMo builds its loaders before the process group.
            self._plan()

    def _plan(self) -> Plan:
        """The plan, built again if a setting has changed or a process group has appeared."""
        ranks = find_ranks(self._given_rank, self._given_size, earlier=self._ranks)
        moved = self._ranks is not None and ranks[:2] != self._ranks[:2]
        if moved and self._handed_out and not self._stale:
            raise SamplerConfigError(
                f"This sampler has handed out batches as rank {vars(self)['data_parallel_rank']} of "
                f"{vars(self)['data_parallel_size']}, but {ranks.source} now says {ranks.rank} of {ranks.size}.\n"
                "Set up the process groups before reading data, or give data_parallel_rank and data_parallel_size."
            )
        plan = self._built
        if plan is None:
            self._begin_at(ranks, self.consumed_samples, None, announce=True)
        elif moved or self._stale:
            count = self._last_complete_step(plan)
            try:
                self._begin_at(ranks, count, plan if self._has_past or self._handed_out else None, announce=moved)
            except StateMismatchError:  # The caller wrote another seed or size, and so asked for another order.
                self._begin_at(ranks, count, None)
        self._ranks = ranks
        return self._built  # type: ignore[return-value]

    def _begin_at(
        self, ranks: Ranks, count: int, past: Plan | None, announce: bool = False, may_refuse: bool = True
    ) -> None:
        """Construction, seeks and loads all come here. Nothing changes unless all of it works."""
        if self._from_zero:
            self._make_plan(ranks.size, 0, past)  # Only to refuse another sampler's state.
            count, past = 0, None
        plan = self._make_plan(ranks.size, count, past)
        self._vet(plan, ranks, count, bare=past is None, may_refuse=may_refuse)
        self._built, self._ranks, self._has_past, self._stale = plan, ranks, past is not None, False
        self._running = self._last_pass = None
        # Lightning copies a sampler's __dict__, so these stay in it, although properties answer for the ranks.
        vars(self).update(consumed_samples=count, data_parallel_rank=ranks.rank, data_parallel_size=ranks.size)
        if announce or not self._has_own_loop:  # Such a loop may write the count, and seed its shuffle by the epoch.
            vars(self).pop("epoch", None)
        if announce and ranks.rank == 0:
            logger.info(
                "%s starts at step %d (epoch %d, consumed_samples=%d) with data_parallel_size=%d (from %s): %s",
                *(type(self).__name__, plan.steps.count(count) + 1, plan.order.epoch_at(count), count),
                *(ranks.size, ranks.source, plan.order),
            )

    def _vet(self, plan: Plan, ranks: Ranks, count: int, bare: bool, may_refuse: bool) -> None:
        """Raises or warns if the sampler may not go on correctly. `bare` means that it has only the count."""

    def _seek(self, count: int) -> None:
        if self._built is None:
            vars(self)["consumed_samples"] = count
        else:
            plan = self._plan()
            self._begin_at(self._found(), count, plan if self._has_past else None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "consumed_samples":
            return self._seek(whole(name, value))
        super().__setattr__(name, value)
        if name in self._settings or name in ("data_parallel_rank", "data_parallel_size"):
            self._stale, self._running = True, None

    # Passes

    def __iter__(self) -> Iterator[list[int]]:
        span = Span()
        return Pass(self._walk(span, self._batches), lambda: span.stop == self.consumed_samples)

    @property
    def _has_own_loop(self) -> bool:
        return type(self).__iter__ is not Sampler.__iter__

    def __len__(self) -> int:
        plan = self._plan()
        span = self._running or self._next_span(plan)
        if span.stop is None:
            raise TypeError("An endless sampler has no len().")
        return plan.count_batches(span.start, span.stop)

    def _last_complete_step(self, plan: Plan) -> int:
        return 0 if self._from_zero else plan.steps.floor(self.consumed_samples)

    def _next_span(self, plan: Plan) -> Span:
        start, last = self._last_complete_step(plan), self._last_pass
        if self._rewinds and last and last.stop != self.consumed_samples:
            start = last.start
        if start == 0:
            plan.layout.check_steps(plan.steps, 0)
        return Span(start, None if self._endless else plan.pass_stop(start))

    def _walk(self, span: Span, source: Callable[[Plan, Span], Iterator[tuple[int, T]]]) -> Generator[T, None, None]:
        """One pass. It counts each batch of `source` as it hands it on, so what a loader prefetches never counts."""
        plan = self._plan()
        vars(span).update(vars(self._next_span(plan)))
        self._running = self._last_pass = span
        self._handed_out = True
        attributes = vars(self)  # Written directly, because an assignment would seek.
        attributes["consumed_samples"] = span.start
        try:
            for attributes["consumed_samples"], batch in source(plan, span):
                yield batch
                if attributes["_running"] is not span:
                    return
        finally:
            if self._running is span:
                self._running = None

    def _pass_begins(self, plan: Plan, span: Span) -> None:
        """A hook for the side effects that NVIDIA's classes have at this point."""

    def _batches(self, plan: Plan, span: Span) -> Batches:
        """This rank's batches, with padding as the class spells it."""
        self._pass_begins(plan, span)
        batches = plan.batches(self._share(plan), span.start, span.stop or MAX_SAMPLES)
        return self._with_padding(plan, batches) if plan.epoch_end == "padded" else batches

    def _share(self, plan: Plan) -> range:
        return plan.layout.share(self._found().rank)

    def _with_padding(self, plan: Plan, batches: Batches) -> Batches:
        return ((count, [max(index, -1) for index in batch]) for count, batch in batches)

    @property
    def _filler(self) -> int:
        """The real sample that a loader puts in a padding row: the one that -1 would give."""
        return self.total_samples - 1

    # State

    def state_dict(self) -> dict[str, Any]:
        """The last complete step, and what it takes to go on from there on any layout. Equal on all ranks."""
        plan = self._plan()
        return write_state(plan, self._last_complete_step(plan))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from `state`, or raises and changes nothing. With `strict=False`, takes its position alone."""
        count, ranks = read_count(state), self._found()
        past = self._read_plan(state) if flag("strict", strict) else None
        self._begin_at(ranks, count, past, announce=True, may_refuse=False)

    def _read_plan(self, state: Mapping[str, Any]) -> Plan:
        return read_plan(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None}  # The pass belongs to an iterator, which stays behind.

    # What training code reads

    order = derived[Order](lambda self: self._plan().order)

    @property
    def epoch(self) -> int:
        """The epoch that `consumed_samples` lies in, unless one has been assigned."""
        return vars(self)["epoch"] if "epoch" in vars(self) else self._plan().order.epoch_at(self.consumed_samples)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        vars(self).update(epoch=epoch, _epoch_given_at=self.consumed_samples)

    def _found(self) -> Ranks:
        self._plan()
        return self._ranks  # type: ignore[return-value]

    @property
    def data_parallel_rank(self) -> int:
        return self._found().rank if self._given_rank is None else whole("data_parallel_rank", self._given_rank)

    @data_parallel_rank.setter
    def data_parallel_rank(self, rank: int) -> None:
        self._given_rank = rank

    @property
    def data_parallel_size(self) -> int:
        return self._found().size if self._given_size is None else whole("data_parallel_size", self._given_size)

    @data_parallel_size.setter
    def data_parallel_size(self, size: int) -> None:
        self._given_size = size
