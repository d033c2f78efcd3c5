"""`rayreduce run`."""

import json
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import click

from rayreduce import session
from rayreduce.api.job import Pipeline, Runner
from rayreduce.cli import options
from rayreduce.cli.loading import load_job
from rayreduce.cli.progress import follow, summary
from rayreduce.errors import RayReduceError
from rayreduce.scheduler.status import JobStatus
from rayreduce.spec.program import Overwrite


def _parse_params(_: object, __: object, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command("run")
@click.argument("job")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.argument("output")
@click.option("--reducers", type=click.IntRange(0), help="How many parts to write. 0 is map-only.")
@click.option(
    "--param",
    "params",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_params,
    help="An argument for a JOB that is a function.",
)
@options.overwrite
@click.option(
    "--overwrite-partitions",
    is_flag=True,
    help="Replace the partitions of a table that the job writes, and keep the others.",
)
@options.resume
@options.address
@options.runner
@click.option("--detach", is_flag=True, help="Leave the job running on the cluster, and return.")
@click.option("--profile", is_flag=True, help="Show where your own functions spend their time.")
@click.option(
    "--preview",
    type=click.IntRange(1),
    metavar="RECORDS",
    help="Print the pairs that so many records give, and leave OUTPUT alone.",
)
@click.option("--json", "as_json", is_flag=True, help="Print id, state and counters as one object.")
def command(
    job: str,
    inputs: tuple[str, ...],
    output: str,
    reducers: int | None,
    params: dict[str, str],
    overwrite: bool,
    overwrite_partitions: bool,
    resume: bool,
    address: str | None,
    runner: Runner,
    detach: bool,
    profile: bool,
    preview: int | None,
    as_json: bool,
) -> None:
    """Run JOB on files, folders, globs or URIs, and write its parts to the folder OUTPUT.

    JOB is file.py (its `job`), file.py:name, or a built-in: wordcount, grep (with --param
    pattern=REGEX), sort, teragen, terasort, teravalidate.
    """
    if preview and (detach or as_json):
        raise click.UsageError("--preview goes with neither --detach nor --json.")
    if overwrite and overwrite_partitions:
        raise click.UsageError("--overwrite replaces all partitions. Give one or the other.")
    replacing: Overwrite = "partitions" if overwrite_partitions else overwrite
    handle, stdout = None, sys.stdout
    try:
        with redirect_stdout(sys.stderr):  # what the job prints must not spoil --json
            runnable = load_job(job, params)
            if reducers is not None:
                *earlier, last = runnable.jobs
                runnable = Pipeline(*earlier, replace(last, reducers=reducers), name=runnable.title)
            if params:
                runnable = Pipeline(runnable, name=runnable.title)
                runnable.params = tuple(params.items())
            if preview:
                if address:
                    session.connect(address)
                for key, value in runnable.preview(inputs, preview):
                    click.echo(f"{key!r}\t{value!r}", stdout)
                return
            handle = runnable.submit(
                inputs, output, replacing, runner, address, detach, profile=profile, resume=resume
            )
            status = handle.status() if detach else follow(handle).status
    except (RayReduceError, KeyboardInterrupt) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        if as_json:
            _print_json(
                handle.status() if handle else None, "cancelled" if interrupted else str(error)
            )
        if not interrupted:
            raise
        click.echo("The job was cancelled.", err=True)
        sys.exit(128 + signal.SIGINT)
    if as_json:
        _print_json(status, None)
    elif detach:
        click.echo(status.id)
    if not detach:
        click.echo(summary(status), err=True)


def _print_json(status: JobStatus | None, error: str | None) -> None:
    """Print the result for --json. `status` is None if the job was refused before it began."""
    told: dict[str, object] = {"id": None, "state": "failed", "counters": {}, "output": None}
    if status:
        told = {name: getattr(status, name) for name in told}
    click.echo(json.dumps({**told, "error": error}))
