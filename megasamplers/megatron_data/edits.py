"""Tells a harmless edit of Megatron's datasets from one after which the run would repeat tokens."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from megasamplers.errors import StateMismatchError
from megasamplers.megatron_data.spare import WithSpareRows, is_sequential
from megasamplers.megatron_data.tables import Blend, Source, describe
from megasamplers.orders import Order, SequentialOrder
from megasamplers.orders.base import as_skipping
from megasamplers.sampling.plan import Plan
from megasamplers.sampling.protocols import Identity

_RESTORE = "Restore the setting, or pass strict=false to go on regardless."
_USE_CORPUS = f"{_RESTORE} A run that begins with name=corpus may change its mix and its length."


class MegatronIdentity(Identity):
    """The fingerprint of a GPTDataset or a BlendedDataset, and the rule for which saved ones it can go on from."""

    may_pass_over = False  # Whether an edit may leave rows behind that were never trained on.

    def __init__(self, blend: Blend, length: int) -> None:
        self._blend, self._length, self.fingerprint = blend, length, blend.to_json()

    def check(self, saved: Any, past: Plan, count: int) -> Plan:
        """Returns `past`, cut to today's length if it went through a longer dataset in order and got less far."""
        cut = as_skipping(past.order)
        if saved != self.fingerprint:
            old = Blend.from_json(saved)
            if rows := check_edit(old, self._blend, self._length, cut, count):
                message = f"{_edit(old, self._blend)}. No token repeats, but {rows} rows will never be trained on."
                if not self.may_pass_over:
                    raise StateMismatchError(
                        f"{message}\nRestore the blend. To go on regardless, give the launcher allow=[unread_rows], "
                        "or a loader strict=False."
                    )
                warnings.warn(message, stacklevel=1)
        reached = cut.reached(count)
        if is_sequential(cut) and reached <= self._length < cut.total_samples:
            return replace(past, order=SequentialOrder(self._length).skipping(cut.ranges))
        return past

    def remixes(self, saved: Any) -> bool:
        """Whether the rows that a harmless edit leaves in the past may stand at other indices now."""
        old, new = Blend.from_json(saved), self._blend
        return (old.weights, [*_keys(old)]) != (new.weights, [*_keys(new)])


def megatron_identity(dataset: Any) -> MegatronIdentity | None:
    blend = dataset.blend if isinstance(dataset, WithSpareRows) else describe(dataset)
    return MegatronIdentity(blend, len(dataset)) if blend else None


def check_edit(old: Blend, new: Blend, length: int, order: Order, count: int) -> int:
    """Raises if `new`, with `length` indices, would give rows that `count` positions of `order` gave in `old`.

    Skipped rows count as given. Of an order that goes round and round, only the latest epoch counts. Returns how many
    rows the run has not had, and now never will.
    """
    if count == 0:
        return 0
    cut = as_skipping(order)
    reached = cut.reached(count)
    past = range(cut.order.epoch_start(cut.order.epoch_at(reached - 1)), reached)
    was = dict(zip(_keys(old), range(len(old.sources)), strict=True))
    places = [was.get(key) for key in _keys(new)]  # Where each of today's sources stood before.
    changes = [
        _stranger(now, old) if at is None else _change(old.sources[at], now)
        for now, at in zip(new.sources, places, strict=True)
    ]
    for change, weight, at in zip(changes, new.weights, places, strict=True):
        if change and len(past) * (weight if at is None else old.weights[at]) > len(old.sources) + len(new.sources):
            raise change  # No blend is that far behind on a source, so there is no need to build the tables.

    if length != order.total_samples and not is_sequential(order):
        raise _refusal(
            f"The dataset had {order.total_samples} samples and now has {length}, as when the run's length or the "
            "weights change. They would all be shuffled anew",
            _USE_CORPUS,
        )
    same_mix = places == [*range(len(old.sources))] and (old.weights, old.exhaustive) == (new.weights, new.exhaustive)
    if not (same_mix and not any(changes) and (old.size == new.size or reached <= min(old.size, new.size))):
        given = np.zeros(max(length, order.total_samples), bool)
        for start in range(0, len(past), 2**20):
            indices = cut.order.take(past[start : start + 2**20])
            given[indices[indices >= 0]] = True
        return _compare_rows(old, new, places, changes, given[: order.total_samples], given[:length])
    return 0


