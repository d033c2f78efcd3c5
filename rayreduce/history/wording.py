"""Formats a job's figures for the terminal and the pages."""

import re
import time
from collections.abc import Mapping
from itertools import pairwise

from rayreduce.masking.shortening import beginning
from rayreduce.meter import ALMOST_DONE
from rayreduce.scheduler.status import AttemptRecord, JobStatus, KeyLoad, StageStatus
from rayreduce.sizes import format_size
from rayreduce.spec.work import StageSettings

BUILT_IN_GROUPS = ("task", "job")

_GIST = 300  # characters


def time_left(job: JobStatus) -> str:
    """Text to append to the job's progress, such as ", about 38 s left". Empty if unknown."""
    if job.state != "running" or job.seconds_left is None:
        return ""
    seconds = max(round(job.seconds_left), 1)
    left = f", about {f'{seconds} s' if seconds < 60 else duration(seconds)} left"
    # The speed of reduces is unknown until they run, so the estimate leaves them out.
    reduces_wait = any(stage.phase == "map" and stage.reduces.total for stage in job.stages)
    return f"{left}, plus the reduces" if reduces_wait else left


def elapsed(job: JobStatus) -> float:
    return max((job.end_time or time.time()) - job.start_time, 0)


def run_time(attempt: AttemptRecord) -> float:
    """The attempt's seconds, not counting the wait for a slot unless it never got one."""
    return max((attempt.end_time or time.time()) - (attempt.start_time or attempt.launch_time), 0)


def task_seconds(job: JobStatus) -> float:
    """The time of the maps and reduces, to which a profile's lines are compared."""
    phases = (seconds for s in job.stages for seconds in (s.map_seconds, s.reduce_seconds))
    profiled = sum(line.seconds for line in job.profile)  # which counts losing attempts too
    return max(sum(sum(seconds.values()) for seconds in phases), profiled)


def fraction(job: JobStatus) -> float:
    """The job's progress. Stages weigh the same, and so do a stage's maps and its reduces."""
    done = 0.0
    for stage in job.stages:
        halves = [tasks.fraction for tasks in (stage.maps, stage.reduces) if tasks.total]
        done += 1 if stage.phase == "done" else sum(halves) / max(len(halves), 1)
    return 1.0 if job.state == "succeeded" else min(done / len(job.stages), ALMOST_DONE)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def why_partial(job: JobStatus) -> str:
    """The rest of a sentence about a job that has not succeeded."""
    return "is still running" if job.state == "running" else "did not finish"


def counters(job: JobStatus) -> dict[str, dict[str, str]]:
    """The counters as text, by group, without the built-in counters that are zero."""
    groups = {}
    for group, named in job.counters.items():
        built_in = group in BUILT_IN_GROUPS
        groups[group] = {
            name: format_size(value) if built_in and name.endswith("_bytes") else f"{value:,}"
            for name, value in named.items()
            if value or not built_in
        }
    return {group: shown for group, shown in groups.items() if shown}


def settings(stage: StageSettings) -> dict[str, str]:
    return stage.shown | {
        "task_memory": format_size(stage.task_memory),
        "task_timeout": f"{stage.task_timeout:g} s",
        "max_attempts": str(stage.max_attempts),
        "max_bad_records": str(stage.max_bad_records),
        "speculative": str(stage.speculative),
    }


def is_combined(stage: StageStatus) -> bool:
    """Whether the reduces saw what a combiner, or a built-in reducer, left of the maps' output."""
    return bool(stage.counters.get("task", {}).get("combine_input_records"))


def heavy_keys(stage: StageStatus) -> list[KeyLoad]:
    """The heavy keys worth listing.

    After a combiner, every common key has about one record from each spill, so a key is heavy
    only if it has far more than that.
    """
    if not is_combined(stage):
        return list(stage.heavy_keys)
    lightest = min((load.records for load in stage.heavy_keys), default=0)
    return [load for load in stage.heavy_keys if load.records > 2 * max(lightest, stage.maps.total)]


def caveat(stage: StageStatus) -> str:
    """Warnings to show beside the stage's partition sizes and heavy keys."""
    notes = []
    if is_combined(stage):
        notes.append("Counted after the combiner, which hides how often the maps yielded a key.")
    if stage.reduces.done < stage.reduces.total:
        notes.append(
            f"Partial: {stage.reduces.done:,} of {stage.reduces.total:,} reduces finished. "
            "Keys of the others may be missing."
        )
    if unknown := len(stage.unknown_partitions):
        notes.append(f"The size of {counted(unknown, 'partition')} is not known.")
    return " ".join(notes)


def node_name(node: str, addresses: Mapping[str, str]) -> str:
    """A node's address and the start of its id, since several nodes may share an address."""
    if node in addresses:
        return f"{addresses[node]} ({node[:6]})"
    if addresses:
        return node[:6]
    return f"local ({node[:6]})" if len(node) > 32 else "local"  # as the diagnosis names it


def gist(message: str) -> str:
    """The line that names the exception, or else the first line."""
    lines = message.strip().splitlines() or [""]
    if re.search(r"(^|: )[\w.<>]++(: |$)", lines[0]):
        return beginning(lines[0], _GIST)
    # A traceback printed by a command, or stored by an earlier release, has that line last.
    after_frames = (line for above, line in pairwise(lines) if above[:2] == "  " != line[:2])
    return beginning([lines[0], *filter(None, after_frames)][-1], _GIST)
