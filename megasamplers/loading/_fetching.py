"""What a ResumableLoader asks of its workers, and how they answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from megasamplers.datasets.padded import marked, without_loss
from megasamplers.datasets.seeded import fetching_epoch
from megasamplers.sampling.dealer import Batch
from megasamplers.sampling.plan import Plan


class Request(NamedTuple):
    count: int  # type: ignore[assignment]  # consumed_samples once this batch has been delivered.
    indices: list[int]
    epochs: list[int]
    padding: list[bool]
    may_pad: bool  # If any batch can have padding, all get the mark, so that all have the same keys.


class Fetched:
    """Opaque to torch, which would otherwise rebuild the batch's containers when it converts or pins the answer."""

    def __init__(self, count: int, batch: Any, padding: list[bool]) -> None:
        self.count, self.batch, self.padding = count, batch, padding

    def pin_memory(self) -> Fetched:
        from torch.utils.data._utils.pin_memory import pin_memory

        return Fetched(self.count, pin_memory(self.batch), self.padding)


def requests(plan: Plan, batches: Iterator[Batch]) -> Iterator[Request]:
    """Padding is fetched as a real sample."""
    may_pad = plan.epoch_end == "padded"
    for count, indices, epochs in batches:
        padding = [index < 0 for index in indices]
        if True in padding:
            indices = [plan.filler if index < 0 else index for index in indices]
        yield Request(count, indices, epochs, padding, may_pad)


class Feed:
    """The inner DataLoader's sampler. It stays the same object, because persistent workers outlive a pass."""

    requests: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class Fetcher(Dataset[Fetched]):
    """The inner DataLoader's dataset: its index is a Request, and its item a collated batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any], worker_init_fn: Any) -> None:
        self.dataset, self.collate_fn, self.worker_init_fn = dataset, collate_fn, worker_init_fn

    def __getitem__(self, request: Request) -> Fetched:
        try:
            samples = self._load(request)
            if any(request.padding):
                samples = [without_loss(row) if pad else row for row, pad in zip(samples, request.padding, strict=True)]
            batch = self.collate_fn(samples)
        except StopIteration as error:  # torch would take it for the end of the pass.
            raise RuntimeError(f"The dataset raised StopIteration for one of the samples {request.indices}.") from error
        if request.may_pad or any(request.padding):
            batch = marked(batch, request.padding)
        return Fetched(request.count, batch, request.padding)

    def _load(self, request: Request) -> Any:
        parts = []
        for epoch, rows in groupby(zip(request.epochs, request.indices, strict=True), key=lambda row: row[0]):
            indices, token = [index for _, index in rows], fetching_epoch.set(epoch)
            try:
                at_once = getattr(self.dataset, "__getitems__", None)
                parts.append(at_once(indices) if at_once else [self.dataset[index] for index in indices])
            finally:
                fetching_epoch.reset(token)
        if len(parts) == 1:
            return parts[0]
        if all(isinstance(part, list) for part in parts):
            return [sample for part in parts for sample in part]
        # This __getitems__ returns a ready batch, which can't be joined to another.
        return self._load(request._replace(epochs=request.epochs[-1:] * len(request.epochs)))


def start_worker(worker: int) -> None:
    """Users' code expects its own dataset in `get_worker_info()`, not the Fetcher around it."""
    info: Any = get_worker_info()
    fetcher = info.dataset
    object.__setattr__(info, "dataset", fetcher.dataset)
    if fetcher.worker_init_fn:
        fetcher.worker_init_fn(worker)
