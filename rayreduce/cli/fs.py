"""`rayreduce fs`: the block store from the shell."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import click

from rayreduce.blockstore import commands, notes, verdict
from rayreduce.blockstore.copying import Progress
from rayreduce.blockstore.namenode import Departure
from rayreduce.blockstore.writer import REPLICATION
from rayreduce.errors import RayReduceError
from rayreduce.sizes import format_size
from rayreduce.terminal import printable

_PLAIN_SECONDS = 5  # between lines of progress in a log


def _use(_: click.Context, __: click.Parameter, address: str | None) -> None:
    if address:
        os.environ["RAY_ADDRESS"] = address


_address = click.option(
    "--address",
    metavar="HOST:PORT",
    callback=_use,
    expose_value=False,
    help="The Ray cluster. By default RAY_ADDRESS, or else this machine.",
)
_overwrite = click.option("-f", "--overwrite", is_flag=True, help="Replace files that exist.")
_human = click.option("-H", "--human", is_flag=True, help="Show sizes in KiB, MiB, ...")
_sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)


@click.group("fs")
@_address
def command() -> None:
    """Work with files in the block store, rrfs:///PATH. Quote globs: 'rrfs:///logs/*.txt'."""


@command.command()
@_sources
@click.argument("target")
@click.option("--replication", type=int, default=REPLICATION, show_default=True, help="Replicas.")
@click.option("--block-size", metavar="SIZE", help="By default a 16th of all, 2 to 128 MiB.")
@_overwrite
@_address
def put(sources: tuple[str, ...], target: str, **settings: Any) -> None:
    """Copy files and folders into the store. The source - is standard input."""
    if sources == ("-",):
        commands.put(sys.stdin.buffer, target, **settings)
        return
    with _until_exit(), _progress() as progress:
        commands.put(sources, target, progress=progress, **settings)


@command.command()
@_sources
@click.argument("target")
@_overwrite
@_address
def get(sources: tuple[str, ...], target: str, overwrite: bool) -> None:
    """Copy files and folders out of the store."""
    with _until_exit(), _progress() as progress:
        commands.get(sources, target, overwrite=overwrite, progress=progress)


@command.command()
@click.argument("paths", nargs=-1)
@click.option("-r", "-R", "--recursive", is_flag=True, help="List folders' folders too.")
@_human
@_address
def ls(paths: tuple[str, ...], recursive: bool, human: bool) -> None:
    """List files with their sizes. A folder's name ends with a slash."""
    lines = [
        _row("-", f"{entry.location}/")
        if entry.is_folder
        else _row(_size(entry.size, human), entry.location)
        for entry in commands.ls(paths or "/", recursive=recursive)
    ]
    click.echo("\n".join(lines), nl=bool(lines))


@command.command()
@click.argument("paths", nargs=-1, required=True)
@_address
def cat(paths: tuple[str, ...]) -> None:
    """Write files to standard output, byte for byte."""
    for piece in commands.pieces(paths):
        while piece:  # an unbuffered stdout may take only a part
            piece = piece[sys.stdout.buffer.write(piece) :]
    sys.stdout.buffer.flush()


@command.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Delete folders and all they hold.")
@click.option("-f", "--force", "missing_ok", is_flag=True, help="Pass over what does not exist.")
@_address
def rm(paths: tuple[str, ...], recursive: bool, missing_ok: bool) -> None:
    """Delete files, for good."""
    commands.rm(paths, recursive=recursive, missing_ok=missing_ok)


@command.command()
@_sources
@click.argument("target")
@_overwrite
@_address
def mv(sources: tuple[str, ...], target: str, overwrite: bool) -> None:
    """Rename files and folders, or move them into a folder."""
    commands.mv(sources, target, overwrite=overwrite)


@command.command()
@click.argument("paths", nargs=-1)
@_human
@_address
def du(paths: tuple[str, ...], human: bool) -> None:
    """Show the bytes under each path, not counting replicas."""
    for entry in commands.matches(paths or "/"):
        click.echo(_row(_size(commands.du(entry.location), human), entry.location))


@command.command()
@click.argument("path", default="/")
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Give up on copies of the catalog that are gone, and on the files that only they knew.",
)
@_address
def fsck(path: str, accept_loss: bool) -> None:
    """Verify every replica, start repairs and collect orphans. Exits with 1 on damage."""
    health = commands.fsck(path, accept_loss=accept_loss)
    for damage in health.damage:
        click.echo(f"{_one_line(damage.location)} block {damage.block}: {verdict.state_of(damage)}")
    for warning in health.warnings:
        click.echo(printable(warning), err=True)
    click.echo(
        f"files: {health.files:,}  blocks: {health.blocks:,}  size: {format_size(health.size)}  "
        f"stores: {health.stores:,}  under-replicated blocks: {health.under_replicated:,}"
    )
    if complaint := verdict.complaint(health):
        raise RayReduceError(complaint)
    click.echo("healthy")


@command.command()
@click.argument("node")
@_address
def decommission(node: str) -> None:
    """Empty a node, named by address or id, and wait until it is safe to remove."""
    shown = time.monotonic()

    def show(left: Departure) -> None:
        nonlocal shown
        if time.monotonic() > shown + _PLAIN_SECONDS:
            shown = time.monotonic()
            line = f"blocks to move: {left.blocks:,}  files being written: {left.open_files:,}"
            click.echo(line, err=True)

    takers = commands.decommission(node, progress=show).takers
    click.echo(f"Node {node} holds no blocks, and is safe to remove.")
    if takers < REPLICATION:
        click.echo(f"Nodes that take blocks, and so the most replicas of each: {takers}", err=True)


@command.command()
@click.argument("node")
@_address
def recommission(node: str) -> None:
    """Let a decommissioned node take blocks again."""
    commands.recommission(node)


def _size(size: int, human: bool) -> str:
    return format_size(size) if human else str(size)


def _row(size: str, location: str) -> str:
    return f"{size:>13}  {_one_line(location)}"


def _one_line(name: str) -> str:
    return printable(name).replace("\n", r"\n")


def _until_exit() -> AbstractContextManager[None]:
    """Keep a copy marked as unfinished until the process exits, if this is the CLI's own
    process."""
    is_program = f"/{sys.argv[0]}".endswith(("/rayreduce", "/rayreduce/__main__.py"))
    return notes.kept_until_exit() if is_program else nullcontext()


@contextmanager
def _progress() -> Iterator[Progress]:
    """Show a copy's progress on stderr: a bar on a terminal, and otherwise occasional lines."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = (
            progress.BarColumn(),
            progress.DownloadColumn(True),
            progress.TransferSpeedColumn(),
        )
        with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
            task = bar.add_task("", total=None)
            yield lambda copied, total: bar.update(task, completed=copied, total=total)
        return
    shown = time.monotonic()

    def show(copied: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() > shown + _PLAIN_SECONDS:
            shown = time.monotonic()
            click.echo(f"{format_size(copied)} of {format_size(total)}", err=True)

    yield show
