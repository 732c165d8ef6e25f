"""Where the steps of a run begin and end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence

Stages = Sequence[tuple[int, int]]


class Steps:
    """The stream divided into steps. Each `(start, size)` in `stages` gives steps of that size from that position on.

    With `cut`, a step also ends at every multiple of `cut`: that is the short last step of an epoch. If a run
    was put down between two boundaries, the scrap before that point is not a step.
    """

    def __init__(self, stages: Stages = (), cut: int | None = None) -> None:
        self.stages, self.cut = list(stages), cut
        self._starts = [start for start, _ in stages]
        self._steps_before = [0]
        for stage, stop in zip(stages, self._starts[1:], strict=False):
            self._steps_before.append(self._steps_before[-1] + self._count(*stage, stop))

    def count(self, position: int) -> int:
        """How many steps are complete at `position`."""
        stage = bisect_right(self._starts, position) - 1
        return self._steps_before[stage] + self._count(*self.stages[stage], position)

    def after(self, steps: int) -> int:
        """The position at which the next step begins when `steps` are complete."""
        stage = bisect_right(self._steps_before, steps) - 1
        return self._advance(*self.stages[stage], steps - self._steps_before[stage])

    def floor(self, position: int) -> int:
        """The last boundary at or before `position`."""
        return self.after(self.count(position))

    def ceil(self, position: int) -> int:
        """The first boundary at or after `position`."""
        return self.after(self.count(position - 1) + 1) if self.floor(position) < position else self.floor(position)

    def span(self, step: int) -> tuple[int, int]:
        """The positions `[start, stop)` of a step, counted from 1."""
        start = self.after(step - 1)
        return start, min(self.after(step), start + self.size_at(start))

    def size_at(self, position: int) -> int:
        return self.stages[bisect_right(self._starts, position) - 1][1]

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """`[start, stop)` as `(start, stop, size)`, split wherever the size changes."""
        stage = bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(self._starts[stage + 1], stop) if stage + 1 < len(self._starts) else stop
            yield start, end, self.stages[stage][1]
            start, stage = end, stage + 1

    def continued(self, position: int, thresholds: Stages) -> Steps:
        """These steps up to `position`, and from there each sized by the last threshold that its start has reached."""
        stages = [stage for stage in self.stages if stage[0] < position]
        while True:
            passed = bisect_right(thresholds, position, key=lambda threshold: threshold[0])
            size = thresholds[passed - 1][1]
            goes_on = stages and stages[-1][1] == size and self._boundary(*stages[-1], position) == position
            if not goes_on:
                stages.append((position, size))
            if passed == len(thresholds):
                return Steps(stages, self.cut)
            position = self._boundary(position, size, thresholds[passed][0])

    def _boundary(self, start: int, size: int, position: int) -> int:
        return self._advance(start, size, self._count(start, size, position - 1) + 1)

    def _count(self, start: int, size: int, position: int) -> int:
        if not self.cut or position - start < -start % self.cut:
            return (position - start) // size
        head = -start % self.cut
        epochs, rest = divmod(position - start - head, self.cut)
        return ceil_div(head, size) + epochs * ceil_div(self.cut, size) + rest // size

    def _advance(self, start: int, size: int, steps: int) -> int:
        if not self.cut or steps * size < -start % self.cut:
            return start + steps * size
        head = -start % self.cut
        epochs, rest = divmod(steps - ceil_div(head, size), ceil_div(self.cut, size))
        return start + head + epochs * self.cut + rest * size


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
