"""Takes a dispatched loader's shuffle back to where it was, or refuses a resume that would repeat samples."""

from __future__ import annotations

import base64
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from megasamplers._values import flag
from megasamplers.errors import StateMismatchError

Saved = dict[str, Any]


class Shuffle:
    """The generator of a loader's random sampler.

    Torch's samplers draw as the pass goes, and are replayed, so what counts is the generator before the pass.
    torchdata's draws at once and restores its own epoch, so what counts is the generator that later epochs will find.
    """

    def __init__(self, loader: Any, samplers: list[Any], stateful: bool) -> None:
        self._loader, self._stateful = loader, stateful
        torchs = [
            one for one in samplers if isinstance(one, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        ]
        torchdatas = [one for one in samplers if type(one).__module__.startswith("torchdata.")]
        self._replayed = next((one for one in torchs if not hasattr(one, "state_dict")), None)
        drawn = next((one for one in torchdatas if getattr(one, "replacement", None) is False), None)
        self._generator = getattr(drawn if stateful else self._replayed, "generator", None)

    def save(self) -> Saved | None:
        if self._generator is None or self._generator.device.type != "cpu":
            return None
        state = base64.b64encode(self._generator.get_state().numpy().tobytes()).decode()
        return {"generator": state, "has_workers": self._has_workers()}

    def check(self, saved: Saved | None, is_first_pass: bool) -> None:
        """For a resume inside an epoch. A generator that nothing has drawn from yet gives the first pass again."""
        if self._replayed is None or (self._replayed.generator is not None and is_first_pass):
            return
        if self._generator is None or saved is None:
            raise StateMismatchError(
                f"The state was saved inside an epoch, and the order that the loader's {type(self._replayed).__name__} "
                "had (shuffle=True makes one) can't be drawn again, so samples would repeat and others be missed.\n"
                "Use a ResumableLoader, or a plain DataLoader with generator=, from the run's start. To go on from "
                "this state with a new epoch, call set_epoch(state['epoch'] + 1) in place of loading it."
            )

    def restore(self, saved: Saved | None) -> None:
        if saved is None or self._generator is None:
            return
        state = _generator_state(saved)
        # A loader draws its workers' seed from the same generator, but not for workers that it has kept.
        if saved["has_workers"] != self._has_workers() and self._keeps_workers():
            self._loader._iterator = iter(self._loader) if saved["has_workers"] else None  # noqa: SLF001
        self._generator.set_state(state)

    def _keeps_workers(self) -> bool:
        return not self._stateful and getattr(self._loader, "persistent_workers", False)

    def _has_workers(self) -> bool:
        return self._keeps_workers() and self._loader._iterator is not None  # noqa: SLF001


def checked(saved: Any) -> Saved | None:
    try:
        if saved is not None:
            flag("has_workers", saved["has_workers"])
            torch.Generator().set_state(_generator_state(saved))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise StateMismatchError(f"The state's shuffle is damaged: {error!r}") from None
    return saved


def _generator_state(saved: Saved) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(saved["generator"])), dtype=torch.uint8)
