"""`megasamplers check-resume`: what a resume from a bare count would do to the data."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.cli._edited_mix import edit_lines, judge, trains_on_a_corpus
from megasamplers.cli._output import emit
from megasamplers.config.overrides import with_overrides
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.orders.saved import continuing
from megasamplers.runs.rebuild import layers, originals
from megasamplers.runs.run import Run, parser_for, read_run
from megasamplers.sampling.sampler import logger

_MOST_COUNTED = 2**28  # Counting takes a byte and some 30 ns a sample. Past this, two shuffles' overlap is estimated.
_PIECE = 2**18


def main(argv: list[str]) -> int:
    parser = parser_for(
        "check-resume",
        "Says how many samples a resume from consumed_samples alone, as NVIDIA's samplers do it, would repeat and\n"
        "miss in the epoch that it lands in, and which settings make that none. FILE and KEY=VALUE describe the old\n"
        "run and its count; --to says what changes. Exits 0 if that is safe, 1 if it is not, and 2 for bad input.\n"
        "For a corpus it also says what loading the state would do. There --state is the old run, and the config\n"
        "is the edited one, so --to may be left out.",
        "  megasamplers check-resume last.ckpt --to data_parallel_size=16\n"
        "  megasamplers check-resume name=random total_samples=1048576 micro_batch_size=4 data_parallel_size=8 \\\n"
        "      consumed_samples=524288 --to data_parallel_size=4\n"
        "  megasamplers check-resume edited.yaml --state last.ckpt",
    )
    parser.add_argument("--to", nargs="+", default=[], metavar="KEY=VALUE", help="the settings that change")
    arguments = parser.parse_intermixed_args(argv)
    level = logger.level
    logger.setLevel(logging.ERROR)  # The warning about bare counts is the very thing that this command answers.
    try:
        run = read_run(arguments.inputs, arguments.state, arguments.key, as_saved=trains_on_a_corpus)
        if not arguments.to and not trains_on_a_corpus(run.plan):
            parser.error("the following arguments are required: --to")
        report = _report(run, with_overrides({}, arguments.to))
    finally:
        logger.setLevel(level)
    emit(report, arguments.json, _lines)
    return 0 if report["safe"] else 1


def _report(run: Run, changes: dict[str, Any]) -> dict[str, Any]:
    if "model" in changes:
        raise SamplerConfigError(
            "--to takes the sampler's own keys, and not paths into NeMo's model node.\n"
            "Write global_batch_size=..., seed=..., data_path=... for data_prefix, or split=... for splits_string."
        )
    count = whole("consumed_samples", changes.pop("consumed_samples", run.consumed_samples))
    if count == 0:
        raise SamplerConfigError("consumed_samples=0, so there is nothing to resume. Give the checkpoint's count.")
    if trains_on_a_corpus(run.plan):
        return {"consumed_samples": count, **judge(run, count, changes)}
    report = {"consumed_samples": count, **_outcome(run, count, changes)}
    for fix in () if report["same_order"] else originals(run.plan):
        try:
            if _outcome(run, count, changes | fix, counted=False)["same_order"]:
                return report | {"settings": fix}
        except SamplerConfigError:
            continue
    return report | {"settings": {} if report["same_order"] else None}


def _outcome(run: Run, count: int, changes: dict[str, Any], counted: bool = True) -> dict[str, Any]:
    sampler, refusal = run.from_count(count, changes)
    old, new = run.plan.order, sampler.order
    try:
        same = new == old or continuing(new, old, count) == new
    except StateMismatchError:
        same = False
    repeated, missed, exact = _damage(old, new, count) if counted and not same else (0, 0, True)
    safe = not (repeated or missed or refusal)
    return {
        "safe": safe,
        "repeated": repeated,
        "missed": missed,
        "exact": exact,
        "same_order": same and not refusal,
        "refused": refusal,
    }


def _damage(old: Order, new: Order, count: int) -> tuple[int, int, bool]:
    """Samples of the old epoch that the rest of the new one repeats, those that it misses, and if that is exact."""
    epoch = old.epoch_at(count)
    seen, due = range(old.epoch_start(epoch), count), range(count, old.epoch_start(epoch + 1))
    coming = range(count, new.epoch_start(new.epoch_at(count) + 1))
    total = max(old.total_samples, new.total_samples)
    if total <= _MOST_COUNTED:
        will_come = np.zeros(total, bool)
        for indices in _pieces(new, coming):
            will_come[indices] = True
        repeated = sum(int(will_come[indices].sum()) for indices in _pieces(old, seen))
        return repeated, sum(int((~will_come[indices]).sum()) for indices in _pieces(old, due)), True
    (cut, core), (new_cut, new_core) = layers(old), layers(new)
    if core.kind == new_core.kind == "sequential" or (core == new_core and epoch == new.epoch_at(count)):
        # Both walk one list of samples, and only their places in it differ.
        was, now = (one.uncut(count) - one.order.epoch_start(one.epoch_at(count)) for one in (cut, new_cut))
        overlap = max(min(was + len(due), now + len(coming)) - max(was, now), 0)
        return max(was - now, 0), len(due) - overlap, not (cut.ranges or new_cut.ranges)
    return len(seen) * len(coming) // total, len(due) * (total - len(coming)) // total, False


def _pieces(order: Order, positions: range) -> Iterator[np.ndarray]:
    for start in range(0, len(positions), _PIECE):
        indices = order.take(positions[start : start + _PIECE])
        yield indices[indices >= 0]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    about = "" if report["exact"] else "about "
    what = "rows" if "state" in report else "samples of this epoch"
    yield (
        f"{'Safe' if report['safe'] else 'Unsafe'}: a resume from consumed_samples={report['consumed_samples']} would "
        f"repeat {about}{report['repeated']:,} and miss {about}{report['missed']:,} {what}."
    )
    if report["refused"]:
        yield f"As given, it would not start: {report['refused']}"
    if "state" in report:
        yield from edit_lines(report)
    elif report["settings"]:
        yield "To go on in the same order, with none repeated or missed, load the saved state or add:"
        yield "  " + " ".join(shlex.quote(f"{name}={value}") for name, value in report["settings"].items())
    elif report["settings"] is None:
        yield "The order changes from there on, and no original_* setting brings back the old one."
