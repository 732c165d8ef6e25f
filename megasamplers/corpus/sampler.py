"""The samplers behind the config name `corpus`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, all_or_nothing, differences, shown, whole
from megasamplers.corpus.edits import Course, MixSettings, describe_edit, reweighted
from megasamplers.corpus.matching import are_apart
from megasamplers.corpus.order import CorpusOrder
from megasamplers.datasets.views import Views
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order, ShuffledOrder
from megasamplers.orders.base import mismatch
from megasamplers.orders.skipping import as_skipping
from megasamplers.ranks import Ranks
from megasamplers.sampling import dealer
from megasamplers.sampling.cursor import Pass
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.samplers import EvaluationSampler, PretrainingSampler
from megasamplers.sampling.state import read_count
from megasamplers.sampling.steps import Steps

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus


class CorpusSampler(PretrainingSampler):
    """Trains on a corpus whose mix may change, at a restart or through `reweight`."""

    def __init__(self, corpus: Corpus, mix_of: Callable[[Corpus], MixSettings], **options: Any) -> None:
        self.corpus, self._mix_of, self._mix, self._warned = corpus, mix_of, mix_of(corpus), False
        self._asked_early: dict[int, np.ndarray] = {}  # By step. A trainer may load its checkpoint later.
        super().__init__(self._mix.order(), **{"layout": "mixed", **options})
        self._attach(corpus, None)

    def reweight(self, weights: Mapping[str, float], at_step: int | None = None) -> None:
        """See `ResumableLoader.reweight`."""
        cursor, new = self._planned(), self.corpus.weights_from(weights, "reweight", others=0)
        plan, cut, next_step = cursor.plan, as_skipping(cursor.plan.order), self._next_step()
        step = next_step if at_step is None else whole("at_step", at_step, 1)
        position = whole(f"consumed_samples at at_step={step}", plan.steps.after(step - 1))
        order = reweighted(_mix_in(plan), cut.reached(position), step, new)
        if step >= next_step:
            cursor.amend(self._with_limits(replace(plan, order=order.skipping(cut.ranges), has_past=True)), position)
        elif order != cut.order:  # A script that is run again from a later checkpoint asks for what has happened.
            raise SamplerConfigError(_has_passed(step, next_step))
        if at_step and not cursor.handed_out:
            self._asked_early[step] = new

    def _next_step(self) -> int:
        """The next to begin."""
        steps = self._cursor.plan.steps
        return steps.count(steps.ceil(self._cursor.count)) + 1

    def _load(self, count: int, past: Plan | None) -> None:
        saved = past and as_skipping(past.order).order
        with all_or_nothing(self, self.corpus):
            if isinstance(saved, CorpusOrder) and self.corpus.use_rows_as_saved(saved.sources):
                self._mix = self._mix_of(self.corpus)
                self._order = self._mix.order()
                vars(self)["total_samples"] = len(self.corpus)
            super()._load(count, past)

    def _order_after(self, layout: Layout, steps: Steps, count: int, past: Plan | None) -> Order:
        cut = as_skipping(self._skips.cut(self._order, steps, None))
        course = Course(steps.after, cut.reached, cut.ranges, as_skipping(past.order).ranges if past else ())
        if past:
            saved = as_skipping(past.order)
            if not isinstance(saved.order, CorpusOrder):
                raise mismatch("the kind of order", saved.order.kind, CorpusOrder.kind)
            order = self._mix.order(saved.order, saved.reached(count), course)
        else:
            order = self._mix.order(course=course) if self._skips and self._mix.caps else cast(CorpusOrder, self._order)
        for step, weights in [] if self._cursor.handed_out else sorted(self._asked_early.items()):
            before, order = order, reweighted(order, course.before_step(step), step, weights)
            if past and step <= steps.count(count) and order != before:
                raise StateMismatchError(_has_passed(step, steps.count(count) + 1))
        return order

    def _make_plan(self, ranks: int, count: int, past: Plan | None) -> Plan:
        plan = super()._make_plan(ranks, count, past)
        known = len(_mix_in(past).sources) if past and count else 0
        return replace(self._with_limits(plan), refusal=_copies_in(_mix_in(plan), known))

    def _with_limits(self, plan: Plan) -> Plan:
        order, caps, cut = _mix_in(plan), self._mix.caps, as_skipping(plan.order)
        passed = [(MAX_SAMPLES, "")] if caps else []  # An amended mix may pass a cap that this one doesn't.
        for source, rows in zip(order.listed, caps.rows.tolist(), strict=True) if caps else ():
            if rows < MAX_SAMPLES and (position := order.position_of_turn(source, int(rows))) is not None:
                message = (
                    f"The run has now gone through {order.sources[source].name} more often than max_epochs allows."
                )
                passed.append((cut.after_cuts(position), message))
        return replace(plan, warnings=tuple(sorted(passed)), has_epochs=not order.sources_changed)

    def _check_start(self, plan: Plan, ranks: Ranks, count: int, may_refuse: bool) -> None:
        if count and not (plan.has_past or ranks.rank or self._warned or self._cursor.handed_out):
            self._warned = True
            logger.warning(
                "The corpus resumes from consumed_samples=%d alone, which can't show whether its sources or weights "
                "were edited. If they ever were, tokens will be repeated and missed, unless state is loaded next.",
                count,
            )

    def _begin_at(
        self, ranks: Ranks, count: int, past: Plan | None, announce: bool = False, may_refuse: bool = True
    ) -> None:
        super()._begin_at(ranks, count, past, announce, may_refuse)
        if past and announce and not ranks.rank:
            reached = as_skipping(past.order).reached(count)
            if edits := "; ".join(describe_edit(_mix_in(past), _mix_in(self._cursor.plan), reached)):
                step = self._cursor.plan.steps.count(count) + 1
                logger.warning(
                    "The mix has changed. From step %d on: %s. Each source goes on where it was.", step, edits
                )

    def _attach(self, dataset: Any, identity: Any) -> None:
        """The order itself holds each source's fingerprint, and knows which differences are harmless."""
        if (
            identity
            and identity.fingerprint
            and dataset is not self.corpus
            and identity.fingerprint != self.corpus.fingerprint
        ):
            found = "; ".join(list(differences(self.corpus.fingerprint, identity.fingerprint))[:5])
            raise SamplerConfigError(f"The dataset is not the corpus that the sampler was built for: {found}.")
        super()._attach(self.corpus, self._cursor.data or Views(self.corpus.sources))
        if self._layout == "balanced" and self._costs and self._costs.sizes == self.corpus.row_sizes:
            first_rows = np.array(self.corpus.cumulative_sizes)[np.flatnonzero(self.corpus.sizes)] - 1
            self.corpus.row_sizes(first_rows, 0 * first_rows)  # So that a source without lengths is named at once.

    def _indices(self, plan: Plan, this: Pass) -> dealer.Indices:
        return self._cursor.following(this, super()._indices)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        return self._cursor.following(this, super()._batches)


