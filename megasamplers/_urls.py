"""Tells URLs from paths, and keeps the secrets in them out of names and messages."""

from __future__ import annotations

import re

_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_END = r"""\s"',;<>"""
# A password may hold a slash, an "@" or what parts a list. A port or a weight is none, but a bucket has no port.
_PASSWORD = r"""(?![\d.]+[,;']|(?(s3)(?!)|\d+/))(?:(?!://)[^\s"<>@])*(?:@[^\s"<>@/?]*)*"""
# Only on the web is a lone name a token, or a "?" no wildcard.
SECRETS = re.compile(
    rf"(?P<scheme>(?P<web>https?://)|(?P<s3>s3a?://)|[a-z0-9]+://)"
    rf"(?:(?P<user>[^{_END}/:@]+:{_PASSWORD}|(?(web)[^{_END}/@]+|(?!)))@)?"
    rf"(?P<place>[^{_END}?]+)(?(web)(?P<query>\?[^{_END}]*=[^{_END}]*)?)",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path))


def without_secrets(text: str) -> str:
    """
    >>> without_secrets("0.3 https://me:word@host/a.npy?signature=1f 0.7 s3://data/part-?.ds")
    '0.3 https://host/a.npy 0.7 s3://data/part-?.ds'
    """
    return SECRETS.sub(r"\g<scheme>\g<place>", text) if "://" in text else text
