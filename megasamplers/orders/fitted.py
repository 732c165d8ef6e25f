"""An order whose epochs are trimmed or padded to fit a batch size, as NVIDIA's samplers do."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

from megasamplers._values import MAX_SAMPLES, pairs, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import Order, groups, mismatch, require_same, split_epochs


class FittedOrder(Order):
    """`order`, with epochs of other lengths: each `(epoch, length)` in `lengths` holds from that epoch on.

    A shorter epoch drops its tail. A longer one ends in padding: -1, -2 and so on. `total_samples` is the size of the
    dataset, of which `order` may cover only the part that fills whole batches.
    """

    kind = "fitted"
    arguments = ("order", "total_samples", "lengths")

    def __init__(self, order: Order, total_samples: int, lengths: Iterable[Sequence[int]]) -> None:
        self.order, self.strided = order, order.strided
        self.total_samples = whole("total_samples", total_samples, order.total_samples)
        self._real = order.epoch_start(1)
        self._epochs: list[int] = []
        self._lengths: list[int] = []
        self._starts: list[int] = []
        for pair in pairs("lengths", lengths):
            epoch, length = whole("epoch", pair[0]), whole("epoch length", pair[1], 1, MAX_SAMPLES + 2**24)
            if not self._lengths or length != self._lengths[-1]:
                if (epoch <= self._epochs[-1]) if self._epochs else epoch != 0:
                    raise SamplerConfigError(f"lengths must start at epoch 0 and ascend, but it goes to {epoch}.")
                self._starts.append(self.epoch_start(epoch) if epoch else 0)
                self._epochs.append(epoch)
                self._lengths.append(length)
        if not self._lengths:
            raise SamplerConfigError("lengths is empty.")
        self.lengths = tuple(zip(self._epochs, self._lengths, strict=True))
        self.pads = max(self._lengths) > self._real

    def epoch_at(self, position: int) -> int:
        run = bisect_right(self._starts, position) - 1
        return self._epochs[run] + (position - self._starts[run]) // self._lengths[run]

    def epoch_start(self, epoch: int) -> int:
        run = bisect_right(self._epochs, epoch) - 1
        return self._starts[run] + (epoch - self._epochs[run]) * self._lengths[run]

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        first, last = (bisect_right(self._starts, int(bound)) - 1 for bound in (positions.min(), positions.max()))
        if first == last:
            return self._take_in_run(first, positions)
        indices = np.empty_like(positions)
        for run, places in groups(np.searchsorted(self._starts[: last + 1], positions, "right") - 1):
            indices[places] = self._take_in_run(run, positions[places])
        return indices

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        if positions.max() < self._lengths[0]:  # All that an evaluation uses, whose order may be a mix.
            return self.order.sample_epochs(np.minimum(positions, self._real - 1))
        return super().sample_epochs(positions)

    def _take_in_run(self, run: int, positions: np.ndarray) -> np.ndarray:
        epochs, offsets = split_epochs(positions - self._starts[run], self._lengths[run])
        epoch_starts = (epochs + self._epochs[run]) * self._real
        if self._lengths[run] <= self._real:
            return self.order.indices_at(epoch_starts + offsets)
        indices = self.order.indices_at(epoch_starts + np.minimum(offsets, self._real - 1))
        return np.where(offsets < self._real, indices, self._real - 1 - offsets)

    def position_of(self, index: int, epoch: int) -> int | None:
        inner = self.order.position_of(index, epoch) if index < self.order.total_samples else None
        if inner is None:
            return None
        position = self.epoch_start(epoch) + inner - self.order.epoch_start(epoch)
        return position if position < self.epoch_start(epoch + 1) else None

    def continuing(self, saved: Order, position: int) -> Order:
        """The lengths, and the part of the dataset that is covered, came from the layout that the run began with."""
        inner = saved.order if isinstance(saved, FittedOrder) else saved
        require_same(inner, self.order, *(name for name in ("seed", "block_size") if hasattr(inner, name)))
        if saved.total_samples == self.total_samples:
            return saved
        in_first_epoch = position <= min(saved.epoch_start(1), saved.total_samples, self.epoch_start(1))
        if inner.kind == "sequential" and in_first_epoch and saved.total_samples < self.total_samples:
            return fitted(self.order, self.total_samples, self.lengths)
        raise mismatch("total_samples", saved.total_samples, self.total_samples)


def fitted(order: Order, total_samples: int, lengths: Iterable[Sequence[int]]) -> Order:
    """A FittedOrder, or `order` itself where it already fits."""
    result = FittedOrder(order, total_samples, lengths)
    unchanged = result.total_samples == order.total_samples and result.lengths == ((0, order.epoch_start(1)),)
    return order if unchanged else result
