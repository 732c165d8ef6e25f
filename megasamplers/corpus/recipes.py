"""What a sampler does for the rows that today's datasets don't have: those that were cut anew, or cut another way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from megasamplers.corpus.account.lanes import MEGATRON, SHUFFLED
from megasamplers.corpus.account.records import Stream
from megasamplers.corpus.mixed import mix_in
from megasamplers.corpus.order import CorpusOrder
from megasamplers.errors import StateMismatchError
from megasamplers.orders.base import as_skipping
from megasamplers.sampling import dealer
from megasamplers.sampling.plan import Plan

if TYPE_CHECKING:
    from megasamplers.corpus.shards import Shards

_AT_ONCE = 1024  # Rows. One by one, each would cost more than reading it does.


def in_other_streams(plan: Plan, count: int) -> dict[int, Stream]:
    """The shards whose present epoch began with another kind of rows than they are listed with, by their places."""
    order, account = mix_in(plan), mix_in(plan).account
    now, today = account.standing, np.array(account.listed_shards)
    lanes = account.cuts.first_rows(today, now.given[today])[0]
    shards = today[(np.minimum(lanes, 1) != np.minimum(now.longest_lane[today], 1)) & (now.rows[today] > 0)]
    if len(shards):
        given = order.given(as_skipping(plan.order).reached(count))[shards]
        shards = shards[now.epochs(shards, given)[0] == now.epochs(shards, now.given[shards])[0]]
    streams = order.indices.streams(account.cuts, shards, now.given[shards], {})
    return dict(zip(shards.tolist(), streams, strict=True))


def check_documents(plan: Plan, count: int, shards: Shards) -> None:
    """Rows that were cut from shuffled documents need the file's table of them to the end of their epoch."""
    numbers = {n: one.shard for n, one in in_other_streams(plan, count).items() if one.lane in (SHUFFLED, MEGATRON)}
    for (place, number), data in zip(numbers.items(), shards.as_prefixes([*numbers.values()]), strict=True):
        known = mix_in(plan).account.shards[place]
        if (data, shards.records[number].option("split")) != (known.data, known.option("split")):
            raise StateMismatchError(
                f"The shard {known.name} is in the middle of an epoch whose rows can't be cut from it as it is now: it "
                "has other documents, or no table of them.\nGoing on would repeat tokens. List the file that the epoch "
                "began with."
            )


def with_recipes(
    batches: Iterator[dealer.Batch], order: CorpusOrder, tables: Mapping[int, str]
) -> Iterator[dealer.Batch]:
    """`tables` says, by shard, where Megatron's are."""
    most = 1
    while group := list(islice(batches, most)):
        indices = [index for batch in group for index in batch.indices]
        if recipes := order.recipes(indices, tables):
            group = [one._replace(recipes={n: recipes[n] for n in one.indices if n in recipes}) for one in group]
        yield from group
        most = max(min(most * 16, most * _AT_ONCE // max(len(indices), 1)), 1)


def with_costs(plan: Plan, shards: Shards, tables: Mapping[int, str]) -> Plan:
    """The plan, able to balance such rows too."""
    if not (costs := plan.costs):
        return plan
    order = mix_in(plan)

    def sizes(indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        found, own = np.empty((len(indices), 2)), indices < order.indices.first_special
        if own.any():
            found[own] = costs.sizes(indices[own], epochs[own])
        recipes = order.recipes(indices[~own].tolist(), tables)
        for place in np.flatnonzero(~own).tolist():
            stream, ranges = recipes[int(indices[place])]
            found[place] = shards.rows_of(stream).size_of(ranges, int(epochs[place]))
        return found

    return replace(plan, costs=costs._replace(sizes=sizes))
