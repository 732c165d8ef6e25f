"""`megasamplers locate`: the steps and ranks that see a sample."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.cli._output import blend_of, emit, origin, printable, table
from megasamplers.cli._rebuild import layers
from megasamplers.cli._run import Run, add_horizon, horizon, parser_for, read_run
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder

_MAX_EPOCHS = 2**16
_PIECE = 2**18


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
    indices = [whole("INDEX", item, 0, order.total_samples - 1) for item in numbers]
    seen, blend = _sightings(run, indices, end, limit), blend_of(order)
    samples = [
        {"index": index, **origin(blend, index), "seen": seen[index][:limit], "more": len(seen[index]) > limit}
        for index in indices
    ]
    emit({"steps": run.plan.steps.count(end), "samples": samples}, arguments.json, _lines)
    return 0


def _epochs_begun(order: Order, indices: list[int], end: int) -> dict[int, int]:
    """How many epochs of the order that each index belongs to, which in a blend is its source's, begin before `end`."""
    cut, core = layers(order)
    if end == 0 or not isinstance(core, BlendedOrder):
        return dict.fromkeys(indices, end and order.epoch_at(end - 1) + 1)
    drawn, epochs = core.drawn(cut.uncut(end - 1) + 1), {}
    for index in indices:
        source = core.source_of(index)
        own = index - core.offsets[source]
        epochs[index] = _epochs_begun(core.orders[source], [own], int(drawn[source]))[own]
    return epochs


def _sightings(run: Run, indices: list[int], end: int, limit: int) -> dict[int, list[dict[str, int]]]:
    """Up to `limit` + 1 for each index. It goes epoch by epoch, because an order holds one permutation at a time."""
    steps, epochs = run.plan.steps, _epochs_begun(run.plan.order, indices, end)
    seen: dict[int, list[dict[str, int]]] = {index: [] for index in indices}
    wanted, epoch = list(seen), 0
    while wanted := [index for index in wanted if epoch < epochs[index] and len(seen[index]) <= limit]:
        most = max(epochs[index] for index in wanted)
        if max(epoch, min(most - 1, limit)) >= _MAX_EPOCHS:  # A sample that is always left out never reaches limit.
            raise SamplerConfigError(f"The run has {most} epochs, and the limit for a search is {_MAX_EPOCHS}.")
        for index, position in _positions(run.plan.order, wanted, epoch, end):
            step = steps.count(position) + 1
            if steps.span(step)[0] <= position:  # Not in the scrap before a run's odd starting point.
                rank, micro_batch = run.plan_at(position).seat_of(position)
                seen[index].append(
                    {"step": step, "rank": rank, "micro_batch": micro_batch, "epoch": epoch, "position": position}
                )
        epoch += 1
    return seen


def _positions(order: Order, indices: list[int], epoch: int, end: int) -> Iterator[tuple[int, int]]:
    """Each index that `epoch` uses before `end`, and where."""
    core = layers(order)[1]
    # NVIDIA's shuffles can't be inverted, so each sample costs a search of its bucket. Many share one of the epoch.
    if isinstance(core, BucketedOrder | RandpermOrder) and len(indices) > 8 * core.num_buckets:
        stop, wanted = min(order.epoch_start(epoch + 1), end), set(indices)
        likely = np.zeros(_PIECE, bool)  # By an index's low bits. np.isin would sort every piece.
        likely[np.array(indices) % _PIECE] = True
        for start in range(order.epoch_start(epoch), stop, _PIECE):
            piece = order.take(range(start, min(start + _PIECE, stop)))
            places = np.flatnonzero(likely[piece % _PIECE])
            found = zip(piece[places].tolist(), (start + places).tolist(), strict=True)
            yield from ((index, position) for index, position in found if index in wanted)
        return
    for index in indices:
        if (position := order.locate(index, epoch)) is not None and position < end:
            yield index, position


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
