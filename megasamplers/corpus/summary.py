"""What a log or a user is told about a corpus: what an edit does, and how far each source has got."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from megasamplers._values import shown
from megasamplers.corpus.order import CorpusOrder
from megasamplers.corpus.standing import REMOVED


class Progress(TypedDict):
    tokens: int
    epochs: float


def progress(
    order: CorpusOrder, position: int, skips: Sequence[tuple[int, int]], seq_length: int
) -> dict[str, Progress]:
    """A source's tokens are those that its shards have trained on, wherever they were listed, and removed ones too."""
    now, given = order.account.standing, order.given(position)
    trained, tokens = given.copy(), np.zeros(len(order.sources), np.int64)
    for start, stop in skips:
        if stop <= position:
            trained -= order.given(stop) - order.given(start)
    np.add.at(tokens, now.source, trained)
    epochs = now.by_source(given) / np.maximum(order.account.rows, 1)
    return {order.sources[n]: {"tokens": int(tokens[n]) * seq_length, "epochs": float(epochs[n])} for n in order.listed}


def describe_edit(saved: CorpusOrder, order: CorpusOrder, position: int, by_size: bool = False) -> Iterator[str]:
    """What is different from `position` on. Weights that go `by_size` follow the data, and are no news."""
    were, are = {*saved.listed}, {*order.listed}
    for verb, places in (("added", are - were), ("removed", were - are)):
        if places:
            yield f"{verb} {shown([order.sources[place] for place in sorted(places)])}"
    if moved := [order.sources[n] for n in sorted(were & are) if order.sources[n] != saved.sources[n]]:
        yield f"moved to {shown(moved)}"
    if [n for n in saved.listed if n in are] != [n for n in order.listed if n in were]:
        yield "reordered, which changes only dataset_id"
    yield from _shard_edits(saved, order)
    weights, before = order.history.weights_at(position), saved.history.weights_at(position)
    if not by_size and not np.array_equal(weights, np.pad(before, (0, len(weights) - len(before)))):
        shares = ", ".join(f"{order.sources[n]}: {weights[n]:.4g}" for n in order.listed[:10])
        yield f"new weights {shares}{', ...' if len(order.listed) > 10 else ''}"


def _shard_edits(saved: CorpusOrder, order: CorpusOrder) -> Iterator[str]:
    was, account, now = saved.account, order.account, order.account.standing
    moves = [shard for edit in account.edits[len(was.edits) :] for shard, _, _ in edit.moves]
    changes: dict[tuple[int, str], list[int]] = {}
    for shard in moves:
        is_known = shard < len(was.shards) and was.standing.longest_lane[shard] != REMOVED
        verb = "lost" if now.longest_lane[shard] == REMOVED else "regrouped" if is_known else "got"
        if verb != "got" or now.source[shard] < len(was.sources):  # A new source has been named already.
            changes.setdefault((int(now.source[shard]), verb), []).append(shard)
    left = now.by_source(now.left)
    for (source, verb), shards in sorted(changes.items())[:10]:
        share = f", {now.left[shards].sum() / max(left[source], 1):.1%} of what its epoch has left" * (verb == "got")
        names = shown([account.shards[shard].name for shard in shards])
        yield f"{order.sources[source]} {verb} {len(shards):,} shard{'s' * (len(shards) > 1)} {names}{share}"
    cut = (account.shards[shard] for (_, verb), shards in changes.items() if verb != "regrouped" for shard in shards)
    if any(shard.content and shard.span != (0, shard.content.tokens) for shard in cut):
        yield "the held-out parts of those shards come and go with them, so held-out losses may shift"
