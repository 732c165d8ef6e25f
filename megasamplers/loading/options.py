"""The options of torch's DataLoader, in one list."""

from __future__ import annotations

from typing import Any, NamedTuple

from megasamplers._values import choice, flag, number, optional_whole, shown, whole
from megasamplers.errors import SamplerConfigError


class Option(NamedTuple):
    type: Any  # An `object` can't be written in YAML.
    default: Any = None
    needs_workers: bool = False


OPTIONS = {
    "num_workers": Option(int, 0),
    "pin_memory": Option(bool, False),
    "persistent_workers": Option(bool, False, needs_workers=True),
    "prefetch_factor": Option(int, needs_workers=True),
    "multiprocessing_context": Option(str, needs_workers=True),
    "timeout": Option(float, 0, needs_workers=True),
    **dict.fromkeys(["collate_fn", "worker_init_fn", "generator", "in_order", "pin_memory_device"], Option(object)),
}
WORKER_OPTIONS = tuple(OPTIONS)[:5]  # Those that trainers have settings of their own for.

# Lightning passes these, at values that mean nothing, when it copies a loader.
_NEUTRAL = {"batch_size": [1], "shuffle": [None, False], "sampler": [None], "drop_last": [False], "in_order": [True]}


def options_of(loader: Any, *but: str) -> dict[str, Any]:
    """What another loader needs in order to read as this one does."""
    return {name: getattr(loader, name) for name in OPTIONS if name not in ("in_order", *but)}


def options_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a config, checked. Setting num_workers=0 to debug shouldn't take more edits, so it drops some."""
    options = {key: _checked(key, settings[key]) for key in OPTIONS if settings.get(key) is not None}
    return {
        key: value for key, value in options.items() if options.get("num_workers") or not OPTIONS[key].needs_workers
    }


def _checked(key: str, value: Any) -> Any:
    if key == "num_workers":
        return whole(key, value, 0, 2**12)
    if key == "prefetch_factor":
        return optional_whole(key, value, 1, 2**20)
    if key in ("pin_memory", "persistent_workers", "in_order"):
        return flag(key, value)
    if key == "timeout":
        return float(number(key, value))
    if key == "multiprocessing_context" and isinstance(value, str):
        return choice(key, value, ("fork", "spawn", "forkserver"))
    if key in ("collate_fn", "worker_init_fn") and not callable(value):
        raise SamplerConfigError(f"{key} must be a function. Pass it by keyword: a config's text is never run.")
    return value


def without_neutral(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:  # type: ignore[operator]
            raise SamplerConfigError(f"{name}={shown(value)} can't be used: the sampler decides that. Leave it out.")
    return {name: value for name, value in options.items() if name not in _NEUTRAL}
