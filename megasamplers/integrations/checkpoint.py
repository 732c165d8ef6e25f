"""A loader's state in a `torch.distributed.checkpoint`."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from megasamplers._values import flag, shown
from megasamplers.errors import SamplerConfigError, StateMismatchError

__all__ = ["LoaderState"]


class LoaderState:
    """Wraps a loader or a sampler for `torch.distributed.checkpoint`, so that it loads on any number of ranks.

    That package flattens a state into keys, and reads back only the keys that the live object has. A loader's state
    grows with its history, so this hands it over as one value. A load then does what `load_state_dict` does.

    Args:
        loader: A `ResumableLoader`, a `DispatchLoader` or a sampler.
        strict: With False, state that doesn't fit is no error: a load logs what will repeat, and takes its position.

    Raises:
        StateMismatchError: From a load, if the state is of another order or dataset.

    >>> config = {"name": "shuffled", "micro_batch_size": 2}
    >>> saved = LoaderState(build_dataloader(range(8), config, consumed_samples=4)).state_dict()
    >>> loader = build_dataloader(range(8), config)
    >>> LoaderState(loader).load_state_dict(saved)
    >>> loader.consumed_samples
    4
    """

    def __init__(self, loader: Any, *, strict: bool = True) -> None:
        if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
            raise SamplerConfigError(f"loader={shown(loader)} has no state. build_dataloader makes one that has.")
        self.loader, self._strict = loader, flag("strict", strict)

    def state_dict(self) -> dict[str, Any]:
        """The loader's state as bytes."""
        buffer = io.BytesIO()
        torch.save(self.loader.state_dict(), buffer)  # Not JSON: a dispatched loader's may have tensors.
        return {"bytes": buffer.getvalue()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, or raises and changes nothing."""
        try:
            saved = torch.load(io.BytesIO(state["bytes"]), weights_only=True)
        except (KeyError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise StateMismatchError(
                f"{shown(state)} is not the state of a LoaderState. Give a loader's own state to the loader."
            ) from None
        self.loader.load_state_dict(saved, **({} if self._strict else {"strict": False}))

    def __repr__(self) -> str:
        return f"LoaderState({self.loader!r})"


def shaped_as_saved(caller: FrameType, loader: Any, state: dict[str, Any]) -> dict[str, Any]:
    """`torch.distributed.checkpoint.load` reads only the keys that it is shown, so it is shown those that it saved."""
    nested = False
    while caller.f_code.co_name == "state_dict" and caller.f_back:  # An object that collects the whole job's state.
        caller, nested = caller.f_back, True
    if caller.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict_loader":
        return state
    try:
        from torch.distributed.checkpoint._traverse import set_element

        saved = caller.f_locals["storage_reader"].read_metadata().planner_data.values()
        paths = [path[1:] for path in saved if path[0] == caller.f_locals["key"]]
    except (ImportError, KeyError, AttributeError, OSError) as error:
        if nested:  # LoaderState comes this way too, and needs no keys.
            return state
        raise SamplerConfigError(
            f"The loader's keys in this checkpoint can't be listed ({error!r}).\nWrap the loader in "
            "megasamplers.integrations.checkpoint.LoaderState, both to save and to load."
        ) from None
    if nested:
        holders = {path[:-1] for path in paths if path[-1:] == ("consumed_samples",)}
        holders &= {path[:-2] for path in paths if path[-2:] == ("order", "kind")}
        if len(holders) != 1:  # Nothing says which of them is this loader.
            return state
        holder = holders.pop()
        paths = [path[len(holder) :] for path in paths if path[: len(holder)] == holder]
    shape: dict[str, Any] = {}
    for path in paths:
        set_element(shape, path, None)
    # The load overwrites every value, but an object that collects state may look at the count first.
    return shape | {key: state[key] for key in {"consumed_samples"} & {*shape}} or state
