"""All listing and reading of token files, on a disk or behind a URL.

Nothing is mapped. Some file systems refuse maps, a fault reads far more than it was asked for, and a mapped file that
is cut short kills the process.
"""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import stat
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from megasamplers._urls import is_url
from megasamplers._values import cached
from megasamplers.errors import SamplerConfigError
from megasamplers.remote.access import survey
from megasamplers.remote.files import RemoteFile
from megasamplers.remote.stores import Info

_OPEN_FILES = 64  # A process may have as few as 256 descriptors, and the loader needs its share.
_KEPT = range(1024, 2**14)  # The numbers of descriptors that stay open.
_FIRST, _LAST = 5120, 4096  # Bytes at a file's ends: enough for a header and 1,024 tokens of 32 bits.
_SMALL_INDEX = 2**18  # Bytes that take no longer to fetch than the two more requests that they save.
_TICK_NS = 20_000_000  # Two writes that are closer than this may get the same date.


def located(path: str) -> str:
    """A spelling that means the same from any working directory."""
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    if is_url(path):
        return survey().has(path)
    return os.path.lexists(os.path.expanduser(path))  # A broken link should be reported, and not passed over.


def is_folder(path: str) -> bool:
    return survey().info(path) == Info() if is_url(path) else os.path.isdir(os.path.expanduser(path))


def size_of(path: str) -> int | None:
    """None unless it is a file."""
    if is_url(path):
        return info.size if (info := survey().info(path)) else None
    return os.path.getsize(path) if os.path.isfile(path) else None


def list_files(path: str, is_pattern: bool = False) -> list[str]:
    """The files at or below a path, or whatever a pattern matches, spelled as it is. Hidden ones are left out."""
    if is_url(path):
        return survey().files(path, is_pattern)
    full = os.path.expanduser(path)
    matches = glob.glob(full, recursive=True) if is_pattern else [full]
    files = {file for match in matches for file in (_below(match, ()) if os.path.isdir(match) else [match])}
    if full != path:
        typed = path.partition("/")[0]
        files = {typed + file.removeprefix(os.path.expanduser(typed)) for file in files}
    return sorted(files)


