"""What loaders and samplers ask of a dataset. Only the first is needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeGuard


class Indexed(Protocol):
    """It also has a `len()`, unless it is endless and the config says how much of it is an epoch."""

    def __getitem__(self, index: int, /) -> Any: ...


class ByEpoch(Indexed, Protocol):
    """A dataset whose rows differ from epoch to epoch. It may leave out the two attributes."""

    collate_fn: Callable[[list[Any]], Any] | None  # Used unless the loader is given one.
    fingerprint: Any  # JSON types, which state holds in order to refuse other data.

    def get_in_epoch(self, index: int, epoch: int) -> Any:
        """The loader calls this in place of `dataset[index]`."""


def knows_epochs(dataset: object) -> TypeGuard[ByEpoch]:
    """Asks the class: a wrapper that forwards unknown attributes would otherwise be bypassed, with its transforms."""
    return callable(getattr(type(dataset), "get_in_epoch", None))
