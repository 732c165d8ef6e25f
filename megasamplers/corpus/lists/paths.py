"""Says what a path in a list of sources stands for: a prefix, shards, another list, or data that isn't tokens."""

from __future__ import annotations

import os
import re

from megasamplers._urls import is_url
from megasamplers._values import shown
from megasamplers.documents.shards import is_prefix, names_shards, prefix_of
from megasamplers.errors import SamplerConfigError

TOKEN_SUFFIXES = (".bin", ".ds", ".npy")
TOKENIZE_FIRST = "Tokenize it first, with `megasamplers tokenize`, and give the token files."
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")
_TEXT_SUFFIX = re.compile(r"\.(jsonl|ndjson|parquet|arrow|(jsonl?|txt)\.(gz|zstd?|bz2|xz))$", re.IGNORECASE)
_TEXT_START = re.compile(rb'PAR1|ARROW1|[\s\[]*\{.*"(text|content)"\s*:\s*"[^\d.]|\{.*\}\s*\n\{')
_PACKED_START = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")  # gzip, zstd, and zip, which .xlsx is.
_PLACEHOLDER = re.compile(r"\$?\{\w+\}")


def is_pair(path: str) -> bool:
    """Half a pair counts, so that the error can name the other half."""
    if is_url(full := os.path.expanduser(path)):  # That is a source of shards, whatever it names.
        return False
    return is_prefix(path) or (os.path.exists(f"{prefix_of(full)}.bin") and not os.path.exists(full))


def is_shards(path: str) -> bool:
    """Any text with a star is a pattern, so one counts only if its spaces and commas lie in a folder that exists."""
    if not names_shards(path):
        return False
    if is_url(path):
        return not (re.search(r"[\s,;\"']", path) or _PLACEHOLDER.search(path))
    if os.path.exists(full := os.path.expanduser(path)):
        return True
    folder = os.path.dirname(re.split(r"[*?\[]", full, maxsplit=1)[0])
    if re.search(r"^\[[^\]]*\]$|[\s,;\"']|^\w+:\[|^\[[^\]]*\[", full[len(folder) :]) or _PLACEHOLDER.search(path):
        return False
    return os.path.isdir(folder or ".")


def is_list(path: str) -> bool:
    """Whether it is a file of text. Raises for one that holds neither a list nor tokens."""
    if _TEXT_SUFFIX.search(path) and is_shards(path):
        raise SamplerConfigError(f"{path} is text data, not tokens. {TOKENIZE_FIRST}")
    if is_url(path):
        return path.lower().endswith(_LIST_SUFFIXES) and is_shards(path)
    if path.endswith(TOKEN_SUFFIXES) or not os.path.isfile(full := os.path.expanduser(path)):
        return False
    try:
        with open(full, "rb") as file:
            start = file.read(1024)
    except OSError as error:
        raise SamplerConfigError(f"Can't read {path}: {error.strerror}.") from None
    if _TEXT_START.match(start):
        raise SamplerConfigError(f"{path} is text data, not tokens. {TOKENIZE_FIRST}")
    if start.startswith(_PACKED_START):
        raise SamplerConfigError(f"{path} is compressed. Unpack it, or if it is a spreadsheet, save it as CSV.")
    return path.lower().endswith(_LIST_SUFFIXES) or not re.search(rb"[\x00-\x08]", start)


def source_named(path: str) -> tuple[str, tuple[str, ...]]:
    """A source's name, and for shards what to list."""
    if is_pair(path):
        return _prefix(path), ()
    if not names_shards(path) or _PLACEHOLDER.search(path):
        _refuse_placeholder(path)
    if not names_shards(path):
        return _prefix(path), ()
    if is_list(path):
        raise SamplerConfigError(
            f"{path} holds text, not tokens. If it is a list of sources, give it alone as data_path. If it is data: "
            + TOKENIZE_FIRST
        )
    return path, (path,)


def require_source(path: str) -> None:
    if not is_pair(path) and not is_shards(path):
        _refuse_placeholder(path)
        raise SamplerConfigError(
            f"data_path names {shown(path)}, but there is no {repr(_prefix(path)[:300])[1:-1]}.idx, and no such file "
            "or folder.\nGive a folder, a pattern, a token file, or the path that a .bin and an .idx share. A weight "
            "may come before it, and then a one-word label after it: 0.3 data/web_text_document web."
        )


def _refuse_placeholder(path: str) -> None:
    if (found := _PLACEHOLDER.search(path)) and not os.path.exists(os.path.expanduser(path)):
        raise SamplerConfigError(
            f"data_path names {shown(path)}, which still has the placeholder {found[0]}. Replace it with its value."
        )


def _prefix(path: str) -> str:
    return path[: len(path) - len(os.path.expanduser(path)) + len(prefix_of(os.path.expanduser(path)))]
