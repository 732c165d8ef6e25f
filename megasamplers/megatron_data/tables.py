"""The few numbers from which Megatron builds its index tables, and the tables again from those numbers."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from megasamplers._values import flag, replaced, whole
from megasamplers.errors import StateMismatchError

KIND = "megatron"
MOCK = "mock data"  # In place of a path.
_SAMPLED_DOCUMENTS, _SAMPLED_TOKENS = 16, 256
_FASTER_THAN_AN_IMPORT = 10**6  # Draws that Python makes in the time that it takes to import Megatron's C++.


@dataclass(frozen=True)
class Source:
    """A GPTDataset. Two with equal fields, but for the path, have the same tokens at every index."""

    path: str
    data: str  # A digest of a sample of the file.
    first_document: int
    documents: int
    tokens: int  # In those documents.
    seed: int
    seq_length: int
    extra_token: bool
    epochs: int  # Megatron shuffles the documents of all the epochs that a run needs together,
    last_epoch_apart: bool  # unless the run needs less than 80% of the last.

    @classmethod
    def over(
        cls, file: Any, path: str, chosen: Any, samples: int | None, seed: int, length: int, extra: bool = True
    ) -> Source:
        """What Megatron builds from the documents `chosen` of `file`, when it is asked for `samples` rows."""
        first, tokens = int(chosen[0]) if len(chosen) else 0, _count_tokens(file, chosen)
        one = cls(path, digest(file), first, len(chosen), tokens, int(seed), int(length), bool(extra), 1, False)
        return one.asked_for(samples)

    def asked_for(self, samples: int | None) -> Source:
        """The same documents, built for that many rows."""
        epochs = max(-(-((samples or 0) * self.seq_length + self.extra_token) // max(self.tokens, 1)), 1)
        apart = epochs > 1 and (samples or 0) - self._rows_in(epochs - 1) < int(0.8 * self._rows_in(1))
        return replace(self, epochs=epochs, last_epoch_apart=apart)

    def __len__(self) -> int:
        return self._rows_in(self.epochs)

    def _rows_in(self, epochs: int) -> int:
        return max(epochs * self.tokens - self.extra_token, 0) // self.seq_length

    @property
    def early_rows(self) -> int:
        """Those of the epochs that are shuffled together."""
        return self._rows_in(self.epochs - self.last_epoch_apart)

    def tables(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents in order; where among them each row begins, and at which token; and the order of the rows.

        `lengths` are the file's. It takes as long as Megatron's own build.
        """
        random = np.random.RandomState(self.seed)
        once = np.arange(self.first_document, self.first_document + self.documents, dtype=np.int32)
        documents, order = np.tile(once, self.epochs), np.arange(len(self))
        together = (self.epochs - self.last_epoch_apart) * self.documents
        for table, cut in ((documents, together), (order, self.early_rows)):
            random.shuffle(table[:cut])
            random.shuffle(table[cut:])
        ends, starts = np.cumsum(lengths[documents], dtype=np.int64), np.arange(len(self) + 1) * self.seq_length
        places = np.minimum(np.searchsorted(ends, starts, "right"), len(ends) - 1)
        return documents, np.stack([places, starts - ends[places] + lengths[documents[places]]], axis=1), order


