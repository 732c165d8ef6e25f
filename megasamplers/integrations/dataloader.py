"""torch's own DataLoader, whose workers read a sampler ahead of training."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any

from megasamplers._adapters import frame_of
from megasamplers.integrations.torchdata import StatefulPass
from megasamplers.sampling.cursor import Cursor
from megasamplers.sampling.plan import Pass
from megasamplers.sampling.sampler import Sampler, cursor_of


def counting_arrivals(caller: FrameType, sampler: Sampler, batches: Generator[Any, None, None]) -> Iterator[Any]:
    """Keeps the sampler's count at what the loader has delivered."""
    reader = caller.f_locals.get("self")
    if type(reader).__module__.startswith("torchdata."):  # It takes the sampler's state as it reads ahead.
        return StatefulPass(caller, sampler, batches)
    if not frame_of(caller, "torch.utils.data.dataloader", "_reset", within=1):
        return batches
    ahead = (getattr(reader, "_prefetch_factor", 0) or 0) * getattr(reader, "_num_workers", 0)
    return _ReadAhead(cursor_of(sampler, planned=False), batches, ahead) if ahead else batches


class _ReadAhead(Iterator[Any]):
    """torch asks for `ahead` batches at once, and then for one more as it delivers each, also past the end."""

    def __init__(self, cursor: Cursor, batches: Iterator[Any], ahead: int) -> None:
        self._cursor, self._batches, self._ahead = cursor, batches, ahead
        self._pass: Pass | None = None
        self._counts: deque[int] = deque(maxlen=ahead + 1)

    def __next__(self) -> Any:
        cursor = self._cursor
        try:
            return next(self._batches)
        finally:
            self._pass = self._pass or cursor.last_pass
            if self._pass and self._pass is cursor.last_pass:  # Or else it has been moved since.
                self._counts.append(cursor.count)
                cursor.received = self._counts[0] if len(self._counts) > self._ahead else self._pass.start
