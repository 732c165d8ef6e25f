"""The credentials of one config, and what its listings have shown while it is being opened."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import unquote

from megasamplers._urls import SECRETS, without_secrets
from megasamplers.errors import SamplerConfigError
from megasamplers.remote.patience import RefusedError, patiently
from megasamplers.remote.stores import Info, Store, store_for

T = TypeVar("T")

WILDCARD = re.compile(r"[*?]|\[.+\]")
_BESIDE = re.compile(r"(\.(bin|idx|metadata|index|loss))+$")  # What a shard's files add to the name that they share.


class Access:
    """All URLs here are without their secrets, which are put back only for a request."""

    def __init__(self, options: Any = None) -> None:
        if not isinstance(options, Mapping | None):
            raise SamplerConfigError("storage_options must be a mapping of a client's options, like {anon: true}.")
        self._options = _mapped(options or {}, str)
        self._secrets: dict[str, tuple[str, str]] = {}  # A name with its password, and a query, by a start of URLs.

    def taking_secrets(self, value: Any) -> Any:
        """A part of a config, without the secrets in its URLs."""
        return _mapped(value, self._taking)

    def _taking(self, text: str) -> str:
        for url in SECRETS.finditer(text) if "://" in text else ():
            if url["user"] or url["query"]:
                start = _BESIDE.sub("", WILDCARD.split(url["scheme"] + url["place"], maxsplit=1)[0]).rstrip("/")
                # Without the slash they would go to any host whose name begins alike.
                self._secrets[start + "/" * (start.count("/") == 2)] = url["user"] or "", url["query"] or ""
        return without_secrets(text)

    def ask(self, url: str, request: Callable[[Store, str], T]) -> T:
        return patiently(url, lambda: request(*self._store(url)), self._hidden)

    def store(self, url: str) -> tuple[Store, str]:
        """And the URL to ask it for."""
        return patiently(url, lambda: self._store(url), self._hidden)

    def _store(self, url: str) -> tuple[Store, str]:
        scheme, _, place = url.partition("://")
        starts = (f"{url}/"[:end] for end in range(len(url) + 1, 0, -1)) if self._secrets else ()
        user, query = next((self._secrets[start] for start in starts if start in self._secrets), ("", ""))
        # With several kinds of store, each has its options under its scheme.
        kind = scheme.lower().replace("s3a", "s3")
        by_scheme = "::" not in scheme and self._options.keys() & {scheme, "s3", "http", "https", "gs"}
        options = self._options.get(scheme, self._options.get(kind, {})) if by_scheme else self._options
        if user and kind == "s3":
            options, user = options | dict(zip(("key", "secret"), map(unquote, user.split(":", 1)), strict=True)), ""
        whole = f"{scheme}://{user}{'@' * bool(user)}{place}{query}"
        return store_for(whole, options), whole

    def _hidden(self, message: str) -> str:
        for secret in _texts([self._options, *self._secrets.values()]):
            message = message.replace(secret, "...") if len(secret) > 7 and "://" not in secret else message
        return without_secrets(message)

    def __repr__(self) -> str:
        return "Access(...)"


def _mapped(value: Any, function: Callable[[str], str]) -> Any:
    """In plain dicts and lists, as OmegaConf's aren't, with each text passed through the function."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_mapped(key, function): _mapped(item, function) for key, item in value.items()}
    # A named tuple is a client's own object, such as aiohttp's BasicAuth.
    if isinstance(value, Sequence) and not isinstance(value, bytes | range) and not hasattr(value, "_fields"):
        return [_mapped(item, function) for item in value]
    return value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


class Survey:
    """Answers from listings where it can, so that a shard costs no request until it is opened."""

    def __init__(self, access: Access) -> None:
        self.access, self._seen, self._listed = access, dict[str, Info | None](), set[str]()

    def has(self, url: str) -> bool:
        """No request is made for what is surely a pattern. Brackets are in names too."""
        return (url in self._seen or not re.search(r"[*?]", url)) and self.info(url) is not None

    def info(self, url: str) -> Info | None:
        """None if there is nothing."""
        url = url.rstrip("/") if url.count("/") > 2 else url
        if url not in self._seen and not self._is_listed(url):
            self._look(url)
        if (info := self._seen.get(url)) is _UNKNOWN:
            self._seen[url] = info = self._asked(url)
        return info

    def files(self, url: str, is_pattern: bool) -> list[str]:
        """Those below a folder, or at and below what a pattern matches. Hidden ones are left out."""
        start = WILDCARD.split(url, maxsplit=1)[0] if is_pattern else url.rstrip("/") + "/"
        folder, rest = start[: start.rindex("/") + 1], url[start.rindex("/") + 1 :]
        if folder.endswith("://"):
            raise SamplerConfigError(f"{url} has a wildcard in the name of its bucket or host. List each in full.")
        deep = not is_pattern or "/" in rest or not re.search(r"\.\w+$", rest)
        names = self._list(start if self.access.store(url)[0].lists_by_prefix else folder, deep)
        names = [name for name in names if not re.search(r"(^|/)\.|/$|^$", name[len(folder) :])]
        if not is_pattern:
            return sorted(names)
        from fsspec.utils import glob_translate

        matches = [re.compile(glob_translate(one)).match for one in (rest.rstrip("/"), f"{rest.rstrip('/')}/**")]
        return sorted(name for name in names if any(match(name[len(folder) :]) for match in matches))

    def _list(self, start: str, deep: bool) -> list[str]:
        store, whole = self.access.store(start)
        entries = list(store.listing(whole, deep, lambda page: self.access.ask(start, lambda *_: page())))
        files = [start + rest for rest, info in entries if info != Info()]
        # An object may have the name of a folder. The object wins, as a file that is named does.
        self._seen |= {start + rest: info or _UNKNOWN for rest, info in sorted(entries, key=lambda e: e[1] != Info())}
        self._listed.add(start + "**" * deep)
        return files

    def _is_listed(self, url: str) -> bool:
        starts = (url[:end] for end in range(len(url), url.index("://") + 3, -1))
        return any(f"{one}**" in self._listed or (one in self._listed and "/" not in url[len(one) :]) for one in starts)

    def _look(self, url: str) -> None:
        if self.access.store(shared := _BESIDE.sub("", url))[0].lists_by_prefix:
            if url.count("/") == 2:
                self._seen[url] = Info()  # A bucket. Listing it will say if it isn't there.
                return
            try:
                self._list(shared, deep=False)  # One request shows the files beside it too.
            except RefusedError as error:
                if error.status != 403:  # Some buckets may be read and not listed.
                    raise
            else:
                return
        self._seen[url] = _UNKNOWN

    def _asked(self, url: str) -> Info | None:
        try:
            return self.access.ask(url, lambda store, whole: store.info(whole))
        except RefusedError as error:
            # Without the right to list, a store denies what is missing. A denied .idx shows at the next step.
            if error.status == 404 or (error.status in (400, 401, 403) and url.endswith(".idx")):
                return None
            raise


_UNKNOWN = Info(-1)
_survey: ContextVar[Survey | None] = ContextVar("survey", default=None)


def survey() -> Survey:
    """That of the config that is being opened, or else a new one with the clients' own credentials."""
    return _survey.get() or Survey(Access())


@contextlib.contextmanager
def surveying(access: Access) -> Iterator[Access]:
    token = _survey.set(Survey(access))
    try:
        yield access
    finally:
        _survey.reset(token)
