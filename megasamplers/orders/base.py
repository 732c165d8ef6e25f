"""What every order shares, which includes having ranges cut out."""

from __future__ import annotations

import abc
import hashlib
import inspect
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from megasamplers._values import MAX_SAMPLES, shown, whole
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.orders.positions import checked_positions, checked_ranges, merged


class Order(abc.ABC):
    """An endless, immutable stream of sample indices, epoch after epoch. Its output never changes between releases.

    To write one, set `total_samples`, keep each argument of the constructor as an attribute of the same name, and
    define `indices_at`. Saved state holds the class's name and those arguments, and loads into an equal order. The
    other hooks are optional. For epochs of another length, define `epoch_at` and `epoch_start`.

    >>> class ReversedOrder(Order):
    ...     def __init__(self, total_samples):
    ...         self.total_samples = total_samples
    ...
    ...     def indices_at(self, positions):
    ...         return self.total_samples - 1 - positions % self.total_samples
    >>> ReversedOrder(3).take(range(5)).tolist()
    [2, 1, 0, 2, 1]
    """

    kind: ClassVar[str]
    """Its name in saved state. By default, the class's. Set it, and `arguments`, in a subclass of one of our orders."""
    arguments: ClassVar[tuple[str, ...]]
    """The attributes that define it and that state holds, named as its constructor takes them."""
    strided = False
    """Whether ranks take turns sample by sample, unless the sampler is given another `layout`."""
    pads = False
    """Whether some positions hold padding, as negative indices. PretrainingSampler refuses such an order."""

    state_version = 2  # Of the format in which state holds it.

    total_samples: int
    """The size of the dataset."""
    _epoch_size = 0  # If an epoch has another number of positions than total_samples.
    _named_by_default = False

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "kind") or (cls._named_by_default and "kind" not in vars(cls)):
            cls.kind, cls._named_by_default = cls.__name__, True
        elif "kind" in vars(cls):
            cls._named_by_default = False
        if not hasattr(cls, "arguments") or (cls._named_by_default and "arguments" not in vars(cls)):
            named = [p.name for p in inspect.signature(cls.__init__).parameters.values() if "*" not in str(p)[:1]]
            cls.arguments = tuple(dict.fromkeys(["total_samples", *named[1:]]))

    def take(self, positions: range | Sequence[int] | np.ndarray) -> np.ndarray:
        """The sample indices at `positions`, as int64 in the same shape. Padding is negative.

        Args:
            positions: A range, or a list or array of integers from 0 to 2^62.
        """
        array = checked_positions(positions)
        return self.indices_at(array.ravel()).reshape(array.shape) if array.size else np.empty(array.shape, np.int64)

    def locate(self, index: int, epoch: int = 0) -> int | None:
        """The position at which `epoch` uses sample `index`, or None if it leaves that sample out.

        >>> SequentialOrder(10).locate(3, epoch=2)
        23
        """
        index, epoch = whole("index", index), whole("epoch", epoch)
        position = self.position_of(index, epoch) if index < self.total_samples else None
        return position if position is None or position <= MAX_SAMPLES else None

    def skipping(self, ranges: Iterable[Sequence[int]]) -> Order:
        """This order with the positions in each half-open `(start, stop)` cut out. What follows a cut moves up.

        >>> SequentialOrder(10).skipping([(2, 4)]).take(range(4)).tolist()
        [0, 1, 4, 5]
        """
        order = SkippingOrder(self, ranges)
        return order if order.ranges else self

    def epoch_at(self, position: int) -> int:
        """The epoch, from 0, that `position` lies in."""
        return position // (self._epoch_size or self.total_samples)

    def epoch_start(self, epoch: int) -> int:
        """The first position of `epoch`."""
        return epoch * (self._epoch_size or self.total_samples)

    @abc.abstractmethod
    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        """The hook behind `take`, which must be pure: every rank and every restart calls it for itself.

        Args:
            positions: A flat, checked, non-empty int64 array, which it must neither change nor return.
        """

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        """For an array as `indices_at` takes, the epoch in which each sample is used. In a blend, its source's."""
        first = self.epoch_at(int(positions.min()))
        if first == self.epoch_at(int(positions.max())):
            return np.full(len(positions), first)
        return np.array([self.epoch_at(position) for position in positions.tolist()])

    def position_of(self, index: int, epoch: int) -> int | None:
        """`locate` for checked arguments. Unless a subclass knows better, it searches the epoch."""
        found = np.flatnonzero(self.take(range(self.epoch_start(epoch), self.epoch_start(epoch + 1))) == index)
        return self.epoch_start(epoch) + int(found[0]) if len(found) else None

    def continuing(self, saved: Order, position: int) -> Order:
        """The order to go on with after a load: it has the past of `saved` up to `position`, and this one's future.

        Raises:
            StateMismatchError: If there is none. By default, if any of `arguments` differs.
        """
        require_same(saved, self, *self.arguments)
        return self

    def mixes_alike(self, saved: Order, start: int, stop: int) -> bool:
        """For an order of several sources: whether those positions hold what they did in `saved`."""
        return True

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Order) and _spec_text(self) == _spec_text(other))

    def __hash__(self) -> int:
        return hash((self.kind, self.total_samples))

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self.arguments)
        arguments = (f"{name}={value if isinstance(value, Order) else shown(value)}" for name, value in values)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in vars(self):
            raise AttributeError(f"An order is immutable. Build a new one with the {name} that you want.")
        super().__setattr__(name, value)


