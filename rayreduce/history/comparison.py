"""Two runs side by side, for `job compare` and for its page."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import isfinite
from typing import Any, NamedTuple

from rayreduce.errors import RayReduceError
from rayreduce.history import wording
from rayreduce.history.diagnosis import time_account
from rayreduce.scheduler.status import JobStatus
from rayreduce.sizes import format_size

# No two runs take the same time, so a time has changed only if it differs by both of these.
_NOISE_SHARE, _NOISE_SECONDS = 0.1, 0.1
_SIZES = ("map_input_records", "map_output_records", "shuffle_bytes", "reduce_output_records")
_IN_BYTES = re.compile(r"(task: |stage \d+: )?\w+_bytes")  # of the built-in counters


class Row(NamedTuple):
    name: str
    values: tuple[Any, Any]
    """None for a run that lacks this setting or figure."""
    texts: tuple[str, str]
    changed: bool
    change: str
    """From the first to the second, such as "+12%", if both are numbers."""


def compare(first: JobStatus, second: JobStatus) -> dict[str, list[Row]]:
    """The rows under each heading."""
    sections = {
        "Settings": _rows(_settings(first), _settings(second)),
        "Sizes": _rows(_sizes(first), _sizes(second)),
        "Wall time by cause": _rows(time_account(first), time_account(second), _time_row),
        "Time by phase": _rows(_seconds(first), _seconds(second), _time_row),
        "Counters": _rows(_counters(first), _counters(second)),
    }
    return {heading: rows for heading, rows in sections.items() if rows}


def caveats(*jobs: JobStatus) -> list[str]:
    """Warnings about jobs whose figures do not cover a whole run."""
    notes = []
    for job in jobs:
        if job.state != "succeeded":
            notes.append(f"Job {job.id} {wording.why_partial(job)}, so its figures are partial.")
        if any(stage.is_kept or stage.kept_parts for stage in job.stages):
            notes.append(f"Job {job.id} was resumed, so its times leave out the work that it kept.")
    return notes


def previous_run(job: JobStatus, jobs: Iterable[JobStatus]) -> JobStatus:
    """The latest earlier job of the same name.

    One with the same stages is preferred, since all the jobs of a script share its name.
    """

    def stages(run: JobStatus) -> list[str]:
        return [stage.name for stage in run.stages]

    earlier = [run for run in jobs if run.name == job.name and run.start_time < job.start_time]
    if not earlier:
        raise RayReduceError(
            f"No job before {job.id} is called {job.name!r}. Choose two jobs to compare."
        )
    return max(earlier, key=lambda run: (stages(run) == stages(job), run.start_time))


def _settings(job: JobStatus) -> dict[str, str]:
    found = {"input": "\n".join(job.inputs), "output": job.output}
    for number, stage in enumerate(job.settings, 1):
        found |= _of_stage(number, wording.settings(stage))
    return found


def _sizes(job: JobStatus) -> dict[str, int]:
    found: dict[str, int] = {}
    for number, stage in enumerate(job.stages, 1):
        counted = stage.counters.get("task", {})
        sizes: dict[str, Any] = {"maps": stage.maps.total, "reduces": stage.reduces.total}
        sizes |= {name: counted[name] for name in _SIZES if name in counted}
        if any(stage.partition_records):
            sizes["largest_partition_records"] = max(stage.partition_records)
        found |= _of_stage(number, sizes)
    return found


def _of_stage(number: int, values: Mapping[str, Any]) -> dict[str, Any]:
    """Prefix the names with their stage, except the first, so a job lines up with a pipeline."""
    prefix = f"stage {number}: " if number > 1 else ""
    return {prefix + name: value for name, value in values.items()}


def _seconds(job: JobStatus) -> dict[str, float]:
    """A phase's time is summed over the tasks and the stages."""
    phases: dict[str, float] = defaultdict(float)
    for stage in job.stages:
        for kind, seconds in (("map", stage.map_seconds), ("reduce", stage.reduce_seconds)):
            for phase, spent in seconds.items():
                phases[f"{kind}: {phase}"] += spent
    return {"elapsed": wording.elapsed(job), **dict(sorted(phases.items()))}


def _counters(job: JobStatus) -> dict[str, float]:
    return {
        f"{group}: {name}": value
        for group, named in job.counters.items()
        for name, value in named.items()
    }


def _row(name: str, first: Any, second: Any) -> Row:
    texts = _text(name, first), _text(name, second)
    changed = first != second and repr(first) != repr(second)  # NaN differs from itself
    return Row(name, (first, second), texts, changed, _change(first, second) if changed else "")


def _time_row(name: str, first: float | None, second: float | None) -> Row:
    before, after = first or 0, second or 0
    changed = abs(after - before) >= max(_NOISE_SHARE * before, _NOISE_SECONDS)
    one, other = ("-" if each is None else wording.duration(each) for each in (first, second))
    change = _change(first, second) if changed else ""
    return Row(name, (first, second), (one, other), changed, change)


def _rows(
    first: Mapping[str, Any], second: Mapping[str, Any], row: Callable[[str, Any, Any], Row] = _row
) -> list[Row]:
    """A row for each name, unless it is zero or missing in both runs."""
    pairs = {name: (first.get(name), second.get(name)) for name in (*first, *second)}
    return [row(name, *pair) for name, pair in pairs.items() if any(pair)]


def _text(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return format_size(value) if _IN_BYTES.fullmatch(name) else f"{value:,}"


def _change(first: Any, second: Any) -> str:
    if not all(isinstance(each, int | float) for each in (first, second)) or not first > 0:
        return ""
    with suppress(OverflowError):  # a counter may be an int of any size
        if isfinite(ratio := second / first):
            if ratio >= 2:
                return f"{ratio:,.1f} times"
            return f"{ratio - 1:+.0%}" if abs(ratio - 1) >= 0.01 else f"{second - first:+,g}"
    return ""
