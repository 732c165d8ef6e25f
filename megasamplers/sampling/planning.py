"""The one function that makes a plan. Construction, seeks, loads and changes of the ranks all go through it."""

from __future__ import annotations

from dataclasses import replace

from megasamplers._values import MAX_GLOBAL_BATCH, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import mismatch
from megasamplers.orders.saved import continuing
from megasamplers.sampling.layout import Layout
from megasamplers.sampling.plan import Plan, Start, layouts_after
from megasamplers.sampling.settings import Settings, Situation
from megasamplers.sampling.steps import Steps
from megasamplers.sampling.token_budget import plan_by_budget


def make_plan(settings: Settings, ranks: int, count: int, past: Plan | None) -> Plan:
    """The plan for this many ranks from `count` on, which continues `past` if there is one. It changes nothing."""
    settings = settings.ordering.adjusted(settings, ranks, count, past)
    if past and past.epoch_end != settings.epoch_end:
        raise mismatch("how an epoch ends (drop_last, padding or evaluation)", past.epoch_end, settings.epoch_end)
    plan = (plan_by_budget if settings.micro_batch_size is None else _plan_by_size)(settings, ranks, count, past)
    if past and settings.passes_start is Start.ZERO:  # It was only to refuse another sampler's state.
        return make_plan(settings, ranks, 0, None)
    return replace(plan, has_past=past is not None, data=past and past.data, skips_steps=settings.skips.by_step)


def _plan_by_size(settings: Settings, ranks: int, count: int, past: Plan | None) -> Plan:
    layout = Layout(
        whole("micro_batch_size", settings.micro_batch_size, 1), ranks, settings.layout, settings.whole_steps
    )
    whole("micro_batch_size x data_parallel_size", layout.round, 1, MAX_GLOBAL_BATCH)
    steps = _steps(settings, layout, count, past)
    at = Situation(settings, layout, steps, count, past)
    order = settings.skips.cut(settings.ordering.order(at), steps, past.steps if past and count else None)
    if past and order is not past.order:
        order = continuing(order, past.order, count)
    layouts = layouts_after(past.layouts if past else ((0, settings.original_layout(layout)),), count, layout)
    plan = Plan(
        order, steps, layouts, settings.epoch_end, steps_given=settings.step_size is not None, costs=settings.costs
    )
    return settings.ordering.finished(plan, at)


def _steps(settings: Settings, layout: Layout, count: int, past: Plan | None) -> Steps:
    """Those of the past up to `count`, and today's from there."""
    size, thresholds = settings.original.step_size, settings.schedule(layout).thresholds
    if len(thresholds) > 1 and isinstance(size, int) and size != thresholds[-1][1]:
        raise SamplerConfigError(
            f"original_global_batch_size={size} is unclear beside a schedule.\nWrite '0:{size}' if the run began "
            "with that size and no schedule, or else give the schedule that it began with."
        )
    cut = whole("total_samples", settings.ordering.total_samples, 1) if settings.epoch_end == "short" else None
    before = past.steps if past else Steps(cut=cut).continued(0, settings.original_schedule(layout).thresholds)
    steps = Steps(before.stages, cut).continued(count, thresholds)
    # Sizes in the past need not suit today's layout. A sampler at 0 may be about to load state that puts the early
    # sizes of a ramp-up in the past, so those wait for its first pass.
    layout.check_steps(steps, count if count or past else steps.stages[-1][0])
    return steps
