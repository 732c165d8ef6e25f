"""A dataset of made-up tensors, for runs that test everything but the data."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

from megasamplers._values import MAX_SAMPLES, optional_whole, whole
from megasamplers.datasets.spec import Leaf, map_leaves, parse_spec

__all__ = ["SyntheticDataset"]


class SyntheticDataset(Dataset[Any]):
    """Made-up samples with the structure of `spec`. Sample i depends only on `seed` and i. No global RNG is touched.

    Args:
        spec: Nested dicts and lists whose leaves are `{shape, dtype}` (zeros) or `{tensor_factory, args}`. It may also
            be an OmegaConf node, YAML text, or the path of a YAML or JSON file.
        num_examples: With None the dataset is endless. Its `len()` is then 2^62, so that samplers and DataLoader treat
            it like any other, and workers share out its indices instead of each repeating the stream.
        seed: Chooses the random values.

    Raises:
        SamplerConfigError: For a bad spec, with the path of the leaf.

    >>> SyntheticDataset({"mask": {"shape": [2], "dtype": "bool"}})[10**15]
    {'mask': tensor([False, False])}
    """

    def __init__(self, spec: Any, num_examples: int | None = None, seed: int = 0) -> None:
        self.num_examples = optional_whole("num_examples", num_examples, minimum=1)
        self.seed = whole("seed", seed, maximum=2**64 - 1)
        self._tree, self.bytes_per_sample = parse_spec("spec", spec)

    def __len__(self) -> int:
        return self.num_examples or MAX_SAMPLES

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        if index < -len(self) or (self.num_examples is not None and index >= self.num_examples):
            raise IndexError(f"Sample {index} is outside a SyntheticDataset of {len(self)} samples.")
        if index < 0:
            index += len(self)
        return map_leaves(lambda leaf: self._make(leaf, index), self._tree)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def _make(self, leaf: Leaf, index: int) -> torch.Tensor:
        if not leaf.random:
            return leaf.make()
        # torch keeps 32 bits of a seed, so hashed indices would start to collide after some 65,000 samples.
        # Counting on from a hashed start gives each of 2^32 neighbours a seed of its own.
        block, offset = divmod(index, 2**32)
        start = hashlib.blake2b(ascii((self.seed, leaf.path, block)).encode(), digest_size=4).digest()
        return leaf.make((int.from_bytes(start, "little") + offset) % 2**32)

    def __repr__(self) -> str:
        count = f"{self.num_examples:,}" if self.num_examples else "endless"
        return f"{type(self).__name__}({count} samples of {self.bytes_per_sample:,} bytes, seed={self.seed})"
