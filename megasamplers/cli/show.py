"""`megasamplers show`: the samples of one step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from megasamplers._values import whole
from megasamplers.cli._output import blend_of, emit, origin, table
from megasamplers.cli._rebuild import layers
from megasamplers.cli._run import Run, parser_for, read_run
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.dealer import deal


def main(argv: list[str]) -> int:
    parser = parser_for(
        "show",
        "Lists the samples of one step by rank and micro-batch, with their sources, and says how to skip the step.",
        "  megasamplers show sampler.yaml --step 41200\n  megasamplers show last.ckpt --step 41200 --rank 3 --json",
    )
    parser.add_argument("--step", required=True, metavar="N", help="the step, counted from 1 as the trainer counts")
    parser.add_argument("--rank", metavar="R", help="only this data-parallel rank")
    arguments = parser.parse_intermixed_args(argv)
    run = read_run(arguments.inputs, arguments.state, arguments.key)
    rank = None if arguments.rank is None else whole("--rank", arguments.rank)
    asked = whole("--step", arguments.step, 1)
    step = run.megatron.step_of(asked) if run.megatron else asked
    report = _report(run, step, rank)
    report["step"] = asked
    if run.megatron and report["skip_samples"]:
        report["flag"] = run.megatron.flag_to_skip(run.plan.order, step, report["skip_samples"])
    emit(report, arguments.json, _lines)
    return 0


def _report(run: Run, step: int, only_rank: int | None) -> dict[str, Any]:
    start, stop = run.plan.steps.span(step)
    whole(f"consumed_samples after --step {step}", stop)
    plan, blend = run.plan_at(start), blend_of(run.plan.order)
    layout = plan.layout
    if only_rank is not None and only_rank >= layout.data_parallel_size:
        raise SamplerConfigError(
            f"--rank={only_rank}, but step {step} has data_parallel_size={layout.data_parallel_size}."
        )
    ranks = range(layout.data_parallel_size) if only_rank is None else [only_rank]
    report: list[dict[str, Any]] = []
    for rank in ranks:
        dealt = deal(plan, step, rank).micro_batches
        batches = [[index if index >= 0 else None for index in batch] for batch in dealt if batch]
        report.append({"rank": rank, "micro_batches": batches})
        if blend:
            report[-1]["sources"] = [
                [origin(blend, index) for index in batch if index is not None] for batch in batches
            ]
    cut = layers(plan.order)[0]
    can_skip = plan.epoch_end == "full"
    return {
        "step": step,
        "epoch": plan.order.epoch_at(stop - 1),
        "start": start,
        "stop": stop,
        "data_parallel_size": layout.data_parallel_size,
        "ranks": report,
        "skip_samples": [cut.uncut(start), cut.uncut(stop - 1) + 1] if can_skip else None,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield "Step {step}: positions {start} to {last}, in epoch {epoch}".format(**report, last=report["stop"] - 1)
    rows = []
    for rank in report["ranks"]:
        for number, batch in enumerate(rank["micro_batches"]):
            words = ["padding" if index is None else str(index) for index in batch]
            for place, source in enumerate(rank["sources"][number] if "sources" in rank else ()):
                words[place] += " ({source} {source_index})".format(**source)
            rows.append((rank["rank"], number, ", ".join(words)))
    yield from table(("rank", "micro-batch", "samples"), rows)
    if "flag" in report:
        where = "to Megatron's arguments" if report["flag"].startswith("--") else "in place of any earlier skip key"
        yield f"To skip it, go on from a checkpoint before it, and give this {where}: {report['flag']}"
    elif report["skip_samples"]:
        yield f"To skip this step, add {report['skip_samples']} to skip_samples."
