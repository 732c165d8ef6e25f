"""A tokenizer by its name. Only JSON files are read, so a tokenizer's own code never runs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from megasamplers._files import read_tree
from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

INSTALL = 'Install the extra "text": pip install ".[text]"'


def load_tokenizer(name: str) -> Tokenizer:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise SamplerConfigError(f"--tokenizer needs the library tokenizers. {INSTALL}") from None
    if not hasattr(Tokenizer, "encode_batch_fast"):
        raise SamplerConfigError(f"--tokenizer needs a version of tokenizers from 0.20 and below 1. {INSTALL}")
    path = os.path.expanduser(name)
    try:
        tokenizer = Tokenizer.from_file(path if os.path.isfile(path) else _file(name, "tokenizer.json"))
    except Exception as error:  # It raises plain Exceptions, and so does the Hub's client.
        raise SamplerConfigError(
            f"--tokenizer {shown(name)} can't be read: {shown(str(error).strip().splitlines()[:1])[1:-1]}.\nGive a "
            "tokenizer.json, a folder that holds one, or the name of a model on the Hugging Face Hub that has one."
        ) from None
    # Some files turn these on, and every document would be cut or filled to one length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def end_of_document(name: str, tokenizer: Tokenizer, given: str | None) -> tuple[int, str]:
    """The id of the token that ends each document, and what chose it."""
    token: Any
    if given is not None:
        token, origin = int(given) if given.isdecimal() else given, "--eod-token"
    elif token := _setting(name, "tokenizer_config.json", "eos_token"):
        token, origin = token.get("content") if isinstance(token, dict) else token, "eos_token in tokenizer_config.json"
    elif (token := _setting(name, "config.json", "eos_token_id")) is not None:
        token, origin = (
            token[0] if isinstance(token, list) and len(token) == 1 else token,
            "eos_token_id in config.json",
        )
    else:
        raise SamplerConfigError(
            f"{name} has no eos_token in a tokenizer_config.json, and no eos_token_id in a config.json.\nSay which "
            "token ends each document with --eod-token."
        )
    number = tokenizer.token_to_id(token) if isinstance(token, str) else token
    if type(number) is not int or not 0 <= number < 2**31 or tokenizer.id_to_token(number) is None:
        raise SamplerConfigError(
            f"{origin} is {shown(token)}, which is not one token of {name}.\nGive --eod-token a token or its id."
        )
    return number, origin


def _file(name: str, file: str) -> str:
    path = os.path.expanduser(name)
    if os.path.exists(path) or name.startswith(("/", ".", "~")) or name.endswith((".json", ".model")):
        return os.path.join(os.path.dirname(path) if os.path.isfile(path) else path, file)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, file)


def _setting(name: str, file: str, key: str) -> Any:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = _file(name, file)
    except EntryNotFoundError:
        return None
    except Exception as error:
        raise SamplerConfigError(f"Can't fetch {file} of {name}: {error}\nTry again, or give --eod-token.") from None
    settings = read_tree(path) if os.path.exists(path) else None
    return settings.get(key) if isinstance(settings, dict) else None
