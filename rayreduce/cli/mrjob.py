"""`rayreduce mrjob`."""

import logging
import signal
import sys
from typing import TYPE_CHECKING

import click

from rayreduce.cli import options
from rayreduce.terminal import printable

if TYPE_CHECKING:
    from rayreduce.api.job import Pipeline, Runner
    from rayreduce.api.result import JobResult


@click.command("mrjob", context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@options.overwrite
@options.resume
@options.address
@options.runner
def command(
    script: str,
    arguments: tuple[str, ...],
    overwrite: bool,
    resume: bool,
    address: str | None,
    runner: "Runner",
) -> None:
    """Run an mrjob SCRIPT: write this in place of `python`.

    The ARGUMENTS after the script are mrjob's own. The options below go before it.
    """
    from rayreduce import session
    from rayreduce.api.job import has_cluster
    from rayreduce.cli.progress import follow, resumed
    from rayreduce.compat.mrjob.script import run_script

    def execute(pipeline: "Pipeline", inputs: list[str], output: str) -> "JobResult":
        handle = pipeline.submit(inputs, output, overwrite, runner, address, resume=resume)
        if not logging.getLogger("mrjob").isEnabledFor(logging.INFO):
            return handle.result()
        result = follow(handle)
        for line in resumed(result.status):
            click.echo(printable(line), err=True)
        return result

    try:
        if address:
            session.connect(address)  # before any rrfs:// location is looked up
        run_script(script, arguments, execute, is_shared=has_cluster())
    except KeyboardInterrupt:
        click.echo("The job was cancelled.", err=True)
        sys.exit(128 + signal.SIGINT)
