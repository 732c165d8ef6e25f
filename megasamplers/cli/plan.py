"""`megasamplers plan`: what a run will do, before it does it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasamplers.cli._output import blend_of, emit, section, source_name
from megasamplers.cli._plan_corpus import corpus_lines, corpus_report
from megasamplers.corpus.order import CorpusOrder
from megasamplers.orders import BlendedOrder, Order
from megasamplers.orders.budget.order import BudgetOrder
from megasamplers.orders.fitted import FittedOrder
from megasamplers.runs.balance import balance_report
from megasamplers.runs.rebuild import layers
from megasamplers.runs.run import Run, add_horizon, horizon, parser_for, read_run
from megasamplers.runs.sources import drawn_without_skips


def main(argv: list[str]) -> int:
    parser = parser_for(
        "plan",
        "Summarises a run: its steps, epochs, batch sizes and sources, the samples that it never uses, the memory\n"
        "that the order takes, and the data-parallel sizes that it could go on with. For a corpus it counts\n"
        "tokens, and where rows differ in cost it says what a balanced layout gains.",
        "  megasamplers plan sampler.yaml --steps 100000 --plot plan.png\n"
        "  megasamplers plan name=shuffled total_samples=1e12 micro_batch_size=4 global_batch_size=2048",
    )
    add_horizon(parser)
    parser.add_argument("--plot", metavar="FILE", help='draw the batch size and source mix (needs the extra "plot")')
    arguments = parser.parse_intermixed_args(argv)
    run = read_run(arguments.inputs, arguments.state, arguments.key)
    end = horizon(run, arguments)
    if arguments.plot:
        from megasamplers.cli._plot import plot

        plot(run.plan, end, arguments.plot)
    emit(_report(run, end), arguments.json, _lines)
    return 0


def _report(run: Run, end: int) -> dict[str, Any]:
    order, steps, layout = run.plan.order, run.plan.steps, run.plan.layout
    cut, core = layers(order)
    epoch = order.epoch_at(end)
    epoch_start, epoch_stop = order.epoch_start(epoch), order.epoch_start(epoch + 1)
    report: dict[str, Any] = {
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
        "left_out_of_each_epoch": max(order.total_samples - _last_epoch_length(cut.order), 0),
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
    if blend := blend_of(order):
        drawn = drawn_without_skips(cut, blend, end)
        report["sources"] = [
            {
                "name": source_name(blend, i),
                "size": size,
                "drawn": count,
                "share": count / max(end, 1),
                "epochs": count / size,
            }
            for i, (size, count) in enumerate(zip(np.diff(blend.offsets).tolist(), drawn.tolist(), strict=True))
        ]
    if run.sources:
        report |= corpus_report(run.sources, run.plan, end)
    if run.plan.costs and end and not (run.sources and run.sources.rows_cost_the_same):
        # Today's ranks needn't divide the steps of the past, so the sample is of those to come.
        first = report["steps_done"] + 1
        plain = "mixed" if run.sources else "contiguous"
        report["balance"] = balance_report(run.plan, first, max(first, report["steps"]), plain)
    return report


def _last_epoch_length(order: Order) -> int:
    return order.lengths[-1][1] if isinstance(order, FittedOrder) else order.epoch_start(1)


def _never_used(order: Order) -> int:
    """The samples that no epoch would use, however long the run."""
    cut, core = layers(order)
    if isinstance(core, BlendedOrder):
        weights = zip(core.weights, *(stage for _, stage in core.changes), strict=True)
        return sum(_never_used(o) if any(w) else o.total_samples for o, w in zip(core.orders, weights, strict=True))
    if isinstance(core, CorpusOrder):
        return sum(core.sources[place].rows for place in core.listed if not core.table[:, place].any())
    used = core.epoch_start(1)
    if isinstance(cut.order, FittedOrder) and core.kind == "sequential":  # A shuffle drops another tail each time.
        used = min(used, max(length for _, length in cut.order.lengths))
    return order.total_samples - used


def _memory(order: Order) -> int:
    """The bytes in the order's tables."""
    if isinstance(order, BlendedOrder):
        return sum(_memory(layers(source)[1]) for source in order.orders)
    if isinstance(order, BudgetOrder):
        return order.memory_bytes
    return 4 * getattr(order, "bucket_size", 0)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _lines(report: dict[str, Any]) -> Iterator[str]:
    memory = report["memory_bytes_per_rank"]
    yield "Order: {order}, over {total_samples:,} samples".format(**report)
    epochs = "" if report["epochs"] is None else f", {report['epochs']:.4g} epochs"
    yield "Run: {steps:,} steps, {samples:,} samples".format(**report) + epochs
    if report["consumed_samples"]:
        yield "Position: after step {steps_done:,}, consumed_samples={consumed_samples}".format(**report)
    yield "Samples never used, however long the run: {never_used:,}".format(**report)
    yield "Samples left out of each epoch: {left_out_of_each_epoch:,}; skipped: {skipped:,}".format(**report)
    yield f"Memory per rank: {f'{memory / 1e6:,.1f} MB' if memory else 'constant, with no table'}"
    sizes = ", ".join(map(str, report["data_parallel_sizes"] or ["any"]))
    if "stages" not in report:
        yield "Batches: {batches_per_epoch:,} an epoch, with {padding_waste:.2%} padding".format(**report)
        yield "Batches in a step: {batches_per_step:,}".format(**report)
        yield f"Data-parallel sizes that work: {sizes}"
        return
    yield f"Data-parallel sizes that work with micro_batch_size={report['micro_batch_size']}: {sizes}"
    if "balance" in report:
        yield (
            "Slowest rank over the mean, with data_parallel_size={ranks}, in {steps:,} of the steps: "
            "{unbalanced:.2f} with layout={layout}, {balanced:.2f} with layout=balanced"
        ).format(**report["balance"], ranks=report["data_parallel_size"])
    stages = [
        ("{first_step} to {last_step}".format(**row), row["start"], row["global_batch_size"])
        for row in report["stages"]
    ]
    yield from section("Batch sizes", ("steps", "from sample", "global batch"), stages)
    if "tokens" in report:
        yield from corpus_lines(report)
    elif "sources" in report:
        formats = ("{name}", "{size:,}", "{drawn:,}", "{share:.2%}", "{epochs:.3g}")
        sources = [[cell.format(**row) for cell in formats] for row in report["sources"]]
        yield from section("Sources", ("name", "size", "drawn", "share", "times through"), sources)
