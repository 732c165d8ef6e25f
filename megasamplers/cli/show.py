"""`megasamplers show`: the samples of one step."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from megasamplers._values import whole
from megasamplers.cli._arguments import parser_for
from megasamplers.cli._output import emit, span_cells, table
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.reading import read_run
from megasamplers.runs.run import Report
from megasamplers.runs.step import describe_step
from megasamplers.runs.text import read_tokenizer


def main(argv: list[str]) -> int:
    parser = parser_for(
        "show",
        "Lists the samples of one step by rank and micro-batch, with their sources, and says how to skip the step.\n"
        "For a corpus it lists their shards and documents, as `exclude` takes them, and with --tokenizer their\n"
        "text, as for any run of Megatron's.",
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
    step = whole("--step", arguments.step, 1)
    if arguments.tokenizer is not None and not (run.shards or run.megatron):
        raise SamplerConfigError("--tokenizer needs a run whose sampler is corpus. This one knows only indices.")
    decode = None if arguments.tokenizer is None else read_tokenizer(arguments.tokenizer)
    report = describe_step(run, step, rank, decode)
    emit(report, arguments.json, functools.partial(_lines, corpus=bool(run.shards or decode)))
    return 0


def _samples(report: Report) -> list[str]:
    rows = []
    for rank in report["ranks"]:
        for number, batch in enumerate(rank["micro_batches"]):
            words = ["padding" if index is None else str(index) for index in batch]
            for place, source in enumerate(rank["sources"][number] if "sources" in rank else ()):
                words[place] += " ({source} {source_index})".format(**source)
            rows.append((rank["rank"], number, ", ".join(words)))
    return table(("rank", "micro-batch", "samples"), rows)


def _documents(report: Report) -> list[str]:
    """A line for each piece of a document. repr() escapes all that could steer a terminal, and keeps other scripts."""
    lines: list[dict[str, object]] = []
    for rank in report["ranks"]:
        for number, (batch, rows) in enumerate(zip(rank["micro_batches"], rank["sources"], strict=True)):
            seat = {"rank": rank["rank"], "micro-batch": number}
            for row in rows:
                origin = (
                    seat | {key: row.get(key) for key in ("source", "shard", "epoch")} | {"row": row["source_index"]}
                )
                lines += [
                    origin
                    | span_cells(one)
                    | {"document": one["document"], "text": repr(one["text"]) if "text" in one else ""}
                    for one in row["documents"] or ()
                ] or [origin | {"document": "?", "span": "?"}]
            lines += [seat | {"source": "padding"}] * batch.count(None)
    shard = ["shard"] * any(line.get("shard") not in (None, line["source"]) for line in lines)
    extras = [key for key in ("excluded", "text") if any(line.get(key) for line in lines)]
    header = ["rank", "micro-batch", "source", *shard, "epoch", "row", "document", "span", *extras]
    return table(header, ([line.get(key, "") for key in header] for line in lines))


def _lines(report: Report, corpus: bool) -> Iterator[str]:
    yield "Step {step}: positions {start} to {last}, in epoch {epoch}".format(**report, last=report["stop"] - 1)
    yield from _documents(report) if corpus else _samples(report)
    if "flag" in report:
        where = "to Megatron's arguments" if report["flag"].startswith("--") else "in place of any earlier skip key"
        yield f"To skip it, go on from a checkpoint before it, and give this {where}: {report['flag']}"
    elif report["skip_samples"]:
        yield f"To skip this step, add {report['skip_samples']} to skip_samples."
