"""How a corpus's sampler makes its plan: from the config, the saved order, and any calls of `reweight`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, shown
from megasamplers.corpus.account.records import Shard
from megasamplers.corpus.edits import Course, MixSettings, reweighted
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import StateMismatchError
from megasamplers.orders import Order
from megasamplers.orders.base import as_skipping, mismatch
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.settings import Ordering, Settings, Situation

if TYPE_CHECKING:
    pass


_GUESS = (
    "which can't show whether its sources or weights were edited. If they ever were, tokens will be repeated and "
    "missed, unless state is loaded next."
)
_NEEDS_STATE = (
    "alone can't resume a corpus of shards: files may have come or gone under the same config, and then tokens would "
    "be repeated and missed.\nLoad the loader's state. If neither the shards nor the weights have changed since the "
    "run began, set unedited=true."
)


@dataclass(frozen=True, eq=False)
class Mixed(Ordering):
    """A corpus's order is built on the saved one."""

    mix: MixSettings
    fresh: CorpusOrder  # What the config gives by itself.
    unedited: bool  # The user's word that a bare count will do.
    lists_folders: bool
    reweights: tuple[tuple[int, np.ndarray], ...] = ()  # By step, from before a trainer loads its checkpoint.

    @property
    def total_samples(self) -> int:
        return self.fresh.total_samples

    def adjusted(self, settings: Settings, ranks: int, count: int, past: Plan | None) -> Settings:
        """A batch schedule's thresholds count the tokens that earlier lengths really had."""
        saved, in_tokens = past and as_skipping(past.order).order, getattr(settings.step_size, "in_tokens", None)
        if not (isinstance(saved, CorpusOrder) and in_tokens and in_tokens[0] == self.mix.row_length):
            return settings
        clock = saved.clock.continued(count, self.mix.row_length)
        return replace(settings, step_size=BatchSchedule({clock.floor(n): size for n, size in in_tokens[1]}.items()))

    def order(self, at: Situation) -> Order:
        cut, order = as_skipping(at.settings.skips.cut(self.fresh, at.steps, None)), self.fresh
        course = Course(
            at.steps, at.count, cut.reached, cut.ranges, as_skipping(at.past.order).ranges if at.past else ()
        )
        if at.past:
            saved = as_skipping(at.past.order)
            if not isinstance(saved.order, CorpusOrder):
                raise mismatch("the kind of order", saved.order.kind, CorpusOrder.kind)
            order = self.mix.order(saved.order, saved.reached(at.count), course)
        elif (cut.ranges and self.mix.caps) or self.mix.stages_follow_steps:
            order = self.mix.order(course=course)
        for step, weights in self.reweights:
            before, order = order, reweighted(order, 0, course.before_step(step), step, weights)
            if at.past and step <= at.steps.count(at.count) and order != before:
                raise StateMismatchError(has_passed(step, at.steps.count(at.count) + 1))
        return order

    def finished(self, plan: Plan, at: Situation) -> Plan:
        known = len(mix_in(at.past).account.shards) if at.past and at.count else 0
        guess = _GUESS if at.count and not (at.past or self.unedited or self.lists_folders) else ""
        plan = replace(plan, needs_state=_NEEDS_STATE if self.lists_folders and not self.unedited else "")
        return replace(self.with_limits(plan), refusal=_copies_in(mix_in(plan), known), guess=guess)

    def with_limits(self, plan: Plan, since: int = 0) -> Plan:
        order, caps, cut = mix_in(plan), self.mix.caps, as_skipping(plan.order)
        passed = [(MAX_SAMPLES, "")] if caps else []  # An amended mix may pass a cap that this one doesn't.
        mix = order.history.covering(since)
        for source, turns in enumerate(caps.spread(order.account).rows.tolist()) if caps else ():
            if turns < MAX_SAMPLES and (position := mix.position_of(source, int(turns))) is not None:
                message = f"The run has now gone through {order.sources[source]} more often than max_epochs allows."
                passed.append((cut.after_cuts(position), message))
        return replace(plan, warnings=tuple(sorted(passed)), has_epochs=not order.sources_changed)


def has_passed(step: int, next_step: int) -> str:
    return (
        f"reweight's at_step={step} has passed without those weights: the next step is {next_step}. The past can't "
        "change.\nLeave at_step out, or give a later one."
    )


def _copies_in(order: CorpusOrder, known: int) -> str:
    """What is wrong if two shards in use hold the same data, unless both are among the first `known`."""
    by_data: dict[Any, list[Shard]] = {}
    account = order.account
    in_use = np.take(order.history.table.any(axis=0), account.standing.source).tolist()
    for place in sorted(place for place in account.listed_shards if in_use[place] and account.shards[place].rows):
        shard = account.shards[place]
        alike = by_data.setdefault(shard.identity or shard.content, [])
        if copies := [other for other in alike if place >= known and not other.is_apart_from(shard)]:
            return (
                f"The sources {shown(copies[0].name)} and {shown(shard.name)} hold the same data, so it would be "
                "repeated.\nRemove one, and add its weight to the other's."
            )
        alike.append(shard)
    return ""


def mix_in(plan: Plan) -> CorpusOrder:
    return cast(CorpusOrder, as_skipping(plan.order).order)
