"""Named sources, and the weights to mix them by."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from megasamplers._values import checked_index, choice, number, shown, suggestion, whole
from megasamplers.corpus.data_path import Entry, part_named, read_entries
from megasamplers.corpus.order import Source
from megasamplers.datasets.identity import check_epochs_are_kept, identity_of
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.documents.indexed import IndexedDocuments, prefix_of
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import groups
from megasamplers.orders.blended import MAX_SOURCES
from megasamplers.rows.chunked import ChunkedDataset
from megasamplers.rows.packed import PackedDataset
from megasamplers.sampling.costs import RowSizes, row_sizes_of

_PACKINGS: dict[str, Any] = {"chunk": ChunkedDataset, "best_fit": PackedDataset}


class Corpus(Dataset[Any]):
    """Sources to mix. It indexes like a ConcatDataset of them, and a row that is a dict gets its source's `dataset_id`.

    Under the `corpus` sampler a source gives each of its rows once before it gives any again, also when a restart
    changes the weights, the other sources or the length of the run.

    Args:
        sources: A mapping from names to datasets that can be indexed, such as ChunkedDatasets.
        weights: Each source's share of the rows, by name. By default, its size.

    Raises:
        SamplerConfigError: If a weight is missing or negative, or a source with some weight has no rows.

    >>> corpus = Corpus({"web": ["a", "b", "c"], "code": ["x"]}, weights={"web": 1, "code": 1})
    >>> sorted(next(iter(build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 6}))))
    ['a', 'b', 'c', 'x', 'x', 'x']
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        self._set_sources(sources, None, {}, [])
        self._set_weights(weights)

    def _set_sources(
        self, sources: Mapping[str, Any], part: str | None, labels: dict[str, str], left_out: list[str]
    ) -> None:
        if not isinstance(sources, Mapping):
            raise SamplerConfigError(f"sources={shown(sources)} must map each source's name to its dataset.")
        self.sources = {str(name): source for name, source in sources.items()}
        whole("the number of sources", len(self.sources), max(len(sources), 1), MAX_SOURCES)
        for name, source in self.sources.items():
            if isinstance(source, str | Mapping) or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
                raise SamplerConfigError(
                    f"The source {name} is {shown(source)}, which is not a dataset. For paths, use "
                    "Corpus.from_data_path."
                )
            check_epochs_are_kept(source)
        self.names, self._datasets = list(self.sources), list(self.sources.values())
        self.sizes = [len(source) for source in self._datasets]
        self.cumulative_sizes = list(accumulate(self.sizes))
        self.part, self.labels, self._left_out = part, labels, left_out
        self.weights: dict[str, float] | None = None
        self._row_sizes: dict[int, RowSizes] = {}

    def _set_weights(self, weights: Any) -> None:
        if weights is not None:
            self.weights = dict(zip(self.names, self.weights_from(weights).tolist(), strict=True))
        elif 0 in self.sizes:
            self.weights_from(dict.fromkeys(self.names, 1))

    @classmethod
    def from_data_path(
        cls,
        data_path: Any,
        seq_length: int,
        *,
        split: Any = None,
        part: str = "train",
        seed: int = 0,
        packing: str = "chunk",
        weights: Mapping[str, float] | None = None,
        **row_options: Any,
    ) -> Corpus:
        """A corpus of Megatron's .bin/.idx pairs, each named by its prefix.

        Args:
            data_path: `[weight, prefix, ...]` or prefixes alone, as a list or text; `{prefix: weight}`; or a file.
            seq_length: The tokens in a row, or with packing the most.
            split: Megatron's "969,30,1", with the same boundaries.
            part: "train", "valid" or "test". A source whose held-out part is less than a row is left out of it.
            seed: For each source's rows.
            packing: "chunk" for ChunkedDatasets, or "best_fit" for PackedDatasets.
            weights: By name or label. They override those in `data_path`.
            **row_options: Further arguments for those datasets.

        Raises:
            SamplerConfigError: For an unknown option, a `data_path` that can't be read, or a missing or damaged file.
        """
        part, rows = part_named(part), _PACKINGS[choice("packing", packing, _PACKINGS)]
        known = [*inspect.signature(rows).parameters][2:]
        for name in row_options.keys() - {*known} | row_options.keys() & {"document_range", "lengths"}:
            elsewhere = any(name in inspect.signature(other).parameters for other in _PACKINGS.values())
            hint = " Remove it." if elsewhere else suggestion(name, known)
            raise SamplerConfigError(f"{name} is not an option of packing={packing}.{hint}")
        sources, given, labels, places = {}, {}, {}, {}  # type: ignore[var-annotated]
        entries = read_entries(data_path, split, part)
        whole("the number of sources", len(entries), 1, MAX_SOURCES)
        for entry in entries:
            name = places.setdefault((os.path.abspath(entry.prefix), entry.share), _unused(entry, sources))
            if name not in sources:
                documents = IndexedDocuments(entry.prefix)
                ends = entry.share and tuple(round(end * float(len(documents))) for end in entry.share)
                sources[name] = rows(documents, seq_length, seed=seed, document_range=ends, **row_options)
            if (entry.weight or 0) < 0:
                raise SamplerConfigError(f"data_path gives {entry.prefix} the negative weight {entry.weight}.")
            given[name] = given.get(name, 0) + (len(sources[name]) if entry.weight is None else entry.weight)
            labels |= {name: entry.label} if entry.label else {}

        left_out = [name for name, source in sources.items() if part != "train" and not len(source)]
        if len(left_out) == len(sources):
            raise SamplerConfigError(
                f"No source has a whole row in its part {part}. Give that a larger share in split."
            )
        if left_out:
            warnings.warn(f"The part {part} of {shown(left_out)} is less than a row, and is left out.", stacklevel=2)
        kept = {name: source for name, source in sources.items() if name not in left_out}
        if part != "train" and weights:  # One config serves all parts, and they may have different sources.
            with contextlib.suppress(SamplerConfigError):
                training = read_entries(data_path, split, "train")
                left_out += [name for entry in training for name in (entry.prefix, entry.label) if name]
        corpus = cls.__new__(cls)  # The weights can't be checked before the labels are known.
        corpus._set_sources(kept, part, labels, left_out)  # noqa: SLF001
        if entries[0].weight is not None or len(entries) > len(sources):
            corpus.weights = {name: given[name] for name in kept}
        corpus._set_weights(corpus.weights if weights is None else weights)  # noqa: SLF001
        return corpus

    def weights_from(self, given: Any, key: str = "weights", others: float | None = None) -> np.ndarray:
        """A weight for each source, in the order of the sources.

        Args:
            given: Weights by name or label.
            key: What an error calls that mapping.
            others: The weight of the sources that it leaves out. With None they keep their own.
        """
        if not isinstance(given, Mapping):
            raise SamplerConfigError(f"{key}={shown(given)} must map names to weights, like {{{self.names[0]}: 0.5}}.")
        own = np.array(self.sizes if self.weights is None else list(self.weights.values()), np.float64)
        weights = own.copy() if others is None else np.full(len(own), float(others))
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
                shares = own[places] if own[places].any() else np.ones(len(places))
                weights[places] = weight * shares / shares.sum()
        if others is None and self.weights is None and len(named) < len(own) and weights[[*named]].any():
            missing = self.names[min({*range(len(own))} - named)]
            raise SamplerConfigError(f"{key} has none for {missing}. Use 0 to leave a source out.")
        if others is None and 0 < len(named) < len(own):
            self._refuse_forgotten(key, given, weights, named)
        if len(empty := np.flatnonzero((weights > 0) & (np.array(self.sizes) == 0))):
            raise SamplerConfigError(
                f"The source {self.names[empty[0]]} has too few tokens for one row. Leave it out, or give it weight 0."
            )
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
        text = str(name).strip()
        for spelling in (text, prefix_of(text), os.path.abspath(prefix_of(text))):
            if spelling in self._places:
                return self._places[spelling]
        raise SamplerConfigError(f"{key} names {shown(name)}, which is not a source.{suggestion(text, self._places)}")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        files: dict[str, list[int]] = {}
        labels: dict[str, list[int]] = {name: [] for name in (*self._left_out, *self.labels.values())}
        for place, name in enumerate(self.names):
            for spelling in {os.path.basename(name), os.path.abspath(name)}:
                files.setdefault(spelling, []).append(place)
            if name in self.labels:
                labels[self.labels[name]].append(place)
        unique = {name: places for name, places in files.items() if len(places) == 1}
        gone = {spell(name): [] for name in self._left_out for spell in (os.path.basename, os.path.abspath)}  # type: ignore[var-annotated]
        return gone | unique | labels | {name: [place] for place, name in enumerate(self.names)}

    def use_rows_as_saved(self, saved: Sequence[Source]) -> bool:
        """Gives each source the rows that it had in the release that began the run. Says whether any has changed."""
        packed = {name: rows for name, rows in self.sources.items() if isinstance(rows, PackedDataset)}
        known: dict[str, list[dict[str, Any]]] = {}
        for source in saved if packed else ():
            known.setdefault(source.identity, []).append(source._asdict())
        earlier = {}
        for name, rows in packed.items():
            found = map(rows.as_saved, known.get(Source("", 0, **rows.fingerprint).identity, ()))
            if (twin := next((each for each in found if each is not None), None)) is not None:
                earlier[name] = twin
        if earlier:
            weights = self.weights
            self._set_sources(self.sources | earlier, self.part, self.labels, self._left_out)
            self.weights = weights
            vars(self).pop("fingerprint", None)
        return bool(earlier)

    @property
    def is_weighted(self) -> bool:
        """Whether it is for training, in other shares than its sources' sizes."""
        if self.weights is None or self.part not in (None, "train"):
            return False
        weights = np.array(list(self.weights.values()))
        return not np.allclose(weights / weights.sum(), np.array(self.sizes) / len(self), atol=0)

    def source_of(self, index: int) -> tuple[int, int]:
        """A row's `dataset_id`, and its index in that source."""
        index = checked_index(index, len(self))
        place = bisect_right(self.cumulative_sizes, index)
        return place, index - self.cumulative_sizes[place] + self.sizes[place]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Any:
        return self.get_in_epoch(index, 0)

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        """Row `index` as it is in that epoch of its source."""
        place, index = self.source_of(index)
        source = self._datasets[place]
        row = source.get_in_epoch(index, epoch) if knows_epochs(source) else source[index]
        return {**row, "dataset_id": place} if isinstance(row, Mapping) else row

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of its documents' lengths, and the sum of their squares."""
        if indices.max() >= len(self):
            raise SamplerConfigError("That step was balanced over a source that has since been removed. List it again.")
        sizes = np.empty((len(indices), 2))
        for place, rows in groups(np.searchsorted(self.cumulative_sizes, indices, "right")):
            first = self.cumulative_sizes[place] - self.sizes[place]
            if place not in self._row_sizes:
                self._row_sizes[place] = row_sizes_of(self._datasets[place], f"the source {self.names[place]}")
            sizes[rows] = self._row_sizes[place](indices[rows] - first, epochs[rows])
        return sizes

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """For each source, its `data` and its `options`. One without a fingerprint is known by its name and length."""
        result = {}
        for place, (name, source) in enumerate(self.sources.items()):
            if type(source) in _PACKINGS.values():  # Theirs needs no check, which would add up over many sources.
                own = source.fingerprint
            else:
                own = identity.fingerprint if (identity := identity_of(source)) else {"name": name}
            in_parts = isinstance(own, dict) and own.keys() == {"data", "options"}
            result[f"source {place}"] = {"rows": len(source), **(own if in_parts else {"data": own, "options": None})}
        return result

    @property
    def collate_fn(self) -> Any:
        """That of the sources, if they have one."""
        own = [getattr(source, "collate_fn", None) if knows_epochs(source) else None for source in self._datasets]
        if len({getattr(function, "__func__", function) for function in own}) > 1:
            raise SamplerConfigError("The sources collate their rows in different ways. Give the loader a collate_fn.")
        return own[0]

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} rows from {shown(self.names)}, weights={shown(self.weights)})"


def labelled_corpus(sources: Mapping[str, Any], labels: dict[str, str]) -> Corpus:
    """For looking things up, and not for training: it has no weights, so a source may be empty."""
    corpus = Corpus.__new__(Corpus)
    corpus._set_sources(sources, None, labels, [])  # noqa: SLF001
    return corpus


def _unused(entry: Entry, sources: Mapping[str, Any]) -> str:
    """A file that is listed again with another range is another source."""
    return (
        f"{entry.prefix}[{entry.share[0]:g}:{entry.share[1]:g}]"
        if entry.prefix in sources and entry.share
        else entry.prefix
    )
