"""The part of `plan` that counts a corpus's tokens."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

from megasamplers.cli._output import printable, section
from megasamplers.runs.rebuild import layers
from megasamplers.runs.sources import NoFilesError, Sources
from megasamplers.sampling.plan import Plan

# Up to four epochs, repeated data is worth about as much as new (Muennighoff et al., 2023, arXiv:2305.16264).
_MOST_EPOCHS = 4
_MOST_NAMED = 10


def corpus_report(sources: Sources, plan: Plan, end: int) -> dict[str, Any]:
    """Packed rows differ in length, so their tokens in a run are the rows times the mean."""
    drawn = sources.drawn(plan, end).tolist()
    entries: list[dict[str, Any]] = []
    missing: list[str] = []
    room = memory = 0
    for place in sources.first_index:
        source, count, fill = sources.known[place], drawn[place], None
        tokens = (length := sources.option(place, "seq_length")) and length * source.rows
        if sources.is_packed(place):
            try:
                rows = sources.rows(place)
                tokens, fill = rows.num_tokens, rows.fill
                room += count * rows.max_length
                memory += 4 * len(range(*rows.document_range)) * (place in sources.listed)
            except NoFilesError as error:
                missing.append(str(error))
        entry: dict[str, Any] = {"name": source.name, "label": sources.labels.get(place)}
        entry["removed"] = place not in sources.listed
        entry |= {"size": source.rows, "tokens": tokens, "fill": fill, "drawn": count}
        entry["tokens_drawn"] = tokens and tokens * count // max(source.rows, 1)
        entries.append(entry | {"share": count / max(sum(drawn), 1), "epochs": count / max(source.rows, 1)})
    if missing:
        warnings.warn(f"Packed rows can't be counted in tokens without their files. {missing[0]}", stacklevel=1)

    repeated = sorted((one for one in entries if one["epochs"] > _MOST_EPOCHS), key=lambda one: -one["epochs"])
    if repeated and plan.epoch_end == "full":  # Nothing is trained on a held-out part.
        named = ", ".join(f"{printable(one['name'])} {one['epochs']:,.2f} times" for one in repeated[:_MOST_NAMED])
        more = f", and {len(repeated) - _MOST_NAMED:,} more sources" if repeated[_MOST_NAMED:] else ""
        warnings.warn(
            f"The run goes through {named}{more}. More than {_MOST_EPOCHS} times adds little: lower the weight, or set "
            "max_epochs.",
            stacklevel=1,
        )
    counts = [one["tokens_drawn"] for one in entries]
    packed = sum(one["tokens_drawn"] for one in entries if one["fill"] is not None)
    report = {"sources": entries, "tokens": None if None in counts else sum(counts), "memory_bytes_per_rank": memory}
    report |= {"fill": packed / room if room and not missing else None, "repeated": [one["name"] for one in repeated]}
    return report | ({"epochs": None} if getattr(layers(plan.order)[1], "sources_changed", False) else {})


def corpus_lines(report: dict[str, Any]) -> Iterator[str]:
    sources = report["sources"]
    columns = {
        "name": [one["name"] + " (removed)" * one["removed"] for one in sources],
        "label": [one["label"] or "" for one in sources],
        "rows": [f"{one['size']:,}" for one in sources],
        "tokens": [_formatted(one["tokens"], ",") for one in sources],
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


def _formatted(value: Any, form: str) -> str:
    return "" if value is None else format(value, form)
