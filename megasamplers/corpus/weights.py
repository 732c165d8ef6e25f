"""From the names that users give sources to a weight for each."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from megasamplers._urls import without_secrets
from megasamplers._values import number, pairs, shown, suggestion
from megasamplers.documents.shards import prefix_of
from megasamplers.errors import SamplerConfigError


@dataclass(frozen=True, eq=False)
class Weigher:
    names: Sequence[str]
    sizes: Sequence[int]
    labels: Mapping[str, str]
    left_out: Sequence[str]  # Names that stand for no source in this part of the data.
    unusable: Mapping[int, str]  # Why a source can have no weight.
    excluded: Sequence[int]  # Sources whose shards are all excluded. Their weight is passed over.

    def weights(
        self, given: Any, own: Mapping[str, float] | None, key: str, others: float | None, staged: Iterable[Any] = ()
    ) -> np.ndarray:
        """See `Corpus.weights_from`. Without weights of their `own`, the `staged` names that are left out get 0."""
        if not isinstance(given, Mapping):
            raise SamplerConfigError(f"{key}={shown(given)} must map names to weights, like {{{self.names[0]}: 0.5}}.")
        before = np.array(self.sizes if own is None else list(own.values()), np.float64)
        weights = before.copy() if others is None else np.full(len(before), float(others))
        named: set[int] = set()
        for name, weight in given.items():
            places = self._places.get(name) or self.places_of(name, key)
            weight = weight if type(weight) in (int, float) else float(number(f"{key}[{name}]", weight))
            if not 0 <= weight < 1e300 or not named.isdisjoint(places):
                raise SamplerConfigError(
                    f"{key} must give {name} one weight, of at least 0, but it has {shown(given)}."
                )
            named.update(places)
            if len(places) == 1:
                weights[places[0]] = weight
            elif places:  # Sources with one label share its weight as they did before.
                shares = before[places] if before[places].any() else np.ones(len(places))
                weights[places] = weight * shares / shares.sum()
        if others is None and own is None and weights[[*named]].any():
            later = {place for name in staged for place in self.places_of(name, "stages")} - named
            weights[[*later]], named = 0, named | later | {*self.excluded}
            if len(named) < len(before):
                missing = self.names[min({*range(len(before))} - named)]
                raise SamplerConfigError(f"{key} has none for {missing}. Use 0 to leave a source out.")
        if others is None and 0 < len(named) < len(before):
            self._refuse_forgotten(key, given, weights, named)
        weights[[*self.excluded]] = 0
        if faults := [fault for place, fault in self.unusable.items() if weights[place]]:
            raise SamplerConfigError(faults[0])
        if not weights.any():
            raise SamplerConfigError(f"{key}={shown(given)} gives no source any weight.")
        return weights

    def _refuse_forgotten(self, key: str, given: Mapping[str, Any], weights: np.ndarray, named: set[int]) -> None:
        """Shares of the whole, beside a weight that is still a count of tokens."""
        total, share = sum(float(number(key, weight)) for weight in given.values()), weights[[*named]].sum()
        wholes = (1, 100) if len(given) > 1 else (1,)
        if 0 < share < weights.sum() / 100 and any(math.isclose(total, one, rel_tol=0.015) for one in wholes):
            place = max({*range(len(weights))} - named, key=weights.__getitem__)
            name = self.labels.get(self.names[place], self.names[place])
            raise SamplerConfigError(
                f"{key} adds up to {total:g}, but has none for {name}, which keeps its weight of "
                f"{weights[self.places_of(name)].sum():.17g}. The sources that it names would get "
                f"{share / weights.sum():.2%} of the rows.\nGive every source a weight. Use 0 to leave one out."
            )

    def places_of(self, name: Any, key: str = "source") -> list[int]:
        """The sources that a name stands for: one by its name, path or file name, or all with that label."""
        text = without_secrets(str(name).strip())
        for spelling in (text, prefix_of(text), os.path.abspath(prefix_of(text))):
            if spelling in self._places:
                return self._places[spelling]
        raise SamplerConfigError(f"{key} names {shown(name)}, which is not a source.{suggestion(text, self._places)}")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        files: dict[str, list[int]] = {}
        labels: dict[str, list[int]] = {name: [] for name in (*self.left_out, *self.labels.values())}
        for place, name in enumerate(self.names):
            for spelling in {os.path.basename(name), os.path.abspath(name)}:
                files.setdefault(spelling, []).append(place)
            if name in self.labels:
                labels[self.labels[name]].append(place)
        unique = {name: places for name, places in files.items() if len(places) == 1}
        gone = {spell(name): [] for name in self.left_out for spell in (os.path.basename, os.path.abspath)}  # type: ignore[var-annotated]
        return gone | unique | labels | {name: [place] for place, name in enumerate(self.names)}


def stages_in(key: str, given: Any) -> list[Any]:
    """The pairs in `stages` or `changes`."""
    return list(given.items()) if isinstance(given, Mapping) else pairs(key, given or ())


def names_in_stages(stages: Any, changes: Any) -> Iterator[Any]:
    for _, weights in [*stages_in("stages", stages), *stages_in("changes", changes)]:
        yield from weights if isinstance(weights, Mapping) else ()
