"""What the finished tasks of one kind reported, each counted once."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest
from typing import Any, Generic, TypeVar

from rayreduce.context import Counters
from rayreduce.scheduler.status import KeyLoad
from rayreduce.spec.work import HeavyKey, PartitionReport, TaskReport

Name = TypeVar("Name", bound=Hashable)
CounterName = tuple[str, str]

SHOWN = 10  # heavy keys and bad records: enough to see a pattern, few enough to read


@dataclass(frozen=True, slots=True)
class Figures(Generic[Name]):
    """Numbers by name, at a fifth of a dict's size: a job's tasks share one tuple of names."""

    names: tuple[Name, ...]
    values: tuple[int | float, ...]

    @classmethod
    def of(cls, figures: Mapping[Name, int | float]) -> "Figures[Name]":
        return cls(_interned(tuple(figures)), tuple(figures.values()))

    def items(self) -> Iterator[tuple[Name, int | float]]:
        return zip(self.names, self.values, strict=True)

    def add_to(self, sums: dict[Name, int | float], sign: int = 1) -> None:
        for name, value in self.items():
            sums[name] = sums.get(name, 0) + sign * value


NO_FIGURES: Figures[Any] = Figures((), ())


@lru_cache(maxsize=256)
def _interned(names: tuple[Any, ...]) -> tuple[Any, ...]:
    return names


@dataclass(frozen=True, slots=True)
class Result:
    """The part of a TaskReport that is kept for every task."""

    counters: Figures[CounterName]
    seconds: Figures[str]
    checksum: int
    files: tuple[str, ...]
    heavy_keys: tuple[HeavyKey, ...]
    records_read: int


class Totals:
    """Running sums of the tasks' reports. Float sums are reproducible only after `settle`."""

    def __init__(self) -> None:
        self.results: dict[int, Result] = {}
        self.counters: dict[CounterName, int | float] = {}
        self.seconds: dict[str, int | float] = {}
        self.counts = 0
        """How many counter values are stored, over all results."""
        self._bad_records: dict[int, tuple[str, ...]] = {}  # of the earliest tasks that have any
        self._failed: dict[int, PartitionReport] = {}  # of the reduces that have no result
        self._replaced = False  # if so, a counter that only the earlier result had is left at zero

    def put(self, task: int, report: TaskReport, *, data_local: bool) -> Result:
        """Count a task's report, in place of its earlier one."""
        counters, of_task = _flat(report.counters), report.counters.get("task", {})
        records = of_task.get("map_input_records") or of_task.get("reduce_input_records")
        if data_local:
            counters["job", "data_local_maps"] = 1
        result = Result(
            Figures.of(counters),
            Figures.of(report.seconds),
            report.checksum,
            report.files,
            report.heavy_keys[:SHOWN],
            int(records or 0),
        )
        if (earlier := self.results.get(task)) is not None:
            self._add(earlier, -1)
            self._replaced = True
            self._bad_records.pop(task, None)
        self.results[task] = result
        self._failed.pop(task, None)
        self._add(result)
        if report.bad_records:
            self._bad_records[task] = report.bad_records[:SHOWN]
            if len(self._bad_records) > SHOWN:
                del self._bad_records[max(self._bad_records)]
        return result

    def put_failure(self, task: int, report: PartitionReport) -> None:
        """Count what a reduce had seen of its partition, until one succeeds."""
        self._failed[task] = report

    def settle(self) -> None:
        """Sum afresh in task order, since a sum of floats depends on the order of its terms."""
        self.results = dict(sorted(self.results.items()))
        if self._replaced or any(isinstance(value, float) for value in self.counters.values()):
            self.counters = {}
            for result in self.results.values():
                result.counters.add_to(self.counters)

    def files(self) -> tuple[str, ...]:
        return tuple(file for task in sorted(self.results) for file in self.results[task].files)

    def bad_records(self) -> tuple[str, ...]:
        samples = sorted(self._bad_records.items())
        return tuple(record for _, records in samples for record in records)[:SHOWN]

    def heavy_keys(self) -> tuple[KeyLoad, ...]:
        reports: Mapping[int, Result | PartitionReport] = self.results | self._failed
        loads = (
            KeyLoad(key, records, task)
            for task, result in reports.items()
            for key, records in result.heavy_keys
        )
        return tuple(nlargest(SHOWN, loads, key=lambda load: load.records))

    def partition_records(self, tasks: int, sent: int) -> tuple[int, ...]:
        """The records in each partition.

        If only one is unfinished, it must have the rest of the `sent` records.
        """
        sizes = [0] * tasks
        for task, report in self._failed.items():
            sizes[task] = report.records
        for task, result in self.results.items():
            sizes[task] = result.records_read
        if len(self.results) == tasks - 1:
            last = next(task for task in range(tasks) if task not in self.results)
            sizes[last] += max(sent - sum(sizes), 0)
        return tuple(sizes)

    def unknown_partitions(self, tasks: int) -> tuple[int, ...]:
        if len(self.results) >= tasks - 1:
            return ()
        known = self.results.keys() | self._failed.keys()
        return tuple(task for task in range(tasks) if task not in known)

    def input_records(self, task: int) -> int:
        """The records that a map or a reduce read, or zero if it has not finished."""
        result = self.results.get(task)
        return result.records_read if result else 0

    def _add(self, result: Result, sign: int = 1) -> None:
        self.counts += sign * len(result.counters.values)
        result.counters.add_to(self.counters, sign)
        result.seconds.add_to(self.seconds, sign)


def shuffled_records(task: Mapping[str, int | float]) -> int:
    """How many records the finished maps have sent, from a stage's `task` counters."""
    combined_away = task.get("combine_input_records", 0) - task.get("combine_output_records", 0)
    return int(task.get("map_output_records", 0) - combined_away)


def add_counters(*terms: Counters) -> Counters:
    return nest(figure for counters in terms for figure in _flat(counters).items())


def nest(figures: Iterable[tuple[CounterName, int | float]]) -> Counters:
    """Counters by group and name. Figures of one name are added, in the order given."""
    groups: Counters = {}
    for (group, name), value in figures:
        counters = groups.setdefault(group, {})
        counters[name] = counters.get(name, 0) + value
    return groups


def _flat(counters: Counters) -> dict[CounterName, int | float]:
    return {(group, name): n for group, named in counters.items() for name, n in named.items()}
