"""From a config's keys to a dataset for each source."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megasamplers._values import choice, flag, optional_whole, shown, suggestion, whole
from megasamplers.corpus.listing import Cut, cuts_of, entries_in
from megasamplers.corpus.lists.data_path import Entry, in_part, read_entries
from megasamplers.corpus.shards import Shards
from megasamplers.corpus.sharing import for_each
from megasamplers.documents.indexed import IndexedDocuments
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.blended import MAX_SOURCES
from megasamplers.rows.chunked import ChunkedDataset
from megasamplers.rows.contiguous import ContiguousRows
from megasamplers.rows.packed import PackedDataset

_PACKINGS: dict[str, Any] = {"chunk": ChunkedDataset, "best_fit": PackedDataset}


class Built(NamedTuple):
    sources: dict[str, Any]
    weights: dict[str, float] | None  # Those in `data_path`.
    labels: dict[str, str]


def entries_of(keys: Mapping[str, Any], part: str) -> list[Entry]:
    if (keys.get("sources") is None) == (keys.get("data_path") is None):
        raise SamplerConfigError("A corpus needs either sources or data_path. Give one of the two.")
    if keys.get("sources") is None:
        return read_entries(keys["data_path"], keys.get("split"), part)
    return in_part(entries_in(keys["sources"]), keys.get("split"), part)


def build(
    entries: list[Entry], part: str, seq_length: int, packing: str = "chunk", exclude: Any = None, **options: Any
) -> Built:
    whole("the number of sources", len(entries), 1, MAX_SOURCES)
    rows = _PACKINGS[packing := choice("packing", packing, _PACKINGS)]
    # Packed rows have no other use for it.
    stand_in = options.pop("eod_token", None) if exclude and rows is PackedDataset else options.get("eod_token")
    _check_options(options, packing)
    cuts = cuts_of(entries, exclude, optional_whole("eod_token", stand_in) or 0, part == "train")
    _refuse_copies(entries, cuts)

    def own_rows(documents: Any, cut: Cut) -> Any:
        return rows(documents, seq_length, document_range=cut.documents, **options)

    shard_rows: Callable[[Cut], Any] = lambda cut: own_rows(cut.file, cut)  # noqa: E731
    if rows is ChunkedDataset and any(entry.paths for entry in entries):
        shard_rows = _contiguous(seq_length, part, **options)
    sources, given, labels, places = {}, {}, {}, {}  # type: ignore[var-annotated]
    for entry, shards in zip(entries, cuts, strict=True):
        key = entry.prefix if entry.paths else os.path.abspath(entry.prefix)
        name = places.setdefault((key, entry.share), _unused(entry, sources))
        if name not in sources and (entry.paths or not shards):
            shards = [cut for cut in shards if cut.file.tokens]
            if not shards and entry.paths and not exclude:
                raise SamplerConfigError(f"The files of the source {name} hold no tokens.")
            sources[name] = Shards(
                _for_shards(shard_rows, shards, rows is PackedDataset), [cut.file.name for cut in shards]
            )
        elif name not in sources:
            sources[name] = own_rows(IndexedDocuments(shards[0].file), shards[0])
        if (entry.weight or 0) < 0:
            raise SamplerConfigError(f"data_path gives {entry.prefix} the negative weight {entry.weight}.")
        given[name] = given.get(name, 0) + (len(sources[name]) if entry.weight is None else entry.weight)
        labels |= {name: entry.label} if entry.label else {}
    return Built(sources, given if entries[0].weight is not None or len(entries) > len(sources) else None, labels)


def _for_shards(rows_of: Callable[[Cut], Any], cuts: list[Cut], packs: bool) -> list[Any]:
    """Packing reads each table of documents, and a sample of the tokens for the fingerprint."""

    def packed(cut: Cut) -> Any:
        (rows := rows_of(cut)).fingerprint  # noqa: B018
        return rows

    remote = any(cut.file.is_remote for cut in cuts)
    return for_each(packed, cuts, "Packed %d of %d shards.", remote) if packs else [*map(rows_of, cuts)]


def _contiguous(seq_length: int, part: str, shuffle: Any = True, **options: Any) -> Callable[[Cut], ContiguousRows]:
    if not flag("shuffle", shuffle):
        raise SamplerConfigError(
            "shuffle=False is for .bin/.idx prefixes in data_path. Shards keep their documents in order anyway, and "
            "each epoch cuts them at other places. Remove the key."
        )
    options["offsets"] = part == "train"
    return lambda cut: ContiguousRows(cut.file, seq_length, span=cut.tokens, document_range=cut.documents, **options)


def _check_options(options: Mapping[str, Any], packing: str) -> None:
    known = [*inspect.signature(_PACKINGS[packing]).parameters][2:]
    if unknown := sorted(options.keys() - {*known} | options.keys() & {"document_range", "lengths"}):
        elsewhere = any(unknown[0] in inspect.signature(other).parameters for other in _PACKINGS.values())
        hint = " Remove it." if elsewhere else suggestion(unknown[0], known)
        raise SamplerConfigError(f"{unknown[0]} is not an option of packing={packing}.{hint}")


def _refuse_copies(entries: list[Entry], cuts: list[list[Cut]]) -> None:
    """Between two prefixes the sampler decides: a released run may have had both. A repeated line is one source."""
    seen: dict[tuple[int, str, str], list[tuple[Entry, Cut]]] = {}
    for entry, shards in {
        entry._replace(weight=None, label=None): own for entry, own in zip(entries, cuts, strict=True)
    }.items():
        for cut in shards:
            alike = seen.setdefault((cut.file.tokens, cut.file.head, cut.file.tail), [])
            for listed_in, other in alike:
                overlap = max(cut.tokens[0], other.tokens[0]) < min(cut.tokens[1], other.tokens[1])
                if overlap and (entry.paths or listed_in.paths):
                    raise SamplerConfigError(
                        f"The shards {shown(other.file.name)} and {shown(cut.file.name)} hold the same data, so it "
                        "would be repeated.\nRemove one, narrow the pattern, or give a copy as all in exclude."
                    )
            alike.append((entry, cut))


def _unused(entry: Entry, sources: Mapping[str, Any]) -> str:
    """A file that is listed again with another range is another source."""
    again = entry.prefix in sources and entry.share
    return f"{entry.prefix}[{entry.share[0]:g}:{entry.share[1]:g}]" if again and entry.share else entry.prefix
