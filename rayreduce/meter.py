"""How far a task has come through its input.

The task records where each batch ends. Its mapper or reducer provides a `gauge`, a function that
returns its position. Only a reader of the progress calls that, so the record loops do no counting.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

ALMOST_DONE = 0.99
"""The most that unfinished work shows, so that it is never rounded to 100%."""

_MARKS = 4096  # the most marks kept; earlier positions are estimated from the oldest


class Scale:
    """Maps one increasing quantity to another, by linear interpolation between marks."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, float]] = deque([(0, 0)], _MARKS)

    @property
    def last(self) -> tuple[float, float]:
        return self._marks[-1]

    def mark(self, amount: float, value: float) -> None:
        self._marks.append((amount, value))

    def at(self, amount: float) -> float:
        """The value at `amount`. Safe to call from any thread."""
        marks = [(0, 0), *self._marks.copy()]
        after = bisect_left(marks, (amount,), 1)
        if after == len(marks):
            return marks[-1][1]
        (start, low), (end, high) = marks[after - 1 : after + 1]
        return low + (high - low) * (amount - start) / (end - start) if end > start else low


class Reading(NamedTuple):
    fraction: float
    records: int


def _no_records() -> int:
    return 0


class Meter:
    """One task's progress. The task's thread updates it, and any thread may read it."""

    def __init__(self) -> None:
        self.given = 0
        """How many records have been passed to the mapper or the reducer."""
        self.finished = 0
        """How many of those it has processed. Add to it only once `gauge` no longer counts them."""
        self.gauge: Callable[[], float] | None = None
        """Returns how many it has processed beyond `finished`.

        If there is no gauge, all batches but the latest count as processed.
        """
        self._before_latest = 0
        self._fractions = Scale()
        self._floor = 0.0
        self._most = Reading(0.0, 0)

    def give(self, records: int, fraction: float = 0.0) -> None:
        """Record a batch passed to the mapper or reducer.

        At its end, the task is `fraction` done.
        """
        self._before_latest = self.given
        self._fractions.mark(self.given + records, max(fraction, self._fractions.last[1]))
        self.given += records

    def reach(self, fraction: float) -> None:
        """Record progress made by work other than processing records."""
        self._fractions.mark(self.given, max(fraction, self._fractions.last[1]))
        if not self.given:
            self._floor = fraction

    def count_calls(self) -> None:
        """Measure progress by `finished` alone, with no position inside a batch."""
        self.gauge = _no_records

    def read(self) -> Reading:
        """The progress so far. Neither figure ever decreases."""
        finished, gauge = self.finished, self.gauge  # in this order, nothing is counted twice
        done = min(finished + gauge(), self.given) if gauge else self._before_latest
        fraction = min(max(self._fractions.at(done), self._floor), ALMOST_DONE)
        most = self._most
        self._most = most = Reading(max(fraction, most.fraction), max(int(done), most.records))
        return most
