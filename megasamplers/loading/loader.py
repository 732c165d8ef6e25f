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
from megasamplers.loading._fetching import Feed, Fetched, Fetcher, requests, start_worker
from megasamplers.loading.calculator import checked_steps
from megasamplers.loading.global_batch import GlobalBatch, split
from megasamplers.sampling.engine import Sampler
from megasamplers.sampling.passes import Span
from megasamplers.sampling.plan import Plan

# Lightning passes these, at values that mean nothing, when it copies a loader.
_NEUTRAL = {
    "batch_size": (1,),
    "shuffle": (None, False),
    "sampler": (None,),
    "drop_last": (False,),
    "in_order": (True,),
}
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
        # Trainer.predict builds the loader again, around a wrapper of its sampler.
        batch_sampler = getattr(batch_sampler, "_batch_sampler", batch_sampler)
        if not isinstance(batch_sampler, Sampler):
            raise SamplerConfigError(
                f"batch_sampler={shown(batch_sampler)} is not a megasamplers sampler, so its position is unknown."
            )
        for name, neutral in _NEUTRAL.items():
            if (value := dataloader_kwargs.pop(name, neutral[0])) not in neutral:
                raise SamplerConfigError(
                    f"{name}={shown(value)} can't be used: the sampler decides that. Leave it out."
                )
        try:
            super().__init__(dataset, batch_sampler=batch_sampler, **dataloader_kwargs)
        except ValueError as error:
            raise SamplerConfigError(f"The DataLoader options don't work: {error}") from None
        _check_length(dataset, batch_sampler.total_samples)
        if batch_sampler._built:
            _check_no_rank_starves(batch_sampler._built, batch_sampler.consumed_samples)
        # predict would repeat the arguments it has recorded, and give batch_sampler twice. Now it reads attributes.
        if "batch_sampler" in vars(self).get("__pl_saved_arg_names", ()):
            del vars(self)["__pl_saved_args"]
        batch_sampler._rewinds = False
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
        return self.batch_sampler._walk(Span(), self._fetch)

    def global_batches(self) -> Iterator[GlobalBatch]:
        """One GlobalBatch for each step, for ever. A step counts as consumed once it has been yielded."""
        _check_no_rank_starves(self.batch_sampler._plan(), self.consumed_samples, micro_batches=True)
        return checked_steps(self, self._steps())

    def _steps(self) -> Iterator[GlobalBatch]:
        sampler = self.batch_sampler
        while True:
            micro_batches: list[Any] = []
            padding: list[list[bool]] = []
            for batch in self:
                steps, count, rows = sampler._built.steps, self.consumed_samples, len(self.is_padding)
                size = sampler.micro_batch_size or rows
                micro_batches += self._micro_batches(batch)
                padding += [self.is_padding[start : start + size] for start in range(0, rows, size)]
                if steps.floor(count) == count:
                    yield GlobalBatch(micro_batches, steps.count(count), count, padding)
                    micro_batches, padding = [], []

    def _micro_batches(self, batch: Any) -> list[Any]:
        """The latest batch as micro-batches. That of a batch sampler is the rank's whole share of a step."""
        sampler, rows = self.batch_sampler, len(self.is_padding)
        if not sampler._built.layout.whole_steps:
            return [batch]
        return split(batch, rows, sampler.micro_batch_size or rows, self.collate_fn)

    def _fetch(self, plan: Plan, span: Span) -> Iterator[tuple[int, Any]]:
        _check_no_rank_starves(plan, span.start)
        if not self.batch_sampler._has_own_loop:
            self.batch_sampler._pass_begins(plan, span)
        inner = self._inner if self._inner is not None and self.persistent_workers else self._new_inner()
        inner.sampler.requests = requests(self.batch_sampler, plan, span)  # type: ignore[attr-defined]
        # torch draws the workers' seeds from the global RNG unless it is given a generator.
        entropy = hashlib.sha256(repr((torch.initial_seed(), self.batch_sampler.data_parallel_rank, span)).encode())
        inner.generator = self.generator or torch.Generator().manual_seed(int(entropy.hexdigest()[:15], 16))
        self._inner = inner
        try:
            for fetched in inner:
                self.is_padding = fetched.padding
                yield fetched.count, fetched.batch
        except Exception:
            self._inner = None  # A persistent worker may have died. The next pass starts new ones.
            raise

    def _new_inner(self) -> DataLoader[Fetched]:
        fetcher = Fetcher(self.dataset, self.collate_fn, self.worker_init_fn)
        options = {name: getattr(self, name) for name in _PASSED_ON}
        return DataLoader(fetcher, batch_size=None, sampler=Feed(), worker_init_fn=start_worker, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "_is_accelerate_prepared" and self.batch_sampler.data_parallel_size > 1:  # Accelerate asks first.
            raise SamplerConfigError(
                "accelerator.prepare would split this loader's batches among the ranks a second time.\n"
                "Use megasamplers.integrations.accelerate.prepare(accelerator, loader)."
            )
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


def _check_no_rank_starves(plan: Plan, start: int, micro_batches: bool = False) -> None:
    if plan.ever_starves_a_rank(start, micro_batches):
        raise SamplerConfigError(
            f"With drop_last=False, the last batch of total_samples={plan.order.total_samples} leaves some rank with "
            "nothing to load.\nUse padding (pad_samples_to_global_batch_size=True, or EvaluationSampler) or "
            "drop_last=True."
        )
