"""Works out from saved state which sampler wrote it, so that a command can try other settings on it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from megasamplers._values import suggestion
from megasamplers.compat import megatron, nemo
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.base import as_skipping
from megasamplers.orders.fitted import FittedOrder
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.sampler import Sampler, control_of
from megasamplers.sampling.samplers import PretrainingSampler
from megasamplers.sampling.schedule import BatchSchedule
from megasamplers.sampling.settings import ORIGINALS

_CHANGEABLE = ("data_parallel_size", "micro_batch_size", "global_batch_size", "skip_steps", "skip_samples", *ORIGINALS)
_GIVE_CONFIG = "Give the config, and the state with --state."
Builder = Callable[..., Sampler]


def core_of(order: Order) -> Order:
    """The order at the heart of this one, without its cuts and without the fit of its epochs to the steps."""
    inner = as_skipping(order).order
    return inner.order if isinstance(inner, FittedOrder) else inner


def originals(plan: Plan) -> list[dict[str, Any]]:
    """The `original_*` arguments that may describe how this run began, from the shortest to the fullest.

    The global batch size matters only where it set the length of an epoch. State doesn't say if its sizes came from a
    schedule or were changed by hand.
    """
    first, stages = plan.layouts[0][1], plan.steps.stages
    layout = {ORIGINALS[0]: first.data_parallel_size, ORIGINALS[1]: first.micro_batch_size}
    sizes = (stages[0][1], stages[-1][1], f"0:{stages[0][1]}", " ".join(f"{start}:{size}" for start, size in stages))
    return [layout, *(layout | {ORIGINALS[2]: size} for size in (sizes if stages[1:] else sizes[:1]))]


def builder_for(plan: Plan, count: int, changes: dict[str, Any]) -> Builder:
    """Builds samplers like the one that saved `plan` at `count`, with `changes` and any further keywords applied."""
    layout, size = plan.layout, _size_from(plan, count)
    settings = {
        "micro_batch_size": layout.micro_batch_size,
        "data_parallel_rank": 0,
        "data_parallel_size": layout.data_parallel_size,
        "skip_samples": as_skipping(plan.order).ranges,
    }
    resized = any(changes.get(key, settings[key]) != settings[key] for key in _CHANGEABLE[:2])
    if resized and size is None and "global_batch_size" not in changes:
        raise SamplerConfigError(
            "The saved steps are one round each, and state doesn't say if they stay that size on another layout.\n"
            f"Add global_batch_size={layout.round} if the run sets that, or else global_batch_size=null."
        )

    # Not at once: most commands never build, and trying one of the candidates imports torch.
    find_writers = functools.cache(lambda: list(_writers(plan, count, size, settings)))

    def build(consumed_samples: int = 0, **keywords: Any) -> Sampler:
        given = changes | keywords
        if key := next((key for key in given if key not in _CHANGEABLE), None):
            raise SamplerConfigError(
                f"{key} can't be set on saved state alone.{suggestion(key, _CHANGEABLE)} {_GIVE_CONFIG}"
            )
        if "skip_steps" in given:  # As in a config, it lists the earlier skips too.
            given.setdefault("skip_samples", None)
        writers = find_writers()
        samplers = [one(consumed_samples=consumed_samples, **settings | given) for one in writers or [_any(plan, size)]]
        if consumed_samples:  # One at 0 is about to load the state, which settles the order. A bare count doesn't.
            if size is None and "global_batch_size" not in given:
                kept = settings | given | {"global_batch_size": layout.round}
                with contextlib.suppress(SamplerConfigError):
                    samplers += [one(consumed_samples=consumed_samples, **kept) for one in writers]
            unknown_class = not writers and isinstance(as_skipping(plan.order).order, FittedOrder)
            # The cuts may have come from skip_steps, and would then move with the sizes.
            may_move = settings["skip_samples"] and control_of(samplers[0]).plan.steps.stages != plan.steps.stages
            if unknown_class or may_move or any(one.order != samplers[0].order for one in samplers):
                raise AmbiguousStateError(f"The answer depends on settings that the state doesn't show. {_GIVE_CONFIG}")
        return samplers[0]

    return build


class AmbiguousStateError(SamplerConfigError):
    """Samplers that would go on differently from a bare count could have saved this state."""


def _size_from(plan: Plan, count: int) -> BatchSchedule | None:
    """The sizes from `count` on, or None if the sampler may have been given none."""
    first, *later = [(start, size) for start, _, size in plan.steps.runs(count, 2**63)]
    by_rounds = not later and first[1] == plan.layout.round and not plan.layout.whole_steps and plan.epoch_end == "full"
    return None if by_rounds else BatchSchedule([(0, first[1]), *later])


def _any(plan: Plan, size: BatchSchedule | None) -> Builder:
    order = as_skipping(plan.order).order
    return functools.partial(PretrainingSampler, order, layout=plan.layout.name, global_batch_size=size)


def _writers(plan: Plan, count: int, today: BatchSchedule | None, settings: dict[str, Any]) -> Iterator[Builder]:
    """State doesn't name a class. One of NVIDIA's may be the writer if the same beginning gives it that plan."""
    began = originals(plan)
    # The first size, changed by hand if at all; or a schedule.
    histories = [(today, began[0] | {ORIGINALS[2]: f"0:{plan.steps.stages[0][1]}"})]
    if plan.steps.stages[1:]:
        histories.append((BatchSchedule(plan.steps.stages), began[-1]))
    for candidate, (size, arguments) in itertools.product(_drop_ins(plan), histories):
        with contextlib.suppress(SamplerConfigError):
            sampler = candidate(consumed_samples=0, global_batch_size=size, **settings, **arguments)
            sampler.load_state_dict({"consumed_samples": count}, strict=False)
            if sampler.order == plan.order and control_of(sampler).plan.layout == plan.layout:
                yield functools.partial(candidate, global_batch_size=size)


def _drop_ins(plan: Plan) -> Iterator[Builder]:
    core = core_of(plan.order)
    sized: dict[str, Any] = {"total_samples": plan.order.total_samples}
    ending: dict[str, Any] = sized | {"drop_last": plan.epoch_end == "full"}
    ending["pad_samples_to_global_batch_size"] = plan.epoch_end == "padded"
    seed = getattr(core, "seed", 0)
    if core.kind == "sequential":
        yield functools.partial(nemo.MegatronPretrainingSampler, **ending)
        yield functools.partial(nemo.MegatronPretrainingBatchSampler, **ending)
    elif core.kind == "bucketed":
        yield functools.partial(nemo.MegatronPretrainingRandomSampler, **ending, seed=seed)
        yield functools.partial(nemo.MegatronPretrainingRandomBatchSampler, **ending, seed=seed)
    elif core.kind == "randperm" and plan.layout.whole_steps:
        from megasamplers.compat import bridge  # It imports torch.

        yield functools.partial(bridge.MegatronPretrainingBatchSampler, **ending, seed=seed)
    elif core.kind == "randperm":
        yield functools.partial(
            megatron.MegatronPretrainingRandomSampler, None, **sized, data_sharding=False, seed=seed
        )
        yield functools.partial(
            nemo.MegatronVisionPretrainingRandomSampler, None, **ending, data_sharding=False, seed=seed
        )
