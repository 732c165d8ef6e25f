"""The sources that a run has had: the config's own, or opened again from the names and options in saved state."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from megasamplers._values import differences, shown
from megasamplers.corpus.order import CorpusOrder, Source
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order

if TYPE_CHECKING:  # These import torch, which most answers don't need.
    from megasamplers.corpus.dataset import Corpus
    from megasamplers.rows.chunked import ChunkedDataset
    from megasamplers.rows.packed import PackedDataset

_REMEDY = (
    "Run this where that path leads to the run's files, or give the config with today's paths, and the state with "
    "--state. A source that was removed can be listed again with weight 0. One that the program built in memory has no "
    "files to show."
)


class NoFilesError(SamplerConfigError):
    """The answer needs a source's files, and they aren't to be had."""


@dataclass(eq=False)
class SourceStandIn:
    """Takes a source's place in a Corpus. It opens the files only for an answer that needs them, if they are there."""

    saved: Source
    first_index: int
    removed: bool
    folder: str  # The job's working directory, where a checkpoint of Megatron's says so.
    resets_attention: bool  # It sets what a row costs, but moves no token, so state doesn't hold it.
    label: str | None = None
    configured: ChunkedDataset | PackedDataset | None = None

    def __len__(self) -> int:
        return self.saved.rows

    def __getitem__(self, row: int) -> object:
        return self.get_in_epoch(row, 0)

    def get_in_epoch(self, row: int, epoch: int) -> object:
        return self.rows.get_in_epoch(row, epoch)

    def row_sizes(self, rows: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        return self.rows.row_sizes(rows, epochs)

    def option(self, name: str) -> Any:
        return self.saved.options.get(name) if isinstance(self.saved.options, dict) else None

    @property
    def path(self) -> str:
        """A file that is listed again with another range has that range after its name."""
        return re.sub(r"\[[\d.e+-]+:[\d.e+-]+\]$", "", self.saved.name)

    @property
    def rows(self) -> ChunkedDataset | PackedDataset:
        if isinstance(rows := self._opened if self.configured is None else self.configured, str):
            raise NoFilesError(rows)
        return rows

    @cached_property
    def _opened(self) -> ChunkedDataset | PackedDataset | str:
        """Or else why it can't be."""
        prefix, name, packing = located(self.path, self.folder), shown(self.saved.name), self.option("packing")
        if packing not in ("chunk", "best_fit"):
            return f"The source {name} was a dataset of the program's own, so its documents are unknown."
        if not os.path.isfile(f"{_absolute(prefix)}.idx"):
            return f"The source {name} has no .idx file at {shown(_absolute(prefix))}.\n{_REMEDY}"
        from megasamplers.rows.chunked import ChunkedDataset
        from megasamplers.rows.packed import PackedDataset

        def options(*names: str) -> dict[str, Any]:
            return {name: self.option(name) for name in names} | {"document_range": self.option("split")}

        rows: ChunkedDataset | PackedDataset
        fingerprint = {"data": self.saved.data, "options": self.saved.options}
        try:
            if packing == "chunk":
                rows = ChunkedDataset(prefix, **options("seq_length", "seed", "shuffle"))
                rows.reset_attention_mask = self.resets_attention
            else:
                # Where a run packed sentences, their documents needn't fit. Otherwise "skip" finds none to skip.
                oversized, given = self.option("oversized"), options("max_length", "seed", "multiple")
                rows = PackedDataset(prefix, oversized="skip" if oversized == "raise" else oversized, **given)
                rows.oversized = oversized
                rows = rows if (earlier := rows.as_saved(fingerprint)) is None else earlier
            problem = "; ".join(differences(fingerprint, rows.fingerprint))
        except SamplerConfigError as error:
            problem = str(error).splitlines()[0].rstrip(".")
        return f"The files at {name} are not those of the run: {shown(problem)}.\n{_REMEDY}" if problem else rows


def sources_of(core: Order, corpus: Corpus | None, folder: str, resets_attention: bool) -> dict[int, SourceStandIn]:
    """By their places in the order's own list, and in the sequence in which indices count through them."""
    if isinstance(core, CorpusOrder):
        saved, listed = {place: core.sources[place] for place in core.by_index}, len(core.listed)
    elif corpus is not None:  # A held-out part that is one shuffle of all its rows.
        fingerprints = enumerate(corpus.fingerprint.values())
        saved, listed = {place: Source(corpus.names[place], **own) for place, own in fingerprints}, len(corpus.names)
    else:
        return {}
    configured, labels = ([], {}) if corpus is None else (list(corpus.sources.values()), corpus.labels)
    resets_attention |= any(getattr(rows, "reset_attention_mask", False) for rows in configured)
    firsts = [0, *accumulate(source.rows for source in saved.values())]
    sources = {
        place: SourceStandIn(source, firsts[number], number >= listed, folder, resets_attention)
        for number, (place, source) in enumerate(saved.items())
    }
    for source, rows in zip(sources.values(), configured, strict=False):
        source.configured, source.label = rows, labels.get(source.saved.name)
    return sources


def located(prefix: str, folder: str) -> str:
    """A relative path counts from the job's working directory, if that is known and still has the files."""
    there = os.path.join(folder, prefix)
    return there if os.path.isfile(f"{_absolute(there)}.idx") else prefix


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.replace("\0", "")))