class SkippingOrder(Order):
    """What `order.skipping` returns. Cuts of cuts are flattened, so `ranges` always counts in the uncut `order`."""

    kind = "skipping"
    arguments = ("order", "ranges")

    def __init__(self, order: Order, ranges: Iterable[Sequence[int]]) -> None:
        cuts = checked_ranges("ranges", ranges)
        if isinstance(order, SkippingOrder):
            cuts = [*order.ranges, *((order.uncut(start), order.reached(stop)) for start, stop in cuts)]
            order = order.order
        self.order: Order = order
        self.ranges: tuple[tuple[int, int], ...] = merged(cuts)
        self.total_samples, self.strided, self.pads = order.total_samples, order.strided, order.pads
        self.state_version = order.state_version
        self._removed = [0, *accumulate(stop - start for start, stop in self.ranges)]
        self._seams = [start - removed for (start, _), removed in zip(self.ranges, self._removed, strict=False)]
        whole("the number of skipped samples", self._removed[-1], 0, 2**62 - 1)

    def uncut(self, position: int) -> int:
        """Where `position` was before the cuts."""
        return position + self._removed[bisect_right(self._seams, position)]

    def reached(self, position: int) -> int:
        """How far the uncut order has got. A cut that begins exactly here has touched nothing, and may still change."""
        return self.uncut(position - 1) + 1 if position else 0

    def after_cuts(self, position: int) -> int:
        """How many positions below `position` of the uncut order are left."""
        begun = bisect_right(self.ranges, position, key=lambda cut: cut[0])
        return max(position, self.ranges[begun - 1][1] if begun else 0) - self._removed[begun]

    def epoch_at(self, position: int) -> int:
        return self.order.epoch_at(self.uncut(position))

    def epoch_start(self, epoch: int) -> int:
        return self.after_cuts(self.order.epoch_start(epoch))

    def indices_at(self, positions: np.ndarray) -> np.ndarray:
        return self.order.indices_at(self._all_uncut(positions))

    def sample_epochs(self, positions: np.ndarray) -> np.ndarray:
        return self.order.sample_epochs(self._all_uncut(positions))

    def _all_uncut(self, positions: np.ndarray) -> np.ndarray:
        return positions + np.array(self._removed)[np.searchsorted(self._seams, positions, "right")]

    def position_of(self, index: int, epoch: int) -> int | None:
        position = self.order.position_of(index, epoch)
        return (
            None if position is None or self.uncut(self.after_cuts(position)) != position else self.after_cuts(position)
        )

    def continuing(self, saved: Order, position: int) -> Order:
        earlier = SkippingOrder(saved, ())
        reached = earlier.reached(position)
        were, are = ([cut for cut in order.ranges if cut[0] < reached] for order in (earlier, self))
        if were != are:
            raise mismatch(f"the ranges skipped before position {position}", were, are)
        order = self.order.continuing(earlier.order, reached)
        for start, stop in self.ranges:
            if start >= reached and not order.mixes_alike(earlier.order, start, stop):
                raise StateMismatchError(
                    f"The mix was edited before a skip that is still to come, so positions {start} to {stop} would "
                    "hold other samples than those that were to be left out.\nPut the new weights in changes, from "
                    f"position {stop} on. Or train past the skip, save a checkpoint, and edit the mix or the shards "
                    "then. In a corpus, exclude can take the skip's place."
                )
        return order.skipping(self.ranges)


