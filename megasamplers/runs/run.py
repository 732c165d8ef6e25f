"""The run that a command is asked about: from a config with overrides, from saved state, or from both."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from megasamplers._values import MAX_SAMPLES, shown, suggestion, whole
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, Order
from megasamplers.runs.megatron import MegatronCheckpoint
from megasamplers.runs.rebuild import AmbiguousStateError, Builder, core_of
from megasamplers.runs.sources import SourceStandIn
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus

Report = dict[str, Any]  # An answer, as --json prints it.
PIECE = 2**18


@dataclass(frozen=True)
class Run:
    plan: Plan
    consumed_samples: int
    build: Builder  # A new sampler with the run's settings, and keywords that override them.
    megatron: MegatronCheckpoint | None
    sources: dict[int, SourceStandIn]  # Of a corpus, as `sources_of` gives them.
    train_samples: int | str | None
    has_config: bool  # False if `build` has only saved state to go by.

    @cached_property
    def core(self) -> Order:
        return core_of(self.plan.order)

    @property
    def has_epochs(self) -> bool:
        return not (isinstance(self.core, CorpusOrder) and self.core.sources_changed)

    @cached_property
    def corpus(self) -> Corpus:
        """Every source that the run has had, so that it knows the indices of the past too."""
        from megasamplers.corpus.dataset import labelled_corpus  # It imports torch.

        named: dict[str, SourceStandIn] = {}
        for place, source in self.sources.items():
            name = os.path.expanduser(source.saved.name.replace("\0", ""))
            # If a source has taken over the path of one that is gone, today's comes first and is the one meant.
            named[f"{name} ({place})" if name in named else name] = source
        return labelled_corpus(named, {name: source.label for name, source in named.items() if source.label})

    def source_of(self, index: int) -> tuple[SourceStandIn, int]:
        """An index's source in a corpus, and its row there."""
        place, row = (self.core if isinstance(self.core, CorpusOrder) else self.corpus).source_of(index)
        return self.sources[place], row

    def origin(self, index: int) -> Report:
        """The same for a report, and also in a blend."""
        if self.sources:
            source, row = self.source_of(index)
            return {"source": source.saved.name, "source_index": row}
        if not isinstance(blend := self.core, BlendedOrder):
            return {}
        place = blend.source_of(index)
        return {
            "source": str(blend.names[place] if blend.names else place),
            "source_index": index - blend.offsets[place],
        }

    def sources_named(self, name: str | None) -> list[SourceStandIn]:
        """The sources in one pair of files, by its path, file name or label. Each has another range of documents."""
        found = every = list(self.sources.values())
        if name is not None:
            found = []
            with contextlib.suppress(SamplerConfigError):
                found = [every[place] for place in self.corpus.places_of(os.path.expanduser(name))]
        if not found:
            paths = [source.path for source in every]
            hint = suggestion(str(name), filter(str.isprintable, paths)) or f" The run has had {shown(paths)}."
            raise SamplerConfigError(f"--source {shown(name)} is not a source.{hint}")
        if len(files := sorted({source.path for source in found})) > 1:
            raise SamplerConfigError(f"Say which source, with --source: it could be any of {shown(files)}.")
        return [found[0], *(one for one in every if one is not found[0] and one.saved.data == found[0].saved.data)]

    @property
    def cost_keys(self) -> list[str]:
        """The settings that say what its rows cost."""
        packings = [source.option("packing") for source in self.sources.values() if not source.removed]
        if not packings or None in packings:
            return ["lengths", "hidden_size"]
        return ["hidden_size"] if {*map(str, packings)} == {"best_fit"} else ["hidden_size", "reset_attention_mask"]

    def plan_at(self, position: int) -> Plan:
        """The plan with the layout that the run had, or will have, at `position`."""
        plan = replace(self.plan, layouts=tuple(entry for entry in self.plan.layouts if entry[0] <= position))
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
        if self.megatron and self.megatron.job:
            return max(bounds.floor(self.megatron.job.samples), count)
        if self.train_samples is not None and self.plan.epoch_end == "full":
            return max(bounds.floor(whole("train_samples", self.train_samples, 1)), count)
        return min(bounds.ceil(order.epoch_start(order.epoch_at(max(count - 1, 0)) + 1)), MAX_SAMPLES)


def trains_on_a_corpus(plan: Plan) -> bool:
    return isinstance(core_of(plan.order), CorpusOrder) and plan.epoch_end == "full"


def pieces(order: Order, positions: range) -> Iterator[np.ndarray]:
    """The indices at those positions, without padding, in arrays that take little memory."""
    for start in range(0, len(positions), PIECE):
        indices = order.take(positions[start : start + PIECE])
        yield indices[indices >= 0]
