"""`rayreduce streaming`."""

import atexit
import gc
import signal
import sys
from typing import TYPE_CHECKING, NoReturn, cast

import click

from rayreduce.compat.streaming.arguments import Arguments
from rayreduce.errors import JobFailed, RayReduceError
from rayreduce.terminal import printable

if TYPE_CHECKING:
    from rayreduce.api.job import Runner
    from rayreduce.compat.streaming.translation import Translation

_FAILED, _BAD_PATH = 1, 5  # Hadoop's exit statuses

_HELP = """\
Usage: rayreduce streaming -input PATH... -output FOLDER [FLAGS]

  Run a Hadoop Streaming job: write this in place of `hadoop jar hadoop-streaming.jar`.

  -input PATH...           Files, folders, globs or URIs.
  -output FOLDER           It must not exist.
  -mapper COMMAND          Run with no shell. Left out, records pass unchanged.
  -combiner COMMAND
  -reducer COMMAND         Or `aggregate`, or NONE for a map-only job.
  -numReduceTasks N        Default: 1.
  -files PATH[#NAME],...   Put files or folders in each task's working folder. So does -file.
  -archives PATH[#NAME],...  The same, unpacked.
  -cmdenv NAME=VALUE       Set a variable for the commands.
  -D NAME=VALUE            Set a Hadoop property. So do -jobconf, and -conf FILE.xml.
  -partitioner CLASS       KeyFieldBasedPartitioner.
  -inputformat CLASS       KeyValueTextInputFormat, NLineInputFormat, SequenceFileInputFormat...
  -inputreader CLASS,...   StreamXmlRecordReader,begin=TEXT,end=TEXT.
  -outputformat CLASS      SequenceFileOutputFormat or NullOutputFormat.
  -io keyonlytext          Pass keys alone.
  -lazyOutput              Write no empty parts.
  -background              Leave the job running on the cluster, and print its id.
  -verbose                 Print the job's properties.

  --address ADDRESS        The Ray cluster to join. Default: RAY_ADDRESS, or this machine.
  --runner auto|ray|inline
  --overwrite              Replace an earlier job's output.
  --resume                 Go on from what a failed run on this output had finished.
"""


class _Verbatim(click.Command):
    """Passes every argument on unparsed, since click cannot parse Hadoop's flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command("streaming", cls=_Verbatim)
def command(words: list[str]) -> None:
    """Run a Hadoop Streaming job, with Hadoop's flags."""
    atexit.register(gc.freeze)  # skips garbage collection at exit; no user objects need finalizing
    try:
        arguments = Arguments(words)
        if not words or any(flag in arguments for flag in ("h", "help", "info")):
            click.echo(_HELP, nl=False, err=not words)
            sys.exit(0 if words else _FAILED)
        _run(_translate(arguments), arguments)
    except RayReduceError as error:
        _fail(error, _FAILED)
    except KeyboardInterrupt:
        _fail("The job was cancelled.", 128 + signal.SIGINT)


def _translate(arguments: Arguments) -> "Translation":
    from rayreduce import session
    from rayreduce.compat.streaming.translation import translate
    from rayreduce.fs.uris import without_secrets

    if address := arguments.first("address"):
        session.connect(address)  # before any rrfs:// location is looked up
    translation = translate(arguments)
    for note in translation.notes:
        _say(note)
    if "verbose" in arguments:
        for name, value in sorted(translation.properties.items()):
            _say(f"{name}={without_secrets(value)}")
    return translation


def _run(translation: "Translation", arguments: Arguments) -> None:
    from rayreduce.api.job import has_cluster
    from rayreduce.cli.progress import follow, resumed
    from rayreduce.compat.streaming.counters import format_counters

    address = arguments.first("address")
    detach = "background" in arguments and has_cluster()
    if "background" in arguments and not detach:
        _say("-background needs a cluster, so this command waits for the job.")
    runner = cast("Runner", arguments.first("runner") or "auto")
    try:
        handle = translation.job.submit(
            translation.inputs,
            translation.output,
            "overwrite" in arguments,
            runner,
            address,
            detach,
            resume="resume" in arguments,
        )
    except RayReduceError as error:
        _fail(error, _BAD_PATH)
    if detach:
        click.echo(handle.id)
        return
    try:
        result = follow(handle)
    except JobFailed as error:
        was_planned = any(stage.maps.total for stage in handle.status().stages)
        _fail(error, _FAILED if was_planned else _BAD_PATH)
    _say(f"Job {result.id} completed successfully. Output directory: {result.output}")
    for line in resumed(result.status):
        _say(line)
    _say(format_counters(result.counters))


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _fail(cause: object, status: int) -> NoReturn:
    _say(f"Error: {cause}\nStreaming Command Failed!")
    sys.exit(status)
