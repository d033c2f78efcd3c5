"""Selects and summarises the data for a job's page, which must stay small for a large job."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import NamedTuple

from rayreduce.history import wording
from rayreduce.history.diagnosis import main_causes
from rayreduce.history.entries import History
from rayreduce.scheduler.status import (
    AttemptId,
    AttemptRecord,
    Ending,
    JobStatus,
    Kind,
    Locality,
    Progress,
)

_PHASES = ("read", "mapper", "combiner", "sort", "spill", "shuffle", "reducer", "write", "other")

_COLUMNS = 128
_PER_GROUP = 8  # attempts listed from each group: failed, running and retried
_SLOWEST = 5
_LOGS = 20
_STYLES_BY_RANK = ("largest", "map", "reduce", "read", "sort", "write", "other")  # CSS classes
_PLACES = {
    Locality.NODE: "on the block's node",
    Locality.RACK: "in its rack",
    Locality.REMOTE: "elsewhere",
    Locality.ANY: "input not in blocks",
}


class Slice(NamedTuple):
    style: str
    label: str
    share: float


class Column(NamedTuple):
    """A partition, or the largest of several neighbours."""

    partition: int
    records: int


class Partitions(NamedTuple):
    columns: list[Column]
    each: int
    """How many partitions a column stands for."""
    largest: Column
    median: int
    unknown: frozenset[int]


def partitions(records: Sequence[int], unknown: Sequence[int] = ()) -> Partitions | None:
    if len(records) < 2 or not any(records):
        return None
    each = -(-len(records) // _COLUMNS)
    loads = [Column(*load) for load in enumerate(records)]
    columns = [max(loads[at : at + each], key=_records) for at in range(0, len(loads), each)]
    hidden = frozenset(unknown)
    median = statistics.median(load.records for load in loads if load.partition not in hidden)
    return Partitions(columns, each, max(columns, key=_records), int(median), hidden)


def _records(column: Column) -> int:
    return column.records


def phases(seconds: Mapping[str, float]) -> list[Slice]:
    """The phases in the order that a record passes through them, without the tiniest."""
    total = sum(seconds.values())
    return [Slice(p, p, seconds[p] / total) for p in _PHASES if seconds.get(p, 0) > total / 200]


def causes(job: JobStatus) -> list[Slice]:
    """The causes of the job's wall time, largest first, each in its own colour."""
    main = main_causes(job)
    total, ranked = sum(main.values()), zip(_STYLES_BY_RANK, main.items(), strict=False)
    return [Slice(style, cause, seconds / total) for style, (cause, seconds) in ranked]


def tasks(waves: Sequence[Progress]) -> Progress:
    """The combined progress of every stage's maps, or of every stage's reduces."""
    total, done = sum(wave.total for wave in waves), sum(wave.done for wave in waves)
    fraction = sum(wave.fraction * wave.total for wave in waves) / max(total, 1)
    return Progress(total, done, sum(wave.running for wave in waves), fraction)


def records_read(job: JobStatus) -> str:
    """How many records the running phase has read. Empty for the first stage's maps."""
    for number, stage in enumerate(job.stages):
        if stage.phase == "reduce" or (number and stage.phase == "map"):
            records = stage.counters.get("task", {}).get(f"{stage.phase}_input_records", 0)
            where = f" in stage {number + 1}" if len(job.stages) > 1 else ""
            return f"{records:,} {'mapped' if stage.phase == 'map' else 'reduced'}{where}"
    return ""


def locality(attempts: Sequence[AttemptRecord], stage: int) -> list[Slice]:
    """How near to their input the successful maps ran."""
    maps = (a for a in attempts if a.id.kind is Kind.MAP and a.id.stage == stage)
    counts = Counter(a.locality for a in maps if a.ending is Ending.SUCCEEDED)
    return [Slice(p, _PLACES[p], counts[p] / counts.total()) for p in Locality if counts[p]]


def notable(attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """The attempts worth listing: failed, running, retried or slowest."""
    tasks = [a for a in attempts if a.id.kind in (Kind.MAP, Kind.REDUCE)]
    chosen = [
        *_failed(attempts)[-_PER_GROUP:],
        *[a for a in attempts if a.ending is None][:_PER_GROUP],
        *[a for a in tasks if a.id.number][-_PER_GROUP:],
        *nlargest(_SLOWEST, tasks, key=wording.run_time),
    ]
    return list({id(attempt): attempt for attempt in chosen}.values())


def culprit(history: History) -> AttemptRecord | None:
    """The attempt whose failure ended the job or, in a running job, the latest to fail."""
    failed = _failed(history.attempts)
    if error := history.status.error:  # the job's error may not come from any attempt
        failed = [a for a in failed if a.message in error]
    tasks = [a for a in failed if a.id.kind is not Kind.ABORT]
    return max(tasks or failed, key=lambda attempt: attempt.end_time or 0, default=None)


def some_logs(history: History) -> dict[AttemptId, str]:
    """The few logs that a page shows, those of failed attempts first."""
    failed = {a.id for a in _failed(history.attempts)}
    names = sorted(history.logs, key=lambda name: name not in failed)[:_LOGS]
    return {name: history.logs[name] for name in names}


def _failed(attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    return [a for a in attempts if a.ending and a.ending.is_failure]
