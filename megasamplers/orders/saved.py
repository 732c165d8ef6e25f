"""Orders as saved state holds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder, SequentialOrder, ShuffledOrder
from megasamplers.orders.base import SkippingOrder, as_skipping, mismatch, spec_of
from megasamplers.orders.fitted import FittedOrder

Reader = Callable[[dict[str, Any]], Order]
_READERS: dict[str, Reader] = {}
_SOURCES = (SequentialOrder, BucketedOrder, RandpermOrder, ShuffledOrder, BlendedOrder)
_KINDS: dict[str, Any] = {cls.kind: cls for cls in (*_SOURCES, FittedOrder, SkippingOrder)}


def rebuildable(kind: str) -> Callable[[Reader], Reader]:
    """For the function that makes an order of ours, which lives in another folder, from its saved arguments."""
    return lambda reader: _READERS.setdefault(kind, reader)


def order_from_spec(spec: Any, live: Order | None = None) -> Order:
    """The inverse of `spec_of`. An order that can't be rebuilt, such as a user's, has to equal some part of `live`."""
    kind = spec.get("kind") if isinstance(spec, dict) else None
    if isinstance(kind, str) and kind in _READERS:
        return _READERS[kind]({name: value for name, value in spec.items() if name != "kind"})
    if isinstance(kind, str) and kind not in _KINDS and live:
        return _equal_part(spec, live)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise SamplerConfigError(f"it holds an order of the kind {shown(kind)}, which this sampler can't go on with.")
    arguments = {name: value for name, value in spec.items() if name != "kind"}
    if set(arguments) != set(_KINDS[kind].arguments):
        raise SamplerConfigError(f"a {kind} order has {', '.join(_KINDS[kind].arguments)}, not {shown(arguments)}.")
    if "order" in arguments:
        arguments["order"] = order_from_spec(arguments["order"], live)
    if isinstance(arguments.get("orders"), list):
        arguments["orders"] = [order_from_spec(source, live) for source in arguments["orders"]]
    return _KINDS[kind](**arguments)


def _equal_part(spec: dict[str, Any], live: Order) -> Order:
    parts = [live]
    for part in parts:
        if part.kind == spec["kind"] and spec_of(part) == spec:
            return part
        if part.kind in _KINDS:
            parts += getattr(part, "orders", [part.order] if hasattr(part, "order") else [])
    nearest = spec_of(next((part for part in parts if part.kind == spec["kind"]), parts[-1]))
    name = next(name for name in nearest | spec if spec.get(name, ...) != nearest.get(name, ...))
    raise mismatch("the kind of order" if name == "kind" else name, spec.get(name), nearest.get(name))


def continuing(order: Order, saved: Order, position: int) -> Order:
    """The order that has the past of `saved` up to `position`, and the future of `order`. Raises if there is none."""
    # Either may lack a wrapper that the other has, so give `order` both, in forms that change nothing.
    cut = as_skipping(order)
    inner = cut.order
    if isinstance(as_skipping(saved).order, FittedOrder) and not isinstance(inner, FittedOrder):
        inner = FittedOrder(inner, inner.total_samples, [(0, inner.epoch_start(1))])
    return SkippingOrder(inner, cut.ranges).continuing(saved, position)
