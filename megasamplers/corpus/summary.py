"""What a log or a user is told about a corpus: what an edit does, and how far each source has got."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from megasamplers._values import shown
from megasamplers.corpus.account.lanes import SHUFFLED
from megasamplers.corpus.account.standing import REMOVED, Standing
from megasamplers.corpus.order import CorpusOrder


class Progress(TypedDict):
    tokens: int
    epochs: float


def progress(order: CorpusOrder, position: int, skips: Sequence[tuple[int, int]]) -> dict[str, Progress]:
    """A source's tokens are those that its shards have trained on, wherever they were listed, and removed ones too."""
    now, tokens = order.account.standing, np.zeros(len(order.sources), np.int64)
    # A dataset that doesn't say how long its rows are has them counted singly.
    np.add.at(tokens, now.source, trained(order, position, skips) * np.where(now.length > 1, 1, order.clock.length))
    epochs = now.by_source(order.standing_at(position).tokens) / np.maximum(now.by_source(now.rows * now.length), 1)
    return {order.sources[n]: {"tokens": int(tokens[n]), "epochs": float(epochs[n])} for n in order.listed}


def trained(order: CorpusOrder, position: int, skips: Sequence[tuple[int, int]], what: str = "tokens") -> np.ndarray:
    """The `tokens` that each shard has given before `position`, or the rows that it has `given`, without the skips."""
    found = getattr(order.standing_at(position), what).copy()
    for start, stop in skips:
        if order.first_position <= start and stop <= position:
            found -= getattr(order.standing_at(stop), what) - getattr(order.standing_at(start), what)
    if (takeover := order.account.takeover) and position >= takeover.position:
        found[: len(takeover.skipped)] -= np.multiply(takeover.skipped, order.clock.lengths[0][1] ** (what == "tokens"))
    return found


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
    yield from _new_lengths(saved, order)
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
        if verb == "regrouped" and _is_listed_alike(was.standing, now, shard):
            continue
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


def _is_listed_alike(was: Standing, now: Standing, shard: int) -> bool:
    """Only the length of its lanes may differ."""
    kinds = {bool(one.longest_lane[shard] > SHUFFLED) for one in (was, now)}
    return bool(was.source[shard] == now.source[shard]) and len(kinds) == 1


def _new_lengths(saved: CorpusOrder, order: CorpusOrder) -> Iterator[str]:
    if saved.clock.lengths and order.clock.lengths and saved.clock.length != order.clock.length:
        yield f"rows of {order.clock.length:,} tokens in place of {saved.clock.length:,}"
    sizes = (size for edit in order.account.edits[len(saved.account.edits) :] for size in edit.sizes)
    if again := {int(order.account.standing.source[shard]) for shard, _, _, gives_up in sizes if gives_up}:
        yield f"{shown([order.sources[source] for source in sorted(again)])} begin their next epoch early"


def describe_rest(order: CorpusOrder, position: int, most: int = 20) -> str:
    """What each source has left of its present epoch."""
    now = order.standing_at(position)
    left = now.by_source(now.left * now.length * (now.rows > 0))
    parts = [f"{order.sources[place]} {left[place]:,}" for place in order.listed[:most]]
    others = order.listed[most:]
    return ", ".join(parts) + (f", and {len(others):,} others {left[[*others]].sum():,}" if others else "")
