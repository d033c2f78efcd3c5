"""Why a job is slow, in words. Each finding needs figures that are large enough to mean it."""

from collections.abc import Iterator
from typing import NamedTuple

from rayreduce.scheduler.status import JobStatus, StageStatus
from rayreduce.sizes import MiB, format_size
from rayreduce.spec.work import StageSettings

_MANY_RECORDS = 10_000  # fewer take no time, however they are spread
_LONG = 2.0  # seconds of task time
_SKEWED = 1.8  # times the mean of the other partitions
_MOST = 0.6
_WORTH_COMBINING = 5


class Finding(NamedTuple):
    fact: str
    advice: str


def diagnose(job: JobStatus) -> list[Finding]:
    findings: list[Finding] = []
    for number, (stage, settings) in enumerate(zip(job.stages, job.settings, strict=False), 1):
        prefix = f"Stage {number}: " if len(job.stages) > 1 else ""
        found = [*_time(stage, settings, bool(job.profile)), *_locality(stage)]
        if stage.phase in ("commit", "done"):  # until then, partitions and groups are missing
            found[:0] = (*_skew(stage), *_combiner(stage, settings), *_spills(stage, settings))
        findings += (Finding(prefix + fact, advice) for fact, advice in found)
    failed = job.counters.get("job", {}).get("failed_attempts", 0)
    if failed and job.state == "succeeded":
        fact = f"{failed:,} attempts failed and were" if failed > 1 else "1 attempt failed and was"
        advice = "That cost time, but the output is unaffected. The job's history says why."
        findings.append(Finding(f"{fact} retried.", advice))
    return findings


def _skew(stage: StageStatus) -> Iterator[Finding]:
    sizes = stage.partition_records
    if len(sizes) < 2 or (largest := max(sizes)) < _MANY_RECORDS:
        return
    if largest < _SKEWED * (sum(sizes) - largest) / (len(sizes) - 1):
        return
    partition = sizes.index(largest)
    share = f"{largest / sum(sizes):.0%} of the records"
    key = next((load for load in stage.heavy_keys if load.partition == partition), None)
    if key and key.records >= largest / 3:
        yield Finding(
            f"One key, {key.key}, holds {key.records / largest:.0%} of partition {partition}.",
            f"That partition has {share}, and more reducers cannot split a key. Combine its "
            "values in the maps, or spread it over several keys and merge them in a second job.",
        )
    else:
        yield Finding(
            f"Partition {partition} of {len(sizes):,} has {share}.",
            "No single key explains it. Check the partitioner, or try more reducers.",
        )


def _combiner(stage: StageStatus, settings: StageSettings) -> Iterator[Finding]:
    """At worst every spill of every map holds every key, so the estimate is a lower bound."""
    if settings.combines or "reducer" not in settings.shown or "sort_values" in settings.shown:
        return
    task = stage.counters.get("task", {})
    records, groups = task.get("reduce_input_records", 0), task.get("reduce_input_groups", 0)
    if records < 10 * _MANY_RECORDS or not groups:
        return
    if task.get("reduce_output_records", 0) > 2 * groups:  # a join or a sort, not a summary
        return
    maps, shuffled = stage.maps.total, task.get("shuffle_bytes", 0)
    spills = maps + _buffered(records, shuffled) // max(settings.task_memory, MiB)
    if (fold := records / (groups * spills)) >= _WORTH_COMBINING:
        rounded = int(float(f"{fold:.1g}" if fold < 100 else f"{fold:.2g}"))
        yield Finding(
            f"A combiner could shrink this shuffle about {rounded:,}-fold.",
            f"{maps:,} map{'s' * (maps != 1)} sent {records:,} records ({format_size(shuffled)}) "
            f"for {groups:,} key{'s' * (groups != 1)}. If the reducer can work on partial "
            "results, pass combiner=, or use a built-in reducer such as rr.Sum().",
        )


def _buffered(records: float, size: float) -> float:
    """More than a map's buffer charges for these records, with the room to sort them."""
    return 4 * size + 100 * records


def _spills(stage: StageStatus, settings: StageSettings) -> Iterator[Finding]:
    task = stage.counters.get("task", {})
    records = task.get("reduce_input_records", 0)
    again = task.get("spilled_records", 0) - records  # the maps spill each record once
    if again >= max(records / 2, _MANY_RECORDS) and sum(stage.reduce_seconds.values()) >= _LONG:
        yield Finding(
            f"The reduces spilled {again:,} records to disk in order to sort them.",
            f"Their partitions do not fit in task_memory ({format_size(settings.task_memory)}). "
            "Raise it, or use more reducers.",
        )


def _time(stage: StageStatus, settings: StageSettings, profiled: bool) -> Iterator[Finding]:
    whole = sum(stage.map_seconds.values()) + sum(stage.reduce_seconds.values())
    for side, seconds in (("map", stage.map_seconds), ("reduce", stage.reduce_seconds)):
        if (total := sum(seconds.values())) < max(_LONG, whole / 4):
            continue
        phase = max(seconds, key=seconds.__getitem__)
        if (share := seconds[phase] / total) < _MOST:
            continue
        fact = f"{share:.0%} of {side} time"
        if phase in settings.own_roles:
            advice = "The profile shows where." if profiled else "--profile shows which lines."
            yield Finding(f"{fact} is in your {phase}.", f"That includes what it yields. {advice}")
        elif phase in _ADVICE:
            doing, advice = _ADVICE[phase]
            yield Finding(f"{fact} goes on {doing}.", advice)


_ADVICE = {
    "read": ("reading the input", "Look at its format, its compression and where it is stored."),
    "write": ("writing the output", "Look at its format, its compression and where it is stored."),
    "shuffle": ("the shuffle", "The object store's disk or the network is the limit."),
}


def _locality(stage: StageStatus) -> Iterator[Finding]:
    maps, local = stage.maps.done, stage.counters.get("job", {}).get("data_local_maps", 0)
    if maps >= 20 and 0 < local < maps / 2 and stage.map_seconds.get("read", 0) >= _LONG:
        yield Finding(
            f"Only {local / maps:.0%} of the maps ran where their block is.",
            "More replicas of the input would give each map more nodes to choose from.",
        )
