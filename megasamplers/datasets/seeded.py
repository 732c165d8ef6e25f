"""Random augmentation that depends only on the sample and the epoch."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from megasamplers._values import whole


@dataclass
class Fetch:
    epoch: int
    recipes: Mapping[int, Any] | None = None  # By index, for rows of a corpus that its datasets don't have.
    epoch_was_used: bool = False


# A ResumableLoader sets this while it fetches, so the epoch reaches the dataset through any wrappers around it.
fetching: ContextVar[Fetch | None] = ContextVar("fetching", default=None)


class RandomSeedDataset(Dataset[Any]):
    """Makes random augmentation resume: an item's random numbers depend only on its index and its epoch.

    It seeds torch, NumPy and `random` with `index + seed + 32768 x epoch` for each item, and then restores them. Under
    a ResumableLoader the epoch is the sample's own: in a blend, its source's. Otherwise it is the last one given to
    `set_epoch`, which persistent workers see too.

    Args:
        dataset: Anything that can be indexed.
        seed: Kept as `base_seed`.

    Raises:
        SamplerConfigError: Unless the seed is a whole number from 0 to 2^63 - 1.

    >>> class Noise:
    ...     def __getitem__(self, index):
    ...         return random.random()
    >>> noise = RandomSeedDataset(Noise())
    >>> noise[3] == noise[3] != noise[4]
    True
    """

    _epoch_stride = 32768

    def __init__(self, dataset: Any, seed: int = 1234) -> None:
        self.dataset = dataset
        self.base_seed = whole("seed", seed, 0, 2**63 - 1)
        # The epoch, whether curr_seed has been assigned since it was set, and to what.
        self._shared = torch.zeros(3, dtype=torch.int64, device="cpu").share_memory_()

    @property
    def epoch(self) -> int:
        """The last one given to `set_epoch`, or 0."""
        return int(self._shared[0])

    @property
    def curr_seed(self) -> int:
        """What the index is added to. An assigned value holds until the next `set_epoch`."""
        (epoch, assigned, seed), fetch = self._shared.tolist(), fetching.get()
        if fetch:
            epoch, fetch.epoch_was_used = fetch.epoch, True
        return seed if assigned else self.base_seed + self._epoch_stride * epoch

    @curr_seed.setter
    def curr_seed(self, seed: int) -> None:
        self._shared[1], self._shared[2] = 1, whole("curr_seed", seed, 0, 2**63 - 1)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch for reads that don't come from a ResumableLoader."""
        self._shared[0], self._shared[1] = whole("epoch", epoch), 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, idx: Any) -> Any:
        with seeded(self.curr_seed + (0 if idx is None else int(idx))):
            return self.dataset[idx]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # A plain pickle or copy gets private memory, which its workers wouldn't see.

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.dataset).__name__}, seed={self.base_seed}, epoch={self.epoch})"


class MegatronRandomSeedDataset(RandomSeedDataset):
    """Megatron-LM's and Bridge's form, which seeds with `index + seed + epoch`.

    Arguments and errors are as for `megasamplers.RandomSeedDataset`.

    >>> from megasamplers.compat import megatron_lm
    >>> dataset = megatron_lm.RandomSeedDataset(range(8), seed=100)
    >>> dataset.set_epoch(2)
    >>> dataset.curr_seed
    102
    """

    _epoch_stride = 1

    def __init__(self, dataset: Any, seed: int) -> None:
        super().__init__(dataset, seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    # torch.manual_seed would also reseed every GPU, and with it the model's dropout.
    states = torch.default_generator.get_state(), np.random.get_state(), random.getstate()
    try:
        torch.default_generator.manual_seed(seed % 2**64)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield
    finally:
        torch.default_generator.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
