"""`megasamplers locate`: the steps and ranks that see a sample."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from megasamplers._values import whole
from megasamplers.cli._output import blend_of, emit, origin, printable, table
from megasamplers.cli._rebuild import layers
from megasamplers.cli._run import Run, add_horizon, horizon, parser_for, read_run
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, Order

_MAX_EPOCHS = 2**16


def main(argv: list[str]) -> int:
    parser = parser_for(
        "locate",
        "Finds the steps and ranks that see each sample INDEX. A blend's indices count through all its sources.",
        "  megasamplers locate sampler.yaml 17 4096 --epochs 3\n  megasamplers locate last.ckpt 123456789 --json",
    )
    parser.usage = "%(prog)s [FILE] [KEY=VALUE ...] INDEX [INDEX ...] [options]"
    add_horizon(parser)
    parser.add_argument("--limit", default=100, metavar="N", help="the most sightings of one sample (default: 100)")
    arguments = parser.parse_intermixed_args(argv)
    numbers = [
        item
        for item in arguments.inputs
        if re.fullmatch(r"\s*[-+]?[\d.][\d_.eE+]*\s*", item) and not os.path.isfile(item)
    ]
    if not numbers:
        raise SamplerConfigError("Give at least one sample INDEX. See megasamplers locate --help.")
    run = read_run([item for item in arguments.inputs if item not in numbers], arguments.state, arguments.key)
    end, limit, order = horizon(run, arguments), whole("--limit", arguments.limit, 1), run.plan.order
    samples = []
    for index in [whole("INDEX", item, 0, order.total_samples - 1) for item in numbers]:
        seen = list(islice(_sightings(run, index, end, limit), limit + 1))
        samples.append(
            {"index": index, **origin(blend_of(order), index), "seen": seen[:limit], "more": len(seen) > limit}
        )
    emit({"steps": run.plan.steps.count(end), "samples": samples}, arguments.json, _lines)
    return 0


def _epochs_begun(order: Order, index: int, end: int) -> int:
    """How many epochs of the order that `index` belongs to, which in a blend is its source's, begin before `end`."""
    if end == 0:
        return 0
    cut, core = layers(order)
    if not isinstance(core, BlendedOrder):
        return order.epoch_at(end - 1) + 1
    source, drawn = core.source_of(index), core.drawn(cut.uncut(end - 1) + 1)
    return _epochs_begun(core.orders[source], index - core.offsets[source], int(drawn[source]))


def _sightings(run: Run, index: int, end: int, limit: int) -> Iterator[dict[str, int]]:
    order, steps = run.plan.order, run.plan.steps
    epochs = _epochs_begun(order, index, end)
    for epoch in range(epochs):
        if max(epoch, min(epochs - 1, limit)) >= _MAX_EPOCHS:  # A sample that is always left out never reaches limit.
            raise SamplerConfigError(f"The run has {epochs} epochs, and the limit for a search is {_MAX_EPOCHS}.")
        position = order.locate(index, epoch)
        if position is None or position >= end:
            continue
        step = steps.count(position) + 1
        start, (rank, micro_batch) = steps.span(step)[0], run.plan_at(position).seat_of(position)
        if start <= position:  # Not in the scrap before a run's odd starting point.
            yield {"step": step, "rank": rank, "micro_batch": micro_batch, "epoch": epoch, "position": position}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for sample in report["samples"]:
        name = f"Sample {sample['index']}"
        name += f" ({printable(sample['source'])} {sample['source_index']})" if "source" in sample else ""
        if not sample["seen"]:
            yield f"{name} is not seen in the first {report['steps']} steps."
            continue
        yield f"{name}, in the first {report['steps']} steps:"
        yield from table(("step", "rank", "micro-batch", "epoch", "position"), (row.values() for row in sample["seen"]))
        if sample["more"]:
            yield "  and more: raise --limit to see them."
