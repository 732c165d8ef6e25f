"""Turns values as people and frameworks give them into plain ones, or says why it can't."""

from __future__ import annotations

import contextlib
import difflib
import functools
import numbers
import re
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from itertools import islice
from typing import Any, TypeVar

from megasamplers._urls import without_secrets
from megasamplers.errors import SamplerConfigError

T = TypeVar("T")

MAX_SAMPLES = 2**62
MAX_GLOBAL_BATCH = 2**24
MAX_DEPTH = 64
_SECRET = re.compile(r"storage_options|secret|password|credential|authorization|^(key|token)$|_key", re.IGNORECASE)
MAX_BYTES = 16 * 2**20

_MAX_EXPONENT = 400  # Past any float. "1e999999999" must be refused before it is turned into an integer.
_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def shown(value: Any) -> str:
    """A repr short enough for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"<a number of {value.bit_length()} bits>"
    return repr(without_secrets(value)) if isinstance(value, str) and len(value) < 200 else _Shortened().repr(value)


class _Shortened(reprlib.Repr):
    """Secrets go first, because a part of one could no longer be recognised."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x[:10_000]) + x[10_000:], level)

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        return super().repr_dict({key: "..." if _SECRET.search(str(key)) else x[key] for key in islice(x, 100)}, level)


def differences(saved: Any, current: Any, name: str = "the fingerprint") -> Iterator[str]:
    """What differs between two fingerprints, in words."""
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved | current:
            yield from differences(saved.get(key), current.get(key), key)
    elif saved != current:
        yield f"{name} was {shown(saved)}, and is {shown(current)} now"


@contextlib.contextmanager
def all_or_nothing(*objects: Any) -> Iterator[None]:
    """An error puts the attributes of these objects back as they were."""
    before = [(each, dict(vars(each))) for each in objects]
    try:
        yield
    except BaseException:
        for each, attributes in before:
            vars(each).clear()
            vars(each).update(attributes)
        raise


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Gives an object or a class other attributes for a while."""
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


def cached(method: Callable[[Any], T]) -> functools.cached_property[T]:
    """For what threads use. Before Python 3.12 all instances share one lock, which a fork may also leave held."""
    kept = functools.cached_property(method)
    vars(kept)["lock"] = contextlib.nullcontext()
    return kept


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing the class: if its module was never imported, nothing is one."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def number(name: str, value: Any) -> Decimal:
    """The finite number that `value` spells. A float counts as its shortest decimal form, so 0.1 is one tenth."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    try:
        if isinstance(plain, bool) or not isinstance(plain, str | numbers.Real | Decimal):
            raise InvalidOperation
        if isinstance(plain, int) and plain.bit_length() > 4 * _MAX_EXPONENT:
            raise OverflowError
        result = Decimal(plain if isinstance(plain, str | int | Decimal) else repr(float(plain)))
        if not result.is_finite():
            raise InvalidOperation
        if abs(result.adjusted()) > _MAX_EXPONENT or len(result.as_tuple().digits) > _MAX_EXPONENT:
            raise OverflowError
    except InvalidOperation:
        raise SamplerConfigError(f"{name}={shown(value)} is not a number. Write it like 1000, 1_000 or 1e3.") from None
    except OverflowError:
        raise SamplerConfigError(f"{name}={shown(value)} is out of range. Check it for a typo.") from None
    return result


def whole(name: str, value: Any, minimum: int = 0, maximum: int = MAX_SAMPLES) -> int:
    """An integer within limits, from 1000, 1e3, "1_000", a NumPy scalar or a 0-d tensor."""
    result = value
    if type(value) is not int:
        exact = number(name, value)
        if exact != exact.to_integral_value():
            raise SamplerConfigError(f"{name}={shown(value)} is not a whole number.")
        result = int(exact)
        # Only a short decimal, such as 1e18, is sure to have come through a float of that size unchanged.
        if isinstance(value, float) and abs(result) > 2**53 and len(exact.normalize().as_tuple().digits) > 15:
            raise SamplerConfigError(f"{name}={shown(value)} came as a float, which has rounded it. Give an integer.")
        if abs(result) > 2**24 and str(getattr(value, "dtype", "")).endswith("float32"):
            raise SamplerConfigError(f"{name}={result} came as a float32, which may have rounded it. Give an integer.")
    if result < minimum:
        raise SamplerConfigError(f"{name}={shown(result)} is too small. It must be at least {minimum}.")
    if result > maximum:
        raise SamplerConfigError(f"{name}={shown(result)} is too large. The limit is {_power(maximum)}.")
    return int(result)


