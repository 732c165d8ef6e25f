"""A corpus's sources: the config's own, or opened again from the names and options in saved state."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from megasamplers._values import differences, shown, suggestion
from megasamplers.corpus.order import CorpusOrder, Source
from megasamplers.errors import SamplerConfigError
from megasamplers.runs.rebuild import layers
from megasamplers.sampling.plan import Plan

_PIECE = 2**18


class NoFilesError(SamplerConfigError):
    """The answer needs a source's files, and they aren't to be had."""


class Sources:
    """Every source that the run has had. A source's place here is its place in `CorpusOrder.sources`."""

    folder = ""  # The job's working directory, where a checkpoint of Megatron's says so.

    def __init__(self, known: Sequence[Source], listed: Sequence[int], corpus: Any) -> None:
        self.known, self.listed = known, listed
        self._by_index = [*listed, *sorted({*range(len(known))} - {*listed})]
        self._firsts = [0, *accumulate(known[place].rows for place in self._by_index)]
        self.first_index, self.total_rows = dict(zip(self._by_index, self._firsts, strict=False)), self._firsts[-1]
        self._rows: dict[int, Any] = {}
        for place, rows in zip(listed, corpus.sources.values(), strict=True) if corpus else ():
            self._rows[place] = _as_saved(rows, known[place])
        self.labels: dict[int, str | None] = {n: corpus.labels.get(known[n].name) for n in self._rows}
        # It sets what a row costs, but moves no token, so state doesn't hold it.
        self.resets_attention = any(getattr(rows, "reset_attention_mask", False) for rows in self._rows.values())

    def source_of(self, index: int) -> tuple[int, int]:
        """An index's source, and its row there."""
        which = bisect_right(self._firsts, index) - 1
        return self._by_index[which], index - self._firsts[which]

    def origin(self, index: int) -> dict[str, Any]:
        place, row = self.source_of(index)
        return {"source": self.known[place].name, "source_index": row}

    def option(self, place: int, name: str) -> Any:
        options = self.known[place].options
        return options.get(name) if isinstance(options, dict) else None

    def is_packed(self, place: int) -> bool:
        return self.option(place, "packing") == "best_fit"

    @property
    def rows_cost_the_same(self) -> bool:
        return not self.resets_attention and all(self.option(n, "packing") == "chunk" for n in self.listed)

    def named(self, name: str | None) -> list[int]:
        """The sources in one pair of files, by its path, file name or label. Each has another range of documents."""
        paths = [_prefix_in(source.name) for source in self.known]
        text = re.sub(r"\.(bin|idx)$", "", (name or "").strip())
        for matches in (
            lambda n: name in (None, self.known[n].name, paths[n]),
            lambda n: _absolute(paths[n]) == _absolute(text),
            lambda n: text in (os.path.basename(paths[n]), self.labels.get(n)),
        ):
            if found := [place for place in self._by_index if matches(place)]:
                if len(files := sorted({paths[place] for place in found})) > 1:
                    raise SamplerConfigError(f"Say which source, with --source: it could be any of {shown(files)}.")
                # If a source has taken over the path of one that is gone, today's comes first and is the one meant.
                same = [place for place in self._by_index if self.known[place].data == self.known[found[0]].data]
                return sorted(same, key=lambda place: place not in found)
        hint = suggestion(text, filter(str.isprintable, paths)) or f" The run has had {shown(paths)}."
        raise SamplerConfigError(f"--source {shown(name)} is not a source.{hint}")

    def rows(self, place: int) -> Any:
        """The source's ChunkedDataset or PackedDataset."""
        if place not in self._rows:
            try:
                self._rows[place] = self._opened(place)
            except NoFilesError as error:
                self._rows[place] = error
        if isinstance(self._rows[place], NoFilesError):
            raise self._rows[place]
        return self._rows[place]

    def _opened(self, place: int) -> Any:
        source, packing = self.known[place], self.option(place, "packing")
        prefix, name = located(_prefix_in(source.name), self.folder), shown(source.name)
        if packing not in ("chunk", "best_fit"):
            raise NoFilesError(f"The source {name} was a dataset of the program's own, so its documents are unknown.")
        remedy = (
            "Run this where that path leads to the run's files, or give the config with today's paths, and the state "
            "with --state. A source that was removed can be listed again with weight 0. One that the program built in "
            "memory has no files to show."
        )
        if not os.path.isfile(f"{_absolute(prefix)}.idx"):
            raise NoFilesError(f"The source {name} has no .idx file at {shown(_absolute(prefix))}.\n{remedy}")
        from megasamplers.rows.chunked import ChunkedDataset  # These import torch.
        from megasamplers.rows.packed import PackedDataset

        def options(*names: str) -> dict[str, Any]:
            return {name: self.option(place, name) for name in names} | {"document_range": self.option(place, "split")}

        try:
            if packing == "chunk":
                rows: Any = ChunkedDataset(prefix, **options("seq_length", "seed", "shuffle"))
                rows.reset_attention_mask = self.resets_attention
            else:
                # Where a run packed sentences, their documents needn't fit. Otherwise "skip" finds none to skip.
                oversized, given = self.option(place, "oversized"), options("max_length", "seed", "multiple")
                rows = PackedDataset(prefix, oversized="skip" if oversized == "raise" else oversized, **given)
                rows.oversized = oversized
                rows = _as_saved(rows, source)
            problem = "; ".join(differences({"data": source.data, "options": source.options}, rows.fingerprint))
        except SamplerConfigError as error:
            problem = str(error).splitlines()[0].rstrip(".")
        if problem:
            raise NoFilesError(f"The files at {name} are not those of the run: {shown(problem)}.\n{remedy}")
        return rows

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """As `Corpus.row_sizes`, and also for the sources that only the past has."""
        sizes, which = np.empty((len(indices), 2)), np.searchsorted(self._firsts, indices, "right") - 1
        for one in np.unique(which).tolist():
            own = which == one
            sizes[own] = self.rows(self._by_index[one]).row_sizes(indices[own] - self._firsts[one], epochs[own])
        return sizes

    def drawn(self, plan: Plan, end: int) -> np.ndarray:
        """The rows of each source that are trained on before `end`."""
        cut, core = layers(plan.order)
        if plan.epoch_end == "full":
            return drawn_without_skips(cut, core, end)
        counts = np.zeros(len(self.known), np.int64)  # A held-out part, which may be one shuffle of all the rows.
        for start in range(0, end, _PIECE):
            indices = plan.order.take(range(start, min(start + _PIECE, end)))
            counts += np.bincount(np.searchsorted(self._firsts[1:], indices[indices >= 0], "right"), None, len(counts))
        return counts


