"""New rows for a run that skips steps, from a BlendedDataset that Megatron built for exactly the run's length.

Asking Megatron for more rows could make it shuffle everything anew, the past included. But it builds each source in
whole epochs, so the sources hold rows that the blend never reaches.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from megasamplers.megatron_data.tables import Blend, counts_in
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import as_skipping


def is_sequential(order: Order) -> bool:
    uncut = as_skipping(order).order
    return isinstance(getattr(uncut, "order", uncut), SequentialOrder)


def stand_ins(order: Order, spare_rows: int) -> dict[int, int]:
    """A shuffle can't be made longer, so the indices that open its second epoch stand for those of the spare rows."""
    uncut = as_skipping(order).order
    start = uncut.epoch_start(1)
    indices = [] if is_sequential(order) else uncut.take(range(start, start + spare_rows)).tolist()
    return {index: order.total_samples + place for place, index in enumerate(indices)}


class WithSpareRows:
    """`blended`, and then `count` more rows in the same mix. A sequential order sees them as a longer dataset."""

    def __init__(self, blended: Any, blend: Blend, count: int, longer: bool) -> None:
        self.blended, self.split, self._length = blended, blended.split, len(blended) + count * longer
        self.blend = blend
        self.stand_ins: dict[int, int] = {}
        table = blend.draws(blend.size) if blended.dataset_index is None else blended.dataset_index
        given, self._spare = counts_in(table, len(blend.sources)), []
        for source in blend.draws_after(given, count):
            self._spare.append((np.int16(source), int(given[source])))
            given[source] += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if index < len(self.blended):
            return self.blended[index]
        source, row = self._spare[index - len(self.blended)]
        return {"dataset_id": source, **self.blended.datasets[source][row]}

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        return self[self.stand_ins.get(index, index) if epoch == 1 else index]
