"""`max_epochs`: lowers the weights of sources that a run would go through too often, and gives the rest to others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megasamplers._values import shown
from megasamplers.corpus.account.account import Account
from megasamplers.corpus.mixes import normalised
from megasamplers.errors import SamplerConfigError
from megasamplers.orders.base import digest

_ROUNDS = 10_000


class Caps(NamedTuple):
    train_samples: int
    rows: np.ndarray  # The most that each source's shards may give, or infinity.
    names: Sequence[str] = ()

    def spread(self, account: Account, in_use: np.ndarray | bool = True) -> Caps:
        """These caps on today's list, as caps on the turns of all sources so far."""
        rows = np.full(len(account.sources), np.inf)
        rows[list(account.listed)] = self.rows
        return Caps(self.train_samples, np.where(in_use, rows + account.unseen_turns, np.inf), account.sources)

    def summary(self) -> str:
        capped = np.flatnonzero(np.isfinite(self.rows))
        return digest(np.concatenate([[self.train_samples], capped, self.rows[capped]]))

    def applied(self, stages: dict[int, np.ndarray], given: np.ndarray) -> dict[int, np.ndarray]:
        """The stages of the rest of the run, with one factor for each source that keeps it within its cap."""
        starts = list(stages)
        lengths = np.diff(np.minimum([*starts, self.train_samples], self.train_samples)).astype(np.float64)
        weights, room = np.array(list(stages.values()), np.float64), np.maximum(self.rows - given, 0)
        # The mix rounds at each level of its tree, and float32 rounds the weights. Leave room for both if there is any.
        margin = max((len(room) - 1).bit_length() * (1 if starts[0] else 0.5) - 0.49, 0)
        for limit in (np.maximum(room * (1 - 2e-7) - margin, 0), room):
            if (factors := _factors(weights[lengths > 0], lengths[lengths > 0], limit)) is not None:
                scaled = weights * factors
                return {n: normalised(new if new.any() else stages[n]) for n, new in zip(starts, scaled, strict=True)}
        tight = [self.names[place] for place in np.flatnonzero(lengths @ weights > room).tolist()]
        raise SamplerConfigError(
            f"max_epochs can't be kept: from position {starts[0]} to train_samples={self.train_samples} the run needs "
            f"more rows than {shown(tight)} may give, and no other source in their mix has enough to spare.\nRaise "
            "max_epochs, lower train_samples or add data. To retire a source in mid-run, use changes."
        )


def _factors(weights: np.ndarray, lengths: np.ndarray, room: np.ndarray) -> np.ndarray | None:
    """Scales each source that is over its room, again and again: what one gives up may put another over."""
    factors = np.where(room > 0, 1.0, 0.0)
    if lengths.sum() > room[weights.any(axis=0)].sum() or not (weights @ factors).all():
        return None
    for _ in range(_ROUNDS):
        # Sums and not matrix products, whose rounding differs between machines.
        totals = np.maximum((weights * factors).sum(axis=1), 1e-300)
        due = (weights * (lengths / totals)[:, None]).sum(axis=0) * factors
        if (due <= room * (1 + 1e-9) + 1e-3).all():
            return factors
        factors = factors * np.minimum(room / np.maximum(due, 1e-200), 1)
        if (factors[room > 0] < 1e-100).any():
            break
    return None
