"""The samplers behind the config name `corpus`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, all_or_nothing, differences, shown, whole
from megasamplers.corpus.edits import Course, MixSettings, follows_sizes, reweighted
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.records import Shard, label_of
from megasamplers.corpus.sharing import agree
from megasamplers.corpus.summary import Progress, describe_edit, progress
from megasamplers.datasets.views import Views, parts_of
from megasamplers.errors import NoTokensError, SamplerConfigError, StateMismatchError
from megasamplers.orders import Order, ShuffledOrder
from megasamplers.orders.base import as_skipping, mismatch
from megasamplers.sampling import dealer
from megasamplers.sampling.plan import Pass, Plan
from megasamplers.sampling.protocols import Identity
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.samplers import EvaluationSampler, PretrainingSampler
from megasamplers.sampling.settings import Ordering, Situation
from megasamplers.sampling.state import read_count

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus


_GUESS = (
    "which can't show whether its sources or weights were edited. If they ever were, tokens will be repeated and "
    "missed, unless state is loaded next."
)


@dataclass(frozen=True, eq=False)
class Mixed(Ordering):
    """A corpus's order is built on the saved one."""

    mix: MixSettings
    fresh: CorpusOrder  # What the config gives by itself.
    guess: str  # What to say of a bare count.
    reweights: tuple[tuple[int, np.ndarray], ...] = ()  # By step, from before a trainer loads its checkpoint.

    @property
    def total_samples(self) -> int:
        return self.fresh.total_samples

    def order(self, at: Situation) -> Order:
        cut, order = as_skipping(at.settings.skips.cut(self.fresh, at.steps, None)), self.fresh
        course = Course(at.steps, cut.reached, cut.ranges, as_skipping(at.past.order).ranges if at.past else ())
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
                raise StateMismatchError(_has_passed(step, at.steps.count(at.count) + 1))
        return order

    def finished(self, plan: Plan, at: Situation) -> Plan:
        known = len(_mix_in(at.past).account.shards) if at.past and at.count else 0
        guess = self.guess if at.count and not at.past else ""
        return replace(self.with_limits(plan), refusal=_copies_in(_mix_in(plan), known), guess=guess)

    def with_limits(self, plan: Plan, since: int = 0) -> Plan:
        order, caps, cut = _mix_in(plan), self.mix.caps, as_skipping(plan.order)
        passed = [(MAX_SAMPLES, "")] if caps else []  # An amended mix may pass a cap that this one doesn't.
        mix = order.history.covering(since)
        for source, turns in enumerate(caps.spread(order.account).rows.tolist()) if caps else ():
            if turns < MAX_SAMPLES and (position := mix.position_of(source, int(turns))) is not None:
                message = f"The run has now gone through {order.sources[source]} more often than max_epochs allows."
                passed.append((cut.after_cuts(position), message))
        return replace(plan, warnings=tuple(sorted(passed)), has_epochs=not order.sources_changed)


