"""The refusals that the key `allow` lifts, and how a refusal on one rank ends all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from megasamplers.config.launch import RESTART_KEYS, SIZE_KEYS
from megasamplers.errors import SamplerConfigError

T = TypeVar("T")

RISKS = ("logits", "other_rows", "repeated_rows", "unchecked_edit", "unread_rows")
LAUNCHER_KEYS = (*RESTART_KEYS, "log_sources", *SIZE_KEYS)  # Not for the sampler.


def allows(settings: Mapping[str, Any], risk: str) -> bool:
    """`strict=false` lifts whatever would refuse a checkpoint, so the rest of its state can still be used."""
    about_the_checkpoint = risk in ("unchecked_edit", "unread_rows")
    return risk in settings.get("allow", ()) or (about_the_checkpoint and not settings.get("strict", True))


class DataEnd(NamedTuple):
    """No step may take Megatron's count of samples past `consumed_samples`."""

    consumed_samples: int
    message: str


class Refusals:
    """Only the ranks with a dataset can see most faults. If they alone raised, the others would wait for a time-out."""

    def __init__(self) -> None:
        self.end: DataEnd | None = None
        self._sharing = False
        self._held: SamplerConfigError | None = None

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """All ranks must enter this. At its end they all raise what any has held back, and all know `end`."""
        self._sharing, self._held = True, None
        try:
            yield
        finally:
            self._sharing = False
        theirs, self.end = _of_first_rank(self._held), _of_first_rank(self.end)
        if error := self._held or theirs:
            raise error

    def held(self, attempt: Callable[[], T], otherwise: T) -> T:
        """A rank that has refused goes on as one without data, so that it meets the others in Megatron's broadcast."""
        try:
            return attempt()
        except SamplerConfigError as error:
            if not self._sharing:
                raise
            self._held = self._held or error
            return otherwise

    def check_step(self, consumed_samples: int) -> None:
        from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

        if self.end and consumed_samples + get_current_running_global_batch_size() > self.end.consumed_samples:
            raise SamplerConfigError(self.end.message)


def _of_first_rank(value: T | None) -> T | None:
    """The value of the lowest rank that has one. Gathering all of them would be slow on thousands of ranks."""
    if not dist.is_initialized():
        return value
    nobody = dist.get_world_size()
    first = torch.tensor([nobody if value is None else dist.get_rank()], device="cuda")  # As Megatron's own flags are.
    dist.all_reduce(first, dist.ReduceOp.MIN)
    values = [value]
    if first.item() != nobody:
        dist.broadcast_object_list(values, src=int(first.item()))
    return values[0]
