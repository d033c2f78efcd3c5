"""How far a task has come through its input.

The task notes where each batch ends, and its mapper or reducer says where to look for the record
that it is on. Whoever wants the progress does the looking, so the loops count nothing.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

ALMOST_DONE = 0.99
"""The most that unfinished work shows, so that it is never rounded to 100%."""

_MARKS = 4096  # a role that is further behind is placed by the oldest of them


class Scale:
    """Turns one growing quantity into another, along straight lines between marks."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, float]] = deque([(0, 0)], _MARKS)

    @property
    def last(self) -> tuple[float, float]:
        return self._marks[-1]

    def mark(self, amount: float, value: float) -> None:
        self._marks.append((amount, value))

    def at(self, amount: float) -> float:
        """Any thread may ask."""
        marks = [(0, 0), *self._marks.copy()]
        after = bisect_left(marks, (amount,), 1)
        if after == len(marks):
            return marks[-1][1]
        (start, low), (end, high) = marks[after - 1 : after + 1]
        return low + (high - low) * (amount - start) / (end - start) if end > start else low


class Reading(NamedTuple):
    fraction: float
    records: int


class Meter:
    """The task's thread moves it, and any thread may read it."""

    def __init__(self) -> None:
        self.given = 0
        """The records that the mapper or the reducer has been handed."""
        self.finished = 0
        """Those that it has done with. Add to it only once `gauge` no longer counts them."""
        self.gauge: Callable[[], float] | None = None
        """How many more it has done with. Without one, a role is on the latest batch."""
        self._before_latest = 0
        self._fractions = Scale()
        self._floor = 0.0
        self._most = Reading(0.0, 0)

    def give(self, records: int, fraction: float = 0.0) -> None:
        """The role is handed some records, at whose end the task has come as far as `fraction`."""
        self._before_latest = self.given
        self._fractions.mark(self.given + records, max(fraction, self._fractions.last[1]))
        self.given += records

    def reach(self, fraction: float) -> None:
        """The task has come this far by work that takes no records."""
        self._fractions.mark(self.given, max(fraction, self._fractions.last[1]))
        if not self.given:
            self._floor = fraction

    def count_calls(self) -> None:
        """The role will add to `finished`, and has nothing finer to show."""
        self.gauge = int

    def read(self) -> Reading:
        """Neither figure ever falls."""
        finished, gauge = self.finished, self.gauge  # in this order, nothing is counted twice
        done = min(finished + gauge(), self.given) if gauge else self._before_latest
        fraction = min(max(self._fractions.at(done), self._floor), ALMOST_DONE)
        most = self._most
        self._most = most = Reading(max(fraction, most.fraction), max(int(done), most.records))
        return most
