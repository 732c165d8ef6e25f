"""`megasamplers check-resume`: what a resume from a bare count would do to the data."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator

from megasamplers.cli._arguments import parser_for
from megasamplers.cli._output import emit, printable, section
from megasamplers.config.overrides import with_overrides
from megasamplers.runs.reading import read_run
from megasamplers.runs.resume import judge_resume
from megasamplers.runs.run import Report, trains_on_a_corpus
from megasamplers.sampling.sampler import logger


def main(argv: list[str]) -> int:
    parser = parser_for(
        "check-resume",
        "Says how many samples a resume from consumed_samples alone, as NVIDIA's samplers do it, would repeat and\n"
        "miss in the epoch that it lands in, and which settings make that none. FILE and KEY=VALUE describe the old\n"
        "run and its count; --to says what changes. Exits 0 if that is safe, 1 if it is not, and 2 for bad input.\n"
        "For a corpus it also says what loading the state would do. There --state is the old run, and the config\n"
        "is the edited one, so --to may be left out. A bare count is refused for shards, so for those the verdict\n"
        "is on the state, against the files as they are today. At a new seq_length, or with a checkpoint of\n"
        "Megatron that name=corpus is to take over, it says what each source has left.",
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
        run = read_run(arguments.inputs, arguments.state, arguments.key, before_restart=True)
        if not (arguments.to or run.take_over or trains_on_a_corpus(run.plan)):
            parser.error("the following arguments are required: --to")
        report = judge_resume(run, with_overrides({}, arguments.to))
    finally:
        logger.setLevel(level)
    emit(report, arguments.json, _lines)
    return 0 if report["safe"] else 1


def _lines(report: Report) -> Iterator[str]:
    if report.get("judged_by_state"):
        yield from _state_lines(report["state"])
        if "refused" in report:
            yield f"From consumed_samples={report['consumed_samples']} alone it would not start: {report['refused']}"
        return
    about = "" if report["exact"] else "about "
    what = "rows" if "state" in report else "samples of this epoch"
    yield (
        f"{'Safe' if report['safe'] else 'Unsafe'}: a resume from consumed_samples={report['consumed_samples']} would "
        f"repeat {about}{report['repeated']:,} and miss {about}{report['missed']:,} {what}."
    )
    if report["refused"]:
        yield f"As given, it would not start: {report['refused']}"
    if "state" in report:
        yield from _edit_lines(report)
    elif report["settings"]:
        yield "To go on in the same order, with none repeated or missed, load the saved state or add:"
        yield "  " + " ".join(shlex.quote(f"{name}={value}") for name, value in report["settings"].items())
    elif report["settings"] is None:
        yield "The order changes from there on, and no original_* setting brings back the old one."


def _edit_lines(report: Report) -> Iterator[str]:
    harmed = [one for one in report["sources"] if one["repeated"] or one["missed"]]
    if harmed:
        keys = ("given", "goes_on_from", "repeated", "missed")
        rows = [(one["name"], *(f"{one[key]:,}" for key in keys)) for one in harmed]
        yield from section("By source", ("name", "rows given", "goes on from", "repeated", "missed"), rows)
    yield from _state_lines(report["state"])


def _state_lines(state: Report) -> Iterator[str]:
    if not state["loads"]:
        first, *rest = map(printable, state["refused"].splitlines())
        yield from (f"Loading the state is refused: {first}", *rest)
    elif "takeover" in state:
        yield f"The takeover is safe: step {state['step']} goes on from {printable(state['takeover'])}."
        if state["edits"]:
            yield f"From there on: {printable('; '.join(state['edits']))}."
    elif state["edits"]:
        yield "Loading the state is safe: each source goes on where it was."
        yield f"From step {state['step']} on: {printable('; '.join(state['edits']))}."
    else:
        yield "Loading the state is safe: the mix stays as it is, and each source goes on where it was."
    if state.get("must_choose"):
        yield f"These need longer_rows: {printable(', '.join(state['must_choose']))}"
    if "left" in state:
        title = "Left of each source's epoch" + ", with longer_rows=join" * (not state["loads"])
        shares = ["" if one["in_one_piece"] is None else f"{one['in_one_piece']:.0%}" for one in state["left"]]
        rows = [(one["name"], f"{one['tokens']:,}", share) for one, share in zip(state["left"], shares, strict=True)]
        yield from section(title, ("name", "tokens", f"rows of {state['seq_length']:,} in one piece"), rows)
