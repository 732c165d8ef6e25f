"""The processes that encode chunks. They write nothing, so they can all work on one large input."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from megasamplers.documents.writing import Documents
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.encoding import DisagreementError, Encoder
from megasamplers.tokenizing.reading import Chunk, texts_in

Encoded = tuple[Documents, float | None]  # With how much of the input has been done.
_encoder: Encoder  # In a worker.


class Workers(contextlib.AbstractContextManager["Workers"]):
    def __init__(self, encoder: Encoder, key: str, count: int) -> None:
        self._key, self._ahead = key, 2 * count
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (encoder,))
        self._pool.submit(int).result()  # Forks now, before there is a lock or a download to inherit.

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def encode(self, inputs: Iterable[Iterable[Chunk]], fast: bool) -> Iterator[Encoded | None]:
        """The chunks in order, with None after each input's. Errors wait their turn, so earlier inputs finish."""
        waiting: deque[Future[Encoded] | None] = deque()

        def collect(leave: int) -> Iterator[Encoded | None]:
            while len(waiting) > leave:
                future = waiting.popleft()
                yield future.result() if future else None

        try:
            for future in self._submitted(inputs, fast):
                waiting.append(future)
                yield from collect(self._ahead)
            yield from collect(0)
        except BrokenProcessPool:
            raise SamplerConfigError(
                "A worker was killed, perhaps for want of memory.\nRun the command again, with fewer --workers."
            ) from None

    def _submitted(self, inputs: Iterable[Iterable[Chunk]], fast: bool) -> Iterator[Future[Encoded] | None]:
        try:
            for chunks in inputs:
                yield from (self._pool.submit(_encode, chunk, self._key, fast) for chunk in chunks)
                yield None
        except SamplerConfigError as error:
            failed: Future[Encoded] = Future()
            failed.set_exception(error)
            yield failed


def _start(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """After a SIGKILL of the main process, a pool's workers would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(chunk: Chunk, key: str, fast: bool) -> Encoded:
    texts = texts_in(chunk, key)
    try:
        return _encoder.encode(texts, fast), chunk.share
    except (DisagreementError, MemoryError):
        raise
    except Exception as error:  # The library raises plain ones, as for a word that it has no token for.
        raise SamplerConfigError(f"The tokenizer fails on {chunk.input.label}: {error}") from None
