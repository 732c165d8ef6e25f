"""From texts to ids. `tokenizers` defines them, and gigatoken gives them faster for as long as it agrees."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from megasamplers.documents.writing import Documents

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SAMPLES, _SAMPLE_LENGTH = 8, 1000  # For each chunk, of which that is about 1%.
_RENEW_AFTER = 2**26  # Characters. gigatoken remembers every word that it has met, with no limit.
# gigatoken ignores some settings without a word, and a sample may not hold the text that shows it.
_PROBES = (
    "",
    " ",
    "It's 1234567  O'CLOCK\n\nnow\r\n\t!'s ",
    " e\u0301 \xe9 \ufb01 \u0130\xa0\u4e2d\u6587 \U0001f600\u200d\0",
)


class DisagreementError(Exception):
    """gigatoken has failed, or given other ids than `tokenizers`."""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, eod: int) -> None:
        self.tokenizer, self.eod = tokenizer, eod
        self.dtype = np.dtype("<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<i4")
        self._fast: Callable[[str], np.ndarray] | None = None
        self._characters = 0

    def try_gigatoken(self) -> bool:
        """Whether it is installed, takes this tokenizer, and agrees on the probes."""
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        size = self.tokenizer.get_vocab_size()
        words = self.tokenizer.decode(list(range(0, size, size // 2000 + 1)))  # These show where it splits text.
        with contextlib.suppress(DisagreementError):
            self._quickly([], [*_PROBES, words, *(f"{token}a {token} b{token}c" for token in added)])
            return True
        return False

    def encode(self, texts: list[str], fast: bool) -> Documents:
        rows = self._quickly(texts, _sample(texts)) if fast else self._exactly(texts)
        lengths = np.array([len(row) for row in rows], np.int64)
        tokens = np.concatenate([np.empty(0, np.uint32), *rows]).astype(self.dtype)
        return Documents(np.insert(tokens, lengths.cumsum(), self.eod), (lengths + 1).tolist())

    def _exactly(self, texts: list[str]) -> list[np.ndarray]:
        return [
            np.array(row.ids, np.uint32) for row in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _quickly(self, texts: list[str], sample: list[str]) -> list[np.ndarray]:
        try:
            if self._fast is None or self._characters > _RENEW_AFTER:
                import gigatoken

                self._fast, self._characters = None, 0
                self._fast = gigatoken.Tokenizer.from_json(self.tokenizer.to_str()).encode
            self._characters += sum(map(len, texts))
            if all(map(np.array_equal, map(self._fast, sample), self._exactly(sample))):
                return list(map(self._fast, texts))
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException:  # A panic in Rust is no Exception.
            pass
        raise DisagreementError


def _sample(texts: list[str]) -> list[str]:
    choose = random.Random(sum(map(len, texts)))
    chosen = choose.choices(texts, k=_SAMPLES) if texts else []
    starts = (choose.randint(0, max(len(text) - _SAMPLE_LENGTH, 0)) for text in chosen)
    return list({text[start : start + _SAMPLE_LENGTH] for text, start in zip(chosen, starts, strict=True)})
