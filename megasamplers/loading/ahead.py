"""Reads rows from a store long before they are due, in threads of the main process.

Only the bytes are read. They go with the request to whoever makes the row, and that may be a worker.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, Protocol

from megasamplers.loading.requests import Request
from megasamplers.remote.files import Notes, notes
from megasamplers.remote.threads import Threads
from megasamplers.sampling.sampler import logger

# The rows ahead. They start few, so that a short pass wastes little, and grow by one for so many that are handed out.
_FIRST, _MOST, _GROWTH = 96, 1024, 32
_MOST_TOKENS = 2**24
_WORTH_A_LINE, _BETWEEN_LINES = 1.0, 30.0  # Seconds.


class Remote(Protocol):
    """A dataset that may have rows in a store."""

    @property
    def remote_row_length(self) -> int:
        """Their tokens, or 0 if it has none."""

    def read_ahead(self, index: int, epoch: int, recipe: Any) -> None:
        """Reads what making that row would."""


class ReadAhead:
    def __init__(self, dataset: Remote) -> None:
        self._dataset, self._threads, self._urgent = dataset, Threads(), Threads()
        self._most = max(min(_MOST, _MOST_TOKENS // dataset.remote_row_length), 1)
        self._reads: dict[tuple[int, int], Future[Notes]] = {}
        self._handed_out, self._waited, self._said_at = 0, 0.0, -_BETWEEN_LINES

    def over(self, requests: Iterator[Request]) -> Iterator[Request]:
        """The requests, each with its bytes. After `reweight` they are others, but mostly for rows that are here."""
        earlier, self._reads = self._reads, {}
        waiting, rows = deque[tuple[Request, list[Future[Notes]]]](), 0
        while True:
            while len(waiting) < 2 or rows < min(_FIRST + self._handed_out // _GROWTH, self._most):
                if (request := next(requests, None)) is None:
                    break
                waiting.append((request, [self._begun(request, row, earlier) for row in _rows(request)]))
                rows += len(request.indices)
            while earlier:
                earlier.popitem()[1].cancel()
            if not waiting:
                return
            if not self._handed_out:  # A slow answer among the first would otherwise have no lead.
                for read in (read for _, reads in waiting for read in reads):
                    if self._wait_for(read, "The first batch", counts=False).exception():
                        break
            request, reads = waiting.popleft()
            found = Notes()
            for row, read in zip(_rows(request), reads, strict=True):
                # The store may have come back since it failed. If not, the queue is hours of hopeless reads.
                if self._handed_out and (read.cancel() or (read.done() and read.exception())):
                    read = self._urgent.submit(self._read, request, row)
                found |= self._wait_for(read, "Training").result()
                self._reads.pop(row, None)
            rows, self._handed_out = rows - len(reads), self._handed_out + max(len(reads), 1)
            yield request._replace(notes=found)

    def close(self) -> None:
        self._threads.close()
        self._urgent.close()

    def _begun(self, request: Request, row: tuple[int, int], earlier: dict[tuple[int, int], Any]) -> Future[Notes]:
        self._reads[row] = earlier.pop(row, None) or self._threads.submit(self._read, request, row)
        return self._reads[row]

    def _read(self, request: Request, row: tuple[int, int]) -> Notes:
        notes.set(found := Notes())
        self._dataset.read_ahead(*row, request.recipes and request.recipes.get(row[0]))
        return found

    def _wait_for(self, read: Future[Notes], who: str, counts: bool = True) -> Future[Notes]:
        """Short waits are added up, so that a store that is always a little too slow shows too."""
        began = time.monotonic()
        while not read.done() and not wait([read], timeout=_BETWEEN_LINES / 3).done:
            logger.warning("%s has waited %.0f s for storage, and is still waiting.", who, time.monotonic() - began)
        now = time.monotonic()
        self._waited += (now - began) * counts
        if self._waited >= _WORTH_A_LINE and (now - self._said_at >= _BETWEEN_LINES or now - began >= _WORTH_A_LINE):
            logger.warning("%s has waited %.1f s for storage.", who, self._waited)
            self._waited, self._said_at = 0.0, now
        return read


def _rows(request: Request) -> Iterator[tuple[int, int]]:
    return zip(request.indices, request.epochs, strict=True)
