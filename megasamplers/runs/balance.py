"""What rows cost, which a balanced layout goes by and saved state doesn't hold."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from megasamplers._values import flag, whole
from megasamplers.config.lengths import read_lengths
from megasamplers.runs.sources import Sources
from megasamplers.sampling.costs import Costs, Lengths, balance
from megasamplers.sampling.plan import Plan

COST_KEYS = ("lengths", "hidden_size", "reset_attention_mask")
_MOST_STEPS, _MOST_ROWS = 64, 2**15  # In the sample that a run's balance is judged by.


def needed_for_costs(sources: Sources | None) -> list[str]:
    if sources is None or any(sources.option(place, "packing") is None for place in sources.listed):
        return ["lengths", "hidden_size"]
    return ["hidden_size", *([] if all(map(sources.is_packed, sources.listed)) else ["reset_attention_mask"])]


def with_costs(plan: Plan, sources: Sources | None, given: dict[str, Any]) -> Plan:
    """`given` has the settings that stand in for a config. None has a default: a wrong guess names the wrong ranks."""
    if plan.costs:
        return replace(plan, costs=plan.costs._replace(sizes=sources.row_sizes)) if sources else plan
    if any(given.get(key) is None for key in needed_for_costs(sources)):
        return plan
    hidden_size = whole("hidden_size", given["hidden_size"], 0, 2**24)
    if sources is None or given.get("lengths") is not None:
        lengths = Lengths(read_lengths(given["lengths"], None), plan.order.total_samples)
        return replace(plan, costs=Costs(lengths, hidden_size))
    sources.resets_attention = flag("reset_attention_mask", given.get("reset_attention_mask", False))
    return replace(plan, costs=Costs(sources.row_sizes, hidden_size))


def balance_report(plan: Plan, first: int, last: int, otherwise: str) -> dict[str, Any]:
    """The slowest rank's cost over the mean, on today's ranks, in a sample of the steps from `first` to `last`."""
    layout = plan.layout._replace(name=otherwise if plan.layout.name == "balanced" else plan.layout.name)
    plain, ranks = replace(plan, layouts=((0, layout),)), layout.data_parallel_size
    count = min(last - first + 1, _MOST_STEPS, max(_MOST_ROWS // plan.steps.stages[-1][1], 1))
    slowest = np.zeros(2)
    mean = 0.0
    for step in (first + (last - first + 1) * number // count for number in range(count)):
        seats = np.concatenate(
            [rows.ravel() for _, rows in plain.positions(range(layout.round), *plan.steps.span(step))]
        )
        costs = plan.costs_at(np.sort(seats))
        as_dealt = costs[seats - seats.min()].reshape(-1, ranks, layout.micro_batch_size)
        slowest += as_dealt.sum(axis=(0, 2)).max(), costs[balance(costs, ranks)].sum(axis=1).max()
        mean += costs.sum() / ranks
    unbalanced, balanced = (slowest / mean).tolist() if mean else (1.0, 1.0)
    return {"steps": count, "layout": layout.name, "unbalanced": unbalanced, "balanced": balanced}
