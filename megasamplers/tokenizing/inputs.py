"""From the files, folders, patterns and URLs that were typed to the files of text that they name."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import fsspec

from megasamplers._urls import is_url, without_secrets
from megasamplers.documents import storage
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.tokenizer import INSTALL

_KINDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    ".parquet": "parquet",
}
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$", re.IGNORECASE)
_NOT_PROSE = (".csv", ".tsv", ".arrow", ".tar", ".zip", ".bin", ".idx")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")  # Not HTTP's Last-Modified, which counts whole seconds.


class Input(NamedTuple):
    path: str
    name: str  # For its pair: the path below the folder that was typed, without suffixes.
    kind: str
    size: int | None
    version: str | None  # While this stays the same, so does the content.

    @property
    def label(self) -> str:
        return without_secrets(self.path)

    @property
    def place(self) -> str:
        """The same from any working directory, and fit to be saved."""
        return hashlib.sha256(os.fsencode(storage.located(self.path))).hexdigest()


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def file_system(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if not is_url(path):
        return fsspec.filesystem("file"), storage.located(path)
    if not is_http(path):
        return fsspec.url_to_fs(path)
    import aiohttp

    # By default a whole download has to end within five minutes.
    return fsspec.url_to_fs(path, client_kwargs={"timeout": aiohttp.ClientTimeout(sock_connect=60, sock_read=300)})


@contextlib.contextmanager
def failures_of(path: str) -> Iterator[None]:
    try:
        yield
    except (SamplerConfigError, MemoryError):
        raise
    except ImportError as error:
        remedy = "Install the package that fsspec needs for it" if is_url(path) and not is_http(path) else INSTALL
        raise SamplerConfigError(f"Can't read {without_secrets(path)}: {error}.\n{remedy}.") from None
    except Exception as error:  # Each file system and each codec has errors of its own.
        reason = "it was not found" if isinstance(error, FileNotFoundError) else str(error) or type(error).__name__
        raise SamplerConfigError(
            f"Can't read {without_secrets(path)}: {without_secrets(reason).rstrip('.')}.\nCheck that it is there and "
            "whole, and that you may read it."
        ) from None


def find_inputs(typed: str, output: str, say: Callable[[str], None]) -> list[Input]:
    with failures_of(typed):
        folder, files = _listing(typed)
    if folder is None:
        return [_input(typed, os.path.basename(typed.partition("?")[0] if is_http(typed) else typed))]
    asked = re.search(r"\.\w+$", typed) if folder != typed else None  # A pattern may name another suffix.
    inputs, others = [], []
    for file in files:
        name = os.path.relpath(file, folder or ".")
        if asked or (_split(name)[1] in _KINDS and not _ABOUT_THE_DATA.fullmatch(os.path.basename(name))):
            inputs.append(_input(file, name))
        elif not (file.endswith((".bin", ".idx")) and storage.located(file).startswith(storage.located(output))):
            others.append(without_secrets(file))
    if not inputs:
        raise SamplerConfigError(
            f"There are no files of text in {without_secrets(typed)}.\nTheir names end in {', '.join(_KINDS)}, and a "
            'pattern such as "src/**/*.py" can name others.'
        )
    if others:
        say(f"Passing over {len(others):,} of the files in {without_secrets(typed)}, such as {others[0]}.")
    return inputs


def _listing(typed: str) -> tuple[str | None, list[str]]:
    """The folder that names are counted from, and the files. A single file has no such folder."""
    system, path = file_system(typed)
    if is_http(typed):  # There, "?" begins a query, and fsspec would take any page with links for a folder.
        wildcard, is_folder = re.match(r"[^?*]*\*", typed), typed.endswith("/")
    else:
        wildcard, is_folder = None if system.exists(path) else re.match(r"[^*?[]*[*?[]", typed), system.isdir(path)
    if not wildcard and not is_folder:
        return None, []
    folder = typed[: wildcard[0].rfind("/") + 1] if wildcard else typed
    if not is_url(typed):
        return folder, storage.list_files(typed, is_pattern=bool(wildcard))
    root = file_system(folder)[1].rstrip("/")
    found = system.glob(path, detail=True) if wildcard else system.find(path, detail=True)
    below = (file.removeprefix(root) for file, info in found.items() if info["type"] == "file")
    return folder, sorted(folder.rstrip("/") + file for file in below if "/." not in file and "?" not in file)


def _input(path: str, name: str) -> Input:
    with failures_of(path):
        system, inner = file_system(path)
        info = system.info(inner if is_url(path) else os.path.realpath(inner))
    stem, suffix = _split(name)
    if info["type"] != "file" or suffix in _NOT_PROSE:
        raise SamplerConfigError(
            f"{without_secrets(path)} is not a file of JSON Lines, Parquet or plain text.\nConvert it to one of those."
        )
    name = stem if suffix in _KINDS else stem + suffix
    visible = "/".join(part.lstrip(".") or "_" for part in name.split("/"))  # A corpus passes over hidden files.
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if info.get(key))
    return Input(path, visible, _KINDS.get(suffix, "text"), info.get("size"), version or None)


def _split(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(_COMPRESSED.sub("", name))
    return stem, suffix.lower()
