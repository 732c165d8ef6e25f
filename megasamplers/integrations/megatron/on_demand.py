"""Held-out loaders that start their workers when they are first read."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch


def drawn_seed() -> torch.Generator:
    """Each pass of a stock loader takes a number from the global generator, and all later draws depend on that."""
    generator = torch.Generator().set_state(torch.get_rng_state())
    torch.empty((), dtype=torch.int64).random_()
    return generator


def on_demand(loader: Any, settings: dict[str, Any]) -> Any:
    """Every rank has the corpus, and Megatron makes an iterator of each loader, but only the script knows who reads."""
    return _OnDemand(loader) if settings.get("name") == "corpus" and getattr(loader, "num_workers", 0) else loader


class _OnDemand:
    def __init__(self, loader: Any) -> None:
        self._loader, self._draws = loader, loader.generator is None

    def __iter__(self) -> Iterator[Any]:
        if self._draws:
            self._loader.generator, self._draws = drawn_seed(), not self._loader.persistent_workers
        return chain.from_iterable([self._loader])

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
