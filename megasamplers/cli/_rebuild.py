"""Works out from saved state which sampler wrote it, so that a command can try other settings on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from megasamplers._values import suggestion
from megasamplers.compat import _megatron, _nemo
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.fitted import FittedOrder
from megasamplers.orders.skipping import SkippingOrder
from megasamplers.sampling.engine import Sampler
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.samplers import ORIGINALS, PretrainingSampler
from megasamplers.sampling.schedule import BatchSchedule

_CHANGEABLE = ("data_parallel_size", "micro_batch_size", "global_batch_size", "skip_steps", *ORIGINALS)
Builder = Callable[..., Sampler]


def layers(order: Order) -> tuple[SkippingOrder, Order]:
    """An order's cuts, which may be none, and the order at its heart."""
    cut = SkippingOrder(order, ())
    return cut, cut.order.order if isinstance(cut.order, FittedOrder) else cut.order


def originals(plan: Plan) -> dict[str, int]:
    """The `original_*` arguments that describe how this run began."""
    first, stages = plan.layouts[0][1], plan.steps.stages
    return dict(zip(ORIGINALS, (first.data_parallel_size, first.micro_batch_size, stages[0][1]), strict=True))


def builder_for(plan: Plan, count: int, changes: dict[str, Any]) -> Builder:
    """Builds samplers like the one that saved `plan` at `count`, with `changes` and any further keywords applied."""
    future = [(start, size) for start, _, size in plan.steps.runs(count, 2**63)]
    by_rounds = future == [(count, plan.layout.round)] and not plan.layout.whole_steps and plan.epoch_end == "full"
    settings = {
        "micro_batch_size": plan.layout.micro_batch_size,
        "global_batch_size": None if by_rounds else BatchSchedule(plan.steps.stages),
        "data_parallel_rank": 0,
        "data_parallel_size": plan.layout.data_parallel_size,
        "skip_samples": layers(plan.order)[0].ranges,
    }

    def build(consumed_samples: int = 0, **keywords: Any) -> Sampler:
        for key in {*changes, *keywords} - {*_CHANGEABLE}:
            raise SamplerConfigError(
                f"{key} can't be set on saved state alone.{suggestion(key, _CHANGEABLE)} Give the config, and the "
                "state with --state."
            )
        return _writer(plan, count, settings)(consumed_samples=consumed_samples, **settings | changes | keywords)

    return build


def _writer(plan: Plan, count: int, settings: dict[str, Any]) -> Builder:
    """State doesn't name a class. One of NVIDIA's is the writer if, from the same beginning, it has the same plan."""
    for candidate in _drop_ins(plan):
        with contextlib.suppress(SamplerConfigError):
            sampler = candidate(consumed_samples=0, **settings, **originals(plan))
            sampler.load_state_dict({"consumed_samples": count}, strict=False)
            if sampler.order == plan.order and sampler._plan().layout == plan.layout:
                return candidate
    layout = "strided" if plan.layout.strided else "contiguous"
    return functools.partial(PretrainingSampler, layers(plan.order)[0].order, layout=layout)


def _drop_ins(plan: Plan) -> Iterator[Builder]:
    core = layers(plan.order)[1]
    sized: dict[str, Any] = {"total_samples": plan.order.total_samples}
    ending: dict[str, Any] = sized | {"drop_last": plan.epoch_end == "full"}
    ending["pad_samples_to_global_batch_size"] = plan.epoch_end == "padded"
    seed = getattr(core, "seed", 0)
    if core._kind == "sequential":
        yield functools.partial(_nemo.MegatronPretrainingSampler, **ending)
        yield functools.partial(_nemo.MegatronPretrainingBatchSampler, **ending)
    elif core._kind == "bucketed":
        yield functools.partial(_nemo.MegatronPretrainingRandomSampler, **ending, seed=seed)
        yield functools.partial(_nemo.MegatronPretrainingRandomBatchSampler, **ending, seed=seed)
    elif core._kind == "randperm" and plan.layout.whole_steps:
        from megasamplers.compat import bridge  # It imports torch.

        yield functools.partial(bridge.MegatronPretrainingBatchSampler, **ending, seed=seed)
    elif core._kind == "randperm":
        yield functools.partial(
            _megatron.MegatronPretrainingRandomSampler, None, **sized, data_sharding=False, seed=seed
        )
        yield functools.partial(
            _nemo.MegatronVisionPretrainingRandomSampler, None, **ending, data_sharding=False, seed=seed
        )
