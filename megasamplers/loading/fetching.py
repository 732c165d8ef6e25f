"""What a ResumableLoader asks of its workers, and how they answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from megasamplers.datasets.padded import marked, without_loss
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.datasets.seeded import Fetch, fetching
from megasamplers.loading.ahead import ReadAhead
from megasamplers.loading.requests import Request
from megasamplers.remote.files import notes
from megasamplers.sampling.dealer import Batch
from megasamplers.sampling.plan import Pass
from megasamplers.sampling.sampler import Sampler, batches_of, cursor_of


class Fetched:
    """Opaque to torch, which would otherwise rebuild the batch's containers when it converts or pins the answer."""

    def __init__(self, count: int, batch: Any, padding: list[bool], stamp: tuple[int, int] = (0, 0)) -> None:
        self.count, self.batch, self.padding, self.stamp = count, batch, padding, stamp

    def pin_memory(self) -> Fetched:
        from torch.utils.data._utils.pin_memory import pin_memory

        return Fetched(self.count, pin_memory(self.batch), self.padding, self.stamp)


class Requests(Iterator[Request]):
    """The requests of one pass. If the plan is amended under some that workers have, it asks for those again."""

    def __init__(self, sampler: Sampler, this: Pass, dataset: Any) -> None:
        self._sampler, self._cursor, self._stop, self.attempt = sampler, cursor_of(sampler), this.stop, 0
        remote: Any = dataset if hasattr(type(dataset), "remote_row_length") else getattr(sampler, "corpus", None)
        self._ahead = ReadAhead(remote) if remote is not None and remote.remote_row_length else None
        self._begin(this)

    def _begin(self, this: Pass) -> None:
        requests = map(self._request, batches_of(self._sampler, this))
        self._requests = self._ahead.over(requests) if self._ahead else requests

    def __next__(self) -> Request:
        return next(self._requests)

    def _request(self, batch: Batch) -> Request:
        (count, indices, epochs, recipes), cursor = batch, self._cursor
        padding = [index < 0 for index in indices]
        if True in padding:  # It is fetched as a real sample.
            indices = [cursor.plan.filler if index < 0 else index for index in indices]
        stamp = self.attempt, len(cursor.amended)
        return Request(count, indices, epochs, padding, cursor.plan.epoch_end == "padded", stamp, recipes)

    def still_wanted(self, answer: Fetched) -> bool:
        attempt, amendments = answer.stamp
        if attempt == self.attempt and min(self._cursor.amended[amendments:], default=answer.count) < answer.count:
            self.ask_again()
        return attempt == self.attempt

    def ask_again(self) -> None:
        self.attempt += 1
        self._begin(Pass(self._cursor.count, self._stop))

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()


class Feed:
    """The inner DataLoader's sampler. It stays the same object, because persistent workers outlive a pass."""

    requests: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class Fetcher(Dataset[Fetched]):
    """The inner DataLoader's dataset: its index is a Request, and its item a collated batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any], worker_init_fn: Any) -> None:
        self.dataset, self.collate_fn, self.worker_init_fn = dataset, collate_fn, worker_init_fn
        self._knows_epochs = knows_epochs(dataset)
        self._uses_epochs = False  # Whether `__getitems__` was seen to reach a RandomSeedDataset.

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
        return Fetched(request.count, batch, request.padding, request.stamp)

    def _load(self, request: Request) -> Any:
        indices, epochs = request.indices, request.epochs
        fetch = Fetch(epochs[-1] if epochs else 0, request.recipes)
        token, noted = fetching.set(fetch), notes.set(request.notes)
        try:
            if self._knows_epochs:
                return [self.dataset.get_in_epoch(*row) for row in _in_epochs(fetch, indices, epochs)]
            at_once = getattr(self.dataset, "__getitems__", None)
            if not at_once:
                return [self.dataset[index] for index, _ in _in_epochs(fetch, indices, epochs)]
            one_epoch = len(set(epochs)) <= 1
            if one_epoch or not self._uses_epochs:
                samples = at_once(indices)
                # A ready batch, unlike a list, can't be joined to another.
                self._uses_epochs = fetch.epoch_was_used and isinstance(samples, list)
                if one_epoch or not self._uses_epochs:
                    return samples
            return [sample for index, _ in _in_epochs(fetch, indices, epochs) for sample in at_once([index])]
        finally:
            fetching.reset(token)
            notes.reset(noted)


def _in_epochs(fetch: Fetch, indices: list[int], epochs: list[int]) -> Iterator[tuple[int, int]]:
    for index, fetch.epoch in zip(indices, epochs, strict=True):
        yield index, fetch.epoch


def start_worker(worker: int) -> None:
    """Users' code expects its own dataset in `get_worker_info()`, not the Fetcher around it."""
    info: Any = get_worker_info()
    fetcher = info.dataset
    object.__setattr__(info, "dataset", fetcher.dataset)
    if fetcher.worker_init_fn:
        fetcher.worker_init_fn(worker)