class CorpusSampler(PretrainingSampler):
    """Trains on a corpus whose mix may change, at a restart or through `reweight`."""

    _has_new_skips = _has_begun = _insists = False

    def __init__(
        self,
        corpus: Corpus,
        mix_of: Callable[[Corpus], MixSettings],
        row_length: int | None = None,
        unedited: bool = False,
        **options: Any,
    ) -> None:
        self.corpus, self._mix_of, mix = corpus, mix_of, mix_of(corpus)
        self._copies, self._row_length = [corpus], row_length  # A loader may be given an equal corpus.
        self.needs_state = corpus.lists_folders and not unedited
        guess = "" if corpus.lists_folders or unedited else _GUESS
        super().__init__(Mixed(mix, mix.order(), guess), **{"layout": "mixed", **options})
        self._attach(corpus, Views(corpus.sources))

    @property
    def consumed_tokens(self) -> int:
        """See `ResumableLoader.consumed_tokens`."""
        return self.consumed_samples * self._tokens_in_a_row()

    def progress(self) -> dict[str, Progress]:
        """See `ResumableLoader.progress`."""
        cut = as_skipping(self._planned().plan.order)
        return progress(
            _mix_in(self._cursor.plan), cut.reached(self.consumed_samples), cut.ranges, self._tokens_in_a_row()
        )

    def _tokens_in_a_row(self) -> int:
        if self._row_length is None:
            raise NoTokensError("The corpus's rows have no one length, so tokens can't be counted. Set seq_length.")
        return self._row_length

    @property
    def _mixed(self) -> Mixed:
        return cast(Mixed, self._settings.ordering)

    def _remix(self, **changes: Any) -> None:
        self._settings = replace(self._settings, ordering=replace(self._mixed, **changes))

    def reweight(self, weights: Mapping[str, float], at_step: int | None = None) -> None:
        """See `ResumableLoader.reweight`."""
        cursor, new = self._planned(), self.corpus.weights_from(weights, "reweight", others=0)
        plan, cut = cursor.plan, as_skipping(cursor.plan.order)
        next_step = plan.steps.count(plan.steps.ceil(cursor.count)) + 1
        step = next_step if at_step is None else whole("at_step", at_step, 1)
        position = whole(f"consumed_samples at at_step={step}", plan.steps.after(step - 1))
        now = cut.reached(cursor.step_start)
        order = reweighted(_mix_in(plan), now, cut.reached(position), step, new)
        if step >= next_step:
            amended = replace(plan, order=order.skipping(cut.ranges), has_past=True)
            if self._has_new_skips:  # Those are for rows that the run has had, under the saved weights.
                as_skipping(amended.order).continuing(plan.order, position)
            cursor.amend(self._mixed.with_limits(amended, now), position)
        elif order != cut.order:  # A script that is run again from a later checkpoint asks for what has happened.
            raise SamplerConfigError(_has_passed(step, next_step))
        if at_step and not cursor.handed_out:
            self._remix(reweights=(*self._mixed.reweights, (step, new)))

    def _begin_at(self, *arguments: Any, **keywords: Any) -> None:
        if self._cursor.handed_out and self._mixed.reweights:  # The plan has them, and may have later ones.
            self._remix(reweights=())
        super()._begin_at(*arguments, **keywords)

    def _load(self, count: int, past: Plan | None) -> None:
        saved_order = (past or self._planned().plan).order
        saved = past and as_skipping(saved_order).order
        with all_or_nothing(self, self._cursor, *self._copies):
            if isinstance(saved, CorpusOrder) and self.corpus.use_rows_as_saved(saved.account.shards):
                self._remix(mix=(mix := self._mix_of(self.corpus)), fresh=mix.order())
            super()._load(count, past)
            self._keep_rows()
        self._has_new_skips = (
            bool(past) and as_skipping(saved_order).ranges != as_skipping(self._cursor.plan.order).ranges
        )
        if past and not self._ranks.rank:
            plan, reached = self._cursor.plan, as_skipping(past.order).reached(count)
            by_size = follows_sizes(_mix_in(past), self._mixed.mix, _mix_in(plan), reached)
            if edits := "; ".join(describe_edit(_mix_in(past), _mix_in(plan), reached, by_size)):
                step = plan.steps.count(count) + 1
                logger.warning(
                    "The mix has changed. From step %d on: %s. Each source goes on where it was.", step, edits
                )

    def _load_regardless(self, count: int, past: Plan | None, reason: str) -> None:
        super()._load_regardless(count, past, reason)
        self._insists = True

    def _keep_rows(self) -> None:
        """An epoch keeps the rows that it began with, also if its shard has since gone into a folder, or come out."""
        plan, regrouped = self._cursor.plan, dict[int, tuple[int, Shard]]()
        order, account = _mix_in(plan), _mix_in(plan).account
        now, today = account.standing, np.array(account.listed_shards)
        begun = now.given[today] % np.maximum(now.rows[today], 1) > 0
        if len(numbers := np.flatnonzero(begun & ((now.lane[today] == 0) != (now.longest_lane[today] == 0)))):
            given = order.given(as_skipping(plan.order).reached(self._cursor.step_start))
            for number, shard in zip(numbers.tolist(), today[numbers].tolist(), strict=True):
                if (epoch := int(now.given[shard] // now.rows[shard])) == given[shard] // now.rows[shard]:
                    regrouped[number] = epoch, account.shards[shard]
        for corpus in self._copies:
            corpus.use_other_rows(regrouped)
        self._cursor.dataset_version = len(self.corpus), *((n, epoch) for n, (epoch, _) in regrouped.items())

    def _before_pass(self, plan: Plan, this: Pass) -> None:
        if self.needs_state and this.start and not (plan.has_past or self._has_begun or self._insists):
            raise SamplerConfigError(
                f"consumed_samples={this.start} alone can't resume a corpus of shards: files may have come or gone "
                "under the same config, and then tokens would be repeated and missed.\nLoad the loader's state. If "
                "neither the shards nor the weights have changed since the run began, set unedited=true."
            )
        if self.corpus.lists_folders and not self._has_begun:
            listing = [
                (len(source.shards), [shard[1:] for shard in source.shards]) for source in self._mixed.mix.sources
            ]
            agree(self.corpus.names, this.start, self._ranks.size, str(label_of(repr(listing))))
        self._has_begun = True
        self._keep_rows()

    def _attach(self, dataset: Any, identity: Identity) -> None:
        """The order itself holds each source's fingerprint, and knows which differences are harmless."""
        if dataset is not self.corpus:
            if identity.fingerprint not in (None, self.corpus.fingerprint):
                found = "; ".join(list(differences(self.corpus.fingerprint, identity.fingerprint))[:5])
                raise SamplerConfigError(f"The dataset is not the corpus that the sampler was built for: {found}.")
            self._copies = [self.corpus, *(part for part in parts_of(dataset) if hasattr(type(part), "use_other_rows"))]
            return
        super()._attach(dataset, identity)
        if self._settings.layout == "balanced" and (costs := self._settings.costs) and costs.sizes == dataset.row_sizes:
            first_rows = np.array(dataset.cumulative_sizes)[np.flatnonzero(dataset.sizes)] - 1
            dataset.row_sizes(first_rows, 0 * first_rows)  # So that a source without lengths is named at once.

    def _indices(self, plan: Plan, this: Pass) -> dealer.Indices:
        self._before_pass(plan, this)
        return self._cursor.following(this, super()._indices)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        self._before_pass(plan, this)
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
        if state.get("data") not in (None, self.corpus.fingerprint) and not self._ranks.rank:
            logger.warning("The held-out shards have changed, so losses on them can't be compared with earlier ones.")

    def _order_of(self, total_samples: int) -> Order:
        return self._order


def _has_passed(step: int, next_step: int) -> str:
    return (
        f"reweight's at_step={step} has passed without those weights: the next step is {next_step}. The past can't "
        "change.\nLeave at_step out, or give a later one."
    )


def _copies_in(order: CorpusOrder, known: int) -> str:
    """What is wrong if two shards in use hold the same data, unless both are among the first `known`."""
    by_data: dict[Any, list[Shard]] = {}
    account = order.account
    in_use = order.history.table.any(axis=0)[account.standing.source].tolist()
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


def _mix_in(plan: Plan) -> CorpusOrder:
    return cast(CorpusOrder, as_skipping(plan.order).order)
