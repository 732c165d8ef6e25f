"""From texts to ids. `tokenizers` defines them, and gigatoken gives them faster for as long as it agrees."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from megasamplers.documents.writing import Documents

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SAMPLES, _SAMPLE_LENGTH = 8, 1000  # For each chunk, of which that is about 1%.
_RENEW_AFTER = 2**26  # Characters. gigatoken remembers every word that it has met, with no limit.
_ASCII = bytes(range(128))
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
        self._agreed = np.zeros(sys.maxunicode + 1, bool)  # For each character.

    def try_gigatoken(self) -> bool:
        """Whether it is installed, takes this tokenizer, and agrees on the probes."""
        added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        size = self.tokenizer.get_vocab_size()
        words = self.tokenizer.decode(list(range(0, size, size // 2000 + 1)))  # These show where it splits text.
        return self._agrees([*_PROBES, words, *(f"{token}a {token} b{token}c" for token in added)])

    def encode(self, texts: list[str], fast: bool) -> Documents:
        safe = [fast and (text.isascii() or self._agrees_on_letters(text)) for text in texts]
        chosen = list(compress(texts, safe))
        quick = iter(self._quickly(chosen, _sample(chosen)) if chosen else ())
        exact = iter(self._exactly([text for text, is_safe in zip(texts, safe, strict=True) if not is_safe]))
        rows = [next(quick if is_safe else exact) for is_safe in safe]
        lengths = np.array([len(row) for row in rows], np.int64)
        tokens = np.concatenate([np.empty(0, np.uint32), *rows]).astype(self.dtype)
        return Documents(np.insert(tokens, lengths.cumsum(), self.eod), (lengths + 1).tolist())

    def _agrees_on_letters(self, text: str) -> bool:
        """They know different versions of Unicode, so a new letter may be punctuation to one. Samples miss that."""
        codes = np.frombuffer(text.encode().translate(None, _ASCII).decode().encode("utf-32-le"), "<u4")
        for code in set(codes[~self._agreed[codes]].tolist()):
            self._agreed[code] = self._agrees([f"a{code:c}'s 1{code:c} e{code:c}\u0323"])
        return bool(self._agreed[codes].all())

    def _agrees(self, sample: list[str]) -> bool:
        try:
            self._quickly([], sample)
        except DisagreementError:
            return False
        return True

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
    chosen = choose.choices(texts, k=_SAMPLES)
    starts = (choose.randint(0, max(len(text) - _SAMPLE_LENGTH, 0)) for text in chosen)
    return list({text[start : start + _SAMPLE_LENGTH] for text, start in zip(chosen, starts, strict=True)})
