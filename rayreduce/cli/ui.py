"""`rayreduce ui`."""

import os
from contextlib import closing

import click

from rayreduce.api.client import Client
from rayreduce.cli.job import address_option


@click.command("ui")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Where to listen. Any address but loopback needs a token: RAYREDUCE_UI_TOKEN, or else "
    "one that is made up and printed.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=50030,
    show_default=True,
    help="0 takes any free port.",
)
@address_option
def command(host: str, port: int, address: str | None) -> None:
    """Serve live pages of the jobs, the nodes and the block store, until Ctrl-C."""
    from rayreduce.web.link import Link
    from rayreduce.web.server import Server

    address = address or os.environ.get("RAY_ADDRESS") or None
    os.environ["RAY_ADDRESS"] = "local"  # only the link's own process may join a cluster
    token = os.environ.get("RAYREDUCE_UI_TOKEN") or None
    with closing(Link(Client())) as link, closing(Server(link, host, port, token)) as server:
        if address != "local":
            link.follow(address)
        click.echo(f"The pages are at {server.url}")
        server.run()
