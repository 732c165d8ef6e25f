"""A token budget's `lengths`, from wherever a config says that they are."""

from __future__ import annotations

import os
import re
import zipfile
from typing import Any

import numpy as np

from megasamplers._values import listed, shown, suggestion, whole
from megasamplers.config.blend import is_number
from megasamplers.errors import SamplerConfigError

_FORMS = "Give a .npy or .npz file, a text file with one number for each sample, or a Hugging Face dataset's column."


def names_a_place(given: Any) -> bool:
    """Whether this is the name of a file or a column, and not the lengths themselves."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    first = re.search(r"""[^\s,\[\]()'"]+""", given)
    return bool(first and not is_number(first[0])) or os.path.isfile(given)


def read_lengths(given: Any, dataset: Any) -> Any:
    if not names_a_place(given):
        return _from_text("lengths", given) if isinstance(given, str) else given
    columns = getattr(dataset, "column_names", None) or []
    if given in columns:
        return dataset[given][:]
    from megasamplers._files import read_text  # It imports yaml, which a sampler does without.

    path, name = os.path.expanduser(given), f"lengths={shown(str(given))}"
    if not os.path.isfile(path):
        hint = suggestion(str(given), columns)
        raise SamplerConfigError(f"{name} is neither a file nor a column of the dataset.{hint} {_FORMS}")
    try:
        with open(path, "rb") as file:
            start = file.read(6)
        if start == b"\x93NUMPY":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if start.startswith(b"PK"):
            return _from_archive(path)
        return _from_text("an entry", read_text(path))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SamplerConfigError(f"{name} can't be read: {str(error).rstrip('.')}.\n{_FORMS}") from None


def _from_text(name: str, text: str) -> list[int]:
    return [whole(name, length) for length in listed(name, text)]


def _from_archive(path: str) -> Any:
    with np.load(path, allow_pickle=False) as arrays:
        if len(arrays.files) != 1 and "lengths" not in arrays.files:
            raise ValueError(f"it holds {shown(arrays.files)}, and none is named lengths")
        return arrays["lengths" if "lengths" in arrays.files else arrays.files[0]]
