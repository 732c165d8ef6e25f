"""The shards that a run has had: the config's own, or opened again from the names and options in saved state."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megasamplers._urls import is_url
from megasamplers._values import differences, shown
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.indices import Indices
from megasamplers.corpus.account.lanes import MEGATRON, SHUFFLED
from megasamplers.corpus.account.records import Recipe, Shard, Stream
from megasamplers.corpus.exclusions import Exclusions
from megasamplers.documents import storage, store
from megasamplers.documents.shard_file import ShardFile
from megasamplers.documents.shards import Found, open_shard
from megasamplers.errors import SamplerConfigError
from megasamplers.megatron_data.cache import Cache
from megasamplers.megatron_data.tables import Source, digest
from megasamplers.remote.access import Access, surveying
from megasamplers.remote.patience import OutageError, RefusedError

if TYPE_CHECKING:  # These import torch, which most answers don't need.
    from megasamplers.corpus.dataset import Corpus
    from megasamplers.rows.chunked import ChunkedDataset
    from megasamplers.rows.contiguous import ContiguousRows
    from megasamplers.rows.megatron import MegatronRows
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

    indices: Indices
    is_training: bool
    folder: str  # The job's working directory, where a checkpoint of Megatron's says so.
    resets_attention: bool  # It sets what a row costs, but moves no token, so state doesn't hold it.
    exclusions: Exclusions
    cache: Cache  # Of Megatron's tables.
    access: Access


@dataclass(eq=False)
class ShardStandIn:
    """It opens the files only for an answer that needs them, if they are there."""

    saved: Shard
    place: int  # In the account.
    source: str  # The latest to list it.
    removed: bool
    is_contiguous: bool  # As it was last listed.
    setting: Setting
    label: str | None = None
    configured: Any = None
    _rows: dict[Hashable, Any] = field(default_factory=dict)  # Each is a dataset, or an excuse.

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
            return self.configured.file if self.is_contiguous else self.configured.extent[0].file
        try:
            with surveying(self.setting.access):
                return self._opened()
        except RefusedError as error:
            raise NoFilesError(str(error)) from None

    def _opened(self) -> ShardFile:
        name, content = shown(self.saved.name), self.saved.content
        if self.saved.option("packing") not in ("chunk", "best_fit"):
            raise NoFilesError(f"The source {name} was a dataset of the program's own, so its documents are unknown.")
        path = _absolute(located(self.path, self.setting.folder))
        is_pair = storage.size_of(f"{path}.idx") is not None
        if (size := 0 if is_pair else storage.size_of(path) if content else None) is None:
            what = f"The source {name} has no .idx" if self.saved.name == self.source else f"The shard {name} has no"
            raise NoFilesError(f"{what} file at {shown(path)}.\n{_REMEDY}")
        found, problem = Found(self.path, path + ".bin" * is_pair), "they hold other tokens"
        # State doesn't hold a dtype. It matters only for a bare array, whose size gives the width.
        width = size // max(content.tokens, 1) if content else 0
        for dtype in (f"uint{8 * width}", f"int{8 * width}") if width in (1, 2, 4, 8) else (None,):
            try:
                file = open_shard(found, dtype)
            except SamplerConfigError as error:
                problem = str(error).splitlines()[0].rstrip(".")
                continue
            if content in (None, (file.tokens, file.head, file.tail)):
                return file if self.setting.exclusions.of(found) is not None else file.excluding([(0, file.tokens)], 0)
        raise NoFilesError(self._not_of_the_run(problem))

    @property
    def is_packed(self) -> bool:
        return self.saved.option("packing") == "best_fit"

    def rows(self, stream: Stream | None = None) -> Any:
        """As it was last listed, or as it was when that stream's epoch began."""
        if stream is None:
            return self._listed_as(self.is_contiguous)
        return self._kept(stream, lambda: self._rows_of(stream))

    def _listed_as(self, contiguous: bool) -> Any:
        if self.configured is not None and self.is_contiguous == contiguous:
            return self.configured
        return self._kept(contiguous, self._contiguous_rows if contiguous else self._own_rows)

    def _kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._rows:
            try:
                self._rows[key] = make()
            except OutageError:  # Or each shard would wait as long.
                raise
            except NoFilesError as error:
                self._rows[key] = str(error)
            except SamplerConfigError as error:
                self._rows[key] = self._not_of_the_run(str(error).splitlines()[0].rstrip("."))
        if isinstance(rows := self._rows[key], str):
            raise NoFilesError(rows)
        return rows

    def _rows_of(self, stream: Stream) -> Any:
        if self.is_packed:
            rows = self.rows()
            return rows if stream.length == rows.max_length else self._packed(stream.length)
        if stream.lane == MEGATRON and stream.megatron:
            rows = megatron_rows(self.file, stream.megatron, self.setting.cache)
            rows.reset_attention_mask = self.setting.resets_attention
            return rows
        listed = self._listed_as(stream.lane != SHUFFLED)
        from megasamplers.corpus.streams import rows_of

        return rows_of(stream, listed)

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

        rows: ChunkedDataset | PackedDataset
        if self.saved.option("packing") == "chunk":
            rows = ChunkedDataset(file, **self._options("seq_length", "seed", "shuffle"))
            rows.reset_attention_mask = self.setting.resets_attention
        else:
            rows = self._packed(self.saved.length)
            rows = rows if (earlier := rows.as_saved(fingerprint)) is None else earlier
        if problem := "; ".join(differences(fingerprint, rows.fingerprint)):
            raise NoFilesError(self._not_of_the_run(problem))
        return rows

    def _packed(self, length: int) -> PackedDataset:
        from megasamplers.rows.packed import PackedDataset

        # Where a run packed sentences, their documents needn't fit. Otherwise "skip" finds none to skip.
        oversized, given = self.saved.option("oversized"), self._options("seed", "multiple")
        rows = PackedDataset(self.file, length, oversized="skip" if oversized == "raise" else oversized, **given)
        rows.oversized = oversized
        return rows

    def _not_of_the_run(self, problem: str) -> str:
        return f"The files at {shown(self.saved.name)} are not those of the run: {shown(problem)}.\n{_REMEDY}"

    def size_of(self, recipe: Recipe, epoch: int) -> Any:
        """As `row_sizes` gives it."""
        rows, ((start, _), *_) = self.rows(recipe.stream), recipe.ranges
        if self.is_packed:
            return rows.row_sizes(np.array([start // rows.max_length]), np.array([epoch]))[0]
        return rows.size_of(recipe.ranges, epoch)

    @property
    def span(self) -> tuple[int, int]:
        """The file's tokens that are in this part of the split."""
        rows = self.rows()
        return (*map(rows.store.offset, rows.document_range),) if self.is_packed else rows.span

    def pieces(self, recipe: Recipe, epoch: int) -> Iterator[Piece]:
        """In the row's order. Each stretch of a row of fixed length ends with a token that is only a label."""
        rows = self.rows(recipe.stream)
        if self.is_packed:
            for number, start, stop in rows.spans(recipe.ranges[0][0] // rows.max_length, epoch):
                begin, is_joined = rows.store.offset(number), rows.store is not rows.extent[0]
                name = f"{begin}:{rows.store.offset(number + 1)}" if is_joined else number
                yield Piece(name, begin, begin + start, begin + stop)
            return
        for number, start, stop, offset in chain(*self.stretches(recipe, epoch)):
            end = offset + stop - start
            yield from [Piece(number, offset - start, offset, end)] if number >= 0 else self._documents_in(offset, end)

    def stretches(self, recipe: Recipe, epoch: int) -> list[list[store.Piece]]:
        """Of a row of fixed length. One that begins with the label of the one before is joined to that."""
        joined: list[list[store.Piece]] = []
        for stretch in self.rows(recipe.stream).stretches(recipe.ranges, epoch):
            number, start, stop, offset = joined[-1][-1] if joined else (0, 0, 0, 0)
            if offset + stop - 1 - start == stretch[0][3]:
                joined[-1][-1:] = [(number, start, stop - 1, offset)] * (start < stop - 1) + stretch
            else:
                joined.append(stretch)
        return joined

    def _documents_in(self, start: int, stop: int) -> list[Piece]:
        if not self.file.documents:
            return [Piece(f"{start}:{stop}", start, start, stop)]
        first = self.file.document_at(start)
        edges = pairwise(self.file.edges(first, self.file.document_at(stop - 1) + 1).tolist())
        return [Piece(n, a, max(a, start), min(b, stop)) for n, (a, b) in enumerate(edges, first) if a < b]

    def places(self, start: int, stop: int, stream: Stream, epoch: int) -> list[tuple[int, int]]:
        """Ranges of a stream that hold all of those tokens, and perhaps others of the same documents."""
        rows, length = self.rows(stream), stream.length
        if self.is_packed:
            every = range(rows.store.documents)
            first, last = (bisect_right(every, token, 1, key=rows.store.offset) - 1 for token in (start, stop - 1))
            _check_search(last - first, "documents")
            found = {row for document in range(first, last + 1) for row in rows.find(document, epoch)}
            return [(row * length, (row + 1) * length) for row in found]
        if stream.lane in (SHUFFLED, MEGATRON):
            _check_search(self.file.document_at(stop - 1) - self.file.document_at(start), "documents")
        else:
            _check_search((stop - start) // length, "rows")
        return rows.places(start, stop, epoch)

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
    lanes, listed = account.standing.longest_lane.tolist(), len(account.listed_shards)
    contiguous = [lane > SHUFFLED or shard.data is None for lane, shard in zip(lanes, account.shards, strict=True)]
    shards = [
        ShardStandIn(account.shards[place], place, sources[place], number >= listed, contiguous[place], setting)
        for number, place in enumerate(account.by_index.tolist())
    ]
    for shard, rows in zip(shards, configured, strict=False):
        shard.configured, shard.label = rows, labels.get(shard.source)
        shard.is_contiguous = hasattr(rows, "offsets")  # The class itself would import torch.
    return shards


def located(name: str, folder: str) -> str:
    """A relative path counts from the job's working directory, if that is known and still has the files."""
    if is_url(name):
        return name
    there = os.path.join(folder, name)
    return there if any(os.path.isfile(_absolute(there) + suffix) for suffix in (".idx", "")) else name


def megatron_rows(file: ShardFile, source: Source, cache: Cache) -> MegatronRows:
    """A command writes nothing, so tables that aren't in the cache are built in memory."""
    from megasamplers.documents.indexed import IndexedDocuments
    from megasamplers.rows.equal import MASKS
    from megasamplers.rows.megatron import MegatronRows

    if not file.documents or digest(IndexedDocuments(file)) != source.data:
        raise SamplerConfigError(f"{shown(file.name)} holds other data than it did in the run.")
    tables, masks = cache.find(source, file.data.path.removesuffix(".bin")), dict.fromkeys(MASKS, False)
    return MegatronRows(
        file, source, tables, seed=0, eod_token=None, pad_token=None, inter_document_masking=False, **masks
    )


def _absolute(path: str) -> str:
    return storage.located(path.replace("\0", ""))


def _check_search(count: int, what: str) -> None:
    if count > _MOST_SEARCHED:
        raise SamplerConfigError(
            f"That is {count:,} {what}, and the limit for a search is {_MOST_SEARCHED:,}. Give a shorter range."
        )
