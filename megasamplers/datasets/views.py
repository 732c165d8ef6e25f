"""Tells one view of a dataset from another with as many rows: another shuffle, or another random split.

Hugging Face's datasets and torch's Subset are such views. Neither has a fingerprint of ours, so a few rows stand in.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from megasamplers._values import MAX_DEPTH, differences, is_a
from megasamplers.datasets.protocols import knows_epochs
from megasamplers.errors import StateMismatchError
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.protocols import Identity

KIND = "views"
_ROWS, _MOST_VIEWS = 16, 64  # Saved samples depend on the first. The second bounds the start-up of a large blend.


class Views(Identity):
    """The views inside each of some named datasets. A name may come and go, as a corpus's sources do."""

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        found = ((name, view) for name, dataset in datasets.items() for view in _views_in(dataset))
        self._views: dict[str, list[Any]] = {name: [] for name in datasets}
        for name, view in islice(found, _MOST_VIEWS):
            self._views[name].append(view)
        self._is_whole = next(found, None) is None
        samples = {name: [_sample(view) for view in views] for name, views in self._views.items() if views}
        self.fingerprint = {"kind": KIND, "samples": samples} if samples else None

    def check(self, saved: Any, past: Plan, count: int) -> None:
        if not (isinstance(saved, dict) and saved.get("kind") == KIND):
            raise lost_fingerprint()
        for name in saved["samples"].keys() & self._views.keys():
            if len(self._views[name]) < len(saved["samples"][name]) and self._is_whole:
                raise lost_fingerprint()
            for before, view in zip(saved["samples"][name], self._views[name], strict=False):
                if found := _difference(before, view):
                    raise StateMismatchError(
                        f"The state was saved over another view of {name or 'the dataset'}: {found}.\nGoing on would "
                        "repeat and skip samples. Give every shuffle and random split the seed that it had, or pass "
                        "strict=False to go on regardless."
                    )


def lost_fingerprint() -> StateMismatchError:
    return StateMismatchError(
        "The state was saved over data with a fingerprint, but this dataset has none to compare, as when it is wrapped "
        "in another.\nIt may be other data. Give the dataset as it was, or pass strict=False to go on regardless."
    )


def _difference(before: dict[str, Any], view: Any) -> str:
    """Rows may have been appended, and columns added or removed."""
    if before["rows"] > len(view):
        return f"it had {before['rows']} rows, and has {len(view)} now"
    now = _sample(view, before["rows"])
    if now["view"] != before["view"]:
        return f"it was {before['view']}, and is {now['view']} now"
    shared = before["parts"].keys() & now["parts"].keys()
    if before["view"] == "a dataset of ours":
        return "; ".join(differences(before["parts"], now["parts"]))
    changed = sorted(name for name in shared if before["parts"][name] != now["parts"][name])
    return f"a sample of its rows differs in {', '.join(changed)}" if changed else ""


def _sample(view: Any, rows: int | None = None) -> dict[str, Any]:
    rows = len(view) if rows is None else rows
    places = sorted({(rows - 1) * place // (_ROWS - 1) for place in range(_ROWS)}) if rows else []
    if is_a(view, "datasets", "Dataset"):
        table = view.with_format("arrow")[places]  # As stored: no transform runs, and no image is decoded.
        kind, parts = "a table", {name: _digest(table[name].to_pylist()) for name in table.column_names}
    elif is_a(view, "torch.utils.data", "Subset"):
        kind, parts = "a Subset", {"indices": _digest([_plain(view.indices[place]) for place in places])}
    else:
        kind, parts = "a dataset of ours", {"fingerprint": _digest(view.fingerprint)}
    return {"view": kind, "rows": rows, "parts": parts}


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _digest(values: Any) -> str:
    return hashlib.sha256(repr(_without_folders(values)).encode()).hexdigest()[:12]


def _without_folders(value: Any) -> Any:
    """Images and sounds are stored with their paths, and the same data in another place is the same data."""
    if isinstance(value, dict):
        is_file = value.keys() == {"bytes", "path"}
        parts = value | {"path": os.path.basename(value["path"] or "")} if is_file else value
        return sorted((str(key), _without_folders(part)) for key, part in parts.items())
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_without_folders(part) for part in value]
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def _views_in(dataset: Any) -> Iterator[Any]:
    for part in parts_of(dataset):
        has_fingerprint = part is not dataset and knows_epochs(part) and getattr(part, "fingerprint", None) is not None
        if has_fingerprint or is_a(part, "datasets", "Dataset") or is_a(part, "torch.utils.data", "Subset"):
            yield part


def parts_of(dataset: Any, seen: set[int] | None = None, depth: int = 0) -> Iterator[Any]:
    """A dataset and those that it wraps: its attributes, also in a small dict, and the parts of a concatenation."""
    seen = set() if seen is None else seen
    seen.add(id(dataset))
    yield dataset
    has_fingerprint = knows_epochs(dataset) and getattr(dataset, "fingerprint", None) is not None
    chooses_epochs = hasattr(getattr(dataset, "__dict__", {}).get("order"), "sample_epochs")
    if depth == MAX_DEPTH or has_fingerprint or chooses_epochs or is_a(dataset, "datasets", "Dataset"):
        return
    attributes = getattr(dataset, "__dict__", {})
    listed = attributes.get("datasets")
    splits = (
        part for held in attributes.values() if isinstance(held, dict) and len(held) <= _ROWS for part in held.values()
    )
    for part in [*attributes.values(), *splits, *(listed if isinstance(listed, list | tuple) else ())]:
        is_dataset = hasattr(type(part), "__getitem__") and hasattr(part, "__dict__") and not isinstance(part, Mapping)
        if is_dataset and id(part) not in seen:
            yield from parts_of(part, seen, depth + 1)
