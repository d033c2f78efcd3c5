"""Follows a job on stderr: live bars on a terminal, plain lines elsewhere, then a summary."""

import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import click

from rayreduce import session
from rayreduce.errors import RayReduceError
from rayreduce.history import wording
from rayreduce.history.diagnosis import diagnose
from rayreduce.scheduler.status import JobStatus, Progress
from rayreduce.terminal import printable

if TYPE_CHECKING:  # they import Arrow, which `rayreduce job` does without
    from rayreduce.api.handle import JobHandle
    from rayreduce.api.result import JobResult

_PLAIN_SECONDS = 1.5  # between progress lines, when stderr is not a terminal
_MOVE_SECONDS = 0.1  # between checks of whether an inline job has moved to Ray

Show = Callable[[JobStatus], None]


def follow(handle: "JobHandle") -> "JobResult":
    """Show the job's progress until it ends, and return what `handle.result()` does."""
    # An inline task prints in this process. Bars would be drawn into its log, and over a debugger.
    with _shown(handle, plain=True):
        while not handle.done() and not session.is_on_ray(handle.id):
            with suppress(TimeoutError):
                handle.result(_MOVE_SECONDS)
    with _shown(handle, plain=False) as show:
        result = handle.result()
        show(result.status)
    return result


@contextmanager
def _shown(handle: "JobHandle", *, plain: bool) -> Iterator[Show]:
    ended = threading.Event()

    def watch(show: Show, seconds: float) -> None:
        with suppress(RayReduceError):  # `result` says what is wrong
            while not ended.wait(seconds):
                status = handle.status()
                with drawing:
                    if not ended.is_set():
                        show(status)

    def show_last(status: JobStatus) -> None:
        with drawing:
            ended.set()
            show(status)

    drawing = threading.Lock()  # the watcher is not joined: it may be waiting for a frozen tracker
    with display(plain=plain) as (show, seconds):
        threading.Thread(target=watch, args=(show, seconds), daemon=True).start()
        try:
            yield show_last
        finally:
            with drawing:
                ended.set()


@contextmanager
def display(*, plain: bool = False) -> Iterator[tuple[Show, float]]:
    """A function that shows a status, and how many seconds to leave between calls."""
    if plain or not sys.stderr.isatty():
        yield _PlainLines(), _PLAIN_SECONDS
        return
    from rich import console, progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[tasks]}"),
        # What the tasks print goes through it too.
        console=console.Console(stderr=True, markup=False, emoji=False, highlight=False),
        redirect_stdout=False,
    )
    ids: dict[str, progress.TaskID] = {}

    def show(status: JobStatus) -> None:
        for label, tasks, work in _rows(status):
            if label not in ids:
                ids[label] = bars.add_task(label, total=1, tasks="")
            running = f", {tasks.running} running" if tasks.running else ""
            text = f"{tasks.done}/{tasks.total}{running}  {work}".rstrip()
            bars.update(ids[label], completed=tasks.fraction, tasks=text)

    with bars:
        yield show, 0.1


class _PlainLines:
    def __init__(self) -> None:
        self._last = ""

    def __call__(self, status: JobStatus) -> None:
        rows = list(_rows(status))
        shares = [f"{row.label} {row.tasks.fraction:.0%}" for row in rows]
        line = "  ".join(shares + [row.work for row in rows if row.work])
        if line != self._last:
            click.echo(f"{time.strftime('%H:%M:%S')}  {line}", err=True)
        self._last = line


class _Row(NamedTuple):
    label: str
    tasks: Progress
    work: str
    """For the phase that is running: its records so far, and the job's time left."""


def _rows(status: JobStatus) -> Iterator[_Row]:
    for number, stage in enumerate(status.stages, 1):
        prefix = f"stage {number} " if len(status.stages) > 1 else ""
        for kind, tasks in (("map", stage.maps), ("reduce", stage.reduces)):
            if tasks.total:
                records = stage.counters.get("task", {}).get(f"{kind}_input_records", 0)
                is_current = status.state == "running" and stage.phase == kind and records
                work = f"{records:,} records{wording.time_left(status)}" if is_current else ""
                yield _Row(prefix + kind, tasks, work)


def summary(status: JobStatus) -> str:
    """A job in a few lines: its time, output and counters, what it skipped, and why it was slow."""
    state = "has been running for" if status.state == "running" else f"{status.state} in"
    took = wording.duration(wording.elapsed(status))
    if status.state == "running":
        took += f", {wording.fraction(status):.0%} done{wording.time_left(status)}"
    lines = [f"Job {status.id} ({status.name}) {state} {took}: {status.output}"]
    lines += resumed(status)
    counters = wording.counters(status)
    width = max((len(name) for names in counters.values() for name in names), default=0)
    for group, named in counters.items():
        lines.append(f"  {group}")
        lines += (f"    {name:{min(width, 40)}}  {text:>14}" for name, text in named.items())
    lines += [f"Skipped {sample}" for stage in status.stages for sample in stage.bad_records]
    if escaped := status.counters.get("task", {}).get("escaped_cells"):
        lines.append(
            f"{escaped:,} cells that a spreadsheet would run have an apostrophe before them. "
            "rayreduce removes it on reading; for other programs, pass escape_formulas=False."
        )
    if status.profile:
        lines.append("Where your code spent its time, over all tasks:")
        lines += _profile(status)
    for fact, advice in diagnose(status):
        lines += [fact, textwrap.fill(advice, 80, initial_indent="  ", subsequent_indent="  ")]
    return printable("\n".join(lines))


def resumed(status: JobStatus) -> Iterator[str]:
    for number, stage in enumerate(status.stages, 1):
        if stage.is_kept:
            yield f"Kept stage {number} ({stage.name}) from the earlier run."
        elif stage.kept_parts:
            whose = f"stage {number}'s" if len(status.stages) > 1 else "the"
            total = stage.reduces.total or stage.maps.total
            yield f"Kept {stage.kept_parts:,} of {whose} {total:,} parts from the earlier run."


def _profile(status: JobStatus) -> Iterator[str]:
    total, hottest = wording.task_seconds(status), status.profile[:10]
    places = [f"{line.function} ({line.file}:{line.line})" for line in hottest]
    for line, place in zip(hottest, places, strict=True):
        share, took = min(line.seconds / total, 1), wording.duration(line.seconds)
        yield f"  {share:4.0%} {took:>8}  {place:{max(map(len, places))}}  {line.source}".rstrip()
