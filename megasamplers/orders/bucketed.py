"""NVIDIA's two shuffles. `torch.randperm` defines both, and the unsharded one is the sharded one with one bucket."""

from __future__ import annotations

from typing import Any

import numpy as np

from megasamplers._values import whole
from megasamplers.errors import SamplerConfigError
from megasamplers.kernels import Randperm
from megasamplers.orders.base import Order, groups, require_same, split_epochs

_MAX_ENTRIES = 2**32 - 1


class _TorchOrder(Order):
    strided = True  # With as many ranks as buckets, that keeps each rank inside its own bucket, as NVIDIA's does.

    def __init__(self, total_samples: int, num_buckets: int, seed: int = 0) -> None:
        self.total_samples = whole("total_samples", total_samples, 1)
        self.num_buckets = whole("num_buckets", num_buckets, 1, self.total_samples)
        self.seed = whole("seed", seed, -(2**63), 2**64 - 1)
        self.bucket_size = self.total_samples // self.num_buckets
        self._epoch_size = self.bucket_size * self.num_buckets
        self._cached: tuple[int, Randperm] | None = None
        if self.bucket_size > _MAX_ENTRIES:
            raise SamplerConfigError(
                f"total_samples={self.total_samples} needs a permutation of {self.bucket_size} entries, and the limit "
                "for NVIDIA's order is 2^32 - 1.\nUse ShuffledOrder (name: shuffled), which needs no table."
            )

    def _permutation(self, epoch: int) -> Randperm:
        cached = self._cached
        if cached is None or cached[0] != epoch:
            cached = self._cached = None  # Free the old table first: two would double the peak.
            cached = self._cached = epoch, Randperm(self.bucket_size, self.seed + epoch)
        return cached[1]

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        epochs, offsets = split_epochs(positions, self._epoch_size)
        turns = offsets // self.num_buckets
        indices = (offsets - turns * self.num_buckets) * self.bucket_size
        for epoch, places in groups(epochs):
            indices[places] += self._permutation(epoch).take(turns[places])
        return indices

    def position_of(self, index: int, epoch: int) -> int | None:
        bucket, entry = divmod(index, self.bucket_size)
        if bucket >= self.num_buckets:
            return None
        return self.epoch_start(epoch) + self._permutation(epoch).find(entry) * self.num_buckets + bucket

    def continuing(self, saved: Order, position: int) -> Order:
        require_same(saved, self, "total_samples", "seed")
        return saved  # The number of buckets came from the layout that the run began with.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached": None}


class BucketedOrder(_TorchOrder):
    """NVIDIA's sharded order: equal buckets take turns, all shuffled by `torch.randperm` with `seed + epoch`.

    Args:
        total_samples: The size of the dataset. Samples that don't fill a bucket are never used.
        num_buckets: The data-parallel size that the run began with.
        seed: That of epoch 0.

    Raises:
        SamplerConfigError: For a bad argument, or a bucket of more than 2^32 - 1 samples.

    >>> BucketedOrder(8, num_buckets=2).take(range(8)).tolist()
    [0, 4, 1, 5, 3, 7, 2, 6]
    """

    kind = "bucketed"
    arguments = ("total_samples", "num_buckets", "seed")


class RandpermOrder(_TorchOrder):
    """NVIDIA's unsharded order: `torch.randperm(total_samples)` with `seed + epoch`.

    Args:
        total_samples: The size of the dataset. The permutation takes memory in proportion.
        seed: That of epoch 0.

    Raises:
        SamplerConfigError: For a bad argument, or more than 2^32 - 1 samples.

    >>> RandpermOrder(4).take(range(8)).tolist()
    [0, 1, 3, 2, 1, 3, 2, 0]
    """

    kind = "randperm"
    arguments = ("total_samples", "seed")

    def __init__(self, total_samples: int, seed: int = 0) -> None:
        super().__init__(total_samples, 1, seed)
