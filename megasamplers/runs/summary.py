"""What a run will do: its steps, epochs and sources, and the samples that it never uses."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from megasamplers.corpus.order import CorpusOrder
from megasamplers.orders import BlendedOrder, Order
from megasamplers.orders.base import as_skipping
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.fitted import FittedOrder
from megasamplers.runs.mix import summarise_mix
from megasamplers.runs.rebuild import core_of
from megasamplers.runs.run import Report, Run
from megasamplers.sampling.costs import Costs, balance
from megasamplers.sampling.dealer import deal

_MOST_STEPS, _MOST_ROWS = 64, 2**15  # In the sample that a run's balance is judged by.


def summarise(run: Run, end: int) -> Report:
    order, steps, layout = run.plan.order, run.plan.steps, run.plan.layout
    cut, core = as_skipping(order), run.core
    epoch = order.epoch_at(end)
    epoch_start, epoch_stop = order.epoch_start(epoch), order.epoch_start(epoch + 1)
    length = cut.order.lengths[-1][1] if isinstance(cut.order, FittedOrder) else cut.order.epoch_start(1)
    report: Report = {
        "order": core.kind,
        "total_samples": order.total_samples,
        "consumed_samples": run.consumed_samples,
        "steps_done": steps.count(run.consumed_samples),
        "steps": steps.count(end),
        "samples": end,
        "epochs": epoch + (end - epoch_start) / (epoch_stop - epoch_start),
        "micro_batch_size": layout.micro_batch_size,
        "data_parallel_size": layout.data_parallel_size,
        "never_used": _never_used(cut.order),
        "left_out_of_each_epoch": max(order.total_samples - length, 0),
        "skipped": cut.reached(end) - end,
        "memory_bytes_per_rank": _memory(core),
    }
    if isinstance(core, BudgetOrder):
        return report | {
            "micro_batch_size": None,
            "batches_per_epoch": core.batches.count,
            "padding_waste": core.padding_waste,
            "batches_per_step": steps.stages[-1][1],
            "data_parallel_sizes": _divisors(steps.stages[-1][1]) if run.plan.steps_given else None,
        }
    future = math.gcd(*(size for _, _, size in steps.runs(run.consumed_samples, 2**63)))
    report["data_parallel_sizes"] = _divisors(future // layout.micro_batch_size)
    report["stages"] = [
        {
            "first_step": steps.count(start) + 1,
            "last_step": steps.count(stop),
            "start": start,
            "global_batch_size": size,
        }
        for start, stop, size in steps.runs(0, end)
        if steps.count(stop) > steps.count(start)
    ]
    if isinstance(core, BlendedOrder):
        names, sizes = core.names or map(str, range(len(core.orders))), np.diff(core.offsets).tolist()
        report["sources"] = [
            {"name": name, "size": size, "drawn": count, "share": count / max(end, 1), "epochs": count / size}
            for name, size, count in zip(names, sizes, _drawn(order, core, end), strict=True)
        ]
    if run.shards:
        report |= summarise_mix(run, end)
    listed = [shard.saved for shard in run.shards if not shard.removed]
    same_costs = {one.option("packing") for one in listed} == {"chunk"} and not run.shards[0].setting.resets_attention
    if run.plan.costs and end and not same_costs:
        # Today's ranks needn't divide the steps of the past, so the sample is of those to come.
        first = report["steps_done"] + 1
        report["balance"] = _balance(run, run.plan.costs, first, max(first, report["steps"]))
    return report


def _drawn(order: Order, mix: BlendedOrder, end: int) -> list[int]:
    """How many of the first `end` positions of `order` each source of its `mix` gets."""
    cut = as_skipping(order)
    drawn = mix.drawn(reached := cut.reached(end))
    for start, stop in (skipped for skipped in cut.ranges if skipped[0] < reached):
        drawn = drawn - (mix.drawn(stop) - mix.drawn(start))
    return drawn.tolist()


def _balance(run: Run, costs: Costs, first: int, last: int) -> Report:
    """The slowest rank's cost over the mean, on today's ranks, in a sample of the steps from `first` to `last`."""
    plan, otherwise = run.plan, "mixed" if run.shards else "contiguous"
    layout = plan.layout._replace(name=otherwise if plan.layout.name == "balanced" else plan.layout.name)
    plain, ranks = replace(plan, layouts=((0, layout),)), layout.data_parallel_size
    count = min(last - first + 1, _MOST_STEPS, max(_MOST_ROWS // plan.steps.stages[-1][1], 1))
    slowest = np.zeros(2)
    mean = 0.0
    for step in (first + (last - first + 1) * number // count for number in range(count)):
        dealt = list(deal(plain, range(layout.round), *plan.steps.span(step)))
        by_seat = np.concatenate([costs.of(one.indices.ravel(), one.epochs(plan).ravel()) for one in dealt])
        in_order = by_seat[np.concatenate([one.positions.ravel() for one in dealt]).argsort()]
        loads = by_seat.reshape(-1, ranks, layout.micro_batch_size).sum(axis=(0, 2))
        slowest += loads.max(), in_order[balance(in_order, ranks)].sum(axis=1).max()
        mean += in_order.sum() / ranks
    unbalanced, balanced = (slowest / mean).tolist() if mean else (1.0, 1.0)
    return {"steps": count, "layout": layout.name, "unbalanced": unbalanced, "balanced": balanced}


def _never_used(order: Order) -> int:
    """The samples that no epoch would use, however long the run."""
    cut, core = as_skipping(order), core_of(order)
    if isinstance(core, BlendedOrder):
        weights = zip(core.weights, *(stage for _, stage in core.changes), strict=True)
        return sum(_never_used(o) if any(w) else o.total_samples for o, w in zip(core.orders, weights, strict=True))
    if isinstance(core, CorpusOrder):
        in_use = np.asarray(core.history.table.any(axis=0))
        return sum(int(core.account.rows[place]) for place in core.listed if not in_use[place])
    used = core.epoch_start(1)
    if isinstance(cut.order, FittedOrder) and core.kind == "sequential":  # A shuffle drops another tail each time.
        used = min(used, max(length for _, length in cut.order.lengths))
    return order.total_samples - used


def _memory(order: Order) -> int:
    """The bytes in the order's tables."""
    if isinstance(order, BlendedOrder):
        return sum(_memory(core_of(source)) for source in order.orders)
    if isinstance(order, BudgetOrder):
        return order.memory_bytes
    return 4 * getattr(order, "bucket_size", 0)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
