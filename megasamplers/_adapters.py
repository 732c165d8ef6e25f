"""Some frameworks probe a sampler or a loader, offer no hook, and show who they are only by calling.

This is the one place outside `integrations` that looks at a caller. What a framework then needs is in its adapter.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_HOOKS = {  # By event, and by the package that has called.
    "sampler_iterated": {"torch": "dataloader:counting_arrivals", "torchdata": "torchdata:StatefulPass"},
    "sampler_probed": {"accelerate": "accelerate.probes:check_prepared"},
    "loader_probed": {"accelerate": "accelerate.probes:answer_probe"},
    "loader_measured": {"transformers": "accelerate.probes:refuse_plain_trainer"},
    "loader_saved": {"torch": "checkpoint:shaped_as_saved"},
}


def tell(event: str, subject: Any, value: Any = None) -> Any:
    """For a method that a framework may have called. Returns `value`, or what that framework's adapter makes of it."""
    method = sys._getframe(1)
    caller = outside = method.f_back
    while outside and outside.f_code.co_name == method.f_code.co_name and not _hook_for(event, outside):
        outside = outside.f_back  # An override, or a wrapper's method of the same name.
    hook = outside and _hook_for(event, outside)
    return _resolved(hook)(caller, subject, value) if hook else value


def _hook_for(event: str, frame: FrameType) -> str | None:
    return _HOOKS[event].get(frame.f_globals.get("__name__", "").partition(".")[0])


@functools.cache
def _resolved(hook: str) -> Callable[[FrameType | None, Any, Any], Any]:
    return pkgutil.resolve_name(f"megasamplers.integrations.{hook}")


def frame_of(frame: FrameType | None, module: str, function: str | None = None, within: int = 100) -> FrameType | None:
    """For adapters: the nearest such frame among the `within` from `frame` up."""
    while frame and within:
        if frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name):
            return frame
        frame, within = frame.f_back, within - 1
    return None
