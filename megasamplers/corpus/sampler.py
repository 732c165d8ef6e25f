"""The training sampler behind the config name `corpus`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, all_or_nothing, differences, whole
from megasamplers.corpus.account.records import label_of
from megasamplers.corpus.edits import MixSettings, follows_sizes, reweighted
from megasamplers.corpus.mixed import Mixed, has_passed, mix_in
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.recipes import check_documents, in_other_streams, with_costs, with_recipes
from megasamplers.corpus.sharing import agree
from megasamplers.corpus.summary import Progress, describe_edit, progress
from megasamplers.corpus.takeover import tables_for
from megasamplers.datasets.views import Views
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders.base import as_skipping
from megasamplers.sampling import dealer
from megasamplers.sampling.plan import Pass, Plan
from megasamplers.sampling.protocols import Identity
from megasamplers.sampling.sampler import logger
from megasamplers.sampling.samplers import PretrainingSampler

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus

_SMALL_CHUNK = 256  # Positions.


class CorpusSampler(PretrainingSampler):
    """Trains on a corpus whose mix may change, at a restart or through `reweight`."""

    _has_new_skips = _has_compared = False

    def __init__(
        self, corpus: Corpus, mix_of: Callable[[Corpus], MixSettings], unedited: bool = False, **options: Any
    ) -> None:
        self.corpus, self._mix_of, mix = corpus, mix_of, mix_of(corpus)
        self._tables: dict[int, str] = {}  # Where Megatron's are, by shard.
        super().__init__(Mixed(mix, mix.order(), unedited, corpus.lists_folders), **{"layout": "mixed", **options})
        # Shards hold no view of another dataset, and a look at thousands takes a while.
        others = {name: () if isinstance(one, type(corpus.shards)) else one for name, one in corpus.sources.items()}
        self._attach(corpus, Views(others))

    @property
    def consumed_tokens(self) -> int:
        """See `ResumableLoader.consumed_tokens`."""
        return mix_in(self._planned().plan).clock.tokens(self.consumed_samples)

    def progress(self) -> dict[str, Progress]:
        """See `ResumableLoader.progress`."""
        cut = as_skipping(self._planned().plan.order)
        return progress(mix_in(self._cursor.plan), cut.reached(self.consumed_samples), cut.ranges)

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
        order = reweighted(mix_in(plan), now, cut.reached(position), step, new)
        if step >= next_step:
            amended = replace(plan, order=order.skipping(cut.ranges), has_past=True)
            if self._has_new_skips:  # Those are for rows that the run has had, under the saved weights.
                as_skipping(amended.order).continuing(plan.order, position)
            cursor.amend(self._mixed.with_limits(amended, now), position)
        elif order != cut.order:  # A script that is run again from a later checkpoint asks for what has happened.
            raise SamplerConfigError(has_passed(step, next_step))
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
            check_documents(self._cursor.plan, self._cursor.step_start, self.corpus.shards)
        self._cursor.dataset_version = len(self.corpus)
        if past:
            self._cursor.vouched_for = MAX_SAMPLES
        self._has_new_skips = (
            bool(past) and as_skipping(saved_order).ranges != as_skipping(self._cursor.plan.order).ranges
        )
        if past and not self._ranks.rank:
            plan, reached = self._cursor.plan, as_skipping(past.order).reached(count)
            by_size = follows_sizes(mix_in(past), self._mixed.mix, mix_in(plan), reached)
            if edits := "; ".join(describe_edit(mix_in(past), mix_in(plan), reached, by_size)):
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
        if why := mix_in(plan).needs_loader or (regrouped if in_other_streams(plan, this.start) else ""):
            raise SamplerConfigError(f"{why}, so a plain DataLoader can't make the rows. Use a ResumableLoader.")
        return self._cursor.following(this, super()._indices)

    def _batches(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        self._before_pass(this)
        streams = in_other_streams(plan, this.start)
        if wanted := {shard: one for shard, one in streams.items() if one.megatron and shard not in self._tables}:
            self._tables = self._tables | tables_for(mix_in(plan), self.corpus, wanted)
        return self._cursor.following(this, self._with_recipes)

    def _with_recipes(self, plan: Plan, this: Pass) -> Iterator[dealer.Batch]:
        if self.corpus.remote_row_length:  # Such a run needs no workers, so a large chunk would be a pause in training.
            plan = replace(plan, chunk=_SMALL_CHUNK)
        if not (mix_in(plan).needs_loader or in_other_streams(plan, this.start)):
            return super()._batches(plan, this)
        batches = super()._batches(with_costs(plan, self.corpus.shards, self._tables), this)
        return with_recipes(batches, mix_in(plan), self._tables)
