"""A DataLoader whose position is what it has delivered."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.loading import assembler, frameworks
from megasamplers.loading._fetching import Feed, Fetched, Fetcher, Request, requests, start_worker
from megasamplers.loading.calculator import checked_steps
from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.sampling.cursor import Pass, Start
from megasamplers.sampling.sampler import Sampler, batches_of, cursor_of

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class ResumableLoader(DataLoader[Any]):
    """A DataLoader over one of this package's samplers that resumes exactly, with any number of workers.

    The sampler moves only when a batch is delivered, however far the workers have read ahead, so the loader and its
    sampler have one position and one state. Padding rows are real samples with any `loss_mask` zeroed; `is_padding`
    marks them, as a key of dict batches and as an attribute that describes the latest batch.
    """

    batch_sampler: Any
    check_calculator = True  # Whether global_batches() must agree with a live Megatron micro-batch calculator.

    def __init__(self, dataset: Any, batch_sampler: Any, **dataloader_kwargs: Any) -> None:
        batch_sampler = frameworks.unwrapped(batch_sampler)
        if not isinstance(batch_sampler, Sampler):
            raise SamplerConfigError(
                f"batch_sampler={shown(batch_sampler)} is not a megasamplers sampler, so its position is unknown."
            )
        options = frameworks.without_neutral(dataloader_kwargs)
        try:
            super().__init__(dataset, batch_sampler=batch_sampler, **options)
        except ValueError as error:
            raise SamplerConfigError(f"The DataLoader options don't work: {error}") from None
        frameworks.forget_recorded_arguments(self)
        _check_length(dataset, batch_sampler.total_samples)
        cursor = cursor_of(batch_sampler, planned=False)
        if cursor.plan:
            assembler.check_no_rank_starves(cursor.plan, cursor.count)
        if cursor.start is Start.UNFINISHED_PASS:  # That is for plain loaders, whose workers run the sampler ahead.
            cursor.start = Start.LAST_STEP
        self.is_padding: list[bool] = []
        self._inner: DataLoader[Fetched] | None = None

    @property
    def consumed_samples(self) -> int:
        """The samples that all ranks together have been given. Writing it seeks."""
        return self.batch_sampler.consumed_samples

    @consumed_samples.setter
    def consumed_samples(self, count: int) -> None:
        self.batch_sampler.consumed_samples = count

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state at the last complete step that was delivered."""
        return self.batch_sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        self.batch_sampler.load_state_dict(state, strict)

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        cursor = cursor_of(self.batch_sampler)
        this = cursor.next_pass()
        assembler.check_no_rank_starves(cursor.plan, this.start)
        yield from cursor.walk(this, self._fetch(requests(cursor.plan, batches_of(self.batch_sampler, this)), this))

    def global_batches(self) -> Iterator[GlobalBatch]:
        """One GlobalBatch for each step, for ever. A step counts as consumed once it has been yielded."""
        assembler.check_no_rank_starves(cursor_of(self.batch_sampler).plan, self.consumed_samples, micro_batches=True)
        return checked_steps(self, assembler.global_batches(self))

    def stop_workers(self) -> None:
        """Lets persistent workers go once no pass needs them. The next pass starts new ones."""
        self._inner = None

    def _fetch(self, wanted: Iterator[Request], this: Pass) -> Iterator[tuple[int, Any]]:
        inner = self._inner if self._inner is not None and self.persistent_workers else self._new_inner()
        inner.sampler.requests = wanted  # type: ignore[attr-defined]
        # torch draws the workers' seeds from the global RNG unless it is given a generator.
        stop = None if cursor_of(self.batch_sampler).endless else this.stop
        seed = (
            f"({torch.initial_seed()}, {self.batch_sampler.data_parallel_rank}, Span(start={this.start}, stop={stop}))"
        )
        entropy = hashlib.sha256(seed.encode())  # Other text would change the augmentations of runs in progress.
        inner.generator = self.generator or torch.Generator().manual_seed(int(entropy.hexdigest()[:15], 16))
        self._inner = inner
        try:
            for fetched in inner:
                self.is_padding = fetched.padding
                yield fetched.count, fetched.batch
        except Exception:
            self.stop_workers()  # One may have died.
            raise

    def _new_inner(self) -> DataLoader[Fetched]:
        fetcher = Fetcher(self.dataset, self.collate_fn, self.worker_init_fn)
        options = {name: getattr(self, name) for name in _PASSED_ON}
        return DataLoader(fetcher, batch_size=None, sampler=Feed(), worker_init_fn=start_worker, **options)

    def __getattr__(self, name: str) -> Any:
        frameworks.answer_probe(self, name)
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": None}


def _check_length(dataset: Any, total_samples: int) -> None:
    try:
        length = len(dataset) if isinstance(dataset, Sized) else total_samples
    except TypeError:  # How an endless dataset says that it has no length.
        return
    if length < total_samples:
        raise SamplerConfigError(
            f"The dataset has {length} samples, but the sampler has total_samples={total_samples}. "
            "Build the sampler with len(dataset)."
        )
    if length > total_samples:
        warnings.warn(f"The dataset has {length} samples, but the sampler uses only {total_samples}.", stacklevel=3)
