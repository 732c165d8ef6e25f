"""From tokens back to text. The `tokenizers` library reads only a JSON file, so a tokenizer's own code never runs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

import numpy as np

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError

Decode = Callable[[np.ndarray], str]


def read_tokenizer(name: str) -> Decode:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise SamplerConfigError(
            '--tokenizer needs the library tokenizers. Install the extra "text": pip install ".[text]"'
        ) from None
    path = os.path.expanduser(name)
    is_path = os.path.exists(path) or name.startswith(("/", ".", "~")) or name.endswith((".json", ".model"))
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    try:
        tokenizer = Tokenizer.from_file(path) if is_path else Tokenizer.from_pretrained(name)
    except Exception as error:  # It raises plain Exceptions, and so does the Hub's client.
        raise SamplerConfigError(
            f"--tokenizer {shown(name)} can't be read: {shown(str(error).strip().splitlines()[:1])[1:-1]}.\nGive a "
            "tokenizer.json, a folder that holds one, or the name of a model on the Hugging Face Hub that has one."
        ) from None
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
