"""An object in a store, as it was when it was listed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar

from megasamplers.errors import SamplerConfigError
from megasamplers.remote.access import Access, survey
from megasamplers.remote.patience import RefusedError
from megasamplers.remote.stores import Info, Store

Notes = dict[tuple[str, int, int], bytes]  # By URL and range.

# What is read is noted here and taken from here, so that one thread can read a row ahead, and another make it.
notes: ContextVar[Notes | None] = ContextVar("notes", default=None)


class RemoteFile:
    def __init__(self, path: str, size: int, tag: str | None, access: Access | None = None) -> None:
        self.path, self.size, self.tag, self._access = path, size, tag, access or survey().access
        self.first = b""  # Its first bytes, while it is being opened.

    @classmethod
    def at(cls, url: str) -> RemoteFile:
        if (info := survey().info(url)) is None:
            raise SamplerConfigError(f"Can't read {url}: there is no such object.\nCheck the URL.")
        if info.size is None:
            raise SamplerConfigError(f"{url} is a folder or a web page. Give a file.")
        return cls(url, info.size, info.tag)

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """The bytes in those half-open ranges, end to end."""
        noted, parts = {} if (noted := notes.get()) is None else noted, []
        for start, stop in ranges:
            if (key := (self.path, start, stop)) not in noted:
                noted[key] = self._range(start, stop)
            parts.append(noted[key])
        return b"".join(parts)

    def _range(self, start: int, stop: int) -> bytes:
        if stop <= len(self.first) or start == stop:
            return self.first[start:stop]
        return _offset(self, start) if stop - start == 8 else self.fetch(start, stop)

    def fetch(self, start: int, stop: int) -> bytes:
        """One range, from the store itself."""

        def request(store: Store, url: str) -> bytes:
            data, found = store.read(url, start, stop, Info(self.size, self.tag))
            if found.size != self.size or (self.tag and found.tag and found.tag != self.tag):
                raise self._changed()
            if len(data) != stop - start:
                raise EOFError(f"{len(data)} bytes came, of {stop - start}")
            return data

        try:
            return self._access.ask(self.path, request)
        except RefusedError as error:
            raise self._changed() if error.status == 416 else error from None

    def _changed(self) -> SamplerConfigError:
        return SamplerConfigError(f"{self.path} has changed since it was first read. Restore it, and resume.")

    def as_json(self) -> list[str | int | None]:
        """The constructor's arguments, without the credentials."""
        return [self.path, self.size, self.tag]


@functools.lru_cache(2**17)  # For all files together, since there may be thousands.
def _offset(file: RemoteFile, start: int) -> bytes:
    """Every search for a row passes through the same few."""
    return file.fetch(start, start + 8)
