"""Named sources, and the weights to mix them by."""

from __future__ import annotations

import contextlib
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset

from megasamplers._values import checked_index, shown, whole
from megasamplers.corpus.account.lanes import LANE_TOKENS
from megasamplers.corpus.account.records import Recipe, Shard, Source
from megasamplers.corpus.building import build, entries_of
from megasamplers.corpus.lists.data_path import part_named
from megasamplers.corpus.shards import Shards
from megasamplers.corpus.weights import Weigher, names_in_stages
from megasamplers.datasets.identity import check_epochs_are_kept
from megasamplers.datasets.padded import without_loss
from megasamplers.datasets.seeded import fetching
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.blended import MAX_SOURCES
from megasamplers.remote.access import Access, surveying
from megasamplers.rows.contiguous import ContiguousRows
from megasamplers.rows.packed import PackedDataset

T = TypeVar("T", bound="Corpus")
_NOT_FOR_ROWS = ("data_path", "sources", "split", "part", "weights", "stages", "changes")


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

    megatron_cache = ""  # Today's --data-cache-path, for a run that stock Megatron began.

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        self._set_sources(sources, None, {}, [])
        self._set_weights(weights)

    def _set_sources(
        self, sources: Mapping[str, Any], part: str | None, labels: dict[str, str], left_out: Sequence[str]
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
        self.names, self.sizes = list(self.sources), [len(source) for source in self.sources.values()]
        self.cumulative_sizes, self.part, self.labels = list(accumulate(self.sizes)), part, labels
        self.weights: dict[str, float] | None = None
        each = [one if isinstance(one, Shards) else Shards([one], [name]) for name, one in self.sources.items()]
        self.shards = Shards([rows for one in each for rows in one.datasets], [n for one in each for n in one.names])
        self._first_shards = list(accumulate((len(one.datasets) for one in each), initial=0))
        faults = {place: _fault(self.names[place], one, part) for place, one in enumerate(each) if one.datasets}
        excluded = [place for place in range(len(each)) if place not in faults]
        unusable = {place: fault for place, fault in faults.items() if fault}
        self._weigher = Weigher(self.names, self.sizes, labels, left_out, unusable, excluded)

    def _set_weights(self, weights: Any, staged: Iterable[Any] = ()) -> None:
        if weights is not None:
            self.weights = dict(zip(self.names, self.weights_from(weights, staged=staged).tolist(), strict=True))
        elif self._weigher.unusable or not len(self):
            self.weights_from(dict.fromkeys(self.names, 1))

    @classmethod
    def from_data_path(
        cls: type[T],
        data_path: Any,
        seq_length: int,
        *,
        split: Any = None,
        part: str = "train",
        seed: int = 0,
        packing: str = "chunk",
        weights: Mapping[str, float] | None = None,
        exclude: Mapping[str, Any] | None = None,
        **row_options: Any,
    ) -> T:
        """A corpus of token files. Each source is named as it is typed.

        Args:
            data_path: `[weight, path, ...]` or paths alone, as a list or text; `{path: weight}`; or a file of that. A
                path is a .bin/.idx prefix, a folder, a pattern, a token file or a URL.
            seq_length: The tokens in a row, or with packing the most.
            split: Megatron's "969,30,1", with the same boundaries.
            part: "train", "valid" or "test". A source whose held-out part is less than a row is left out of it.
            seed: For each source's rows.
            packing: "chunk" for ChunkedDatasets, or "best_fit" for PackedDatasets.
            weights: By name or label. They override those in `data_path`.
            exclude: For each shard, "all", or documents and ranges of tokens that the model must not see.
            **row_options: Further arguments for those datasets, and `storage_options` for the client of any URLs.

        Raises:
            SamplerConfigError: For an unknown option, a `data_path` that can't be read, or a missing or damaged file.
        """
        if unknown := sorted(row_options.keys() & {*_NOT_FOR_ROWS}):
            raise SamplerConfigError(f"{unknown[0]} is not an option of from_data_path. Corpus.from_config takes it.")
        keys = {"data_path": data_path, "seq_length": seq_length, "split": split, "part": part, "seed": seed}
        return cls.from_config(keys | {"packing": packing, "weights": weights, "exclude": exclude} | row_options)

    @classmethod
    def from_config(cls: type[T], keys: Mapping[str, Any]) -> T:
        """The same from a config's keys, where `sources` may stand in place of `data_path`.

        Args:
            keys: The arguments of `from_data_path`. With `stages` or `changes`, `weights` may leave out what they name.
        """
        with surveying(Access(keys.get("storage_options"))) as access:
            return cls._from_keys({key: access.taking_secrets(keys[key]) for key in keys if key != "storage_options"})

    @classmethod
    def _from_keys(cls: type[T], keys: Mapping[str, Any]) -> T:
        part, weights = part_named(keys.get("part") or "train"), keys.get("weights")
        rows = {key: value for key, value in keys.items() if key not in _NOT_FOR_ROWS}
        built = build(entries_of(keys, part), part, rows.pop("seq_length", None), **rows)
        left_out = [name for name, source in built.sources.items() if part != "train" and not len(source)]
        if len(left_out) == len(built.sources):
            raise SamplerConfigError(
                f"No source has a whole row in its part {part}. Give that a larger share in split."
            )
        if left_out:
            warnings.warn(f"The part {part} of {shown(left_out)} is less than a row, and is left out.", stacklevel=4)
        kept = {name: source for name, source in built.sources.items() if part == "train" or len(source)}
        if part != "train" and weights:  # One config serves all parts, and they may have different sources.
            with contextlib.suppress(SamplerConfigError):
                left_out += [
                    name for entry in entries_of(keys, "train") for name in (entry.prefix, entry.label) if name
                ]
        corpus = cls.__new__(cls)  # The weights can't be checked before the labels are known.
        corpus._set_sources(kept, part, built.labels, left_out)  # noqa: SLF001
        corpus.weights = built.weights and {name: built.weights[name] for name in kept}
        staged = names_in_stages(keys.get("stages"), keys.get("changes"))
        corpus._set_weights(corpus.weights if weights is None else weights, staged)  # noqa: SLF001
        return corpus

    def weights_from(
        self, given: Any, key: str = "weights", others: float | None = None, staged: Iterable[Any] = ()
    ) -> np.ndarray:
        """A weight for each source, in the order of the sources.

        Args:
            given: Weights by name or label.
            key: What an error calls that mapping.
            others: The weight of the sources that it leaves out. With None they keep their own.
            staged: Names that get 0 if they are left out and have no weight of their own.
        """
        return self._weigher.weights(given, self.weights, key, others, staged)

    def places_of(self, name: Any, key: str = "source") -> list[int]:
        """The sources that a name stands for: one by its name, path or file name, or all with that label."""
        return self._weigher.places_of(name, key)

    @property
    def listing(self) -> list[Source]:
        """What state knows of each source's shards."""
        sources, records, datasets = [], self.shards.records, self.shards.datasets
        for name, (first, stop) in zip(self.names, pairwise(self._first_shards), strict=True):
            longest_lane = 0
            if first < stop and isinstance(rows := datasets[first], ContiguousRows):
                longest_lane = max(LANE_TOKENS // rows.seq_length, 1) if rows.offsets else 1
            sources.append(Source(name, records[first:stop], longest_lane))
        return sources

    @property
    def lists_folders(self) -> bool:
        """Whether its data may have changed although its config hasn't."""
        return any(isinstance(source, Shards) and source.datasets for source in self.sources.values())

    @cached_property
    def remote_row_length(self) -> int:
        """For a loader that reads ahead: the tokens in a row, or 0 if no shard is behind a URL."""
        files = map(self.shards.file_of, range(len(self.shards.datasets)))
        remote = [number for number, file in enumerate(files) if file and file.is_remote]
        return self.shards.records[remote[0]].length if remote else 0

    def read_ahead(self, index: int, epoch: int, recipe: Recipe | None) -> None:
        """For such a loader: reads what that row is made of."""
        self.shards.read_ahead(index, epoch, recipe)

    def use_rows_as_saved(self, saved: Sequence[Shard]) -> bool:
        """Gives each shard the rows that it had in the release that began the run. Says whether any has changed."""
        datasets, known = list(self.shards.datasets), dict[str | None, list[dict[str, Any]]]()
        packed = {number: rows for number, rows in enumerate(datasets) if isinstance(rows, PackedDataset)}
        for shard in saved if packed else ():
            known.setdefault(shard.identity, []).append(shard._asdict())
        for number, rows in packed.items():
            found = map(rows.as_saved, known.get(self.shards.records[number].identity, ()))
            datasets[number] = next((each for each in found if each is not None), rows)
        if all(datasets[number] is rows for number, rows in packed.items()):
            return False
        sources, weights = {}, self.weights
        for (name, source), (first, stop) in zip(self.sources.items(), pairwise(self._first_shards), strict=True):
            sources[name] = (
                Shards(datasets[first:stop], source.names) if isinstance(source, Shards) else datasets[first]
            )
        self._set_sources(sources, self.part, self.labels, self._weigher.left_out)
        self.weights = weights
        vars(self).pop("fingerprint", None)
        return True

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

    def __getitem__(self, index: int | None) -> Any:
        """Megatron pads a batch with the index None, which gives a row with no loss."""
        if index is not None:
            return self.get_in_epoch(index, 0)
        return without_loss(self.get_in_epoch(0, 0))

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        """Row `index` as it is in that epoch of its shard, at the corpus's own length."""
        rows = self.cumulative_sizes[-1]
        # After a change of length, the sampler numbers other rows beyond these, and the loader says how to make them.
        if (fetch := fetching.get()) and fetch.recipes and index in fetch.recipes:
            stream, ranges = fetch.recipes[index]
            row, index = self.shards.rows_of(stream).row_from(ranges, epoch), self.shards.starts[stream.shard]
        else:
            row = self.shards.get_in_epoch(index, epoch)
        if not isinstance(row, (dict, Mapping)):  # The first is quicker to ask about.
            return row
        return {**row, "dataset_id": bisect_right(self.cumulative_sizes, index.__index__() % rows)}

    def row_sizes(self, indices: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """For each row, the sum of its documents' lengths, and the sum of their squares."""
        if indices.max() >= len(self):
            raise SamplerConfigError("That step was balanced over a source that has since been removed. List it again.")
        return self.shards.row_sizes(indices, epochs)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """For each source, its `data` and its `options`. One without a fingerprint is known by its name and length."""
        result = {}
        for place, (source, first) in enumerate(zip(self.sources.values(), self._first_shards, strict=False)):
            own = source.fingerprint if isinstance(source, Shards) else self.shards.records[first]._asdict()
            result[f"source {place}"] = {"rows": len(source), "data": own["data"], "options": own["options"]}
        return result

    @property
    def collate_fn(self) -> Any:
        """That of the sources, if they have one."""
        return self.shards.collate_fn

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} rows from {shown(self.names)}, weights={shown(self.weights)})"


def _fault(name: str, source: Shards, part: str | None) -> str:
    """Why a source can't be trained on, if it can't."""
    if not len(source):
        return f"The source {name} has too few tokens for one row. Leave it out, or give it weight 0."
    if part not in (None, "train") or not isinstance(source.datasets[0], ContiguousRows):
        return ""
    tokens = [rows.span[1] - rows.span[0] for rows in source.datasets]
    short = [number for number, (start, stop) in enumerate(pairwise(source.starts)) if start == stop]
    if (share := sum(tokens[number] for number in short) / sum(tokens)) <= 0.01:
        return ""
    return (
        f"The source {name} has {share:.1%} of its tokens in shards too short for one row, such as "
        f"{source.names[short[0]]}, and would never give them.\nMerge those into larger files, as "
        '"Many short files" in docs/tokenize.md shows, or exclude them.'
    )
