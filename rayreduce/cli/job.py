"""`rayreduce job`."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence

import click

from rayreduce.api.client import Client
from rayreduce.cli.progress import summary
from rayreduce.errors import RayReduceError
from rayreduce.scheduler.plain import to_plain
from rayreduce.scheduler.status import JobStatus
from rayreduce.terminal import printable

_address = click.option(
    "--address", help="The Ray cluster. Default: RAY_ADDRESS, or the one this machine is a node of."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group("job")
def command() -> None:
    """List, inspect and stop jobs."""


@command.command("list")
@_address
@_json
def list_jobs(address: str | None, as_json: bool) -> None:
    """List running jobs and the latest finished ones."""
    jobs = Client(address).jobs()
    if as_json:
        click.echo(json.dumps([to_plain(job) for job in jobs]))
    elif jobs:
        click.echo(_table([("ID", "STATE", "DONE", "STARTED", "TIME", "NAME"), *map(_row, jobs)]))
    else:
        click.echo("There are no jobs.", err=True)


@command.command()
@click.argument("job_id", metavar="ID")
@_address
@_json
def status(job_id: str, address: str | None, as_json: bool) -> None:
    """Show a job's progress and counters, and why it failed."""
    job = Client(address).status(job_id)
    click.echo(json.dumps(to_plain(job)) if as_json else "\n".join(_description(job)))


@command.command()
@click.argument("job_id", metavar="ID")
@_address
@_json
def kill(job_id: str, address: str | None, as_json: bool) -> None:
    """Cancel a job, and wait until it has cleaned up."""
    job = Client(address).cancel(job_id)
    if as_json:
        click.echo(json.dumps(to_plain(job)))
    if job.state in ("succeeded", "failed"):
        raise RayReduceError(f"Job {job.id} had already {job.state}.")
    ending = "was cancelled" if job.state == "cancelled" else "is still cleaning up"
    click.echo(f"Job {job.id} {ending}.", err=True)


def _row(job: JobStatus) -> Sequence[str]:
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.start_time))
    seconds = (job.end_time or time.time()) - job.start_time
    name = printable(" ".join(job.name.split()))
    return job.id, job.state, f"{_fraction(job):.0%}", started, f"{seconds:.1f} s", name


def _fraction(job: JobStatus) -> float:
    """Stages count alike, and so do a stage's maps and its reduces."""
    done = 0.0
    for stage in job.stages:
        halves = [tasks.fraction for tasks in (stage.maps, stage.reduces) if tasks.total]
        done += 1 if stage.phase == "done" else sum(halves) / max(len(halves), 1)
    return done / len(job.stages)


def _table(rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _description(job: JobStatus) -> Iterator[str]:
    yield summary(job)
    for number, stage in enumerate(job.stages, 1):
        tasks = [
            f"{kind} {progress.done}/{progress.total}"
            + (f" ({progress.running} running)" if progress.running else "")
            for kind, progress in (("maps", stage.maps), ("reduces", stage.reduces))
            if progress.total
        ]
        yield printable(f"Stage {number} ({stage.name}): {', '.join(tasks) or stage.phase}")
    if job.error:
        yield printable(job.error)
