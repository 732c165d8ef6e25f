"""Single requests to an fsspec file system. None is tried twice here.

fsspec's own calls don't say which version of an object they have read, so S3 and HTTP are asked through its clients.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from megasamplers.errors import SamplerConfigError

CONNECTIONS = 32  # Requests under way at once, in each process.
_TIMEOUT = 15  # Seconds of silence that end a request.

Ask = Callable[[Callable[[], Any]], Any]  # Makes a request, and tries it again if need be.


class Info(NamedTuple):
    size: int | None = None  # None for a folder.
    tag: str | None = None  # Its ETag, if the store has those.


class Store:
    """Any file system of fsspec's."""

    lists_by_prefix = False  # Whether `listing` takes any start of a name, and not only a folder.

    def __init__(self, system: Any) -> None:
        self.system = system

    def info(self, url: str) -> Info:
        return self._info(self.system.info(url))

    def read(self, url: str, start: int, stop: int, expected: Info) -> tuple[bytes, Info]:
        """The bytes, and what the object was when they were read."""
        return self.system.cat_file(url, start=start, end=stop), self.info(url)

    def listing(self, start: str, deep: bool, ask: Ask) -> Iterator[tuple[str, Info | None]]:
        """What follows `start` in each name, and if the listing says so what it is. A page is one request."""
        folder = self.system._strip_protocol(start).rstrip("/")
        for entry in ask(lambda: self.system.ls(start, detail=True)):
            name, is_folder = entry["name"].rstrip("/"), entry["type"] == "directory"
            if not name.startswith(f"{folder}/") or (rest := name[len(folder) + 1 :]).startswith((".", "?")):
                continue
            if is_folder and deep:
                yield from ((f"{rest}/{inner}", info) for inner, info in self.listing(f"{start}{rest}/", deep, ask))
            else:
                yield rest, None if entry.get("size") is None else self._info(entry)

    @staticmethod
    def _info(entry: Mapping[str, Any]) -> Info:
        return Info() if entry["type"] == "directory" else Info(entry["size"], _tag(entry.get("etag")))


class _S3(Store):
    lists_by_prefix = True

    def info(self, url: str) -> Info:
        answer = self.system.call_s3("head_object", **self._naming(url, "Key"))
        return Info(answer["ContentLength"], _tag(answer.get("ETag")))

    def read(self, url: str, start: int, stop: int, expected: Info) -> tuple[bytes, Info]:
        async def get() -> tuple[bytes, Info]:
            wanted = self._naming(url, "Key") | {"Range": f"bytes={start}-{stop - 1}"}
            answer = await self.system._call_s3("get_object", **wanted)
            try:
                size = _size(url, answer.get("ContentRange"), start)
                return await answer["Body"].read(), Info(size, _tag(answer.get("ETag")))
            finally:
                answer["Body"].close()

        return _run(self.system, get)

    def listing(self, start: str, deep: bool, ask: Ask) -> Iterator[tuple[str, Info | None]]:
        wanted = self._naming(start, "Prefix") | ({} if deep else {"Delimiter": "/"})
        while True:
            page, skip = ask(lambda: self.system.call_s3("list_objects_v2", **wanted)), len(wanted["Prefix"])
            yield from (
                (one["Key"][skip:], Info(one["Size"], _tag(one.get("ETag")))) for one in page.get("Contents", ())
            )
            yield from ((one["Prefix"][skip:-1], Info()) for one in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            wanted["ContinuationToken"] = page["NextContinuationToken"]

    def _naming(self, url: str, name: str) -> dict[str, str]:
        bucket, _, key = url.partition("://")[2].partition("/")
        return {"Bucket": bucket, name: key, **self.system.req_kw}


class _Http(Store):
    def info(self, url: str) -> Info:
        """Asks for one byte, because a signed URL allows no HEAD."""
        return self.read(url, 0, 1, Info())[1]

    def read(self, url: str, start: int, stop: int, expected: Info) -> tuple[bytes, Info]:
        async def get() -> tuple[bytes, Info]:
            options, session = self.system.kwargs, await self.system.set_session()
            headers = {
                **options.get("headers", {}),
                "Range": f"bytes={start}-{stop - 1}",
                "Accept-Encoding": "identity",
            }
            async with session.get(self.system.encode_url(url), **options | {"headers": headers}) as answer:
                tag = _tag(answer.headers.get("ETag"))
                if answer.status == 416 or (answer.status == 200 and answer.content_length == 0):
                    return b"", Info(0, tag)
                answer.raise_for_status()
                if answer.content_type == "text/html" and expected.size is None:
                    return b"", Info()
                if answer.status == 200 and answer.content_length is not None and answer.content_length <= 2**16:
                    return (await answer.read())[start:stop], Info(answer.content_length, tag)  # Such as a list.
                size = _size(url, answer.headers.get("Content-Range"), start)
                return await answer.read(), Info(size, tag)

        return _run(self.system, get)


def _run(system: Any, request: Callable[[], Any]) -> Any:
    from fsspec.asyn import sync

    return sync(system.loop, request)


def _size(url: str, content_range: str | None, start: int) -> int:
    if not (content_range and content_range.startswith(f"bytes {start}-")):
        raise SamplerConfigError(
            f"The server of {url} doesn't answer requests for a range of bytes, so every row would be a download of "
            "the whole file.\nUse a server that does, or copy the files."
        )
    return int(content_range.rpartition("/")[2])


def _tag(etag: str | None) -> str | None:
    return etag and etag.removeprefix("W/").strip('"')


_stores: dict[tuple[int, str, str], Store] = {}  # A parent's stay in here: closing one would cut its connections.
_making = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


def store_for(url: str, options: Mapping[str, Any]) -> Store:
    """One for each process. A client that is inherited through a fork can give wrong bytes with no error."""
    scheme, _, rest = url.partition("://")
    key = os.getpid(), f"{scheme}://{rest.partition('/')[0]}", repr(options)
    if key not in _stores:
        with _making:
            _stores[key] = _stores.get(key) or _made(url, scheme.lower(), dict(options))
    return _stores[key]


def _made(url: str, scheme: str, options: dict[str, Any]) -> Store:
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(scheme.partition("::")[0])
    except (ImportError, ValueError) as error:
        remedy = 'Install s3fs, as with pip install "megasamplers[s3]"' if scheme in ("s3", "s3a") else error
        raise SamplerConfigError(f"Can't read {url}: there is no client for {scheme}://.\n{remedy}.") from None
    options |= {"skip_instance_cache": True, "use_listings_cache": False}
    if kind.__name__ == "S3FileSystem":
        # Its own retries pause for seconds, and its pool is smaller than the reading ahead.
        config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}, "read_timeout": _TIMEOUT}
        config["user_agent"] = "megasamplers"  # botocore would spend a tenth of each request on composing its own.
        system = kind(**options | {"config_kwargs": config | options.get("config_kwargs", {})})
        system.retries = 1
        system.connect()
        return _S3(system)
    if kind.__name__ == "HTTPFileSystem":
        import aiohttp

        client = {"timeout": aiohttp.ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT)}
        system = kind(**options | {"client_kwargs": client | options.get("client_kwargs", {})})
        _run(system, system.set_session)
        return _Http(system)
    return Store(fsspec.core.url_to_fs(url, **options)[0])
