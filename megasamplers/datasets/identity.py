"""What a loader asks of a dataset that has `get_in_epoch`. Any other dataset is only indexed."""

from __future__ import annotations

import json
import warnings
from typing import Any

from megasamplers._values import MAX_DEPTH, differences
from megasamplers.datasets.megatron.edits import MegatronIdentity, megatron_identity
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders import Order
from megasamplers.sampling.plan import Plan


class Identity:
    """A dataset's fingerprint, and the rule for which saved ones it can go on from."""

    def __init__(self, fingerprint: Any) -> None:
        try:
            self.fingerprint = json.loads(json.dumps(fingerprint, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SamplerConfigError(f"The dataset's fingerprint must be made of JSON types: {error}.") from None

    def check(self, saved: Any, past: Plan, count: int) -> None:
        """Raises unless a run that has followed `past` up to `count`, over the data `saved`, can go on here."""
        if saved != self.fingerprint:
            raise StateMismatchError(
                f"The state was saved over other data: {'; '.join(differences(saved, self.fingerprint))}.\nGoing on "
                "would repeat and skip tokens. Restore the data, or pass strict=False to take the position alone."
            )


def knows_epochs(dataset: Any) -> bool:
    """Asks the class: a wrapper that forwards unknown attributes would otherwise be bypassed, with its transforms."""
    return callable(getattr(type(dataset), "get_in_epoch", None))


def identity_of(dataset: Any) -> Identity | MegatronIdentity | None:
    fingerprint = getattr(dataset, "fingerprint", None) if knows_epochs(dataset) else None
    return megatron_identity(dataset) if fingerprint is None else Identity(fingerprint)


def warn_if_epochs_are_lost(dataset: Any) -> None:
    name = type(dataset).__name__
    if knows_epochs(dataset):
        nearest = next(vars(cls) for cls in type(dataset).__mro__ if {"get_in_epoch", "__getitem__"} & {*vars(cls)})
        if "get_in_epoch" not in nearest:
            warnings.warn(
                f"{name}.__getitem__ won't be called: the loader asks get_in_epoch. Override that.", stacklevel=3
            )
        return
    level = [] if isinstance(getattr(dataset, "order", None), Order) else [dataset]  # That one chooses the epochs.
    for _ in range(MAX_DEPTH):
        level = list({id(part): part for wrapper in level for part in _wrapped_by(wrapper)}.values())
        for hidden in filter(knows_epochs, level):
            warnings.warn(
                f"{name} hides the get_in_epoch and the fingerprint of the {type(hidden).__name__} inside it, so every "
                "epoch will have the same rows, and state won't notice other data. Use a Corpus to join datasets, or "
                "give the wrapper a get_in_epoch(index, epoch).",
                stacklevel=3,
            )
            return


def _wrapped_by(wrapper: Any) -> list[Any]:
    """The attributes that may be datasets, under any name, and the parts of a concatenation."""
    attributes = getattr(wrapper, "__dict__", {})
    parts = attributes.get("datasets")
    candidates = [*attributes.values(), *(parts if isinstance(parts, list | tuple) else ())]
    return [part for part in candidates if hasattr(type(part), "__getitem__") and hasattr(part, "__dict__")]
