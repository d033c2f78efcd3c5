"""The options of every command that starts a job."""

import click

overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier job's output.")
resume = click.option(
    "--resume", is_flag=True, help="Go on from what a failed run on this output had finished."
)
address = click.option(
    "--address", help="The Ray cluster to join. Default: RAY_ADDRESS, or this machine."
)
runner = click.option(
    "--runner",
    type=click.Choice(["auto", "ray", "inline"]),
    default="auto",
    help="inline runs in this process. auto does so for a tiny job.",
)