class HeldOutSampler(EvaluationSampler):
    """The same rows in every pass: as many as there are, in the training's mix, or without weights each one once."""

    def __init__(self, corpus: Corpus, mix: MixSettings, **options: Any) -> None:
        self.corpus = corpus
        by_size = np.allclose(mix.stages[0] / mix.stages[0].sum(), np.array(corpus.sizes) / len(corpus), atol=0)
        self._order = ShuffledOrder(len(corpus), mix.seed) if by_size else mix.order()
        super().__init__(len(corpus), **options)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """It starts at 0 whatever was saved, so edited sources can't make it repeat anything."""
        super().load_state_dict({"consumed_samples": read_count(state)}, strict=False)

    def _unpadded_order(self) -> Order:
        return self._order


def _has_passed(step: int, next_step: int) -> str:
    return (
        f"reweight's at_step={step} has passed without those weights: the next step is {next_step}. The past can't "
        "change.\nLeave at_step out, or give a later one."
    )


def _copies_in(order: CorpusOrder, known: int) -> str:
    """What is wrong if two sources in use hold the same data, unless both are among the first `known`."""
    by_data: dict[str, list[int]] = {}
    for place in sorted({*order.listed} & {*np.flatnonzero(order.table.any(axis=0)).tolist()}):
        source = order.sources[place]
        for other in by_data.setdefault(source.identity, []) if place >= known else ():
            if not are_apart(order.sources[other], source):
                return (
                    f"The sources {shown(order.sources[other].name)} and {shown(source.name)} hold the same data, so "
                    "it would be repeated.\nRemove one, and add its weight to the other's."
                )
        by_data.setdefault(source.identity, []).append(place)
    return ""


def _mix_in(plan: Plan) -> CorpusOrder:
    return cast(CorpusOrder, as_skipping(plan.order).order)
