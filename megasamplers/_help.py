"""Lets `help()` show the arguments that one docstring leaves to another."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])
_SECTION = re.compile(r"^(Args|Raises):\n((?: .*\n)+)\n", re.MULTILINE)


def arguments_as_for(other: Any) -> Callable[[T], T]:
    """Completes a docstring's Args and Raises from those of `other`, in front of its example."""

    def complete(thing: T) -> T:
        if thing.__doc__:  # Not under python -OO.
            text, theirs = inspect.cleandoc(thing.__doc__), inspect.cleandoc(other.__doc__)
            known = _entries(theirs, "Args") | (own := _entries(text, "Args"))
            arguments = {name: known[name] for name in inspect.signature(thing).parameters if name in known} | own
            errors = _entries(theirs, "Raises") | _entries(text, "Raises")
            sections = f"Args:\n{''.join(arguments.values())}\nRaises:\n{''.join(errors.values())}\n"
            thing.__doc__ = _SECTION.sub("", text).replace(">>> ", f"{sections}>>> ", 1)
        return thing

    return complete


def _entries(text: str, section: str) -> dict[str, str]:
    lines = dict(_SECTION.findall(text)).get(section, "")
    return {name: entry for entry, name in re.findall(r"^(    \**(\w+):.*\n(?:     .*\n)*)", lines, re.MULTILINE)}
