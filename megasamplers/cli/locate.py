"""`megasamplers locate`: the steps and ranks that see a sample."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator

from megasamplers._values import whole
from megasamplers.cli._arguments import add_horizon, parser_for
from megasamplers.cli._output import emit, printable, span_cells, table
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.reading import read_run
from megasamplers.runs.run import Report
from megasamplers.runs.sightings import find_document, find_samples


def main(argv: list[str]) -> int:
    parser = parser_for(
        "locate",
        "Finds the steps and ranks that see each sample INDEX. A blend's indices count through all its sources.\n"
        "In a corpus, --document and --tokens find the steps that train on a part of a shard.",
        "  megasamplers locate sampler.yaml 17 4096 --epochs 3\n  megasamplers locate last.ckpt 4096 --json\n"
        "  megasamplers locate last.ckpt --source web --document 4711\n"
        "  megasamplers locate last.ckpt --shard code --tokens 4096:9000",
    )
    parser.usage = "%(prog)s [FILE] [KEY=VALUE ...] (INDEX [INDEX ...] | --document N | --tokens A:B) [options]"
    add_horizon(parser)
    parser.add_argument("--limit", default=100, metavar="N", help="the most sightings of one sample (default: 100)")
    parser.add_argument("--document", action="append", metavar="N", help="its number in its file, as show gives it")
    parser.add_argument(
        "--tokens", action="append", dest="document", type=_range, metavar="A:B", help="a range of the file's tokens"
    )
    parser.add_argument(
        "--source", "--shard", metavar="NAME", help="that file's path, name or label, if there are several"
    )
    arguments = parser.parse_intermixed_args(argv)
    numbers = [
        item
        for item in arguments.inputs
        if re.fullmatch(r"\s*[-+]?[\d.][\d_.eE+]*\s*", item) and not os.path.isfile(item)
    ]
    if not (numbers or arguments.document):
        raise SamplerConfigError(
            "Give at least one sample INDEX, --document or --tokens. See megasamplers locate --help."
        )
    if numbers and (arguments.document or arguments.source):
        raise SamplerConfigError("Give either INDEX, or --source and --document. Repeat --document for several.")
    run = read_run([item for item in arguments.inputs if item not in numbers], arguments.state, arguments.key)
    end, limit = run.end(arguments.steps, arguments.epochs, arguments.samples), whole("--limit", arguments.limit, 1)
    if arguments.document and not run.shards:
        raise SamplerConfigError("--document needs a run whose sampler is corpus. For this one, give a sample INDEX.")
    found = [find_document(run, arguments.source, number, end, limit) for number in arguments.document or ()]
    found += find_samples(run, numbers, end, limit)
    found = [one | {"seen": one["seen"][:limit], "more": len(one["seen"]) > limit} for one in found]
    emit({"steps": run.plan.steps.count(end), "samples" if numbers else "documents": found}, arguments.json, _lines)
    return 0


def _range(text: str) -> str:
    if ":" not in text:
        raise argparse.ArgumentTypeError("give a start and a stop, like 4096:9000")
    return text


def _lines(report: Report) -> Iterator[str]:
    header = ["step", "rank", "micro-batch", "epoch", "position"]
    for one in report.get("samples") or report["documents"]:
        if "document" in one:
            what = "Document" if isinstance(one["document"], int) else "Range"
            name = f"{what} {one['document']} of {printable(one['shard'])} ({one['tokens']:,} tokens)"
            titles = [*header, "row", "span", *["excluded"] * any("excluded" in row for row in one["seen"])]
            rows = [[*list(row.values())[:6], *span_cells(row).values()][: len(titles)] for row in one["seen"]]
            lines = table(titles, rows)
        else:
            name = f"Sample {one['index']}"
            if "source" in one:
                places = dict.fromkeys((one["source"], one.get("shard", one["source"])))
                name += f" ({printable(': '.join(places))} {one['source_index']})"
            lines = table(header, (row.values() for row in one["seen"]))
        if one.get("in_part") is False:
            yield f"{name} lies outside this part of the split."
        elif not one["seen"]:
            yield f"{name} is not seen in the first {report['steps']} steps."
        else:
            yield f"{name}, in the first {report['steps']} steps:"
            yield from lines
        if one["more"]:
            yield "  and more: raise --limit to see them."
