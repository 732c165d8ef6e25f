"""Any order as one with cuts."""

from megasamplers.orders.base import Order, SkippingOrder


def as_skipping(order: Order) -> SkippingOrder:
    """`order` with its cuts, which may be none, apart from the order that they are cut from."""
    return order if isinstance(order, SkippingOrder) else SkippingOrder(order, ())
