"""An order as a dataset, for trainers that bring their own sampler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from megasamplers._values import checked_index, shown, whole
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.datasets.seeded import Fetch, fetching
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import Order
from megasamplers.orders.base import as_skipping


class OrderedDataset(Dataset[Any]):
    """Item p is the row that position p of `order` holds, in that row's own epoch. Read it in sequence.

    A larger `num_samples` only adds items at the end, so a run can be made longer. It has no state: to change a mix,
    use `stages` or `changes`. Nor can it notice a shard that comes or goes, unless `order` is from a loaded state.

    Args:
        dataset: Anything that can be indexed.
        order: An Order, such as `build_sampler(config, corpus).order`.
        num_samples: Its length.

    Raises:
        SamplerConfigError: If the order is for a dataset of another size, or `seq_length` has changed in the run.

    >>> list(OrderedDataset("abc", SequentialOrder(3), num_samples=5))
    ['a', 'b', 'c', 'a', 'b']
    """

    def __init__(self, dataset: Any, order: Order, num_samples: int) -> None:
        if not isinstance(order, Order) or order.pads:
            raise SamplerConfigError(f"order={shown(order)} must be an order without padding, such as sampler.order.")
        if order.total_samples != len(dataset):
            raise SamplerConfigError(f"The order is for {order.total_samples} samples, but there are {len(dataset)}.")
        self._uncut: Any = as_skipping(order).order
        if why := getattr(self._uncut, "needs_loader", ""):
            raise SamplerConfigError(f"{why}, so an OrderedDataset can't give its rows. Use build_dataloader.")
        self.dataset, self.order, self.num_samples = dataset, order, whole("num_samples", num_samples)
        self.collate_fn = getattr(dataset, "collate_fn", None) if knows_epochs(dataset) else None

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, position: int) -> Any:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        array = np.array([checked_index(position, self.num_samples, "item") for position in positions], np.int64)
        indices, epochs = self.order.indices_at(array).tolist(), self.order.sample_epochs(array).tolist()
        recipes = self._uncut.recipes(indices) if hasattr(self._uncut, "recipes") else {}
        gone = [index >= self.order.total_samples and index not in recipes for index in indices]
        if any(gone):  # An IndexError would quietly end a loop.
            raise SamplerConfigError(
                f"Item {positions[gone.index(True)]} was a row of a shard that has since been removed. "
                "Read on from the loaded state's consumed_samples, or list that shard again."
            )
        return [self._row(index, Fetch(epoch, recipes)) for index, epoch in zip(indices, epochs, strict=True)]

    def _row(self, index: int, fetch: Fetch) -> Any:
        token, epoch = fetching.set(fetch), fetch.epoch
        try:
            return self.dataset.get_in_epoch(index, epoch) if knows_epochs(self.dataset) else self.dataset[index]
        finally:
            fetching.reset(token)

    def __repr__(self) -> str:
        return f"OrderedDataset({type(self.dataset).__name__}, {self.order}, num_samples={self.num_samples})"
