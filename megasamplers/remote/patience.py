"""Tries a request again while its error may pass, and otherwise says what is wrong at once."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from megasamplers.errors import SamplerConfigError

T = TypeVar("T")

SECONDS = 120.0  # Of failures, before a request is given up. NCCL's own patience is ten minutes.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# Classes of botocore and aiohttp. They go by name, because either may not be installed.
_PASSING = {"HTTPClientError", "ConnectionError", "IncompleteReadError", "ResponseParserError", "ClientError"}
_PASSING |= {"CredentialRetrievalError", "OSError", "EOFError", "TimeoutError"}
_LASTING = {"FileNotFoundError", "PermissionError", "IsADirectoryError", "NotADirectoryError", "ValueError"}

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)  # Set once nobody waits.


class RefusedError(SamplerConfigError):
    """The store has answered, and asking again won't help. `status` is HTTP's, or 0."""

    status = 0


class OutageError(SamplerConfigError):
    """A request has failed for too long."""


def patiently(url: str, request: Callable[[], T], hide: Callable[[str], str]) -> T:
    """`hide` takes the secrets out of a client's message."""
    began, pause, stop = time.monotonic(), _FIRST_PAUSE, abandoned.get() or threading.Event()
    while True:
        try:
            return request()
        except SamplerConfigError:
            raise
        except Exception as error:
            status, may_pass = _judged(error)
            reason = hide(f"{type(error).__name__}: {error}").strip(" :.")
        # Outside the handler, so that no traceback shows the client's own error, which may hold a signed URL.
        if not may_pass:
            raise _refusal(url, status, reason)
        if time.monotonic() - began > SECONDS or stop.wait(pause * random.SystemRandom().uniform(0.5, 1)):
            raise OutageError(
                f"Can't read {url}: it has failed for {time.monotonic() - began:.0f} seconds, last with {reason}.\n"
                "Resume from a checkpoint when the store answers again."
            )
        pause = min(2 * pause, _LONGEST_PAUSE)


def _judged(error: Exception) -> tuple[int, bool]:
    """s3fs turns botocore's errors into OSErrors, and keeps the original as their cause."""
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    status = status or getattr(error, "status", None) or getattr(error, "code", None)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(status, int) and 300 <= status < 600:
        return status, status >= 500 or status in (408, 429) or "TimeoutError" in kinds
    status = 404 if "FileNotFoundError" in kinds else 403 if "PermissionError" in kinds else 0
    is_misconfigured = re.search("CERTIFICATE|WRONG_VERSION", str(error))  # Other faults of TLS are a lost connection.
    return status, bool(kinds & _PASSING) and not (kinds & _LASTING or is_misconfigured)


def _refusal(url: str, status: int, reason: str) -> RefusedError:
    what, remedy = "", "Check the URL, the credentials and storage_options."
    if status == 404:
        what, remedy = "there is no such bucket or object. ", "Check the URL."
    elif status in (401, 403):
        what, remedy = "access is denied. ", "Give credentials in the client's usual places, or in storage_options."
    error = RefusedError(f"Can't read {url}: {what}{reason}.\n{remedy}")
    error.status = status
    return error
