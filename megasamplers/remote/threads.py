"""Threads for requests. They are daemons, so that Ctrl-C and the end of a script never wait for a store."""

from __future__ import annotations

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from megasamplers.remote.patience import abandoned
from megasamplers.remote.stores import CONNECTIONS

T = TypeVar("T")


class Threads:
    """Like a ThreadPoolExecutor, whose own threads are joined at exit. Each call sees its caller's context."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._closed, self._started = threading.Event(), 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future, context = Future[T](), contextvars.copy_context()
        context.run(abandoned.set, self._closed)
        self._calls.put((future, lambda: context.run(function, *arguments)))
        if self._started < CONNECTIONS:
            self._started += 1
            threading.Thread(target=self._work, name="megasamplers-reader", daemon=True).start()
        return future

    def _work(self) -> None:
        while (call := self._calls.get()) and not self._closed.is_set():
            try:
                if call[0].set_running_or_notify_cancel():
                    call[0].set_result(call[1]())
            except BaseException as error:
                call[0].set_exception(error)

    def close(self) -> None:
        """Calls that haven't begun never will, and the others try no request again."""
        self._closed.set()
        for _ in range(self._started):
            self._calls.put(None)
