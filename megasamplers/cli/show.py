"""`megasamplers show`: the samples of one step."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.cli._output import blend_of, emit, origin, table
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.megatron_rows import rows_of
from megasamplers.runs.rebuild import layers
from megasamplers.runs.run import Run, parser_for, read_run
from megasamplers.runs.sources import NoFilesError, Sources
from megasamplers.runs.text import Decode, read_tokenizer
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.token_budget import BudgetPlan


def main(argv: list[str]) -> int:
    parser = parser_for(
        "show",
        "Lists the samples of one step by rank and micro-batch, with their sources, and says how to skip the step.\n"
        "For a corpus it lists their documents, and with --tokenizer their text, as for any run of Megatron's.",
        "  megasamplers show sampler.yaml --step 41200 --json\n"
        "  megasamplers show last.ckpt --step 41200 --rank 3 --tokenizer openai-community/gpt2",
    )
    parser.add_argument("--step", required=True, metavar="N", help="the step, counted from 1 as the trainer counts")
    parser.add_argument("--rank", metavar="R", help="only this data-parallel rank")
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help='a tokenizer.json, its folder, or a name on the Hugging Face Hub (needs the extra "text")',
    )
    arguments = parser.parse_intermixed_args(argv)
    run = read_run(arguments.inputs, arguments.state, arguments.key)
    rank = None if arguments.rank is None else whole("--rank", arguments.rank)
    asked = whole("--step", arguments.step, 1)
    step = run.megatron.step_of(asked) if run.megatron else asked
    if arguments.tokenizer is not None and not (run.sources or run.megatron):
        raise SamplerConfigError("--tokenizer needs a run whose sampler is corpus. This one knows only indices.")
    decode = None if arguments.tokenizer is None else read_tokenizer(arguments.tokenizer)
    report = _report(run, step, rank, decode)
    report["step"] = asked
    if run.megatron and report["skip_samples"]:
        report["flag"] = run.megatron.flag_to_skip(run.plan.order, step, report["skip_samples"])
    emit(report, arguments.json, functools.partial(_lines, corpus=bool(run.sources or decode)))
    return 0


def _report(run: Run, step: int, only_rank: int | None, decode: Decode | None) -> dict[str, Any]:
    start, stop = run.plan.steps.span(step)
    whole(f"consumed_samples after --step {step}", stop)
    plan, blend = run.plan_at(start), blend_of(run.plan.order)
    layout = plan.layout
    if only_rank is not None and only_rank >= layout.data_parallel_size:
        raise SamplerConfigError(
            f"--rank={only_rank}, but step {step} has data_parallel_size={layout.data_parallel_size}."
        )
    dealt = _positions(plan, start, stop, only_rank)
    positions = np.array([position for batches in dealt.values() for batch in batches for position in batch], np.int64)
    indices, epochs = positions.copy(), np.zeros_like(positions)
    if (real := positions >= 0).any():
        indices[real], epochs[real] = plan.order.indices_at(positions[real]), plan.order.sample_epochs(positions[real])
    pairs = list(zip(indices.tolist(), epochs.tolist(), strict=True))
    samples, megatrons = iter(pairs), None
    if run.megatron and decode and not run.sources:  # Only on request, because it takes as long as Megatron's start.
        megatrons = rows_of(run.megatron.record, plan.order, [pair for pair in pairs if pair[0] >= 0], decode)
    report: list[dict[str, Any]] = []
    missing: list[str] = []
    for rank, batches in dealt.items():
        own = [[next(samples) for _ in batch] for batch in batches]
        report.append({"rank": rank, "micro_batches": [[n if n >= 0 else None for n, _ in batch] for batch in own]})
        if run.sources:
            report[-1]["sources"] = [
                [_row(run.sources, index, epoch, decode, missing) for index, epoch in batch if index >= 0]
                for batch in own
            ]
        elif megatrons:
            report[-1]["sources"] = [[megatrons[pair] for pair in batch if pair[0] >= 0] for batch in own]
        elif blend:
            report[-1]["sources"] = [[origin(blend, index) for index, _ in batch if index >= 0] for batch in own]
    if missing:
        warnings.warn(f"Some documents can't be shown. {missing[0]}", stacklevel=1)
    cut = layers(plan.order)[0]
    can_skip = plan.epoch_end == "full"
    return {
        "step": step,
        "epoch": plan.order.epoch_at(stop - 1),
        "start": start,
        "stop": stop,
        "data_parallel_size": layout.data_parallel_size,
        "ranks": report,
        "skip_samples": [cut.uncut(start), cut.reached(stop)] if can_skip else None,
    }


def _positions(plan: Plan, start: int, stop: int, only_rank: int | None) -> dict[int, list[list[int]]]:
    """By rank and micro-batch. -1 is the padding of a rank that an evaluation has no batch left for."""
    layout = plan.layout
    if only_rank is None and not isinstance(plan, BudgetPlan) and stop - start == plan.steps.size_at(start):
        # All seats at once, because a layout may have to work out the whole step to give any.
        seats = np.concatenate([rows.ravel() for _, rows in plan.positions(range(layout.round), start, stop)])
        by_round = seats.reshape(-1, layout.data_parallel_size, layout.micro_batch_size)
        return dict(enumerate(by_round.swapaxes(0, 1).tolist()))
    dealt = {}
    for rank in range(layout.data_parallel_size) if only_rank is None else [only_rank]:
        rows = [row for _, chunk in plan.positions(layout.share(rank), start, stop) for row in chunk.tolist()]
        padding = [-1] if plan.epoch_end == "padded" else []
        dealt[rank] = [batch for row in rows for batch in plan.micro_batches_of(row or padding) if batch]
    return dealt


def _row(sources: Sources, index: int, epoch: int, decode: Decode | None, missing: list[str]) -> dict[str, Any]:
    place, number = sources.source_of(index)
    row: dict[str, Any] = {**sources.origin(index), "epoch": epoch, "documents": None}
    try:
        rows = sources.rows(place)
    except NoFilesError as error:
        missing.append(str(error))
        return row
    row["documents"] = []
    for document, start, stop in rows.spans(number, epoch):
        text = {"text": decode(rows.store.record(document)["input_ids"][start:stop])} if decode else {}
        row["documents"].append({"document": document, "start": start, "stop": stop, **text})
    return row


def _samples(report: dict[str, Any]) -> list[str]:
    rows = []
    for rank in report["ranks"]:
        for number, batch in enumerate(rank["micro_batches"]):
            words = ["padding" if index is None else str(index) for index in batch]
            for place, source in enumerate(rank["sources"][number] if "sources" in rank else ()):
                words[place] += " ({source} {source_index})".format(**source)
            rows.append((rank["rank"], number, ", ".join(words)))
    return table(("rank", "micro-batch", "samples"), rows)


def _documents(report: dict[str, Any]) -> list[str]:
    """A line for each piece of a document. repr() escapes all that could steer a terminal, and keeps other scripts."""
    lines: list[tuple[Any, ...]] = []
    for rank in report["ranks"]:
        for number, (batch, rows) in enumerate(zip(rank["micro_batches"], rank["sources"], strict=True)):
            for row in rows:
                seat = (rank["rank"], number, row["source"], row["epoch"], row["source_index"])
                lines += [
                    (*seat, one["document"], "{start}:{stop}".format(**one), repr(one["text"]) if "text" in one else "")
                    for one in row["documents"] or ()
                ] or [(*seat, "?", "?", "")]
            lines += [(rank["rank"], number, "padding", *[""] * 5)] * batch.count(None)
    text = "text" if any(line[-1] for line in lines) else ""
    return table(("rank", "micro-batch", "source", "epoch", "row", "document", "span", text), lines)


def _lines(report: dict[str, Any], corpus: bool) -> Iterator[str]:
    yield "Step {step}: positions {start} to {last}, in epoch {epoch}".format(**report, last=report["stop"] - 1)
    yield from _documents(report) if corpus else _samples(report)
    if "flag" in report:
        where = "to Megatron's arguments" if report["flag"].startswith("--") else "in place of any earlier skip key"
        yield f"To skip it, go on from a checkpoint before it, and give this {where}: {report['flag']}"
    elif report["skip_samples"]:
        yield f"To skip this step, add {report['skip_samples']} to skip_samples."
