"""Keeps the ranks of a job on one listing, through the process group's key-value store.

No collective is used, because some ranks never build a corpus, and others build several.
"""

from __future__ import annotations

import hashlib
import json
import sys
import zlib
from collections.abc import Callable
from typing import Any

from megasamplers.errors import SamplerConfigError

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
    key = hashlib.sha256(json.dumps(question, default=str).encode()).hexdigest()[:24]
    store = dist.PrefixStore(f"megasamplers/{key}", dist.distributed_c10d._get_default_store())  # noqa: SLF001
    return dist.PrefixStore(str(store.add(f"rank {dist.get_rank()}", 1)), store)