def _compare_rows(old: Blend, new: Blend, places: Any, changes: Any, given: np.ndarray, behind: np.ndarray) -> int:
    """`given` marks the old indices that the run has had, and `behind` the new ones that it will never come to."""
    old_draws, new_draws = old.draws(len(given)), new.draws(len(behind))
    repeated, passed_over = Counter[str](), 0
    for place, (source, at, change) in enumerate(zip(new.sources, places, changes, strict=True)):
        coming = ~behind[new_draws == place]
        seen = np.zeros(0, bool) if at is None else given[old_draws == at]
        if change and (not coming.all() if at is None else seen.any()):
            raise change
        shared = min(len(seen), len(coming))
        repeated[source.path] += int(np.count_nonzero(seen[:shared] & coming[:shared]))
        passed_over += int(np.count_nonzero(~coming) - np.count_nonzero(seen[:shared] & ~coming[:shared]))
    if repeated.total():
        path, rows = repeated.most_common(1)[0]
        raise _refusal(
            f"{_edit(old, new)}. Megatron works out the past anew, so {rows} rows of {path} would come again",
            _USE_CORPUS,
        )
    return passed_over


def _edit(old: Blend, new: Blend) -> str:
    return f"The blend was {_mix(old)}, and is now {_mix(new)}"


def _keys(blend: Blend) -> Iterator[tuple[str, int]]:
    """A source is known by its data, wherever it lies. A file may be listed twice."""
    listed = Counter[str]()
    for source in blend.sources:
        yield source.data, listed[source.data]
        listed[source.data] += 1


def _stranger(source: Source, old: Blend) -> StateMismatchError:
    if any(source.path == other.path and source.data != other.data for other in old.sources):
        return _refusal(f"{source.path} holds other data than when the state was saved", _RESTORE, "may")
    return _refusal(f"{source.path} is new: the blend was {_mix(old)}", _USE_CORPUS, "may")


def _change(was: Source, now: Source) -> StateMismatchError | None:
    for what, before, after in zip(("seed", "sequence length", "split"), _options(was), _options(now), strict=True):
        if before != after:
            return _refusal(f"The {what} of {now.path} was {before}, and is now {after}", _RESTORE)
    if was.tokens != now.tokens:
        return _refusal(f"{now.path} had {was.tokens} tokens, and now has {now.tokens}", _RESTORE)
    if _epochs(was) != _epochs(now):
        return _refusal(
            f"The run's length or the weights have changed, so that Megatron shuffles {now.path} anew: it was built "
            f"for {_epochs(was)}, and is now for {_epochs(now)}",
            _USE_CORPUS,
        )
    return None


def _options(source: Source) -> tuple[Any, ...]:
    documents = f"documents {source.first_document} to {source.first_document + source.documents - 1}"
    return source.seed, f"{source.seq_length}{'' if source.extra_token else ' with no extra token'}", documents


def _epochs(source: Source) -> str:
    together = source.epochs - source.last_epoch_apart
    return f"{together} epoch{'s' * (together > 1)}{' and part of another' * source.last_epoch_apart}"


def _mix(blend: Blend) -> str:
    entries = [f"{weight:.6g} {source.path}" for weight, source in zip(blend.weights, blend.sources, strict=True)]
    return f"[{', '.join(entries[:8])}{f' and {len(entries) - 8} more' if entries[8:] else ''}]"


def _refusal(what: str, remedy: str, verb: str = "would") -> StateMismatchError:
    return StateMismatchError(f"{what}.\nGoing on {verb} repeat tokens. {remedy}")
