"""`megasamplers locate`: the steps and ranks that see a sample."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from megasamplers._values import whole
from megasamplers.cli._arguments import add_horizon, parser_for
from megasamplers.cli._output import emit, printable, table
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.reading import read_run
from megasamplers.runs.run import Report
from megasamplers.runs.sightings import find_document, find_samples


def main(argv: list[str]) -> int:
    parser = parser_for(
        "locate",
        "Finds the steps and ranks that see each sample INDEX. A blend's indices count through all its sources.\n"
        "In a corpus, --document finds the steps that train on a document.",
        "  megasamplers locate sampler.yaml 17 4096 --epochs 3\n  megasamplers locate last.ckpt 4096 --json\n"
        "  megasamplers locate last.ckpt --source web --document 4711",
    )
    parser.usage = "%(prog)s [FILE] [KEY=VALUE ...] (INDEX [INDEX ...] | --document N) [options]"
    add_horizon(parser)
    parser.add_argument("--limit", default=100, metavar="N", help="the most sightings of one sample (default: 100)")
    parser.add_argument("--document", action="append", metavar="N", help="its number in its file, as show gives it")
    parser.add_argument("--source", metavar="NAME", help="that file's path, name or label, if there are several")
    arguments = parser.parse_intermixed_args(argv)
    numbers = [
        item
        for item in arguments.inputs
        if re.fullmatch(r"\s*[-+]?[\d.][\d_.eE+]*\s*", item) and not os.path.isfile(item)
    ]
    if not (numbers or arguments.document):
        raise SamplerConfigError("Give at least one sample INDEX, or --document. See megasamplers locate --help.")
    if numbers and (arguments.document or arguments.source):
        raise SamplerConfigError("Give either INDEX, or --source and --document. Repeat --document for several.")
    run = read_run([item for item in arguments.inputs if item not in numbers], arguments.state, arguments.key)
    end, limit = run.end(arguments.steps, arguments.epochs, arguments.samples), whole("--limit", arguments.limit, 1)
    if arguments.document and not run.sources:
        raise SamplerConfigError("--document needs a run whose sampler is corpus. For this one, give a sample INDEX.")
    found = [find_document(run, arguments.source, number, end, limit) for number in arguments.document or ()]
    found += find_samples(run, numbers, end, limit)
    found = [one | {"seen": one["seen"][:limit], "more": len(one["seen"]) > limit} for one in found]
    emit({"steps": run.plan.steps.count(end), "samples" if numbers else "documents": found}, arguments.json, _lines)
    return 0


def _lines(report: Report) -> Iterator[str]:
    header = ["step", "rank", "micro-batch", "epoch", "position"]
    for one in report.get("samples") or report["documents"]:
        if "document" in one:
            name = f"Document {one['document']} of {printable(one['source'])} ({one['tokens']:,} tokens)"
            rows = [[*list(row.values())[:6], "{start}:{stop}".format(**row)] for row in one["seen"]]
            lines = table([*header, "row", "span"], rows)
        else:
            name = f"Sample {one['index']}"
            name += f" ({printable(one['source'])} {one['source_index']})" if "source" in one else ""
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
