"""Samples in the order in which they are stored."""

from __future__ import annotations

import numpy as np

from megasamplers._values import whole
from megasamplers.orders.base import Order, require_same


class SequentialOrder(Order):
    """0, 1, 2 and so on, and then from 0 again. The dataset may grow at a restart in the first epoch.

    Args:
        total_samples: The size of the dataset.

    Raises:
        SamplerConfigError: Unless that is a whole number from 1 to 2^62.

    >>> SequentialOrder(3).take(range(7)).tolist()
    [0, 1, 2, 0, 1, 2, 0]
    """

    kind = "sequential"
    arguments = ("total_samples",)

    def __init__(self, total_samples: int) -> None:
        self.total_samples = whole("total_samples", total_samples, 1)

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        return positions - positions // self.total_samples * self.total_samples  # Several times faster than %.

    def position_of(self, index: int, epoch: int) -> int:
        return self.epoch_start(epoch) + index

    def continuing(self, saved: Order, position: int) -> Order:
        grew_in_first_epoch = position <= saved.total_samples < self.total_samples
        require_same(saved, self, *(() if grew_in_first_epoch else self.arguments))
        return self
