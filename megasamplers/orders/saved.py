"""Orders as saved state holds them."""

from __future__ import annotations

from typing import Any

from megasamplers._values import shown
from megasamplers.errors import SamplerConfigError
from megasamplers.orders import BlendedOrder, BucketedOrder, Order, RandpermOrder, SequentialOrder, ShuffledOrder
from megasamplers.orders.fitted import FittedOrder
from megasamplers.orders.skipping import SkippingOrder

_SOURCES = (SequentialOrder, BucketedOrder, RandpermOrder, ShuffledOrder, BlendedOrder)
_KINDS: dict[str, Any] = {cls._kind: cls for cls in (*_SOURCES, FittedOrder, SkippingOrder)}


def order_from_spec(spec: Any) -> Order:
    """The inverse of `Order._spec`."""
    kind = spec.get("kind") if isinstance(spec, dict) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise SamplerConfigError(f"it holds an order of the kind {shown(kind)}, which this sampler can't go on with.")
    arguments = {name: value for name, value in spec.items() if name != "kind"}
    if set(arguments) != set(_KINDS[kind]._arguments):
        raise SamplerConfigError(f"a {kind} order has {', '.join(_KINDS[kind]._arguments)}, not {shown(arguments)}.")
    if "order" in arguments:
        arguments["order"] = order_from_spec(arguments["order"])
    if isinstance(arguments.get("orders"), list):
        arguments["orders"] = [order_from_spec(source) for source in arguments["orders"]]
    return _KINDS[kind](**arguments)


def continuing(order: Order, saved: Order, position: int) -> Order:
    """The order that has the past of `saved` up to `position`, and the future of `order`. Raises if there is none."""
    # Either may lack a wrapper that the other has, so give `order` both, in forms that change nothing.
    cut = SkippingOrder(order, ())
    inner = cut.order
    if isinstance(SkippingOrder(saved, ()).order, FittedOrder) and not isinstance(inner, FittedOrder):
        inner = FittedOrder(inner, inner.total_samples, [(0, inner.epoch_start(1))])
    return SkippingOrder(inner, cut.ranges)._continuing(saved, position)