def _below(folder: str, above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return []
    try:
        with os.scandir(folder) as listing:
            entries = [(entry.path, entry.is_dir()) for entry in listing if not entry.name.startswith(".")]
    except OSError as error:
        raise _failed(folder, error) from None
    return [file for path, inner in entries for file in (_below(path, (*above, real)) if inner else [path])]


class File:
    """A file as it was when it was first seen. It can be sent to another process or node."""

    __slots__ = ("ends", "kept", "path", "size", "stamp")

    def __init__(self, path: str, size: int, ends: str, stamp: int | None = None) -> None:
        self.path, self.size, self.ends = path, size, ends
        self.stamp = stamp  # Its inode and dates when `ends` was last found to hold.
        self.kept: _Descriptor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (*self.as_json(),)

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """The bytes in those half-open ranges, end to end."""
        try:
            descriptor = self.kept or _recently_opened(self)
            data = descriptor.read_all(ranges)
            status = os.fstat(descriptor.number)  # Afterwards, so that a write during the read is noticed.
            if _stamp(status) != self.stamp:
                # A new date proves nothing: people touch files to save them from a clean-up, and copy them to nodes.
                if status.st_size != self.size or _digest(*descriptor.ends(self.size)) != self.ends:
                    raise EOFError
                self.stamp = _settled_stamp(status)
        except (EOFError, OSError) as error:
            raise _failed(self.path, error) from None
        return data

    def as_json(self) -> list[str | int | None]:
        """The constructor's arguments."""
        return [self.path, self.size, self.ends, self.stamp]


AnyFile = File | RemoteFile


def file_from(values: Sequence[Any]) -> AnyFile:
    """The inverse of `as_json`."""
    return RemoteFile(*values) if is_url(values[0]) else File(*values)


class _LocalGlimpse(NamedTuple):
    """A file with the bytes at its ends, which answer most questions about it."""

    file: File
    first: bytes
    last: bytes
    descriptor: _Descriptor  # Open for as long as the glimpse is kept, which is only while a shard is opened.

    def read(self, start: int, stop: int) -> bytes:
        skipped = self.file.size - len(self.last)
        if stop <= len(self.first):
            return self.first[start:stop]
        if start >= skipped:
            return self.last[start - skipped : stop - skipped]
        try:
            return self.descriptor.read(start, stop)
        except (EOFError, OSError) as error:
            raise _failed(self.file.path, error) from None


class _RemoteGlimpse:
    """The same, where each end is a request and so waits until it is needed. A small index is read whole."""

    def __init__(self, url: str) -> None:
        self.file = RemoteFile.at(url)

    @cached
    def first(self) -> bytes:
        is_small = self.file.size <= (_SMALL_INDEX if self.file.path.endswith(".idx") else 2 * _FIRST)
        self.file.first = self.file.read([(0, self.file.size if is_small else 2 * _FIRST)])
        return self.file.first[:_FIRST]

    @cached
    def last(self) -> bytes:
        return self.file.read([(max(self.file.size - _LAST, 0), self.file.size)])

    def read(self, start: int, stop: int) -> bytes:
        return self.file.read([(start, stop)])


Glimpse = _LocalGlimpse | _RemoteGlimpse


def glimpse(path: str) -> Glimpse:
    if is_url(path):
        return _RemoteGlimpse(path)
    try:
        descriptor = _Descriptor(path)
        status = os.fstat(descriptor.number)
        if not stat.S_ISREG(status.st_mode):
            raise SamplerConfigError(f"{path} is a folder, a pipe or a device. Give a file of tokens.")
        first, last = descriptor.ends(status.st_size)
    except (EOFError, OSError) as error:
        raise _failed(path, error) from None
    file = File(path, status.st_size, _digest(first, last), _settled_stamp(status))
    return _LocalGlimpse(file, first, last, descriptor)


class _Descriptor:
    """Closed when its last user lets go, so no thread loses it during a read. `pread` has no position to share."""

    number = -1

    def __init__(self, path: str) -> None:
        self._close = os.close  # The module may be gone when the interpreter exits.
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would wait for a writer.
        if hasattr(os, "posix_fadvise"):
            try:  # noqa: SIM105  This runs for most rows of a large corpus, and suppress() is slow.
                os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_RANDOM)
            except OSError:
                pass

    def read(self, start: int, stop: int) -> bytes:
        data = os.pread(self.number, stop - start, start)
        while len(data) < stop - start:  # One call gives 2 GiB at most.
            if not (more := os.pread(self.number, stop - start - len(data), start + len(data))):
                raise EOFError
            data += more
        return data

    def read_all(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """A packed row has hundreds of ranges, and a call of `read` for each would cost as much as the reading."""
        pread, number, parts = os.pread, self.number, []
        for start, stop in ranges:
            part = pread(number, stop - start, start)
            parts.append(part if len(part) == stop - start else self.read(start, stop))
        return b"".join(parts)

    def ends(self, size: int) -> tuple[bytes, bytes]:
        first = self.read(0, min(size, _FIRST))
        return first, first[-_LAST:] if size <= _FIRST else self.read(size - _LAST, size)

    def __del__(self) -> None:
        if self.number >= 0:
            self._close(self.number)


@functools.lru_cache(_OPEN_FILES)  # It takes no lock that a fork could leave held.
def _recently_opened(file: File) -> _Descriptor:
    """Where the process may have many descriptors, a file keeps a high one, which leaves the low ones for select()."""
    import fcntl  # Windows lacks these two, and samplers need neither.
    import resource

    descriptor, most = _Descriptor(file.path), min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, _KEPT.stop)
    if most > _KEPT.start:
        spare = fcntl.fcntl(descriptor.number, fcntl.F_DUPFD_CLOEXEC, _KEPT.start)
        if spare < most:
            descriptor.number, spare, file.kept = spare, descriptor.number, descriptor
        os.close(spare)
    return descriptor


def _stamp(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _settled_stamp(status: os.stat_result) -> int | None:
    return _stamp(status) if abs(time.time_ns() - status.st_ctime_ns) > _TICK_NS else None


def _digest(first: bytes, last: bytes) -> str:
    return hashlib.sha256(first + last).hexdigest()[:12]


def _failed(path: str, error: EOFError | OSError) -> SamplerConfigError:
    if isinstance(error, EOFError):
        return SamplerConfigError(f"{path} has changed since it was first read. Restore it, and resume.")
    return SamplerConfigError(
        f"Can't read {path}: {error.strerror}.\nCheck that it is there, and that you may read it."
    )
