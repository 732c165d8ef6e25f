"""The rehearsal's dataset under `sampler=corpus`: the user's .bin/.idx pairs, or three that are written for it."""

from __future__ import annotations

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megasamplers.corpus.dataset import Corpus
from megasamplers.rehearse import corpus as windows
from megasamplers.rehearse.records import Row

# The weights differ from the sizes, so that the sources end their epochs at different times.
GENERATED_DATA_PATH = "0.5 web 0.3 code 0.2 books"
_SHARES = {"web": 0.6, "code": 0.3, "books": 0.1}
_FOR_THE_MODEL = ("tokens", "input_ids", "labels", "loss_mask", "position_ids")


class MarkedCorpus(Corpus):
    """Each row says which it is and how long, so that a rank can find it again in a collated batch."""

    def get_in_epoch(self, index: int, epoch: int) -> dict[str, Any]:
        row = super().get_in_epoch(index, epoch)
        return row | {"index": self.source_of(index)[1], "length": len(row["labels"])}

    @cached_property
    def identities(self) -> list[str]:
        """What each source is called in the records. A restart may change both its path and its `dataset_id`."""
        digests = [_digest(json.dumps(one, sort_keys=True).encode()) for one in self.fingerprint.values()]
        copies: Counter[str] = Counter()
        identities = []
        for digest in digests:
            identities.append(f"{digest}-{copies[digest]}")
            copies[digest] += 1
        return identities

    def rows_in(self, micro_batch: Mapping[str, Any]) -> Iterator[Row]:
        """Read from the tensors that the model gets, whether the rows are stacked or lie end to end."""
        values = np.stack([micro_batch[key].flatten().double() for key in _FOR_THE_MODEL if key in micro_batch])
        places, indices, lengths = (micro_batch[key].tolist() for key in ("dataset_id", "index", "length"))
        for place, index, row in zip(places, indices, np.split(values, np.cumsum(lengths)[:-1], axis=1), strict=True):
            yield Row(self.identities[place], index, row.shape[1], _digest(row.tobytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def open_dataset(arguments: Mapping[str, Any]) -> Any:
    """The dataset that a Job's `corpus` describes. Under `later` it may describe sources to add, with weight 0."""
    if "data_path" not in arguments:
        return windows.Corpus(**arguments)
    corpus: Any = MarkedCorpus.from_data_path(**{key: value for key, value in arguments.items() if key != "later"})
    if "later" not in arguments:
        return corpus
    later, known = open_dataset(arguments["later"]), {*corpus.identities}
    added = {
        name: one for (name, one), key in zip(later.sources.items(), later.identities, strict=True) if key not in known
    }
    weights = dict(zip(corpus.names, corpus.weights_from({}).tolist(), strict=True))
    added = {f"later {name}": source for name, source in added.items()}  # It may have the path of one that has moved.
    return MarkedCorpus(corpus.sources | added, weights | dict.fromkeys(added, 0))


def write_sources(folder: Path, text: windows.Corpus, longest: int) -> None:
    """Cuts the text into the sources of GENERATED_DATA_PATH, with documents of any length up to `longest`."""
    stream = np.concatenate([text[index]["tokens"] for index in range(len(text))])
    edges = np.cumsum([int(share * len(stream)) for share in _SHARES.values()])
    rng = np.random.default_rng(0)
    for name, tokens in zip(_SHARES, np.split(stream, edges[:-1]), strict=True):
        ends = np.cumsum(rng.integers(min(2, longest), longest + 1, 4 * len(tokens) // longest + 64))
        documents = np.split(tokens, ends[ends < len(tokens)])
        write_pair(folder / name, documents if len(documents[-1]) <= longest else documents[:-1])


def write_pair(prefix: Path, documents: Sequence[np.ndarray]) -> None:
    """Megatron's files, of int32 tokens. Its own builder is not among this package's requirements."""
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = 4 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, len(lengths), len(lengths) + 1)
    tables = lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype("<i4").tobytes())
