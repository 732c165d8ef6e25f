"""What a sampler learns of its dataset, so that it can refuse other data, and a use that would give wrong rows."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from megasamplers._values import all_or_nothing, differences
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.datasets.views import Views, parts_of
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.megatron_data.edits import megatron_identity
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.protocols import Identity
from megasamplers.sampling.sampler import Sampler, attach, cursor_of


class Fingerprint(Identity):
    """For a dataset that says what it is."""

    def __init__(self, fingerprint: Any, dataset: Any) -> None:
        self._dataset = dataset if hasattr(type(dataset), "as_saved") else None  # A load may have to change that one.
        try:
            self.fingerprint = json.loads(json.dumps(fingerprint, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SamplerConfigError(f"The dataset's fingerprint must be made of JSON types: {error}.") from None

    def check(self, saved: Any, past: Plan, count: int) -> None:
        if saved != self.fingerprint:
            raise StateMismatchError(
                f"The state was saved over other data: {'; '.join(differences(saved, self.fingerprint))}.\nGoing on "
                "would repeat and skip tokens. Restore the data, or pass strict=False to go on regardless."
            )

    @contextlib.contextmanager
    def as_saved(self, saved: Any) -> Iterator[int | None]:
        if self._dataset is None or (earlier := self._dataset.as_saved(saved)) is None:
            yield None
            return
        with all_or_nothing(self, self._dataset):
            vars(self._dataset).update(vars(earlier))
            self.fingerprint = saved
            yield len(earlier)


def identity_of(dataset: Any) -> Identity | None:
    fingerprint = getattr(dataset, "fingerprint", None) if knows_epochs(dataset) else None
    return megatron_identity(dataset) if fingerprint is None else Fingerprint(fingerprint, dataset)


def introduce(sampler: Sampler, dataset: Any) -> None:
    """Tells a sampler which dataset it orders. Raises if the two don't suit each other."""
    if getattr(sampler, "corpus", None) is dataset:
        return
    trains = not cursor_of(sampler, planned=False).from_zero and not hasattr(sampler, "corpus")
    if trains and any(hasattr(type(part), "is_weighted") and part.is_weighted for part in parts_of(dataset)):
        raise SamplerConfigError(
            f"The corpus has weights, which a {type(sampler).__name__} would ignore: it draws every row equally often."
            "\nUse name: corpus, or leave the weights out."
        )
    attach(sampler, dataset, identity_of(dataset) or Views({"": dataset}))


def check_epochs_are_kept(dataset: Any) -> None:
    name = type(dataset).__name__
    if knows_epochs(dataset):
        nearest = next(vars(cls) for cls in type(dataset).__mro__ if {"get_in_epoch", "__getitem__"} & {*vars(cls)})
        if "get_in_epoch" not in nearest:
            raise SamplerConfigError(
                f"{name}.__getitem__ would never be called, because the loader asks get_in_epoch.\nOverride "
                "get_in_epoch(index, epoch) in its place."
            )
    elif (hidden := next(filter(knows_epochs, parts_of(dataset)), None)) is not None:
        warnings.warn(
            f"{name} hides the get_in_epoch of the {type(hidden).__name__} inside it, so every epoch will have the "
            "same rows. Use a Corpus to join datasets, or give the wrapper a get_in_epoch(index, epoch).",
            stacklevel=3,
        )
