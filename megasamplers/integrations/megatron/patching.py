"""Replaces functions inside Megatron, once it is imported and only if they are as this release knows them."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from megasamplers.errors import SamplerConfigError


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """Scripts set variables and paths before they import Megatron, so it must not be imported for them."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


class _Watcher:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._then(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def require(module: Any, name: str, takes: str = "", calls: str = "") -> None:
    """Raises unless `module.name` has the parameters `takes`, in that order, and looks up the global names `calls`.

    With "..." at their end, more parameters may follow. A replacement that nothing calls would fail in silence.
    """
    function = getattr(module, name, None)
    if not callable(function):
        raise unknown_version(f"{module.__name__} has no function {name}")
    found, wanted = list(inspect.signature(function).parameters), takes.replace("...", "").split()
    if takes and (found[: len(wanted)] if takes.endswith("...") else found) != wanted:
        raise unknown_version(f"{name} takes ({', '.join(found)}), and not ({', '.join(takes.split())})")
    names = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
    for callee in calls.split():
        if callee not in names:
            raise unknown_version(f"{name} doesn't call {callee}")


def unknown_version(reason: str) -> SamplerConfigError:
    return SamplerConfigError(
        f"megasamplers doesn't recognise this version of Megatron: {reason}.\nIt knows megatron-core 0.19 and Megatron "
        "Bridge 0.6. Upgrade megasamplers, or use --dataloader-type external with external_iterator."
    )


def wrap(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the stock function, and then the arguments of the call."""
    stock = getattr(module, name)

    @functools.wraps(stock)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return replacement(stock, *arguments, **keywords)

    setattr(module, name, wrapper)
