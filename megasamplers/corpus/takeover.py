"""Going on with what a job under Megatron's `single` order has left.

Each file has given the first rows of its GPTDataset. That job is written down as the past of a corpus, in which each
file is a source with those rows. The corpus then loads it like any other, with today's files, weights and length.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from megasamplers._urls import is_url
from megasamplers._values import shown
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.account.lanes import MEGATRON
from megasamplers.corpus.account.records import Content, Shard, Source, Stream, Takeover
from megasamplers.corpus.clock import Clock
from megasamplers.corpus.mixes import Mixes, Stage, encoded, normalised
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.sharing import shared
from megasamplers.corpus.summary import describe_rest
from megasamplers.documents.indexed import IndexedDocuments
from megasamplers.documents.shard_file import ShardFile
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.megatron_data import tables
from megasamplers.megatron_data.cache import Cache
from megasamplers.megatron_data.spare import is_sequential
from megasamplers.orders.base import as_skipping
from megasamplers.sampling.plan import Plan

if TYPE_CHECKING:
    from megasamplers.corpus.dataset import Corpus

_OTHERWISE = "Go on without name=corpus, start afresh with --finetune, or pass strict=false."


def refusal(reason: str, remedy: str = _OTHERWISE) -> StateMismatchError:
    return StateMismatchError(f"name=corpus can't take this job over, because {reason}.\n{remedy}")


def as_corpus(
    past: Plan, count: int, corpus: Corpus, seed: int, cache: str, folder: str = "", unchecked: bool = False
) -> Plan:
    """`past` is the plan that the job has followed, with `cache` for its tables and `folder` as its working directory.

    With `unchecked`, a file of it may be gone.
    """
    blend, cut = _checked(past, count), as_skipping(past.order)
    position, skips = cut.reached(count), [ends for ends in cut.ranges if ends[0] < cut.reached(count)]

    def count_draws() -> list[list[int]]:
        draws = blend.draws(position) if blend.sources[1:] else np.broadcast_to(np.int16(0), position)
        skipped = np.concatenate([draws[:0], *(draws[start:stop] for start, stop in skips)])
        return [tables.counts_in(part, len(blend.sources)).tolist() for part in (draws, skipped)]

    given, skipped = shared([blend.to_json(), position, skips], count_draws)
    files = [*_files(blend, corpus, folder)]
    gone = [one.path for one, file, rows in zip(blend.sources, files, given, strict=True) if file is None and rows]
    if gone and not unchecked:
        raise refusal(
            f"{gone[0]} is gone or has changed, and none of today's shards has its tokens and its split",
            "Keep --split as it was, and list the file for this one restart, with weight 0 if you drop it. If it is "
            "deleted for good, give allow=[unchecked_edit].",
        )
    shards = [_record(*each, seed) for each in zip(blend.sources, files, given, strict=True)]
    weights = normalised(np.array(blend.weights))
    mixes = Mixes([Stage(0, weights)])
    account = Account.of(seed, [Source(shard.name, [shard], MEGATRON) for shard in shards]).taken_over(
        Takeover(position, blend.to_json(), skipped, cache), given, mixes.covering(0).counts(position).tolist()
    )
    said = {"first": encoded(weights), "caps": None, "stages": [[0, "Megatron's"]]}  # So today's weights hold.
    order = CorpusOrder(account, mixes, Clock(((0, blend.sources[0].seq_length),)), said, True)
    return replace(past, order=order.skipping(cut.ranges), data=None)


def _checked(past: Plan, count: int) -> tables.Blend:
    if not is_sequential(past.order):
        raise refusal("it didn't read its dataset in order, as --dataloader-type single does")
    if not isinstance(past.data, Mapping) or past.data.get("kind") != tables.KIND:
        raise refusal("it isn't known to have trained on Megatron's GPTDataset")
    blend = tables.Blend.from_json(past.data)
    if blend.sources[0].path == tables.MOCK or not blend.sources[0].extra_token:
        raise refusal("it trained on mock data, or on rows without the extra token for their last label")
    if len({source.data for source in blend.sources}) < len(blend.sources):
        raise refusal("it lists a file twice, and so has read that file's tokens in two ways")
    if as_skipping(past.order).reached(count) > min(
        as_skipping(past.order).order.epoch_start(1), sum(map(len, blend.sources))
    ):
        raise refusal("it has gone past the end of its dataset")
    return blend


def _files(blend: tables.Blend, corpus: Corpus, folder: str) -> Iterator[IndexedDocuments | None]:
    """A file may have moved, so it is looked for first among today's shards that have as many tokens in use."""
    by_size: dict[int, list[ShardFile]] = {}
    for number, shard in enumerate(corpus.shards.records):
        if shard.span and (today := corpus.shards.file_of(number)) and today.documents:
            by_size.setdefault(shard.span[1] - shard.span[0], []).append(today)
    known: dict[str, IndexedDocuments] = {}
    for source in blend.sources:
        known |= {tables.digest(file): file for file in map(IndexedDocuments, by_size.pop(source.tokens, ()))}
        if source.data not in known:
            with contextlib.suppress(SamplerConfigError):
                file = IndexedDocuments(source.path if is_url(source.path) else os.path.join(folder, source.path))
                known[tables.digest(file)] = file
        yield known.get(source.data)


def _record(source: tables.Source, documents: IndexedDocuments | None, given: int, seed: int) -> Shard:
    """A last epoch that Megatron keeps apart is left to us, unless it has begun."""
    ends = [source.first_document, source.first_document + source.documents]
    options = {"packing": "chunk", "seq_length": source.seq_length, "seed": seed, "shuffle": True, "split": ends}
    rows = source.early_rows if given <= source.early_rows else len(source)
    if documents is None:
        return Shard(source.path, rows, {"megatron": source.data}, options)
    file = documents.store.file
    start, stop = file.edges_of(ends)
    if given > rows or stop - start != source.tokens:
        raise refusal(f"{source.path} doesn't have the rows that it is said to have given")
    content = Content(file.tokens, file.head, file.tail)
    return Shard(source.path, rows, documents.store.fingerprint, options, content, (start, stop))


def describe_takeover(plan: Plan, count: int) -> str:
    """For the log."""
    cut = as_skipping(plan.order)
    order = cast(CorpusOrder, cut.order)
    said = f"what Megatron has left, which in tokens is {describe_rest(order, cut.reached(count))}"
    if names := [one.path for one in order.indices.blend.sources if one.epochs - one.last_epoch_apart > 1]:
        said += f". It shuffled several epochs of {shown(names)} together, so tokens of those repeat as they would have"
    return said


def tables_for(order: CorpusOrder, corpus: Corpus, streams: Mapping[int, Stream]) -> dict[int, str]:
    """Where Megatron's tables are for each of those shards. One rank looks, and builds any that are missing."""
    cache = Cache([corpus.megatron_cache, order.account.takeover.cache if order.account.takeover else ""])

    def find(place: int, file: ShardFile) -> str:
        source, prefix = order.indices.blend.sources[place], file.data.path.removesuffix(".bin")
        return cache.find_or_build(source, prefix, lambda: file.lengths([(0, file.documents)]))

    files = {place: file for place, stream in streams.items() if (file := corpus.shards.file_of(stream.shard))}
    found = shared(
        ["tables", [(n, file.head) for n, file in files.items()]], lambda: [*map(find, files, files.values())]
    )
    return dict(zip(files, found, strict=True))
