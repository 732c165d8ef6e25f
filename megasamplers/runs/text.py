"""From tokens back to text."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np

from megasamplers._values import shown
from megasamplers.tokenizing.tokenizer import load_tokenizer

Decode = Callable[[np.ndarray], str]


def read_tokenizer(name: str) -> Decode:
    tokenizer = load_tokenizer(name)
    size, warned = max(tokenizer.get_vocab().values(), default=-1) + 1, False

    def decode(tokens: np.ndarray) -> str:
        nonlocal warned
        inside = (tokens >= 0) & (tokens < size)
        if not (warned or inside.all()):  # The library would leave them out without a word.
            warned = True
            warnings.warn(
                f"The data has the token {tokens[~inside][0]}, but {shown(name)} has only {size:,}. The text leaves "
                "such tokens out. Is this the run's tokenizer?",
                stacklevel=1,
            )
        return tokenizer.decode(tokens[inside].astype(np.int64).tolist(), skip_special_tokens=False)

    return decode
