"""The shards that a run has had: the config's own, or opened again from the names and options in saved state."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megasamplers._values import differences, shown
from megasamplers.corpus.account import Account
from megasamplers.corpus.exclusions import Exclusions
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.records import Shard
from megasamplers.documents import storage
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.shards import Found, open_shard
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import groups

if TYPE_CHECKING:  # These import torch, which most answers don't need.
    from megasamplers.corpus.dataset import Corpus
    from megasamplers.rows.chunked import ChunkedDataset
    from megasamplers.rows.contiguous import ContiguousRows
    from megasamplers.rows.packed import PackedDataset

_MOST_SEARCHED = 2**14  # Documents or rows in one range of tokens. Each takes about a millisecond an epoch.
_REMEDY = (
    "Run this where that path leads to the run's files, or give the config with today's paths, and the state with "
    "--state. A source that was removed can be listed again with weight 0. One that the program built in memory has no "
    "files to show."
)


class NoFilesError(SamplerConfigError):
    """The answer needs a shard's files, and they aren't to be had."""


class Piece(NamedTuple):
    """A stretch of a row. All three places count through the file's tokens."""

    document: int | str  # As `exclude` takes it: a number in the file's table, or else "start:stop".
    begin: int  # Of that document.
    start: int
    stop: int


class Setting(NamedTuple):
    """What all the shards of a run have in common."""

    order: CorpusOrder | None  # None for a held-out part that is one shuffle of all its rows.
    is_training: bool
    folder: str  # The job's working directory, where a checkpoint of Megatron's says so.
    resets_attention: bool  # It sets what a row costs, but moves no token, so state doesn't hold it.
    exclusions: Exclusions


