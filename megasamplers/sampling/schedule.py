"""The global batch size over a run."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from megasamplers._values import MAX_BYTES, MAX_GLOBAL_BATCH, listed, number, optional_whole, pairs, shown, whole
from megasamplers.errors import SamplerConfigError
from megasamplers.sampling.steps import Steps

_MAX_STAGES = 2**16
_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class BatchSchedule:
    """The global batch size over a run. Give it to a sampler as `global_batch_size`.

    A step takes the size of the last threshold that `consumed_samples` has reached when the step begins, as in
    Megatron's micro-batch calculator.

    Args:
        thresholds: `(consumed_samples, size)` pairs.

    Raises:
        SamplerConfigError: If there is no size for 0, or two for one threshold.

    >>> schedule = BatchSchedule.parse("0:4 10:8")
    >>> [schedule.consumed_after(steps) for steps in range(6)]
    [0, 4, 8, 12, 20, 28]
    """

    in_tokens: tuple[int, Sequence[tuple[int, int]]] | None = None  # The seq_length and thresholds it was parsed from.

    def __init__(self, thresholds: Iterable[Sequence[int]]) -> None:
        given = pairs("thresholds", thresholds)
        whole("the number of batch sizes in the schedule", len(given), 1, _MAX_STAGES)
        ordered = sorted((whole("threshold", start), _size("global_batch_size", size)) for start, size in given)
        if ordered[0][0] != 0:
            raise SamplerConfigError(f"The schedule's first threshold is {ordered[0][0]}. Add a size for 0.")
        for (start, _), (following, _) in pairwise(ordered):
            if start == following:
                raise SamplerConfigError(f"The schedule gives two sizes for {start} samples. Keep one.")
        self.thresholds = (ordered[0], *(now for before, now in pairwise(ordered) if now[1] != before[1]))
        self.steps = Steps().continued(0, self.thresholds)

    @classmethod
    def constant(cls, size: int) -> BatchSchedule:
        """One size for the whole run."""
        return cls([(0, size)])

    @classmethod
    def rampup(cls, start: int, increment: int, samples: int, final: int) -> BatchSchedule:
        """Megatron's `rampup_batch_size`: from `start` to `final` in equal increments, spread over `samples`.

        Raises:
            SamplerConfigError: Unless `final - start` is a multiple of `increment`, and not negative.

        >>> BatchSchedule.rampup(start=4, increment=4, samples=100, final=12)
        BatchSchedule([(0, 4), (50, 8), (100, 12)])
        """
        start, increment = _size("rampup start", start), _size("rampup increment", increment)
        samples, final = whole("rampup samples", samples), _size("global_batch_size", final)
        if final < start or (final - start) % increment:
            raise SamplerConfigError(
                f"A ramp-up from start={start} in steps of increment={increment} never lands on the final "
                f"global_batch_size={final}.\nMake final - start a multiple of the increment, and not negative."
            )
        rises = whole("the number of ramp-up increments", (final - start) // increment, 0, _MAX_STAGES - 1)
        if not rises or not samples:
            return cls.constant(final)
        # Megatron works this out in floats, whose rounding can move a rise by a sample. Find where its formula rises.
        every, counts = samples / rises, range(samples + 1)
        reached = (bisect_left(counts, rise, key=lambda count: int(count / every)) for rise in range(rises + 1))
        return cls(dict(zip(reached, range(start, final + 1, increment), strict=True)).items())

    @classmethod
    def parse(cls, text: str, seq_length: int | None = None) -> BatchSchedule:
        """Megatron's `step_batch_size_schedule`.

        Args:
            text: THRESHOLD:SIZE entries, such as "0:768 250B:1536". Numbers may end in K, M, B or T.
            seq_length: If it is given, the thresholds are tokens. Otherwise they are samples.

        Raises:
            SamplerConfigError: For text of another form.
        """
        seq_length = optional_whole("seq_length", seq_length, 1)
        if not isinstance(text, str) or len(text) > MAX_BYTES or not 0 < text.count(":") <= _MAX_STAGES:
            raise SamplerConfigError(
                f'The schedule {shown(text)} must be text like "0:768 250B:1536", with at most {_MAX_STAGES} entries.'
            )
        thresholds = []
        for entry in re.split(r"[\s,]+", ":".join(part.strip() for part in text.split(":")).strip(", ")):
            if entry.count(":") != 1:
                raise SamplerConfigError(f"The schedule's entry {shown(entry)} must be THRESHOLD:SIZE, like 250B:1536.")
            threshold, size = (_amount(f"in the schedule's entry {shown(entry)}, a value", x) for x in entry.split(":"))
            thresholds.append((threshold, size))
        schedule = cls([(threshold // (seq_length or 1), size) for threshold, size in thresholds])
        schedule.in_tokens = (seq_length, sorted(thresholds)) if seq_length else None
        return schedule

    def size_at(self, consumed_samples: int) -> int:
        """The size of a step that begins at this count."""
        count = whole("consumed_samples", consumed_samples)
        return self.thresholds[bisect_right(self.thresholds, count, key=lambda pair: pair[0]) - 1][1]

    def consumed_after(self, steps: int) -> int:
        """`consumed_samples` after that many steps."""
        return self.steps.after(whole("steps", steps))

    def steps_in(self, consumed_samples: int) -> int:
        """How many whole steps this count holds."""
        return self.steps.count(whole("consumed_samples", consumed_samples))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BatchSchedule) and self.thresholds == other.thresholds

    def __hash__(self) -> int:
        return hash(self.thresholds)

    def __repr__(self) -> str:
        return f"BatchSchedule({list(self.thresholds)})"


def checked_size(name: str, value: Any) -> BatchSchedule | int | None:
    """A global batch size as users give it: None, a count, a schedule or a schedule's text."""
    if value is None or isinstance(value, BatchSchedule):
        return value
    return BatchSchedule.parse(value) if isinstance(value, str) and ":" in value else _size(name, value)


def as_schedule(size: BatchSchedule | int) -> BatchSchedule:
    return size if isinstance(size, BatchSchedule) else BatchSchedule.constant(size)


def ramped(rampup_batch_size: Any, global_batch_size: Any) -> BatchSchedule:
    """The schedule that a config's ramp-up and final size describe."""
    ramp = listed("rampup_batch_size", rampup_batch_size)
    final = checked_size("global_batch_size", global_batch_size)
    if len(ramp) != 3 or not isinstance(final, int):
        raise SamplerConfigError(
            f"rampup_batch_size={shown(rampup_batch_size)} must be [start, increment, samples], and "
            f"global_batch_size={shown(global_batch_size)} the size at which it ends."
        )
    try:
        return BatchSchedule.rampup(ramp[0], ramp[1], ramp[2], final)
    except SamplerConfigError as error:
        raise SamplerConfigError(f"rampup_batch_size={shown(ramp)}: {error}") from None


def _size(name: str, value: Any) -> int:
    return whole(name, value, 1, MAX_GLOBAL_BATCH)


def tokens_in(name: str, value: Any) -> int:
    """A count that may end in K, M, B or T."""
    scale = _SUFFIXES.get(value.strip()[-1:].upper(), 1) if isinstance(value, str) else 1
    return whole(name, number(name, value.strip()[:-1] if scale > 1 else value) * scale, 0, 2**90)


def _amount(name: str, text: str) -> int:
    exact, scale = tokens_in(name, text), _SUFFIXES.get(text[-1:].upper())
    return int(float(number(name, text[:-1])) * scale) if scale else exact  # As Megatron: 4.1M is 4099999.