def sources_of(plan: Plan, corpus: Any = None) -> Sources | None:
    """None if the run has no corpus."""
    if isinstance(core := layers(plan.order)[1], CorpusOrder):
        return Sources(core.sources, core.listed, corpus)
    if corpus is None:
        return None
    known = [Source(name, **own) for name, own in zip(corpus.names, corpus.fingerprint.values(), strict=True)]
    return Sources(known, range(len(known)), corpus)


def drawn_without_skips(cut: Any, mix: Any, end: int) -> np.ndarray:
    """How many of the first `end` positions of `cut` each source of a blend or a corpus gets."""
    drawn = mix.drawn(reached := cut.reached(end))
    for start, stop in (skipped for skipped in cut.ranges if skipped[0] < reached):
        drawn = drawn - (mix.drawn(stop) - mix.drawn(start))
    return drawn


def _as_saved(rows: Any, source: Source) -> Any:
    earlier = rows.as_saved({"data": source.data, "options": source.options}) if hasattr(rows, "as_saved") else None
    return rows if earlier is None else earlier


def _prefix_in(name: str) -> str:
    """A file that is listed again with another range has that range after its name."""
    return re.sub(r"\[[\d.e+-]+:[\d.e+-]+\]$", "", name)


def located(prefix: str, folder: str) -> str:
    """A relative path counts from the job's working directory, if that is known and still has the files."""
    there = os.path.join(folder, prefix)
    return there if os.path.isfile(f"{_absolute(there)}.idx") else prefix


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.replace("\0", "")))
