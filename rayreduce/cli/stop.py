"""`rayreduce stop`."""

import click

from rayreduce.api.client import Client


@click.command("stop")
@click.option("--force", is_flag=True, help="Cancel running jobs, and stop in any case.")
@click.option("--address", help="The Ray cluster. Default: RAY_ADDRESS, or this machine's.")
def command(force: bool, address: str | None) -> None:
    """Stop all that rayreduce keeps running on a cluster.

    Ray, the stored files and the job history stay. The next job or `fs` command starts it again.
    """
    if (stopped := Client(address).stop(force)) is None:
        click.echo("There is no cluster here, so nothing to stop. For another, give its --address.")
        return
    for job in stopped.cancelled:
        click.echo(f"Cancelled job {job}.")
    kinds = [f"{count} {kind}{'s' if count > 1 else ''}" for kind, count in stopped.ended.items()]
    if not kinds:
        click.echo("Nothing of rayreduce's is running on the cluster.")
        return
    slots = ", and any slots" if stopped.ended.keys() & {"JobTracker", "TaskTracker"} else ""
    click.echo(f"Stopped {', '.join(kinds)}{slots}.")
    if stopped.unfinished is None:
        click.echo("The JobTracker did not answer. The next one takes up any jobs that it had.")
    for job in stopped.unfinished or ():
        click.echo(f"Job {job} has not cleaned up. The next JobTracker does that.")
