"""Orders: pure functions from a position in the endless stream to a sample index."""

from megasamplers.orders.base import Order
from megasamplers.orders.blended import BlendedOrder
from megasamplers.orders.bucketed import BucketedOrder, RandpermOrder
from megasamplers.orders.sequential import SequentialOrder
from megasamplers.orders.shuffled import ShuffledOrder

__all__ = ["BlendedOrder", "BucketedOrder", "Order", "RandpermOrder", "SequentialOrder", "ShuffledOrder"]