@dataclass(eq=False)
class ShardStandIn:
    """It opens the files only for an answer that needs them, if they are there."""

    saved: Shard
    place: int  # In the account.
    source: str  # The latest to list it.
    first_index: int
    removed: bool
    setting: Setting
    label: str | None = None
    configured: Any = None
    _rows: dict[bool, Any] = field(default_factory=dict)  # By whether they are contiguous: a dataset, or an excuse.

    @property
    def path(self) -> str:
        """A file that is listed again with another range has that range after its name."""
        return re.sub(r"\[[\d.e+-]+:[\d.e+-]+\]$", "", self.saved.name)

    def is_copy_of(self, other: ShardStandIn) -> bool:
        ours, theirs = self.saved, other.saved
        return ours.content == theirs.content if None in (ours.data, theirs.data) else ours.data == theirs.data

    @cached_property
    def file(self) -> ShardFile:
        if self.configured is not None:
            return self.configured.file if _is_contiguous(self.configured) else self.configured.extent[0].file
        name, content = shown(self.saved.name), self.saved.content
        if self.saved.option("packing") not in ("chunk", "best_fit"):
            raise NoFilesError(f"The source {name} was a dataset of the program's own, so its documents are unknown.")
        path = _absolute(located(self.path, self.setting.folder))
        if not (is_pair := os.path.isfile(f"{path}.idx")) and not (content and os.path.isfile(path)):
            what = f"The source {name} has no .idx" if self.saved.name == self.source else f"The shard {name} has no"
            raise NoFilesError(f"{what} file at {shown(path)}.\n{_REMEDY}")
        found, problem = Found(self.path, path + ".bin" * is_pair), "they hold other tokens"
        # State doesn't hold a dtype. It matters only for a bare array, whose size gives the width.
        width = os.path.getsize(path) // max(content.tokens, 1) if content and not is_pair else 0
        for dtype in (f"uint{8 * width}", f"int{8 * width}") if width in (1, 2, 4, 8) else (None,):
            try:
                file = open_shard(found, dtype)
            except SamplerConfigError as error:
                problem = str(error).splitlines()[0].rstrip(".")
                continue
            if content in (None, (file.tokens, file.head, file.tail)):
                return file if self.setting.exclusions.of(found) is not None else file.excluding([(0, file.tokens)], 0)
        raise NoFilesError(self._not_of_the_run(problem))

    def rows(self, epoch: int = 0) -> ChunkedDataset | ContiguousRows | PackedDataset:
        """As they are made in that epoch, which goes by how the shard was listed when that began."""
        order = self.setting.order
        if order is None or self.saved.option("packing") != "chunk":
            return self._made(_is_contiguous(self.configured))
        lane = order.lane_of(self.place, epoch)
        return self._made(self.saved.data is None if lane is None else lane > 0)

    def _made(self, contiguous: bool) -> Any:
        if self.configured is not None and _is_contiguous(self.configured) == contiguous:
            return self.configured
        if contiguous not in self._rows:
            try:
                self._rows[contiguous] = self._contiguous_rows() if contiguous else self._own_rows()
            except NoFilesError as error:
                self._rows[contiguous] = str(error)
            except SamplerConfigError as error:
                self._rows[contiguous] = self._not_of_the_run(str(error).splitlines()[0].rstrip("."))
        if isinstance(rows := self._rows[contiguous], str):
            raise NoFilesError(rows)
        return rows

    def _options(self, *names: str) -> dict[str, Any]:
        return {name: self.saved.option(name) for name in names} | {"document_range": self.saved.option("split")}

    def _contiguous_rows(self) -> ContiguousRows:
        from megasamplers.rows.contiguous import ContiguousRows

        options = self._options("seq_length", "seed")
        rows = ContiguousRows(self.file, span=self.saved.span, offsets=self.setting.is_training, **options)
        rows.reset_attention_mask = self.setting.resets_attention
        return rows

    def _own_rows(self) -> ChunkedDataset | PackedDataset:
        file, fingerprint = self.file, {"data": self.saved.data, "options": self.saved.options}
        from megasamplers.rows.chunked import ChunkedDataset
        from megasamplers.rows.packed import PackedDataset

        rows: ChunkedDataset | PackedDataset
        if self.saved.option("packing") == "chunk":
            rows = ChunkedDataset(file, **self._options("seq_length", "seed", "shuffle"))
            rows.reset_attention_mask = self.setting.resets_attention
        else:
            # Where a run packed sentences, their documents needn't fit. Otherwise "skip" finds none to skip.
            oversized, given = self.saved.option("oversized"), self._options("max_length", "seed", "multiple")
            rows = PackedDataset(file, oversized="skip" if oversized == "raise" else oversized, **given)
            rows.oversized = oversized
            rows = rows if (earlier := rows.as_saved(fingerprint)) is None else earlier
        if problem := "; ".join(differences(fingerprint, rows.fingerprint)):
            raise NoFilesError(self._not_of_the_run(problem))
        return rows

    def _not_of_the_run(self, problem: str) -> str:
        return f"The files at {shown(self.saved.name)} are not those of the run: {shown(problem)}.\n{_REMEDY}"

    def row_sizes(self, rows: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        sizes = np.empty((len(rows), 2))
        for epoch, places in groups(epochs):
            sizes[places] = self.rows(epoch).row_sizes(rows[places], epochs[places])
        return sizes

    @property
    def span(self) -> tuple[int, int]:
        """The file's tokens that are in this part of the split."""
        rows: Any = self.rows()
        return rows.span if _is_contiguous(rows) else (*map(rows.store.offset, rows.document_range),)

    def pieces(self, row: int, epoch: int) -> Iterator[Piece]:
        """In the row's order. Each stretch of a row of fixed length ends with a token that is only a label."""
        rows: Any = self.rows(epoch)
        if not _is_contiguous(rows):
            for number, start, stop in rows.spans(row, epoch):
                begin, is_joined = rows.store.offset(number), rows.store is not rows.extent[0]
                name = f"{begin}:{rows.store.offset(number + 1)}" if is_joined else number
                yield Piece(name, begin, begin + start, begin + stop)
            return
        for start, last in rows.ranges(row, epoch):
            if not self.file.documents:
                yield Piece(f"{start}:{last + 1}", start, start, last + 1)
                continue
            first = self.file.document_at(start)
            edges = self.file.edges(first, self.file.document_at(last) + 1).tolist()
            for number, (begin, end) in enumerate(pairwise(edges), first):
                if begin < end:
                    yield Piece(number, begin, max(begin, start), min(end, last + 1))

    def rows_near(self, start: int, stop: int, epoch: int) -> list[int]:
        """Every row that holds one of those tokens, and perhaps others with the same documents."""
        rows: Any = self.rows(epoch)
        if _is_contiguous(rows):
            _check_search((stop - start) // rows.seq_length, "rows")
            return rows.rows_holding(start, stop, epoch)
        every = range(rows.store.documents)
        first, last = (bisect_right(every, token, 1, key=rows.store.offset) - 1 for token in (start, stop - 1))
        _check_search(last - first, "documents")
        return sorted({row for document in range(first, last + 1) for row in rows.find(document, epoch)})

    def marks(self, begin: int, start: int, stop: int) -> dict[str, list[list[int]]]:
        """For a report: what today's config excludes of those tokens, counted from `begin`."""
        parts = [(max(low, start), min(high, stop)) for low, high in self.file.excluded if low < stop and start < high]
        return {"excluded": [[low - begin, high - begin] for low, high in parts]} if parts else {}


def shards_of(account: Account, corpus: Corpus | None, setting: Setting) -> list[ShardStandIn]:
    """In the sequence in which indices count through them."""
    configured, labels = ([], {}) if corpus is None else (corpus.shards.datasets, corpus.labels)
    if any(getattr(rows, "reset_attention_mask", False) for rows in configured):
        setting = setting._replace(resets_attention=True)
    sources = [account.sources[source] for source in account.standing.source.tolist()]
    firsts, listed = account.first_index.tolist(), len(account.listed_shards)
    shards = [
        ShardStandIn(account.shards[place], place, sources[place], firsts[place], number >= listed, setting)
        for number, place in enumerate(account.by_index.tolist())
    ]
    for shard, rows in zip(shards, configured, strict=False):
        shard.configured, shard.label = rows, labels.get(shard.source)
    return shards


def located(name: str, folder: str) -> str:
    """A relative path counts from the job's working directory, if that is known and still has the files."""
    there = os.path.join(folder, name)
    return there if any(os.path.isfile(_absolute(there) + suffix) for suffix in (".idx", "")) else name


def _is_contiguous(rows: object) -> bool:
    """The class itself would import torch."""
    return hasattr(rows, "rows_holding")


def _absolute(path: str) -> str:
    return storage.located(path.replace("\0", ""))


def _check_search(count: int, what: str) -> None:
    if count > _MOST_SEARCHED:
        raise SamplerConfigError(
            f"That is {count:,} {what}, and the limit for a search is {_MOST_SEARCHED:,}. Give a shorter range."
        )
