"""What a ResumableLoader asks for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from megasamplers.remote.files import Notes


class Request(NamedTuple):
    count: int  # type: ignore[assignment]  # consumed_samples once this batch has been delivered.
    indices: list[int]
    epochs: list[int]
    padding: list[bool]
    may_pad: bool  # If any batch can have padding, all get the mark, so that all have the same keys.
    stamp: tuple[int, int]  # For `Requests.still_wanted`.
    recipes: Mapping[int, Any] | None = None
    notes: Notes | None = None  # What has been read ahead for it.
