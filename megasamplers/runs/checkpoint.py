"""Finds a sampler's state in a torch or Lightning checkpoint, without running or importing anything that it names."""

from __future__ import annotations

import contextlib
import io
import pickle
import zipfile
from collections import deque
from typing import IO, Any

from megasamplers._values import MAX_DEPTH
from megasamplers.errors import SamplerConfigError

MAX_PICKLE = 256 * 2**20  # Without the tensors, which a checkpoint keeps in other members of its archive.


class _Inert(dict):
    """Stands in for every class and function in the file. It keeps dict items, so an OrderedDict can be searched."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def _ignore(self, *arguments: Any) -> None:
        pass

    __call__ = append = extend = add = _ignore

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


def attributes_of(node: Any) -> dict[str, Any]:
    """Those of an object in a checkpoint, such as an argparse.Namespace."""
    attributes = getattr(node, "attributes", None)
    return attributes if isinstance(attributes, dict) else {}


class _Unpickler(pickle.Unpickler):
    """torch.load(weights_only=True) would refuse most Lightning checkpoints, and read every tensor of the others."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How bytes are pickled, such as a LoaderState's.
            return lambda text, _: str.encode(text, "latin-1")
        return type("Inert", (_Inert,), {})  # A new one each time, because a pickle may set attributes on it.

    def persistent_load(self, identifier: Any) -> None:
        return None


def is_checkpoint(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) in (b"PK", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
    except OSError:
        return False  # The text reader will say what is wrong.


def read_checkpoint(path: str, part: IO[bytes] | None = None) -> Any:
    """The file, or else `part` of it."""
    try:
        with part or open(path, "rb") as file:
            if file.read(2) != b"PK":
                file.seek(0)
                stream = io.BytesIO(file.read(MAX_PICKLE))
                first = _Unpickler(stream).load()
                # torch's old format begins with a magic number, and has two more pickles before the object.
                return [_Unpickler(stream).load() for _ in range(3)][-1] if isinstance(first, int) else first
            with zipfile.ZipFile(file) as archive:
                (member,) = (info for info in archive.infolist() if info.filename.endswith("/data.pkl"))
                if member.file_size > MAX_PICKLE:
                    raise ValueError("apart from its tensors it is larger than the limit of 256 MiB")
                return _Unpickler(io.BytesIO(archive.read(member))).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise SamplerConfigError(f"{path} is damaged, or is not a torch checkpoint: {error}.") from None


def states_in(tree: Any) -> dict[str, dict[str, Any]]:
    """Every sampler state in nested dicts and lists, by its path of keys."""
    found, seen = {}, set()
    unpacked = []  # Kept, so that no other object gets an id in `seen`.
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), tree)])
    while queue:
        path, node = queue.popleft()
        if id(node) in seen or len(path) > MAX_DEPTH:
            continue
        seen.add(id(node))
        packed = node.get("bytes") if isinstance(node, dict) and len(node) == 1 else None
        if isinstance(packed, bytes) and packed.startswith(b"PK"):  # As a LoaderState saves it.
            with contextlib.suppress(SamplerConfigError):  # It may be any other archive.
                unpacked.append(node := read_checkpoint("", io.BytesIO(packed)))
        if isinstance(node, dict) and "consumed_samples" in node and ("version" in node and "name" not in node):
            found["/".join(path)] = dict(node)
            if "order" in node:
                continue
        items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ()
        queue += [((*path, str(key)), value) for key, value in items if isinstance(value, dict | list | tuple)]
    # A wrapper's own state may have the same two keys. It is the best guess only if nothing better was found.
    return {path: state for path, state in found.items() if "order" in state} or found
