"""The run that a command is asked about: from a config with overrides, from saved state, or from both."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from megasamplers._values import MAX_SAMPLES, shown, suggestion, whole
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.records import Recipe
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.weights import Weigher
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, Order, SequentialOrder
from megasamplers.orders.base import as_skipping, groups
from megasamplers.runs.megatron import MegatronCheckpoint
from megasamplers.runs.megatron_rows import BeforeTakeover
from megasamplers.runs.rebuild import AmbiguousStateError, Builder, core_of
from megasamplers.runs.sources import Setting, ShardStandIn
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of

Report = dict[str, Any]  # An answer, as --json prints it.
PIECE = 2**18


@dataclass(frozen=True)
class Run:
    plan: Plan
    consumed_samples: int
    build: Builder  # A new sampler with the run's settings, and keywords that override them.
    megatron: MegatronCheckpoint | None
    account: Account  # Empty unless the run is on a corpus.
    shards: list[ShardStandIn]  # As `shards_of` gives them.
    setting: Setting
    saved: Order | None  # The core of the state's order, if state was given.
    train_samples: int | str | None
    has_config: bool  # False if `build` has only saved state to go by.
    take_over: Callable[[Sampler], dict[str, Any]] | None  # If a corpus is to go on from Megatron's order: its state.

    @cached_property
    def core(self) -> Order:
        return core_of(self.plan.order)

    @property
    def has_epochs(self) -> bool:
        return not (isinstance(self.core, CorpusOrder) and self.core.sources_changed)

    @cached_property
    def has_shards(self) -> bool:
        """Whether some source of today's is more than a prefix in `data_path`."""
        lanes = self.account.standing.longest_lane
        return any(one.saved.name != one.source or lanes[one.place] > 0 for one in self.shards if not one.removed)

    @cached_property
    def clock(self) -> Clock | None:
        """What counts the tokens for `stages` and `train_tokens`, if rows have one length at a time."""
        if isinstance(self.core, CorpusOrder) and self.core.clock.lengths:
            return self.core.clock
        lengths = {one.saved.length for one in self.shards if not one.removed}
        return Clock(((0, max(lengths)),)) if len(lengths) == 1 and lengths != {1} else None

    @cached_property
    def before_takeover(self) -> BeforeTakeover | None:
        return BeforeTakeover(self.core) if isinstance(self.core, CorpusOrder) and self.account.takeover else None

    @cached_property
    def by_place(self) -> dict[int, ShardStandIn]:
        return {shard.place: shard for shard in self.shards}

    def shard_of(self, index: int) -> tuple[ShardStandIn, int]:
        """An index's shard in a corpus, and its row there. One of the past is known by how many came before it."""
        place, row = self.setting.indices.shard_of(index)
        return self.by_place[place], row

    def recipe_of(self, index: int, epoch: int) -> Recipe:
        """For a row that the run gives in that epoch."""
        megatrons = self.before_takeover and self.before_takeover.recipe_of(index)
        return cast(Recipe, megatrons or self.setting.indices.recipe_of(index, epoch))

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """As a Corpus gives them, but also for the indices that only the past has."""
        sizes, numbers = np.empty((len(indices), 2)), np.searchsorted(self.account.ends, indices, "right")
        recipes = self.setting.indices.recipes(indices[numbers == len(self.shards)].tolist(), {})
        for place in np.flatnonzero(numbers == len(self.shards)).tolist():
            recipe = recipes[int(indices[place])]
            sizes[place] = self.shards[recipe.stream.shard].size_of(recipe, int(epochs[place]))
        for number in np.unique(numbers[numbers < len(self.shards)]).tolist():
            shard, places = self.shards[number], np.flatnonzero(numbers == number)
            for epoch, these in groups(epochs[places]):
                rows, own = shard.rows(self.setting.indices.stream_of(shard.place, epoch)), places[these]
                sizes[own] = rows.row_sizes(indices[own] - self.account.first_index[shard.place], epochs[own])
        return sizes

    def origin(self, index: int) -> Report:
        """Where an index comes from, in a corpus or a blend."""
        if self.shards:
            shard, row = self.shard_of(index)
            return {"source": shard.source, "shard": shard.path, "source_index": row}
        if not isinstance(blend := self.core, BlendedOrder):
            return {}
        place = blend.source_of(index)
        return {
            "source": str(blend.names[place] if blend.names else place),
            "source_index": index - blend.offsets[place],
        }

    def shards_named(self, name: str | None) -> list[ShardStandIn]:
        """The shards in one file, by its path or file name, or by the name or label of a source that has no other."""
        found = every = self.shards
        if name is not None:
            # If a shard has taken over the path of one that is gone, today's comes first and is the one meant.
            named = {os.path.expanduser(one.saved.name.replace("\0", "")): one for one in reversed(every)}
            found = [one for one in every if one.source == name != one.saved.name and name not in named]
            labels = {path: one.label for path, one in named.items() if one.label}
            with contextlib.suppress(SamplerConfigError):
                places = Weigher([*named], [], labels, [], {}, []).places_of(os.path.expanduser(name))
                found = found or [*map([*named.values()].__getitem__, places)]
        if not found:
            paths = [shard.path for shard in every]
            hint = suggestion(str(name), filter(str.isprintable, paths)) or f" The run has had {shown(paths)}."
            raise SamplerConfigError(f"{shown(name)} is not a source or a shard.{hint}")
        if len(files := sorted({shard.path for shard in found})) > 1:
            which = "shard, with --shard" if self.has_shards else "source, with --source"
            raise SamplerConfigError(f"Say which {which}: it could be any of {shown(files)}.")
        return [found[0], *(one for one in every if one is not found[0] and one.is_copy_of(found[0]))]

    @property
    def cost_keys(self) -> list[str]:
        """The settings that say what its rows cost."""
        packings = [shard.saved.option("packing") for shard in self.shards if not shard.removed]
        if not packings or None in packings:
            return ["lengths", "hidden_size"]
        return ["hidden_size"] if {*map(str, packings)} == {"best_fit"} else ["hidden_size", "reset_attention_mask"]

    def plan_at(self, position: int) -> Plan:
        """The plan with the layout that the run had or will have at `position`: before a takeover, Megatron's."""
        plan = replace(self.plan, layouts=tuple(entry for entry in self.plan.layouts if entry[0] <= position))
        cut = as_skipping(plan.order)
        if self.before_takeover and cut.uncut(position) < self.before_takeover.position:
            plan = replace(plan, order=SequentialOrder(MAX_SAMPLES // 2).skipping(cut.ranges), costs=None)
        if plan.layout.name == "balanced" and not plan.costs:
            needed = " and ".join(f"{key}=..." for key in self.cost_keys)
            raise SamplerConfigError(
                "That step was balanced, so its ranks depend on what its rows cost, which state doesn't hold.\n"
                f"Add the run's {needed}, or give the config, and the state with --state."
            )
        return plan

    def from_count(self, count: int, changes: dict[str, Any]) -> tuple[Sampler, str | None]:
        """A sampler with `changes` that has only the count to go by, and why it would refuse to start, if it would."""
        try:
            sampler = self.build(**changes, consumed_samples=count)
        except AmbiguousStateError:
            raise
        except SamplerConfigError as error:
            # If it was only the count that the sampler objected to, this gets past it. If not, it raises again.
            sampler = self.build(**changes, consumed_samples=0)
            sampler.load_state_dict({"consumed_samples": count}, strict=False)
            return sampler, str(error).splitlines()[0]
        return sampler, control_of(sampler).plan.refusal.partition("\n")[0] or None

    def seat_of(self, position: int) -> dict[str, int] | None:
        """Who loads `position`, and when. None in the scrap before a run's odd starting point."""
        step = self.plan.steps.count(position) + 1
        if self.plan.steps.span(step)[0] > position:
            return None
        rank, micro_batch = self.plan_at(position).seat_of(position)
        return {"step": step, "rank": rank, "micro_batch": micro_batch}

    def end(self, steps: str | None, epochs: str | None, samples: str | None) -> int:
        """consumed_samples at the end of the run, whose length may be given in one of three ways."""
        order, bounds, count = self.plan.order, self.plan.steps, self.consumed_samples
        if steps is not None:
            return whole("consumed_samples after --steps", bounds.after(whole("--steps", steps, 1)))
        if samples is not None:
            return bounds.floor(whole("--samples", samples, 1))
        if epochs is not None:
            if not self.has_epochs:
                raise SamplerConfigError(
                    "--epochs has no meaning now that the run's sources have changed. Give --steps."
                )
            return bounds.ceil(
                whole("consumed_samples after --epochs", order.epoch_start(whole("--epochs", epochs, 1)))
            )
        if self.train_samples is not None and self.plan.epoch_end == "full":
            return max(bounds.floor(whole("train_samples", self.train_samples, 1)), count)
        if self.megatron and self.megatron.job:
            return max(bounds.floor(self.megatron.job.last_count), count)
        return min(bounds.ceil(order.epoch_start(order.epoch_at(max(count - 1, 0)) + 1)), MAX_SAMPLES)


def trains_on_a_corpus(plan: Plan) -> bool:
    return isinstance(core_of(plan.order), CorpusOrder) and plan.epoch_end == "full"


def pieces(order: Order, positions: range) -> Iterator[np.ndarray]:
    """The indices at those positions, without padding, in arrays that take little memory."""
    for start in range(0, len(positions), PIECE):
        indices = order.take(positions[start : start + PIECE])
        yield indices[indices >= 0]
