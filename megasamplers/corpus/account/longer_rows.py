"""The key `longer_rows`: what a source does when what it has left is too scattered for a longer row."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from megasamplers._values import shown
from megasamplers.corpus.account.cuts import Cuts
from megasamplers.corpus.account.records import Source
from megasamplers.corpus.account.standing import Standing
from megasamplers.errors import StateMismatchError

CHOICES = ("raise", "join", "restart")


def restarting(before: Standing, cuts: Cuts, today: Mapping[int, Source]) -> set[int]:
    """The sources that give up what they have left. `cuts` is for `before` at the new lengths, if none does."""
    now = cuts.standing
    begun = (before.epochs(np.arange(len(before.given)), before.given)[1] > 0) & (now.length != before.length)
    uncut = now.by_source(begun & (now.inputs == 0)) > 0
    short = now.by_source((cuts.in_short_tails() * (now.length > before.length)).astype(np.int64))
    left = now.by_source(np.where(now.rows > 0, now.left * now.length, 0))
    torn = (2 * short > now.by_source(now.rest % now.length * (now.length != before.length)) + left) & (left > 0)

    if names := [one.name for place, one in today.items() if uncut[place] and one.longer_rows != "restart"]:
        raise StateMismatchError(
            f"The rows of {shown(names)} have another length now, and what is left of their epoch can't be cut anew: "
            "they are packed, or come from a dataset of your own.\nRestore the length, or set longer_rows=restart, "
            "with which they begin their next epoch and so repeat tokens early."
        )
    if names := [one.name for place, one in today.items() if torn[place] and one.longer_rows == "raise"]:
        raise StateMismatchError(
            f"Over half of what is left of {shown(names)} lies in stretches that are shorter than the new rows, so "
            "those would hold little more context than before.\nSet longer_rows=join to make rows of several "
            "stretches, and repeat no token. Or set longer_rows=restart for whole rows now, from the next epoch of "
            "those sources. A mapping chooses for each."
        )
    return {place for place, one in today.items() if (uncut[place] or torn[place]) and one.longer_rows == "restart"}
