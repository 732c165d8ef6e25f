"""A BlendedOrder from the ways in which people write down a data mix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from megasamplers._values import choice, listed, number, pairs, shown, suggestion, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, Order, SequentialOrder, ShuffledOrder
from megasamplers.orders.blended import MAX_SOURCES
from megasamplers.orders.keyed import derive


def blend_order(
    sizes: Any,
    weights: Any = None,
    changes: Any = None,
    order: str = "shuffled",
    seed: int = 0,
    block_size: int = 1,
    total_samples: int | None = None,
) -> BlendedOrder:
    """`sizes` is a list, or a mapping from names, in the order in which the sources are concatenated.

    `weights`, and each value of `changes`, is a list, a mapping from names, or Megatron's `weight, name, weight, name`.
    Names there need names in `sizes`. Without weights, each source is drawn in proportion to its size.
    """
    names = _distinct("sizes", sizes) if isinstance(sizes, Mapping) else None
    counts = list(sizes.values()) if isinstance(sizes, Mapping) else listed("sizes", sizes)
    whole("the number of sources in sizes", len(counts), 1, MAX_SOURCES)
    counts = [whole(f"sizes[{names[i] if names else i}]", count, 1) for i, count in enumerate(counts)]
    if total_samples not in (None, sum(counts)):
        raise SamplerConfigError(f"sizes add up to {sum(counts)}, but total_samples={total_samples}.")

    named_by_sizes = names is not None
    names, first = _by_source("weights", counts if weights is None else weights, names, len(counts))
    later = []
    for position, stage in changes.items() if isinstance(changes, Mapping) else pairs("changes", changes or ()):
        names, values = _by_source(f"changes[{position}]", stage, names, len(counts))
        later.append((position, values))
    if names and len(names) > 1 and not named_by_sizes:
        raise SamplerConfigError(
            "The weights name their sources, but nothing says which part of the dataset has which name.\nGive sizes as "
            "a mapping from these names, in the order of the parts. A run that was begun without that took the parts "
            f"to be {shown(names)}, in that order, and its state loads if sizes says the same."
        )

    seeds = derive(whole("seed", seed, 0, 2**64 - 1), np.arange(len(counts))).tolist()  # Or equal sizes shuffle alike.
    shuffled = choice("order", order, ("shuffled", "sequential")) == "shuffled"
    orders: list[Order] = [
        ShuffledOrder(count, own_seed, block_size) if shuffled else SequentialOrder(count)
        for count, own_seed in zip(counts, seeds, strict=True)
    ]
    return BlendedOrder(orders, first, later, names=names)  # type: ignore[arg-type]


def sizes_of_concatenation(dataset: Any, configured: Any) -> Any:
    """The sizes of a ConcatDataset's parts. If the config has them too, with names perhaps, they must be the same."""
    actual = [stop - start for start, stop in pairwise([0, *dataset.cumulative_sizes])]
    if configured is None:
        return actual
    given = configured.values() if isinstance(configured, Mapping) else listed("sizes", configured)
    if [whole("sizes", size) for size in given] != actual:
        raise SamplerConfigError(f"sizes={shown(configured)}, but the dataset's parts have {shown(actual)}.")
    return configured


def _by_source(key: str, given: Any, names: list[str] | None, sources: int) -> tuple[list[str] | None, list[Any]]:
    """The sources' names, if anything so far has given them, and one weight for each source."""
    if isinstance(given, Mapping):
        labels, values = _distinct(key, given), list(given.values())
    else:
        items = listed(key, given)
        numeric = [is_number(item) for item in items]
        if len(items) == sources and all(numeric):
            return names, items
        if len(items) % 2 == 0 and all(numeric[::2]) and any(isinstance(item, str) for item in items[1::2]):
            labels, values = _distinct(key, items[1::2]), items[::2]
        else:
            raise SamplerConfigError(
                f"{key}={shown(items)} must give each of the {sources} sources a weight, as [0.7, 0.3] or as "
                "[0.7, web, 0.3, code]. To draw by size, leave weights out."
            )
    if len(labels) != sources:
        raise SamplerConfigError(f"{key} names {len(labels)} sources, but there are {sources}. Use 0 to leave one out.")
    names, by_name = names or labels, dict(zip(labels, values, strict=True))
    if unknown := sorted(by_name.keys() - {*names}):
        label = unknown[0]
        raise SamplerConfigError(f"{key} names {shown(label)}, which is not a source.{suggestion(label, names)}")
    return names, [by_name[name] for name in names]


def _distinct(key: str, labels: Any) -> list[str]:
    names = [str(label).strip() for label in labels]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise SamplerConfigError(f"{key} names the source {shown(name)} twice. Give each source its own name.")
    return names


def is_number(item: Any) -> bool:
    try:
        number("", item)
    except SamplerConfigError:
        return not isinstance(item, str)  # Such as NaN, which is refused with its reason later.
    return True