def optional_whole(name: str, value: Any, minimum: int = 0, maximum: int = MAX_SAMPLES) -> int | None:
    return None if value is None else whole(name, value, minimum, maximum)


def _power(limit: int) -> str:
    return f"{limit} (2^{limit.bit_length() - 1})" if limit > 2**16 and limit.bit_count() == 1 else str(limit)


def flag(name: str, value: Any) -> bool:
    """A boolean. The string "false" is truthy to Python, so it has to be read."""
    if type(value) is bool:
        return value
    word = str(value.item() if getattr(value, "ndim", None) == 0 else shown(value)).strip("' ").lower()
    if word not in _FLAGS:
        raise SamplerConfigError(f"{name}={shown(value)} must be true or false.")
    return _FLAGS[word]


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of `options`, whatever its case, stray spaces or hyphens."""
    word = re.sub(r"[\s-]+", "_", value.strip().lower()) if isinstance(value, str) else ""
    if word not in options:
        raise SamplerConfigError(
            f"{name}={shown(value)} is not known.{suggestion(word, options)} The choices are {', '.join(options)}."
        )
    return word


def nearest(word: str, options: Iterable[str]) -> str | None:
    """The option that `word` is a slip for. At difflib's own cutoff, `temperature` would pass for `generator`."""
    return next(iter(difflib.get_close_matches(word[:100].strip().lower(), list(options), n=1, cutoff=0.75)), None)


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to a mistyped word, if any is near."""
    return f" Did you mean {near}?" if (near := nearest(word, options)) else ""


def listed(name: str, value: Any) -> list[Any]:
    """A list, from any sequence or from text such as "[4, 4, 100]", "4 4 100" or "[[0, 8], [16, 24]]"."""
    if isinstance(value, str):
        return _split(name, value)
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
        raise SamplerConfigError(f"{name}={shown(value)} must be a list.")
    if isinstance(value, range) and value[MAX_BYTES:]:
        raise SamplerConfigError(f"{name}={value} has more than {MAX_BYTES} entries.")
    return list(value)


def _split(name: str, text: str) -> list[Any]:
    if len(text) > MAX_BYTES:
        raise SamplerConfigError(f"{name} is longer than the limit of 16 MiB.")
    lists: list[list[Any]] = [[]]
    for token in re.findall(r"""[\[\]()]|"[^"]*"|'[^']*'|[^\s,\[\]()]+""", text):
        if token in ("[", "("):
            lists.append([])
            if len(lists) > MAX_DEPTH:
                raise SamplerConfigError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
        elif token not in ("]", ")"):
            lists[-1].append(token.strip("\"'"))
        elif len(lists) > 1:
            closed = lists.pop()
            lists[-1].append(closed)
        else:
            lists.clear()
            break
    if len(lists) != 1:
        raise SamplerConfigError(f"{name}={shown(text)} has brackets that don't match.")
    (items,) = lists
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def pairs(name: str, value: Any) -> list[list[Any]]:
    """A list of two-item lists."""
    result = [listed(f"{name}[{i}]", item) for i, item in enumerate(listed(name, value))]
    for i, item in enumerate(result):
        if len(item) != 2:
            raise SamplerConfigError(f"{name}[{i}]={shown(item)} must be a pair of two values.")
    return result


def check_size(name: str, tree: Any, count_text: bool = True) -> None:
    """Refuses nested dicts and lists past the limits, including those that hold themselves or blow up by aliases."""
    size, level = 0, [tree]
    for _ in range(MAX_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list | tuple)]
        size += sum(len(node) for node in level if count_text and isinstance(node, str)) + 2 * sum(map(len, containers))
        if size > MAX_BYTES:
            raise SamplerConfigError(f"{name} is larger than the limit of 16 MiB.")
        if not containers:
            return
        level = [item for node in containers for item in ([*node, *node.values()] if isinstance(node, dict) else node)]
    raise SamplerConfigError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")


def checked_index(index: Any, size: int, what: str = "row") -> int:
    """As for a list, so that a `for` loop over a dataset ends."""
    number = index.__index__()
    if not -size <= number < size:
        raise IndexError(f"There is no {what} {number}: there are {size}.")
    return number + size if number < 0 else number
