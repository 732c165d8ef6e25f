"""`megasamplers locate`: the steps and ranks that see a sample."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.cli._locate_corpus import MAX_EPOCHS, CorpusSearch
from megasamplers.cli._output import blend_of, emit, origin, printable, table
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder
from megasamplers.runs.rebuild import layers
from megasamplers.runs.run import Run, add_horizon, horizon, parser_for, read_run

_PIECE = 2**18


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
    end, limit, order = horizon(run, arguments), whole("--limit", arguments.limit, 1), run.plan.order
    if arguments.document and not run.sources:
        raise SamplerConfigError("--document needs a run whose sampler is corpus. For this one, give a sample INDEX.")
    total = run.sources.total_rows if run.sources else order.total_samples
    indices = [whole("INDEX", item, 0, total - 1) for item in numbers]
    if run.sources:
        search = CorpusSearch(run, run.sources, end, limit)
        found = [search.document(arguments.source, number) for number in arguments.document or ()]
        found += map(search.row, indices)
    else:
        seen, blend = _sightings(run, indices, end, limit), blend_of(order)
        found = [{"index": index, **origin(blend, index), "seen": seen[index]} for index in indices]
    found = [one | {"seen": one["seen"][:limit], "more": len(one["seen"]) > limit} for one in found]
    emit({"steps": run.plan.steps.count(end), "samples" if indices else "documents": found}, arguments.json, _lines)
    return 0


def _epochs_begun(order: Order, indices: list[int], end: int) -> dict[int, int]:
    """How many epochs of the order that each index belongs to, which in a blend is its source's, begin before `end`."""
    cut, core = layers(order)
    if end == 0 or not isinstance(core, BlendedOrder):
        return dict.fromkeys(indices, end and order.epoch_at(end - 1) + 1)
    drawn, epochs = core.drawn(cut.reached(end)), {}
    for index in indices:
        source = core.source_of(index)
        own = index - core.offsets[source]
        epochs[index] = _epochs_begun(core.orders[source], [own], int(drawn[source]))[own]
    return epochs


def _sightings(run: Run, indices: list[int], end: int, limit: int) -> dict[int, list[dict[str, int]]]:
    """Up to `limit` + 1 for each index. It goes epoch by epoch, because an order holds one permutation at a time."""
    epochs = _epochs_begun(run.plan.order, indices, end)
    seen: dict[int, list[dict[str, int]]] = {index: [] for index in indices}
    wanted, epoch = list(seen), 0
    while wanted := [index for index in wanted if epoch < epochs[index] and len(seen[index]) <= limit]:
        most = max(epochs[index] for index in wanted)
        if max(epoch, min(most - 1, limit)) >= MAX_EPOCHS:  # A sample that is always left out never reaches limit.
            raise SamplerConfigError(f"The run has {most} epochs, and the limit for a search is {MAX_EPOCHS}.")
        for index, position in _positions(run.plan.order, wanted, epoch, end):
            if seat := run.seat_of(position):
                seen[index].append(seat | {"epoch": epoch, "position": position})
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
