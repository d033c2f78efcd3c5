"""The `rayreduce` command: a thin front over the API."""

import gc
import pkgutil

import click

from rayreduce.api.stopping import signals_as_ctrl_c
from rayreduce.errors import RayReduceError
from rayreduce.terminal import printable

# Each is a module with a `command`, imported only when that command is used.
_COMMANDS = ("run", "streaming", "mrjob", "fs", "job", "ui", "stop")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{cmd_name}:command")
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            with signals_as_ctrl_c():
                return super().invoke(ctx)
        except RayReduceError as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rayreduce")
def main() -> None:
    """Hadoop MapReduce in Python, on Ray."""
    # The default would scan the objects of Ray's and Arrow's imports many times.
    gc.set_threshold(50_000)
