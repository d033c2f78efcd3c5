"""The built-in counters of the group `task`, and how far a reduce has come."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any, TypeVar

from rayreduce.context import TaskContext
from rayreduce.meter import Meter
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import Groups
from rayreduce.records.words import Rows
from rayreduce.shuffle.segment import Inputs, Segment

_NAMES = (
    "map_input_records",
    "map_output_records",
    "combine_input_records",
    "combine_output_records",
    "spilled_records",
    "shuffle_bytes",
    "reduce_input_groups",
    "reduce_input_records",
    "reduce_output_records",
    "bad_records",
    "escaped_cells",
)

# fetching's share of a reduce's progress: small, as it says little about the time left.
FETCH_SHARE = 0.05

_Batch = TypeVar("_Batch", bound=Batch)
T = TypeVar("T")


def start_counters(context: TaskContext) -> None:
    """Create the built-in counters, so that an unused one reads as zero."""
    for name in _NAMES:
        context.counter("task", name)


def counted(batches: Iterable[_Batch], name: str, context: TaskContext) -> Iterator[_Batch]:
    """Yield the batches that are not empty, and add their records to the counter `name`."""
    counter = context.counter("task", name)
    for batch in batches:
        context.tick()
        if batch:
            counter.add(len(batch))
            yield batch


class MeteredInputs:
    """A reduce's inputs, whose fetching shows in its progress."""

    def __init__(self, inputs: Inputs, meter: Meter) -> None:
        self._inputs, self._meter = inputs, meter
        self._total = self._fetched = 0

    def segments(self) -> Sequence[Segment]:
        segments = self._inputs.segments()
        self._total = len(segments)
        return segments

    def fetch(self, segments: Sequence[Segment], read: Callable[[Any], T]) -> Iterator[T]:
        def counting(data: Any) -> T:
            self._fetched += 1
            if self._fetched <= self._total:
                self._meter.reach(FETCH_SHARE * self._fetched / self._total)
            return read(data)

        return self._inputs.fetch(segments, counting)


class GroupGauge:
    """Works out which record a reducer has reached, from its current group and unread values."""

    def __init__(self, calls_made: Callable[[], int], values_left: deque[Iterator[Any]]) -> None:
        """`calls_made()` counts the calls since the last `passed`.

        `values_left` holds the iterator over the current group's values in the current batch.
        """
        self._calls_made, self._values_left = calls_made, values_left
        self._passed = 0
        self._latest: tuple[int, int, Rows, Rows] | None = None
        """For the current batch: (records before it, first group's number, starts, sizes)."""

    def watch(self, batches: Iterator[Groups], meter: Meter) -> Iterator[Groups]:
        meter.gauge = self._records_done
        records = groups = 0
        for batch in batches:
            self._values_left.append(iter(()))
            self._latest = records, groups - batch.continues, batch.starts, batch.sizes
            records, groups = records + len(batch), groups + len(batch.starts) - batch.continues
            yield batch

    def passed(self, groups: int) -> None:
        self._values_left.append(iter(()))
        self._passed += groups

    def _records_done(self) -> int:
        if not self._latest:
            return 0
        before, first, starts, sizes = self._latest
        group = self._passed + self._calls_made() - first
        if group >= len(starts):
            return before + int(starts[-1] + sizes[-1])
        if group < 0:
            return before
        # If none are left, the reducer may only have collected them, so count none as done.
        left = length_hint(self._values_left[0])
        return before + int(starts[group]) + (max(int(sizes[group]) - left - 1, 0) if left else 0)