@dataclass(frozen=True)
class Blend:
    """A BlendedDataset. Each source gives its rows in order. A lone GPTDataset is a blend of one."""

    sources: tuple[Source, ...]
    weights: tuple[float, ...]
    size: int
    exhaustive: bool = False  # Whether a source that has given all its rows drops out.

    @property
    def spare_rows(self) -> int:
        """The rows that the sources hold beyond those of the blend."""
        return max(sum(map(len, self.sources)) - self.size, 0)

    def draws(self, count: int) -> np.ndarray:
        """The source of each of the first `count` indices. Those from `size` on stand for spare rows."""
        if len(self.sources) == 1:
            return np.zeros(count, np.int16)
        table = self._by_megatron(min(count, self.size))
        if len(table) == count:
            return table
        return np.concatenate([table, self.draws_after(counts_in(table, len(self.sources)), count - len(table))])

    def draws_after(self, given: np.ndarray, count: int) -> np.ndarray:
        """The next `count` draws. Each goes to the source that is furthest behind its share and still has a row."""
        weights = np.array(self.weights)
        rows = np.rint(weights * self.size) if self.exhaustive else np.array([len(source) for source in self.sources])
        position, table = int(given.sum()), np.empty(count, np.int16)
        taken = np.where(given < rows, given, np.inf)
        for place in range(count):
            table[place] = source = (weights * max(position + place, 1) - taken).argmax()
            taken[source] = taken[source] + 1 if taken[source] + 1 < rows[source] else np.inf
        return table

    def _by_megatron(self, count: int) -> np.ndarray:
        """As many of the first `count` draws as Megatron's compiled code can make: all, or none."""
        table = np.zeros(count, np.int16)
        if not self.exhaustive and (count > _FASTER_THAN_AN_IMPORT or "megatron.core.datasets.helpers" in sys.modules):
            with contextlib.suppress(ImportError):
                from megatron.core.datasets import helpers

                unwanted = np.lib.stride_tricks.as_strided(np.zeros(1, np.int64), (count,), (0,))
                helpers.build_blending_indices(table, unwanted, self.weights, len(self.weights), count, False)
                return table
        return table[:0]

    def to_json(self) -> dict[str, Any]:
        return {"kind": KIND, **asdict(self), "sources": [*map(asdict, self.sources)], "weights": list(self.weights)}

    @classmethod
    def from_json(cls, saved: Any) -> Blend:
        if not isinstance(saved, Mapping) or saved.get("kind") != KIND:
            raise StateMismatchError("The state was saved over another kind of dataset than Megatron's.")
        try:
            sources = tuple(Source(**source) for source in saved["sources"])
            for source in sources:
                for name in ("first_document", "documents", "tokens", "seed", "seq_length", "epochs"):
                    whole(name, getattr(source, name), int(name in ("seq_length", "epochs")))
            weights = tuple(float(weight) for weight, _ in zip(saved["weights"], sources, strict=True))
            return cls(sources, weights, whole("size", saved["size"]), flag("exhaustive", saved["exhaustive"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StateMismatchError(f"The state's record of Megatron's dataset is damaged: {error}") from None


def counts_in(draws: np.ndarray, sources: int) -> np.ndarray:
    pieces = (draws[start : start + 2**22] for start in range(0, len(draws), 2**22))  # bincount copies as int64.
    return sum((np.bincount(piece, minlength=sources) for piece in pieces), np.zeros(sources, np.int64))


def digest(file: Any) -> str:
    hashed, reader = hashlib.sha256(str(len(file)).encode()), getattr(file, "bin_reader", None)
    # Megatron's reader for S3 would fetch 256 MiB around each of these.
    with replaced(reader, _cache_nbytes=1) if hasattr(reader, "_cache_nbytes") else contextlib.nullcontext():
        for step in range(_SAMPLED_DOCUMENTS if len(file) else 0):
            hashed.update(_start_of(file, (len(file) - 1) * step // (_SAMPLED_DOCUMENTS - 1)).astype("<i8").tobytes())
    return hashed.hexdigest()[:16]


def _start_of(file: Any, number: int) -> np.ndarray:
    """A document's first tokens, and then its length."""
    if hasattr(file, "bin_reader") and not file.multimodal:
        length = int(file.sequence_lengths[number])
        return np.append(file.get(number, 0, min(length, _SAMPLED_TOKENS)) if length else [], length)
    document = np.asarray(file[number])
    return np.append(document[:_SAMPLED_TOKENS], len(document))


def _count_tokens(file: Any, chosen: Any) -> int:
    lengths = file.sequence_lengths if hasattr(file, "sequence_lengths") else file.lengths
    if not len(chosen) or chosen[-1] - chosen[0] + 1 != len(chosen):
        return int(lengths[np.asarray(chosen, np.int64)].sum(dtype=np.int64))
    first, last = int(chosen[0]), int(chosen[-1])
    if (offsets := getattr(getattr(file, "index", None), "sequence_pointers", None)) is not None:
        return int(offsets[last] - offsets[first]) // file.index.dtype_size + int(lengths[last])  # Reads no more.
    return int(lengths[first : last + 1].sum(dtype=np.int64))


def _is_megatrons(dataset: Any, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith("megatron.") for cls in type(dataset).__mro__)


def parts_of(dataset: Any) -> list[Any]:
    """The GPTDatasets that `dataset` is made of, or none if it is of another kind."""
    parts = dataset.datasets if _is_megatrons(dataset, "BlendedDataset") else [dataset]
    return list(parts) if all(_is_megatrons(part, "GPTDataset") for part in parts) else []


def describe(dataset: Any) -> Blend | None:
    """None unless it is a GPTDataset, or a BlendedDataset of them."""
    if not (parts := parts_of(dataset)):
        return None
    sources = tuple(
        Source.over(
            part.dataset,
            str(part.dataset_path or MOCK),
            range(len(part.dataset))
            if part.indices is None
            else part.indices,  # None with --dataloader-fast-cache-load.
            part.num_samples,
            part.config.random_seed,
            part.config.sequence_length,
            part.config.add_extra_token_to_sequence,
        )
        for part in parts
    )
    if parts[0] is dataset:
        return Blend(sources, (1.0,), len(dataset))
    total = sum(dataset.weights) if dataset.size is None else 1
    return Blend(sources, tuple(float(w) / total for w in dataset.weights), len(dataset), dataset.size is None)