def as_skipping(order: Order) -> SkippingOrder:
    """`order` with its cuts, which may be none, apart from the order that they are cut from."""
    return order if isinstance(order, SkippingOrder) else SkippingOrder(order, ())


def spec_of(order: Order) -> dict[str, Any]:
    """Enough, in JSON types, to build `order` again or to recognise it."""
    return json.loads(_spec_text(order))


def _spec_text(order: Order) -> str:
    """Kept on the order, which is immutable: with thousands of sources it takes a while."""
    try:
        if "_text" not in vars(order):
            vars(order)["_text"] = json.dumps(order, default=_as_json)
        return vars(order)["_text"]
    except (AttributeError, TypeError, ValueError) as error:
        raise SamplerConfigError(
            f"A {type(order).__name__} can't be saved: {error}.\nKeep each of its arguments {order.arguments} as an "
            "attribute, made of JSON types, arrays and orders, or name the attributes that define it in `arguments`."
        ) from None


def require_same(saved: Order, current: Order, *names: str) -> None:
    if saved.kind != current.kind:
        raise mismatch("the kind of order", saved.kind, current.kind)
    for name in names if saved is not current else ():
        before, now = getattr(saved, name), getattr(current, name)
        if json.dumps(before, default=_as_json) != json.dumps(now, default=_as_json):
            raise mismatch(name, before, now)


def mismatch(what: str, saved: Any, current: Any) -> StateMismatchError:
    return StateMismatchError(
        f"The state differs from this sampler in {what}: {shown(saved)} was saved, but it is {shown(current)} now.\n"
        "Going on would repeat and skip samples. Restore the setting, or pass strict=False to go on regardless."
    )


def split_epochs(positions: np.ndarray, epoch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Epochs and the offsets in them. When all positions share one epoch, as they mostly do, it is given once."""
    first = int(positions.min()) // epoch_size
    if first == int(positions.max()) // epoch_size:
        return np.array([first]), positions - first * epoch_size if first else positions
    epochs = positions // epoch_size
    return epochs, positions - epochs * epoch_size


def groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each distinct label in ascending order, with the places that hold it. One label stands for every place."""
    if len(labels) == 1:
        yield int(labels[0]), slice(None)
        return
    # NumPy sorts 16-bit keys in linear time.
    places = np.argsort(labels.astype(np.uint16) if labels.max() < 2**16 else labels, kind="stable")
    for group in np.split(places, np.flatnonzero(np.diff(labels[places])) + 1):
        yield int(labels[group[0]]), group


def digest(values: np.ndarray) -> str:
    """What stands for an array in saved state."""
    values = np.ascontiguousarray(values, "<f8" if values.dtype.kind == "f" else "<i8")
    return hashlib.sha256(values.data).hexdigest()[:16]


def _as_json(value: Any) -> Any:
    """For what json itself doesn't know."""
    if isinstance(value, Order):
        return {"kind": value.kind, **{name: getattr(value, name) for name in value.arguments}}
    if hasattr(value, "__array__"):
        return digest(np.asarray(value)) if value.ndim else value.item()
    raise TypeError(f"{shown(value)} has no JSON form")
