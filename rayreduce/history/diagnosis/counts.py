"""Findings based on counts. They show even in a quick job, and will cost more on more input."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rayreduce.history.diagnosis.findings import NOTICEABLE, Cause, Finding, Share
from rayreduce.history.diagnosis.wave import on_node
from rayreduce.history.wording import counted, duration, is_combined
from rayreduce.scheduler.status import JobStatus, KeyLoad, StageStatus
from rayreduce.scheduler.totals import shuffled_records
from rayreduce.sizes import MiB, format_size
from rayreduce.spec.work import StageSettings

_MANY_RECORDS = 10_000  # fewer take no time in the engine, however they are spread
_LONG = 2.0  # seconds of task time
_SKEWED = 1.8  # times the others
_WORTH_COMBINING = 5


class HeavyPartition(NamedTuple):
    partition: int
    records: int
    total: int
    """The records of all partitions."""
    key: KeyLoad | None
    """The key that makes the partition heavy, if there is one."""


def heaviest(stage: StageStatus) -> HeavyPartition | None:
    """The partition that is much larger than the rest, or a sole partition that has a hot key."""
    sizes = stage.partition_records
    if not (largest := max(sizes, default=0)):
        return None
    partition, total = sizes.index(largest), sum(sizes)
    if stage.reduces.done < stage.reduces.total:
        total = max(total, shuffled_records(stage.counters.get("task", {})))
    keys = [load for load in stage.heavy_keys if load.partition == partition]
    first, second = (*(load.records for load in keys), 0, 0)[:2]
    if len(sizes) == 1:
        is_hot = 2 * first > largest and first >= _SKEWED * max(second, 1)
        return HeavyPartition(partition, largest, total, keys[0]) if is_hot else None
    if largest < _SKEWED * (total - largest) / (len(sizes) - 1):
        return None
    return HeavyPartition(partition, largest, total, keys[0] if 3 * first >= largest else None)


def skew(stage: StageStatus, shares: Sequence[Share]) -> Iterator[Finding]:
    if not (heavy := heaviest(stage)):
        return
    seconds, whole = _seconds(shares, Cause.SKEW), sum(share.seconds for share in shares)
    if heavy.records < _MANY_RECORDS and seconds < max(NOTICEABLE, whole / 5):
        return
    partitions = len(stage.partition_records)
    records = "the records after the combiner" if is_combined(stage) else "all records"
    if key := heavy.key:
        part = f"{key.records / heavy.records:.0%} of partition {heavy.partition}, and "
        fact = (
            f"One key, {key.key}, holds {part if partitions > 1 else ''}"
            f"{key.records / heavy.total:.0%} of {records}."
        )
        advice = (
            "More reducers cannot split a key. Combine its values in the maps, or spread it over "
            "several keys and merge them in a second job."
        )
    else:
        share = heavy.records / heavy.total
        fact = f"Partition {heavy.partition} of {partitions:,} has {share:.0%} of {records}."
        advice = "No single key explains it. Check the partitioner, or try more reducers."
        if stage.reduces.done < stage.reduces.total:
            advice = "Look for a hot key in it, and check the partitioner."
    yield Finding(fact, advice, seconds, Cause.SKEW)


def combiner(
    stage: StageStatus, settings: StageSettings, shares: Sequence[Share]
) -> Iterator[Finding]:
    """Suggest a combiner. The estimate is a lower bound: it assumes every spill has every key."""
    if settings.combines or "reducer" not in settings.shown or "sort_values" in settings.shown:
        return
    task = stage.counters.get("task", {})
    records, groups = task.get("reduce_input_records", 0), task.get("reduce_input_groups", 0)
    if not _has_reduced(stage) or records < 10 * _MANY_RECORDS or not groups:
        return
    if task.get("reduce_output_records", 0) > 2 * groups:  # a join or a sort, not a summary
        return
    maps, shuffled = stage.maps.total, task.get("shuffle_bytes", 0)
    spills = maps + _buffered(records, shuffled) // max(settings.task_memory, MiB)
    if (fold := records / (groups * spills)) >= _WORTH_COMBINING:
        rounded = int(float(f"{fold:.1g}" if fold < 100 else f"{fold:.2g}"))
        yield Finding(
            f"A combiner could shrink this shuffle about {rounded:,}-fold.",
            f"{counted(maps, 'map')} sent {records:,} records ({format_size(shuffled)}) "
            f"for {counted(int(groups), 'key')}. If the reducer can work on partial "
            "results, pass combiner=, or use a built-in reducer such as rr.Sum().",
            _seconds(shares, Cause.SHUFFLE, Cause.SORTING) * (1 - 1 / fold),
            Cause.SHUFFLE,
        )


def _buffered(records: float, size: float) -> float:
    """An upper bound on these records' bytes in a map's buffer, with the room to sort them."""
    return 4 * size + 100 * records


def spills(
    stage: StageStatus, settings: StageSettings, shares: Sequence[Share]
) -> Iterator[Finding]:
    task = stage.counters.get("task", {})
    records = task.get("reduce_input_records", 0)
    again = task.get("spilled_records", 0) - records  # the maps spill each record once
    is_much = again >= max(records / 2, _MANY_RECORDS)
    if _has_reduced(stage) and is_much and sum(stage.reduce_seconds.values()) >= _LONG:
        yield Finding(
            f"The reduces spilled {again:,} records to disk in order to sort them.",
            f"Their partitions do not fit in task_memory ({format_size(settings.task_memory)}). "
            "Raise it, or use more reducers.",
            _seconds(shares, Cause.SORTING) * again / (again + records),
            Cause.SORTING,
        )


def retries(job: JobStatus, shares: Sequence[Share]) -> Iterator[Finding]:
    """Report retries, unless the job failed, in which case its error says more."""
    failed = int(job.counters.get("job", {}).get("failed_attempts", 0))
    seconds = _seconds(shares, Cause.RETRIES)
    if job.state == "failed" or not (failed or seconds >= NOTICEABLE):
        return
    lost = max(sum(time.losses for time in job.times) - failed, 0)
    facts = []
    if failed:
        facts.append(
            f"{counted(failed, 'attempt')} failed and {'was' if failed == 1 else 'were'} retried."
        )
    if lost:
        facts.append(f"The work of {counted(lost, 'attempt')} was lost and done again.")
    advice = "The output is unaffected, and the job's history says why."
    if losses := [time.worst_loss for time in job.times if time.worst_loss]:
        worst = max(losses, key=lambda loss: loss.seconds)
        advice += (
            f" The longest was {worst.attempt}{on_node(worst.node)}, "
            f"at {duration(worst.seconds)} ({worst.ending})."
        )
    yield Finding(" ".join(facts), advice, seconds, Cause.RETRIES)


def _has_reduced(stage: StageStatus) -> bool:
    """Whether every reduce is done. Until then, the stage's counters miss some groups."""
    return stage.phase in ("commit", "done")


def _seconds(shares: Sequence[Share], *causes: Cause) -> float:
    return sum(share.savable for share in shares if share.cause in causes)
