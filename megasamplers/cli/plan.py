"""`megasamplers plan`: what a run will do, before it does it."""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Iterator

from megasamplers.cli._arguments import add_horizon, parser_for
from megasamplers.cli._output import emit, printable, section
from megasamplers.cli._plot import plot
from megasamplers.runs.mix import MOST_EPOCHS
from megasamplers.runs.reading import read_run
from megasamplers.runs.run import Report
from megasamplers.runs.summary import summarise

_MOST_NAMED = 10


def main(argv: list[str]) -> int:
    parser = parser_for(
        "plan",
        "Summarises a run: its steps, epochs, batch sizes and sources, the samples that it never uses, the memory\n"
        "that the order takes, and the data-parallel sizes that it could go on with. For a corpus it shows\n"
        "each stage's mix and counts tokens. Where rows differ in cost it says what a balanced layout gains.",
        "  megasamplers plan sampler.yaml --steps 100000 --plot plan.png\n"
        "  megasamplers plan name=shuffled total_samples=1e12 micro_batch_size=4 global_batch_size=2048",
    )
    add_horizon(parser)
    parser.add_argument("--plot", metavar="FILE", help='draw the batch size, mix and epochs (needs the extra "plot")')
    arguments = parser.parse_intermixed_args(argv)
    run = read_run(arguments.inputs, arguments.state, arguments.key)
    end = run.end(arguments.steps, arguments.epochs, arguments.samples)
    if arguments.plot:
        plot(run, end, arguments.plot)
    report = summarise(run, end)
    if (repeated := report.get("repeated")) and run.plan.epoch_end == "full":  # Nothing is trained on a held-out part.
        most = sorted(report["sources"], key=lambda one: -one["epochs"])[: min(len(repeated), _MOST_NAMED)]
        named = ", ".join(f"{printable(one['name'])} {one['epochs']:,.2f} times" for one in most)
        more = f", and {len(repeated) - _MOST_NAMED:,} more sources" if repeated[_MOST_NAMED:] else ""
        warnings.warn(
            f"The run goes through {named}{more}. More than {MOST_EPOCHS} times adds little: lower the weight, or set "
            "max_epochs.",
            stacklevel=1,
        )
    emit(report, arguments.json, _lines)
    return 0


def _lines(report: Report) -> Iterator[str]:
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
        yield from _corpus_lines(report)
    elif "sources" in report:
        formats = ("{name}", "{size:,}", "{drawn:,}", "{share:.2%}", "{epochs:.3g}")
        sources = [[cell.format(**row) for cell in formats] for row in report["sources"]]
        yield from section("Sources", ("name", "size", "drawn", "share", "times through"), sources)


def _corpus_lines(report: Report) -> Iterator[str]:
    sources, has_shards = report["sources"], report["has_shards"]
    if report["mixes"][1:]:
        stages = [
            (one["first_step"], _formatted(one["tokens"], ","), _shares(one["weights"])) for one in report["mixes"]
        ]
        yield from section("Stages", ("from step", "from tokens", "mix"), stages)
    if report["lengths"][1:]:
        lengths = [(one["first_step"], f"{one['tokens']:,}", f"{one['seq_length']:,}") for one in report["lengths"]]
        yield from section("Lengths", ("from step", "from tokens", "seq_length"), lengths)
    columns = {
        "name": [one["name"] + " (removed)" * one["removed"] for one in sources],
        "label": [one["label"] or "" for one in sources],
        "shards": [f"{one['shards']:,}" * has_shards for one in sources],
        "rows": [f"{one['size']:,}" for one in sources],
        "tokens": [_formatted(one["tokens"], ",") for one in sources],
        "left out of an epoch": [_formatted(one["left_out"], ",") * has_shards for one in sources],
        "fill": [_formatted(one["fill"], ".2%") for one in sources],
        "tokens in the run": [_formatted(one["tokens_drawn"], ",") for one in sources],
        "share": [f"{one['share']:.2%}" for one in sources],
        "epochs": [f"{one['epochs']:,.2f}" for one in sources],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    yield from section("Sources", list(columns), list(zip(*columns.values(), strict=True)))
    if report["tokens"] is not None and report["fill"] is None:
        yield "Tokens in the run: {tokens:,}".format(**report)
    elif report["tokens"] is not None:
        yield "Tokens in the run: about {tokens:,}, in rows that are {fill:.2%} full".format(**report)
    if added := [(one["shard"], one["source"], f"{one['share']:.2%}") for one in report["added_shards"]]:
        yield from section(
            "Shards that this restart adds", ("shard", "source", "share of what its epoch has left"), added
        )


def _shares(weights: dict[str, float]) -> str:
    largest = {*heapq.nlargest(_MOST_NAMED, weights, key=weights.__getitem__)}
    named = ", ".join(f"{name} {weight:.2%}" for name, weight in weights.items() if name in largest)
    return named + f", and {len(weights) - len(largest):,} more" * (len(weights) > len(largest))


def _formatted(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
