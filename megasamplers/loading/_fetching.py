"""What a ResumableLoader asks of its workers, and how they answer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from megasamplers._values import MAX_SAMPLES
from megasamplers.datasets.padded import marked, without_loss
from megasamplers.datasets.seeded import fetching_epoch
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.engine import Sampler
from megasamplers.sampling.passes import Span
from megasamplers.sampling.plan import Batches, Plan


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


def requests(sampler: Sampler, plan: Plan, span: Span) -> Iterator[Request]:
    """The batches of one pass. Working them out doesn't move the sampler, so workers may run ahead freely."""
    own_loop = sampler._has_own_loop
    share, start, stop, epoch_at = sampler._share(plan), span.start, span.stop or MAX_SAMPLES, plan.order.epoch_at
    for count, batch in _from_own_loop(sampler, plan, start, stop) if own_loop else plan.batches(share, start, stop):
        epochs = [epoch_at(start)] * len(batch)
        if epoch_at(count - 1) != epoch_at(start):
            exact = [epoch_at(position) for position in plan.positions(share, start, count).tolist()]
            epochs = exact if len(exact) == len(batch) else epochs
        padding = [index is None or index < 0 for index in batch]
        indices = [sampler._filler if pad else index for index, pad in zip(batch, padding, strict=True)]
        yield Request(count, indices, epochs, padding, plan.epoch_end == "padded")
        start = count


def _from_own_loop(sampler: Sampler, plan: Plan, count: int, stop: int) -> Batches:
    """A subclass's own `__iter__` decides the indices. It runs on a copy, which may or may not keep its count."""
    scout = copy.copy(sampler)
    scout._warned = True  # type: ignore[attr-defined]  # Its seeks are no resumes.
    while True:
        scout.consumed_samples = before = count
        # What the loop does to its epoch is lost with the copy, so an assigned one moves on with the position instead.
        vars(scout).pop("epoch", None)
        if "epoch" in vars(sampler):
            scout.epoch = sampler.epoch + plan.order.epoch_at(count) - plan.order.epoch_at(sampler._epoch_given_at)
        for batch in scout:
            at_least = plan.steps.ceil(count + 1) if plan.layout.whole_steps else count + plan.layout.round
            count = min(max(scout.consumed_samples, at_least), stop)
            yield count, batch
            if count == stop:
                return
        if count == before:
            raise SamplerConfigError(
                f"{type(sampler).__name__}.__iter__ yields nothing at consumed_samples={count}. Under a "
                "ResumableLoader it has to go on to the next epoch from there."
            )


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
