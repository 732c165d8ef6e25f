"""The sampler: frozen settings, and a cursor over the plan that they give for its ranks."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megasamplers import _adapters
from megasamplers._values import all_or_nothing, flag, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.ranks import NoGroupYetError, Ranks, find_ranks
from megasamplers.sampling import dealer, own_loop
from megasamplers.sampling.attributes import Attributes
from megasamplers.sampling.costs import Costs, row_sizes_of
from megasamplers.sampling.cursor import Cursor
from megasamplers.sampling.plan import Pass, Plan
from megasamplers.sampling.planning import make_plan
from megasamplers.sampling.protocols import Control, Identity
from megasamplers.sampling.settings import Settings
from megasamplers.sampling.state import read_count, read_plan

logger = logging.getLogger("megasamplers")


class Sampler(Attributes):
    """A subclass chooses the settings, and calls `_start`."""

    _settings: Settings
    _ranks: Ranks = None  # type: ignore[assignment]  # Until there is a plan.
    _edited = _warned = False

    @cached_property
    def _cursor(self) -> Cursor:
        return Cursor(self._settings.passes_start, self._settings.endless)

    def _start(self, count: int, rank: int | None, size: int | None, group: Any) -> None:
        if group is not None:  # Ask it now and let it go, because a group can't be pickled.
            rank, size, _ = find_ranks(rank, size, group)
        self._edit(data_parallel_rank=rank, data_parallel_size=size)
        self._cursor.move(whole("consumed_samples", count))
        with contextlib.suppress(NoGroupYetError):  # Some trainers build their loaders before the process group.
            self._planned()

    def _edit(self, **changes: Any) -> None:
        """Ends any pass. The new plan waits for the next use, because more edits may follow."""
        self._settings, self._edited = replace(self._settings, **changes), bool(self._cursor.plan)
        self._cursor.end_pass()

    def _planned(self) -> Cursor:
        """The cursor, with a new plan if the settings have changed or a process group has appeared since the last."""
        cursor, settings = self._cursor, self._settings
        ranks = find_ranks(settings.data_parallel_rank, settings.data_parallel_size, earlier=self._ranks)
        if not cursor.plan:
            self._begin_at(ranks, cursor.count, None, announce=True)
        elif self._edited:
            self._follow_edit(ranks)
        elif ranks[:2] != self._ranks[:2]:
            if cursor.handed_out:
                raise SamplerConfigError(
                    f"This sampler has handed out batches as rank {self._ranks.rank} of {self._ranks.size}, but "
                    f"{ranks.source} now says {ranks.rank} of {ranks.size}.\nSet up the process groups before reading "
                    "data, or give data_parallel_rank and data_parallel_size."
                )
            self._begin_at(ranks, cursor.step_start, cursor.past, announce=True)
        self._ranks = ranks
        return cursor

    def _follow_edit(self, ranks: Ranks) -> None:
        cursor, count = self._cursor, self._cursor.step_start
        try:
            self._begin_at(ranks, count, cursor.plan if cursor.handed_out else cursor.past)
        except StateMismatchError:  # The caller wrote another seed or size, and so asked for another order.
            fresh = make_plan(self._settings, ranks.size, count, None)
            same_steps = fresh.epoch_end == cursor.plan.epoch_end
            self._begin_at(ranks, count, replace(cursor.plan, order=fresh.order) if same_steps else None)

    def _begin_at(
        self, ranks: Ranks, count: int, past: Plan | None, announce: bool = False, insist: bool = False
    ) -> None:
        """Nothing changes unless all of it works. `insist` is for a count that is known not to fit the plan."""
        cursor = self._cursor
        count = 0 if cursor.from_zero else count
        plan = make_plan(self._settings, ranks.size, count, past)
        if plan.objection and not insist:
            raise SamplerConfigError(plan.objection)
        own_loop.check(self, Sampler.__iter__, plan, bool(self._settings.skips))
        if cursor.plan and plan.order is not cursor.plan.order and plan.order == cursor.plan.order:
            plan = replace(plan, order=cursor.plan.order)  # It may have a permutation in hand.
        cursor.move(count, plan)
        self._ranks, self._edited = ranks, False
        self._mirror()
        if announce or not has_own_loop(self):  # Such a loop may write the count, and seed its shuffle by the epoch.
            self._epoch = None
        if plan.guess and not (ranks.rank or self._warned or cursor.handed_out):
            self._warned = True
            logger.warning("%s resumes from consumed_samples=%d alone, %s", type(self).__name__, count, plan.guess)
        if announce and ranks.rank == 0:
            logger.info(
                "%s starts at step %d (epoch %d, consumed_samples=%d) with data_parallel_size=%d (from %s): %s",
                *(type(self).__name__, plan.steps.count(count) + 1, plan.order.epoch_at(count), count),
                *(ranks.size, ranks.source, plan.order),
            )

    def _seek(self, count: int, insist: bool = False) -> None:
        if not self._cursor.plan:
            return self._cursor.move(count)
        past = self._planned().past
        self._begin_at(self._ranks, count, past, insist=insist)

    # Passes

    def __iter__(self) -> Iterator[list[int]]:
        return _adapters.tell("sampler_iterated", self, self._cursor.walk(self._begin_pass))

    def _begin_pass(self) -> tuple[Pass, dealer.Indices]:
        cursor = self._planned()
        this = cursor.next_pass()
        self._pass_begins(cursor.plan, this)
        return this, self._indices(cursor.plan, this)

    def _pass_begins(self, plan: Plan, this: Pass) -> None:
        """For a subclass with side effects at this point."""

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
        batches = dealer.indices(plan, self._share(plan), this.start, this.stop)
        return self._with_padding(plan, batches) if plan.epoch_end == "padded" else batches

    def _with_padding(self, plan: Plan, batches: dealer.Indices) -> dealer.Indices:
        return ((count, [max(index, -1) for index in batch]) for count, batch in batches)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        """The same for a loader. Working them out doesn't move the cursor, so workers may run ahead freely."""
        planned = dealer.batches(plan, self._share(plan), this.start, this.stop)
        if has_own_loop(self):
            return own_loop.batches(self._scout, plan, this, planned)
        self._pass_begins(plan, this)
        return planned

    def _scout(self, count: int) -> Sampler:
        """A copy at `count`. What its loop does to its epoch is lost, so an assigned one moves with the position."""
        scout, epoch_at = copy.copy(self), self._cursor.plan.order.epoch_at
        scout._warned, scout._epoch = True, None  # Its seeks are no resumes.
        scout._seek(count)
        if self._epoch:
            scout._epoch = self._epoch[0] + epoch_at(count) - epoch_at(self._epoch[1]), count
        return scout

    # State

    def _attach(self, dataset: Any, identity: Identity) -> None:
        cursor, settings = self._cursor, self._settings
        past = replace(cursor, data=identity).check_data(cursor.plan, cursor.count)  # State may have been loaded.
        if past is not cursor.plan:
            self._begin_at(self._ranks, cursor.count, past, insist=True)
        cursor.data = identity
        if not settings.costs and (settings.layout == "balanced" or hasattr(type(dataset), "row_sizes")):
            self._settings = replace(settings, costs=Costs(row_sizes_of(dataset), settings.hidden_size))
            cursor.plan = cursor.plan and replace(cursor.plan, costs=self._settings.costs)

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
        count, strict, past = read_count(state), flag("strict", strict), None
        try:
            past = read_plan(state, self._planned().plan.order) if strict or "order" in state else None
            self._load(count, past)
        except StateMismatchError as error:
            if strict:
                raise
            self._load_regardless(count, past, str(error).splitlines()[0])

    def _load(self, count: int, past: Plan | None) -> None:
        cursor = self._planned()
        earlier = cursor.data.as_saved(past.data) if past and cursor.data else contextlib.nullcontext()
        with all_or_nothing(self), earlier as rows:
            if rows:
                self._settings = replace(self._settings, ordering=self._settings.ordering.resized(rows))
            self._begin_at(self._ranks, count, cursor.check_data(past, count), announce=True, insist=True)
        if past and not self._ranks.rank and self._settings.skips.renumbered(cursor.plan.order, past.order):
            logger.warning(
                "skip_steps has a new step after one that the run skips already. The list counts steps as the run "
                "without skips would, and your log doesn't. To go by the log, write skip_steps={1: [412], 2: [520]}."
            )

    def _load_regardless(self, count: int, past: Plan | None, reason: str) -> None:
        """If only the data differs, the saved order and steps still hold."""
        try:
            self._load(count, past and replace(past, data=None))
        except StateMismatchError:
            self._load(count, None)
        order = self._cursor.plan.order
        start, stop = (order.epoch_start(order.epoch_at(count) + later) for later in (0, 1))
        if not (self._ranks.rank or self._cursor.from_zero):
            logger.warning(
                "%s As strict=False allows, the run goes on from consumed_samples=%d. Up to %d of the samples that it "
                "has had in this epoch may repeat, and as many be missed.",
                *(reason, count, min(count - start, stop - count)),
            )

    def __repr__(self) -> str:
        plan, count = self._cursor.plan, self._cursor.consumed_samples
        known = f"{plan.order}, rank {self._ranks.rank} of {self._ranks.size}" if plan else "ranks not known yet"
        if plan and (size := self._settings.micro_batch_size):
            known += f", micro_batch_size={size}, global_batch_size={plan.steps.size_at(count)}"
        return f"{type(self).__name__}({known}, consumed_samples={count})"

    def __getstate__(self) -> dict[str, Any]:
        # A copy gets a position of its own, and no pass: that belongs to an iterator, which stays behind.
        return {**self.__dict__, "_cursor": replace(self._cursor, running=None)}

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            _adapters.tell("sampler_probed", self, name)
            return super().__getattribute__(name)


# For loaders, adapters and commands. These are functions so that they add no name to a user's subclass.


def control_of(sampler: Sampler, planned: bool = True) -> Control:
    """What an adapter may do to a sampler. Without `planned`, it works before the ranks are known."""
    return cursor_of(sampler, planned)


def cursor_of(sampler: Sampler, planned: bool = True) -> Cursor:
    return sampler._planned() if planned else sampler._cursor


def edit(sampler: Sampler, **changes: Any) -> None:
    sampler._edit(**changes)


def attach(sampler: Sampler, dataset: Any, identity: Identity) -> None:
    """Tells a sampler which dataset it orders."""
    sampler._attach(dataset, identity)


def batches_of(sampler: Sampler, this: Pass) -> Iterator[dealer.Batch]:
    return sampler._batches(cursor_of(sampler).plan, this)


def fits(sampler: Sampler, state: Mapping[str, Any]) -> bool:
    """Whether the state would load."""
    try:
        copy.copy(sampler).load_state_dict(state)
    except StateMismatchError:
        return False
    return True


def has_own_loop(sampler: Sampler) -> bool:
    return type(sampler).__iter__ is not Sampler.__iter__
