"""The samplers behind the config name `corpus`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, all_or_nothing, differences, shown, whole
from megasamplers.corpus.edits import Course, MixSettings, follows_sizes, reweighted
from megasamplers.corpus.lanes import MEGATRON, SHUFFLED
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.records import Shard, Stream, label_of
from megasamplers.corpus.sharing import agree
from megasamplers.corpus.summary import Progress, describe_edit, progress
from megasamplers.corpus.takeover import tables_for
from megasamplers.datasets.identity import Fingerprint
from megasamplers.datasets.views import Views
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order, ShuffledOrder
from megasamplers.orders.base import as_skipping, mismatch
from megasamplers.sampling import dealer
from megasamplers.sampling.costs import RowSizes
from megasamplers.sampling.plan import Pass, Plan
from megasamplers.sampling.protocols import Identity
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.samplers import EvaluationSampler, PretrainingSampler
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.settings import Ordering, Settings, Situation
from megasamplers.sampling.state import read_count

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus


_RECIPES = 4096  # About the most rows to work out at once.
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
                raise StateMismatchError(_has_passed(step, at.steps.count(at.count) + 1))
        return order

    def finished(self, plan: Plan, at: Situation) -> Plan:
        known = len(_mix_in(at.past).account.shards) if at.past and at.count else 0
        guess = _GUESS if at.count and not (at.past or self.unedited or self.lists_folders) else ""
        plan = replace(plan, needs_state=_NEEDS_STATE if self.lists_folders and not self.unedited else "")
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

    _has_new_skips = _has_compared = False

    def __init__(
        self, corpus: Corpus, mix_of: Callable[[Corpus], MixSettings], unedited: bool = False, **options: Any
    ) -> None:
        self.corpus, self._mix_of, mix = corpus, mix_of, mix_of(corpus)
        self._tables: dict[int, str] = {}  # Where Megatron's are, by shard.
        super().__init__(Mixed(mix, mix.order(), unedited, corpus.lists_folders), **{"layout": "mixed", **options})
        self._attach(corpus, Views(corpus.sources))

    @property
    def consumed_tokens(self) -> int:
        """See `ResumableLoader.consumed_tokens`."""
        return _mix_in(self._planned().plan).clock.tokens(self.consumed_samples)

    def progress(self) -> dict[str, Progress]:
        """See `ResumableLoader.progress`."""
        cut = as_skipping(self._planned().plan.order)
        return progress(_mix_in(self._cursor.plan), cut.reached(self.consumed_samples), cut.ranges)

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
        with all_or_nothing(self, self._cursor, self.corpus):
            if isinstance(saved, CorpusOrder) and self.corpus.use_rows_as_saved(saved.account.shards):
                self._remix(mix=(mix := self._mix_of(self.corpus)), fresh=mix.order())
            super()._load(count, past)
            self._check_documents()
        self._cursor.dataset_version = len(self.corpus)
        if past:
            self._cursor.vouched_for = MAX_SAMPLES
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
        """A longer row with no choice in `longer_rows` is joined, which repeats nothing."""
        mix = self._mixed.mix
        sources = [one._replace(longer_rows="join") if one.longer_rows == "raise" else one for one in mix.sources]
        with contextlib.suppress(StateMismatchError), all_or_nothing(self):
            self._remix(mix=replace(mix, sources=sources))
            if past:
                return self._load(count, past)
        super()._load_regardless(count, past, reason)
        self._cursor.vouched_for = MAX_SAMPLES

    def _in_other_streams(self) -> dict[int, Stream]:
        """The shards whose present epoch began with another kind of rows than they are listed with, by their places."""
        plan = self._cursor.plan
        order, account = _mix_in(plan), _mix_in(plan).account
        now, today = account.standing, np.array(account.listed_shards)
        lanes = account.cuts.first_rows(today, now.given[today])[0]
        shards = today[(np.minimum(lanes, 1) != np.minimum(now.longest_lane[today], 1)) & (now.rows[today] > 0)]
        if len(shards):
            given = order.given(as_skipping(plan.order).reached(self._cursor.step_start))[shards]
            shards = shards[now.epochs(shards, given)[0] == now.epochs(shards, now.given[shards])[0]]
        return dict(
            zip(shards.tolist(), order.indices.streams(account.cuts, shards, now.given[shards], {}), strict=True)
        )

    def _check_documents(self) -> None:
        """Rows that were cut from shuffled documents need the file's table of them to the end of their epoch."""
        known, shards = _mix_in(self._cursor.plan).account.shards, self.corpus.shards
        numbers = {n: one.shard for n, one in self._in_other_streams().items() if one.lane in (SHUFFLED, MEGATRON)}
        for (place, number), data in zip(numbers.items(), shards.as_prefixes([*numbers.values()]), strict=True):
            if (data, shards.records[number].option("split")) != (known[place].data, known[place].option("split")):
                raise StateMismatchError(
                    f"The shard {known[place].name} is in the middle of an epoch whose rows can't be cut from it as it "
                    "is now: it has other documents, or no table of them.\nGoing on would repeat tokens. List the file "
                    "that the epoch began with."
                )

    def _before_pass(self, this: Pass) -> None:
        if self.corpus.lists_folders and not self._has_compared:
            listing = [
                (len(source.shards), [shard[1:] for shard in source.shards]) for source in self._mixed.mix.sources
            ]
            agree(self.corpus.names, this.start, self._ranks.size, str(label_of(repr(listing))))
        self._has_compared = True

    def _attach(self, dataset: Any, identity: Identity) -> None:
        """The order itself holds each source's fingerprint, and knows which differences are harmless."""
        if dataset is not self.corpus:
            if identity.fingerprint not in (None, self.corpus.fingerprint):
                found = "; ".join(list(differences(self.corpus.fingerprint, identity.fingerprint))[:5])
                raise SamplerConfigError(f"The dataset is not the corpus that the sampler was built for: {found}.")
            return
        super()._attach(dataset, identity)
        if self._settings.layout == "balanced" and (costs := self._settings.costs) and costs.sizes == dataset.row_sizes:
            first_rows = np.array(dataset.cumulative_sizes)[np.flatnonzero(dataset.sizes)] - 1
            dataset.row_sizes(first_rows, 0 * first_rows)  # So that a source without lengths is named at once.

    def _indices(self, plan: Plan, this: Pass) -> dealer.Indices:
        self._before_pass(this)
        regrouped = "A shard has moved into a folder, or out of one, in the middle of its epoch"
        if why := _mix_in(plan).needs_loader or (regrouped if self._in_other_streams() else ""):
            raise SamplerConfigError(f"{why}, so a plain DataLoader can't make the rows. Use a ResumableLoader.")
        return self._cursor.following(this, super()._indices)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        self._before_pass(this)
        if wanted := {n: one for n, one in self._in_other_streams().items() if one.megatron and n not in self._tables}:
            self._tables = self._tables | tables_for(_mix_in(plan), self.corpus, wanted)
        return self._cursor.following(this, self._with_recipes)

    def _with_recipes(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        """They are worked out for many rows at once, which is fifty times as fast as one by one."""
        order, most = _mix_in(plan), 1
        if plan.costs:
            plan = replace(plan, costs=plan.costs._replace(sizes=partial(self._sizes, order, plan.costs.sizes)))
        batches = super()._batches(plan, this)
        while group := list(islice(batches, most)):
            indices = [index for batch in group for index in batch.indices]
            if recipes := order.recipes(indices, self._tables):
                group = [one._replace(recipes={n: recipes[n] for n in one.indices if n in recipes}) for one in group]
            yield from group
            most = max(min(most * 16, most * _RECIPES // max(len(indices), 1)), 1)

    def _sizes(self, order: CorpusOrder, sizes: RowSizes, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        found, own = np.empty((len(indices), 2)), indices < order.indices.first_special
        if own.any():
            found[own] = sizes(indices[own], epochs[own])
        recipes = order.recipes(indices[~own].tolist(), self._tables)
        for place in np.flatnonzero(~own).tolist():
            stream, ranges = recipes[int(indices[place])]
            found[place] = self.corpus.shards.rows_of(stream).size_of(ranges, int(epochs[place]))
        return found


class HeldOutSampler(EvaluationSampler):
    """The same rows in every pass: as many as there are, in the training's mix, or without weights each one once."""

    def __init__(self, corpus: Corpus, mix: MixSettings, **options: Any) -> None:
        self.corpus = corpus
        by_size = np.allclose(mix.stages[0] / mix.stages[0].sum(), np.array(corpus.sizes) / len(corpus), atol=0)
        self._order = ShuffledOrder(len(corpus), mix.seed) if by_size else mix.order()
        super().__init__(len(corpus), **options)
        if corpus.lists_folders:
            self._cursor.data = Fingerprint(corpus.shards.fingerprint["data"], None)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """It starts at 0 whatever was saved, so edited sources can't make it repeat anything."""
        super().load_state_dict({"consumed_samples": read_count(state)}, strict=False)
        if (data := self._cursor.data) and state.get("data") not in (None, data.fingerprint) and not self._ranks.rank:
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


def _mix_in(plan: Plan) -> CorpusOrder:
    return cast(CorpusOrder, as_skipping(plan.order).order)
