"""`rayreduce job`."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from rayreduce.api.client import Client
from rayreduce.cli.progress import display, summary
from rayreduce.errors import RayReduceError
from rayreduce.history import comparison, wording
from rayreduce.history.diagnosis import diagnose, main_causes
from rayreduce.history.entries import History, Summary
from rayreduce.history.search import STATES, Search
from rayreduce.scheduler.plain import to_plain
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus
from rayreduce.sizes import format_size
from rayreduce.terminal import printable

_FAILURES_SHOWN = 10
_FOLLOW_SECONDS = 0.25
_WIDEST = 44  # the widest column of `compare`, in characters

address_option = click.option(
    "--address", help="The Ray cluster. Default: RAY_ADDRESS, or the one this machine is a node of."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_follow = click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
_id = click.argument("job_id", metavar="[ID]", default="last")


@click.group("job")
def command() -> None:
    """Find, inspect, compare and stop jobs. An ID that is left out means the latest job."""


def _location(_: click.Context, __: click.Parameter, text: str) -> str:
    """Make a path that starts with `.` or `..` absolute, as paths in the history are."""
    return os.path.abspath(text) if text.partition("/")[0] in (".", "..") else text


@command.command("list")
@click.argument("words", metavar="[WORD]...", nargs=-1)
@click.option("--name", metavar="TEXT", default="", help="Only names that hold this.")
@click.option("--state", type=click.Choice(STATES), help="Only jobs in this state.")
@click.option(
    "--input", metavar="TEXT", default="", callback=_location, help="Only inputs that hold this."
)
@click.option(
    "--output", metavar="TEXT", default="", callback=_location, help="Only outputs that hold this."
)
@click.option(
    "--since",
    metavar="TIME",
    default="",
    help="Only jobs started since: 2027-01-31, '2027-01-31 14:30', today, yesterday, 12h, 7d.",
)
@click.option("--until", metavar="TIME", default="", help="Only jobs started up to then.")
@address_option
@_json
def list_jobs(
    words: tuple[str, ...], state: str | None, address: str | None, as_json: bool, **filters: str
) -> None:
    """List running and finished jobs, the latest last.

    Each WORD must be in a job's id, name, state, input, output or time of start.
    """
    summaries = {each.status.id: each for each in Client(address).summaries()}
    search = Search(" ".join(words), state=state or "", **filters)
    jobs = search.among(each.status for each in summaries.values())
    if as_json:
        _print_json([to_plain(job) for job in jobs])
    elif jobs:
        heading = ("ID", "STATE", "DONE", "STARTED", "TIME", "NAME")
        click.echo(_table([heading, *(_row(summaries[job.id]) for job in jobs)]))
    elif summaries:
        click.echo(f"No job matches, of {len(summaries):,} in the history.", err=True)
    else:
        click.echo("There are no jobs.", err=True)


@command.command()
@_id
@click.argument("other_id", metavar="[ID]", required=False)
@address_option
@_json
def compare(job_id: str, other_id: str | None, address: str | None, as_json: bool) -> None:
    """Show two runs side by side, with a * on what changed.

    One job alone is compared with the run of the same name before it.
    """
    client = Client(address)
    if other_id:
        first, second = client.status(job_id), client.status(other_id)
    else:
        second = client.status(job_id)
        first = comparison.previous_run(second, client.jobs())
    sections, notes = comparison.compare(first, second), comparison.caveats(first, second)
    if as_json:
        rows = list(_compared_objects(sections))
        _print_json({"jobs": [first.id, second.id], "rows": rows, "notes": notes})
    else:
        click.echo("\n".join([*notes, _table(_compared_rows(first, second, sections))]))


@command.command()
@_id
@_follow
@click.option("--attempts", "all_attempts", is_flag=True, help="List every attempt too.")
@address_option
@_json
def status(
    job_id: str, follow: bool, all_attempts: bool, address: str | None, as_json: bool
) -> None:
    """Show a job's progress and counters, and why it is slow or failed.

    With --follow, the exit status is 1 unless the job succeeds.
    """
    client = Client(address)
    job = client.status(job_id)
    if follow and job.state == "running":
        with display() as (show, seconds):
            while job.state == "running":
                show(job)
                time.sleep(min(max(seconds, _FOLLOW_SECONDS), 1))
                job = client.status(job.id)
            show(job)
    if as_json:
        told = to_plain(job) | {"diagnosis": [finding._asdict() for finding in diagnose(job)]}
        if all_attempts:
            told["attempts"] = [to_plain(attempt) for attempt in client.attempts(job.id)]
        _print_json(told)
    else:
        click.echo("\n".join(_description(client.history(job.id), all_attempts)))
    if follow and job.state != "succeeded":
        raise SystemExit(1)


@command.command()
@_id
@_follow
@click.option("--attempt", metavar="NAME", help="Only names that hold this, such as map-00003.")
@address_option
@_json
def logs(
    job_id: str, follow: bool, attempt: str | None, address: str | None, as_json: bool
) -> None:
    """Show what a job's attempts printed.

    The JSON is a list of objects with `attempt` and `text` or, with --follow, one to a line.
    """
    client = Client(address)
    everything = client.follow_logs(job_id) if follow else client.logs(job_id).items()
    printed = ((name, text) for name, text in everything if (attempt or "") in str(name))
    if not as_json:
        _print_logs(printed, attempt)
        return
    objects = ({"attempt": str(name), "text": text} for name, text in printed)
    if follow:
        for each in objects:
            _print_json(each)
    else:
        _print_json(list(objects))


@command.command()
@click.argument("job_id", metavar="ID")
@address_option
@_json
def kill(job_id: str, address: str | None, as_json: bool) -> None:
    """Cancel a job, and wait until it has cleaned up."""
    job = Client(address).cancel(job_id)
    if as_json:
        _print_json(to_plain(job))
    if job.state in ("succeeded", "failed"):
        raise RayReduceError(f"Job {job.id} had already {job.state}.")
    ending = "was cancelled" if job.state == "cancelled" else "is still cleaning up"
    click.echo(f"Job {job.id} {ending}.", err=True)


@command.command()
@_id
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="Default: ID.html.",
)
@address_option
def report(job_id: str, output: str | None, address: str | None) -> None:
    """Write a job's page as one HTML file that needs nothing else."""
    from rayreduce.web.pages import REPORT_WARNING, report

    history = Client(address).history(job_id)
    page, output = report(history), output or f"{history.status.id}.html"
    if output == "-":
        click.echo(page)
    else:
        try:
            Path(output).write_text(page, encoding="utf-8")
        except OSError as error:
            raise RayReduceError(f"Cannot write {output}: {error.strerror}.") from None
        click.echo(printable(f"Wrote {output}"), err=True)
    click.echo(REPORT_WARNING, err=True)


