"""The processes that encode chunks. They write nothing, so they can all work on one large input."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue

from megasamplers.documents.writing import Documents
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.encoding import DisagreementError, Encoder
from megasamplers.tokenizing.reading import Chunk, texts_in

Encoded = tuple[Documents, float | None]  # With how much of the input has been done.


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Each has a pipe of its own, which closes when either side dies.

    The standard pools share one, and wait for ever after a kill of the main process, or of a worker in mid-answer.
    """

    def __init__(self, encoder: Encoder, key: str, count: int) -> None:
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._processes, self._threads, self._ahead = [], ThreadPoolExecutor(count), 2 * count
        context, pipes = multiprocessing.get_context("fork"), []
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            self._idle.put(ours)
            self._processes.append(context.Process(target=_serve, args=(theirs, pipes, encoder, key), daemon=True))
            self._processes[-1].start()
            theirs.close()

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._threads.shutdown(cancel_futures=True)

    def encode(self, inputs: Iterable[Iterable[Chunk]], fast: bool) -> Iterator[Encoded | None]:
        """The chunks in order, with None after each input's. Errors wait their turn, so earlier inputs finish."""
        waiting: deque[Future[Encoded] | None] = deque()

        def collect(leave: int) -> Iterator[Encoded | None]:
            while len(waiting) > leave:
                future = waiting.popleft()
                yield future.result() if future else None

        for future in self._submitted(inputs, fast):
            waiting.append(future)
            yield from collect(self._ahead)
        yield from collect(0)

    def _submitted(self, inputs: Iterable[Iterable[Chunk]], fast: bool) -> Iterator[Future[Encoded] | None]:
        try:
            for chunks in inputs:
                yield from (self._threads.submit(self._ask, chunk, fast) for chunk in chunks)
                yield None
        except SamplerConfigError as error:
            failed: Future[Encoded] = Future()
            failed.set_exception(error)
            yield failed

    def _ask(self, chunk: Chunk, fast: bool) -> Encoded:
        pipe = self._idle.get()
        try:
            pipe.send((chunk, fast))
            answer = pipe.recv()
        except (EOFError, OSError):
            raise SamplerConfigError(
                "A worker has died, perhaps for want of memory.\nRun the command again, with fewer --workers."
            ) from None
        finally:
            self._idle.put(pipe)
        if isinstance(answer, Exception):
            raise answer
        return answer, chunk.share


def _serve(pipe: Connection, inherited: list[Connection], encoder: Encoder, key: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process.
    for other in inherited:
        other.close()
    with contextlib.suppress(EOFError, OSError):
        while True:
            chunk, fast = pipe.recv()
            pipe.send(_answer(chunk, fast, encoder, key))


def _answer(chunk: Chunk, fast: bool, encoder: Encoder, key: str) -> Documents | Exception:
    try:
        return encoder.encode(texts_in(chunk, key), fast)
    except (SamplerConfigError, DisagreementError, MemoryError) as error:
        return error
    except Exception as error:  # The library raises plain ones, as for a word that it has no token for.
        return SamplerConfigError(f"The tokenizer fails on {chunk.input.label}: {error}")
