"""Keeps the ranks of a job on one listing, through the process group's key-value store.

No collective is used, because some ranks never build a corpus, and others build several.
"""

from __future__ import annotations

import hashlib
import json
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

from megasamplers.errors import SamplerConfigError
from megasamplers.remote.threads import Threads
from megasamplers.sampling.sampler import logger

T = TypeVar("T")
R = TypeVar("R")

_BETWEEN_LINES = 10.0  # Seconds. The first comes after half of that.
_PIECE = 2**22  # A TCPStore takes values of up to 8 MiB.


def shared(question: Any, answer: Callable[[], Any]) -> Any:
    """The first rank to ask works out the answer, and the others take it. Both are made of JSON types."""
    if not (store := _store(question)):
        return answer()
    if store.add("asked", 1) > 1:
        pieces = [store.get(f"piece {number}") for number in range(int(store.get("pieces")))]
        found, error = json.loads(zlib.decompress(b"".join(pieces)))
        if error:
            raise SamplerConfigError(error)
        return found
    try:
        found = answer()
    except BaseException as error:  # The others would wait for the store's timeout.
        _publish(store, None, str(error) if isinstance(error, SamplerConfigError) else f"Listing failed: {error!r}")
        raise
    _publish(store, found, None)
    return found


def for_each(function: Callable[[T], R], items: Sequence[T], progress: str, in_threads: bool) -> list[R]:
    """A step of the start-up. If it takes long, the log shows `progress` with the counts of items done and in all."""
    threads, found, said_at = Threads(), list[R](), time.monotonic() - _BETWEEN_LINES / 2
    try:
        futures = [threads.submit(function, item) for item in items] if in_threads else None
        while (done := len(found)) < len(items):
            if not futures:
                found.append(function(items[done]))
            elif wait([futures[done]], _BETWEEN_LINES / 10).done:
                found.append(futures[done].result())
            if time.monotonic() - said_at > _BETWEEN_LINES:
                said_at = time.monotonic()
                logger.warning(progress, len(found), len(items))
    finally:
        threads.close()
    return found


def _publish(store: Any, found: Any, error: str | None) -> None:
    data = zlib.compress(json.dumps([found, error]).encode(), 1)
    starts = range(0, len(data), _PIECE)
    for number, start in enumerate(starts):
        store.set(f"piece {number}", data[start : start + _PIECE])
    store.set("pieces", str(len(starts)))


def agree(names: list[str], position: int, data_parallel_size: int, listing: str) -> None:
    """Raises if another rank begins there with another listing, as it may if it listed before there was a group."""
    dist = sys.modules.get("torch.distributed")
    # If all ranks share the data, whatever they call it is one corpus. Otherwise there may be several.
    together = dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() == data_parallel_size
    if (store := _store([position, together or names])) and store.compare_set("seen", "", listing).decode() != listing:
        raise SamplerConfigError(
            "The ranks have listed different shards, so they would repeat and skip tokens. A file came, went or "
            "changed while the job started, or the nodes have different copies.\nStart again when every rank sees "
            "the same files."
        )


def _store(question: Any) -> Any:
    """Keys for this rank's n-th asking of a question, which it shares with every other rank's n-th."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    if dist.get_backend() == "fake":  # A dry run, with one process that stands for all.
        return None
    key = hashlib.sha256(json.dumps(question, default=str).encode()).hexdigest()[:24]
    store = dist.PrefixStore(f"megasamplers/{key}", dist.distributed_c10d._get_default_store())  # noqa: SLF001
    return dist.PrefixStore(str(store.add(f"rank {dist.get_rank()}", 1)), store)