def _print_json(value: Any) -> None:
    click.echo(json.dumps(_finite(value)))


def _finite(value: Any) -> Any:
    """`value` with None in place of NaN and infinity, which a counter can hold and JSON cannot."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_logs(printed: Iterable[tuple[AttemptId, str]], wanted: str | None) -> None:
    last = None
    for attempt, text in printed:
        if attempt != last:
            click.echo(f"==> {attempt} <==")
        click.echo(printable(text.replace("\r\n", "\n").removesuffix("\n")))
        last = attempt
    if last is None:
        by = f" by an attempt whose name holds {wanted!r}" if wanted else ""
        click.echo(f"Nothing was printed{by}.", err=True)


def _row(summary: Summary) -> Sequence[str]:
    job, state = summary.status, summary.listed_state
    done, took = f"{wording.fraction(job):.0%}", wording.duration(wording.elapsed(job))
    return job.id, state, done, wording.clock(job.start_time), took, job.name


def _compared_objects(sections: dict[str, list[comparison.Row]]) -> Iterator[dict[str, Any]]:
    for heading, rows in sections.items():
        for name, values, _, changed, _ in rows:
            yield {"section": heading, "name": name, "values": list(values), "changed": changed}


def _compared_rows(
    first: JobStatus, second: JobStatus, sections: dict[str, list[comparison.Row]]
) -> Iterator[Sequence[str]]:
    yield "", "id", first.id, second.id, ""
    yield _star(first.name != second.name), "name", first.name, second.name, ""
    yield _star(first.state != second.state), "state", first.state, second.state, ""
    yield "", "started", wording.clock(first.start_time), wording.clock(second.start_time), ""
    for heading, rows in sections.items():
        yield "", "", "", "", ""
        yield "", heading.upper(), "", "", ""
        for name, _, texts, changed, change in rows:
            cells = _star(changed), name, *texts, change
            yield from zip_longest(*map(_lines, cells), fillvalue="")


def _star(is_changed: bool) -> str:
    return "*" if is_changed else ""


def _lines(text: str) -> list[str]:
    """Wrap a cell's text, so that one long path does not widen a whole column."""
    lines = text.splitlines()
    return [line[at : at + _WIDEST] for line in lines for at in range(0, len(line), _WIDEST)]


def _table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _description(history: History, all_attempts: bool) -> Iterator[str]:
    job = history.status
    yield summary(job)
    if job.times and (causes := main_causes(job)):
        spent = (f"{cause} {wording.duration(seconds)}" for cause, seconds in causes.items())
        yield f"Where the time went: {', '.join(spent)}"
    if history.summary.is_stopping:
        yield "It is stopping, and has not finished its clean-up."
    if history.summary.is_silent:
        silence = wording.duration(history.summary.silence)
        yield f"These figures are old: the process that runs it has been silent for {silence}."
    for number, stage in enumerate(job.stages, 1):
        tasks = [
            f"{kind} {progress.done}/{progress.total}"
            + (f" ({progress.running} running)" if progress.running else "")
            for kind, progress in (("maps", stage.maps), ("reduces", stage.reduces))
            if progress.total
        ]
        yield printable(f"Stage {number} ({stage.name}): {', '.join(tasks) or stage.phase}")
    failed = [a for a in history.attempts if a.ending and a.ending.is_failure]
    if shown := history.attempts if all_attempts else failed[-_FAILURES_SHOWN:]:
        heading = ("ATTEMPT", "ENDING", "NODE", "TIME", "MEMORY", "")
        yield _table([heading, *(_attempt_row(a, history) for a in shown)])
    if job.error:
        yield printable(job.error)


def _attempt_row(attempt: AttemptRecord, history: History) -> Sequence[str]:
    return (
        str(attempt.id),
        attempt.ending or "running",
        wording.node_name(attempt.node, history.summary.addresses),
        wording.duration(wording.run_time(attempt)),
        format_size(attempt.peak_memory) if attempt.peak_memory else "-",
        wording.gist(attempt.message),
    )
