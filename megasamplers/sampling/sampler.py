"""What every sampler does: finds its rank, makes a plan from its settings, and walks a cursor over it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from megasamplers._values import flag, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.ranks import NoGroupYetError, Ranks, find_ranks
from megasamplers.sampling import dealer
from megasamplers.sampling.cursor import Cursor, Pass, Start
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.state import read_count, read_plan

logger = logging.getLogger("megasamplers")


class Sampler:
    """A subclass stores its settings, says in `_make_plan` what plan they give, and calls `_start`."""

    total_samples: int
    # What users read and assign. compat/assignable.py provides these, and the engine uses none of them.
    consumed_samples: int
    data_parallel_rank: int
    data_parallel_size: int
    order: Any

    _passes_start = Start.LAST_STEP
    _given_rank: int | None = None
    _given_size: int | None = None
    _ranks: Ranks = None  # type: ignore[assignment]  # Until there is a plan.

    @cached_property
    def _cursor(self) -> Cursor:
        return Cursor(self._passes_start)

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        """The plan for this many ranks from `count` on, which continues `past` if there is one. Changes nothing."""
        raise NotImplementedError

    def _check_start(self, plan: Plan, ranks: Ranks, count: int, may_refuse: bool) -> None:
        """Raises or warns if the sampler may not go on correctly from `count`."""

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        if group is not None:  # Ask it now and let it go, because a group can't be pickled.
            rank, size, _ = find_ranks(rank, size, group)
        self._given_rank, self._given_size = rank, size
        self._cursor.move(whole("consumed_samples", count))
        with contextlib.suppress(NoGroupYetError):  # Some trainers build their loaders before the process group.
            self._planned()

    def _planned(self) -> Cursor:
        """The cursor, with a new plan if a process group has appeared since the last."""
        cursor, ranks = self._cursor, self._find_ranks()
        if not cursor.plan:
            self._begin_at(ranks, cursor.count, None, announce=True)
        elif ranks[:2] != self._ranks[:2]:
            if cursor.handed_out:
                raise SamplerConfigError(
                    f"This sampler has handed out batches as rank {self._ranks.rank} of {self._ranks.size}, but "
                    f"{ranks.source} now says {ranks.rank} of {ranks.size}.\nSet up the process groups before reading "
                    "data, or give data_parallel_rank and data_parallel_size."
                )
            self._begin_at(ranks, cursor.step_start, self._past(), announce=True)
        self._ranks = ranks
        return cursor

    def _find_ranks(self) -> Ranks:
        return find_ranks(self._given_rank, self._given_size, earlier=self._ranks)

    def _past(self) -> Plan | None:
        return self._cursor.plan if self._cursor.plan.has_past else None

    def _begin_at(
        self, ranks: Ranks, count: int, past: Plan | None, announce: bool = False, may_refuse: bool = True
    ) -> None:
        """Construction, seeks and loads all come here. Nothing changes unless all of it works."""
        if self._cursor.from_zero:
            self._make_plan(ranks.size, 0, past)  # Only to refuse another sampler's state.
            count, past = 0, None
        plan = replace(self._make_plan(ranks.size, count, past), has_past=past is not None, data=past and past.data)
        self._check_start(plan, ranks, count, may_refuse)
        self._cursor.move(count, plan)
        self._ranks = ranks
        if announce and ranks.rank == 0:
            logger.info(
                "%s starts at step %d (epoch %d, consumed_samples=%d) with data_parallel_size=%d (from %s): %s",
                *(type(self).__name__, plan.steps.count(count) + 1, plan.order.epoch_at(count), count),
                *(ranks.size, ranks.source, plan.order),
            )

    def _seek(self, count: int, may_refuse: bool = True) -> None:
        if not self._cursor.plan:
            return self._cursor.move(count)
        self._planned()
        self._begin_at(self._ranks, count, self._past(), may_refuse=may_refuse)

    # Passes

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._walk()

    def _walk(self) -> Generator[list[int], None, None]:
        cursor = self._planned()
        this = cursor.next_pass()
        return cursor.walk(this, self._indices(cursor.plan, this))

    def __len__(self) -> int:
        cursor = self._planned()
        if cursor.endless:
            raise TypeError("An endless sampler has no len().")
        this = cursor.running or cursor.next_pass()
        return cursor.plan.count_batches(this.start, this.stop)

    def _share(self, plan: Plan) -> range:
        return plan.layout.share(self._ranks.rank)

    def _indices(self, plan: Plan, this: Pass) -> dealer.Indices:
        """The batches of a pass as the sampler itself yields them."""
        return dealer.indices(plan, self._share(plan), this.start, this.stop)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        """The same for a loader. Working them out doesn't move the cursor, so workers may run ahead freely."""
        return dealer.batches(plan, self._share(plan), this.start, this.stop)

    # State

    def _attach(self, dataset: Any, identity: Any) -> None:
        cursor = self._cursor
        past = replace(cursor, data=identity).check_data(cursor.plan, cursor.count)  # State may have been loaded.
        if past is not cursor.plan:
            self._begin_at(self._ranks, cursor.count, past, may_refuse=False)
        cursor.data = identity

    def state_dict(self) -> dict[str, Any]:
        """The place after the last complete step, made of JSON types. It is equal on all ranks, and loads on any."""
        return self._planned().state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from `state`, or raises and changes nothing. The ranks and the batch sizes may have changed.

        Args:
            state: What `state_dict()` gave.
            strict: With False, a state that doesn't fit gives its position, and the log says what may repeat.

        Raises:
            StateMismatchError: If it is damaged, too new, or from another order, seed or dataset.
        """
        count, strict = read_count(state), flag("strict", strict)
        if not strict and "order" not in state:
            return self._load(count, None)
        past = None
        try:
            past = read_plan(state, self._planned().plan.order)
            self._load(count, past)
        except StateMismatchError as error:
            if strict:
                raise
            self._load_regardless(count, past, str(error).splitlines()[0])

    def _load(self, count: int, past: Plan | None) -> None:
        past = self._planned().check_data(past, count)
        self._begin_at(self._ranks, count, past, announce=True, may_refuse=False)

    def _load_regardless(self, count: int, past: Plan | None, reason: str) -> None:
        """If only the data differs, the saved order and steps still hold."""
        try:
            self._load(count, past and replace(past, data=None))
        except StateMismatchError:
            self._load(count, None)
        order = self._cursor.plan.order
        seen = count - order.epoch_start(order.epoch_at(count))
        if not (self._ranks.rank or self._cursor.from_zero):
            logger.warning(
                "%s As strict=False allows, the run goes on from consumed_samples=%d. Up to %d of the samples that it "
                "has had in this epoch may repeat, and as many be missed.",
                *(reason, count, min(seen, order.epoch_start(order.epoch_at(count) + 1) - count)),
            )

    def __repr__(self) -> str:
        plan = self._cursor.plan
        known = f"{plan.order}, rank {self._ranks.rank} of {self._ranks.size}" if plan else "ranks not known yet"
        if plan and (size := getattr(self, "micro_batch_size", None)):
            known += f", micro_batch_size={size}, global_batch_size={plan.steps.size_at(self._cursor.count)}"
        return f"{type(self).__name__}({known}, consumed_samples={self._cursor.count})"

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets a position of its own, and no pass: that belongs to an iterator, which stays behind.
        return {**self.__dict__, "_cursor": replace(self._cursor, running=None)}


# The interface for loaders, adapters and commands. These are functions so that they add no name to a user's subclass.


def cursor_of(sampler: Sampler, planned: bool = True) -> Cursor:
    """A sampler's cursor. Without `planned` this works before the ranks are known, and its plan may then be None."""
    return sampler._planned() if planned else sampler._cursor  # noqa: SLF001


def attach(sampler: Sampler, dataset: Any, identity: Any) -> None:
    """Tells a sampler which dataset it orders, and that dataset's Identity."""
    sampler._attach(dataset, identity)  # noqa: SLF001


def batches_of(sampler: Sampler, this: Pass) -> Iterator[dealer.Batch]:
    return sampler._batches(cursor_of(sampler).plan, this)  # noqa: SLF001
