"""A program as a mapper, a combiner or a reducer."""

import os
import re
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby

import pyarrow as pa

from rayreduce.compat.environment import inherited, task_variables
from rayreduce.compat.feeding import Pacing
from rayreduce.compat.framing import LineReader, LineWriter
from rayreduce.compat.process import Chunk, CommandFailed, Process
from rayreduce.compat.programs import check_scripts, launch_arguments
from rayreduce.compat.reporter import Reporter
from rayreduce.compat.workspace import Layout, Workspace, workspace
from rayreduce.context import context
from rayreduce.errors import RayReduceError
from rayreduce.formats.lines import read_lines
from rayreduce.formats.protocols import InputFormat
from rayreduce.formats.text.plain import KeyValueInput, TextInput
from rayreduce.masking.values import environment_secrets, secrets_in
from rayreduce.meter import Meter, Scale
from rayreduce.records.batch import Batch
from rayreduce.spec.roles import Transform

_NOT_STARTED = (126, 127)  # a shell's exit statuses for a program that it cannot run
_NEEDS_SHELL = re.compile(r"[|&;<>()$`*?\[~\n]|^\s*\w+=")


class Command(Transform):
    """A mapper, combiner or reducer that pipes records through a program, as in Hadoop Streaming.

    `command` is a shell command line or a list of arguments. It runs in a folder that holds the
    job's `files`, with the extra environment variables in `env`.

    The program reads one line for each record: the key, `separator` and the value. A mapper of text
    input reads just the line. Each line that it prints becomes a record whose key is the first
    `key_fields` fields. Keys and values are `str`, or `bytes` with `text=False`.

    An exit status other than 0 fails the attempt, unless `check` is false.
    """

    layout = Layout()
    report_prefix = "reporter:"
    file_scheme = "file:"

    def __init__(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        separator: str = "\t",
        key_fields: int = 1,
        text: bool = True,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> None:
        self.arguments = _arguments(command)
        self.label = command if isinstance(command, str) else shlex.join(self.arguments)
        if not isinstance(separator, str) or not separator:
            raise RayReduceError(f"separator must be some text, not {separator!r}.")
        if type(key_fields) is not int or key_fields < 1:
            raise RayReduceError(f"key_fields must be 1 or more, not {key_fields!r}.")
        self.stdin = LineWriter(os.fsencode(separator))
        self.stdout = LineReader(os.fsencode(separator), key_fields)
        self.env = {str(name): str(value) for name, value in (env or {}).items()}
        self.text, self.check = text, check
        self.role = "mapper"

    def __repr__(self) -> str:
        return f"Command({self.label!r})"

    def given_secrets(self) -> set[str]:
        """The secrets in its environment and command line, which it might print without a name."""
        return environment_secrets(self.env) | secrets_in(self.label)

    def cast(self, role: str, input_format: InputFormat | None) -> None:
        self.role = role
        is_text = isinstance(input_format, TextInput)
        if is_text and not isinstance(input_format, KeyValueInput):
            self.stdin = replace(self.stdin, keys=False)

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        task = context()
        is_idle = True
        # A script learns its input file from its environment, so each file has its own process.
        for _, records in groupby(filter(len, batches), lambda _: task.input_file):
            is_idle = False
            yield from self.run(records)
        if is_idle and self.role != "combiner":
            yield from self.run_idle()

    def run_idle(self) -> Iterator[Batch]:
        """Run the program for a task that has no records."""
        return self.run(iter(()))

    def run(self, batches: Iterator[Batch], *, counts: bool = True) -> Iterator[Batch]:
        """Run one process to its end.

        Its counter and status reports are ignored unless `counts`.
        """
        task = context()
        source = f"partition {task.partition}" if self.role == "reducer" else task.input_file
        reporter = Reporter(self.report_prefix, listens=counts)
        # A combiner's input is not the task's, so it has its own meter.
        meter = Meter() if self.role == "combiner" else task.meter
        meter.count_calls()
        records = Scale()
        with ExitStack() as stack:
            space = stack.enter_context(workspace(self.layout))
            env = self.environment(space)
            arguments = launch_arguments(self.command_line(space), space.folder, env)
            stdin = self._lines(batches, records)
            try:
                process = stack.enter_context(
                    Process(
                        arguments,
                        stdin,
                        reporter.read,
                        folder=space.folder,
                        env=env,
                        pacing=self._pacing,
                    )
                )
            except (OSError, ValueError) as error:
                raise CommandFailed(
                    f"The {self.role} `{self.label}` did not start: {error}"
                ) from None
            feeder = process.feeder
            meter.gauge = lambda: records.at(feeder.taken())
            stack.callback(meter.count_calls)
            name = f"the output of `{self.label}`"
            for lines in read_lines(process.read, name, self.stdout.delimiter):
                batch = self.stdout.read(lines)
                yield self._decoded(batch) if self.text else batch
            if (status := process.wait()) and self.check:
                if status in _NOT_STARTED:
                    check_scripts(arguments, space.folder, env)
                raise CommandFailed(self._describe(status, source, reporter.tail()))
            space.keep_side_files()
        meter.finished += int(records.last[1])

    @cached_property
    def _pacing(self) -> Pacing:
        return Pacing()

    def _lines(self, batches: Iterator[Batch], records: Scale) -> Iterator[Chunk]:
        """Yield each batch as lines, and mark in `records` how many records the bytes hold."""
        for batch in batches:
            lines, (size, count) = self.stdin.write(batch), records.last
            records.mark(size + len(lines), count + len(batch))
            yield lines

    def command_line(self, space: Workspace) -> Sequence[str]:
        return self.arguments

    def environment(self, space: Workspace) -> dict[str, str]:
        return {
            **self.defaults(),
            **task_variables(
                context(),
                is_map=self.role != "reducer",
                scratch=space.scratch,
                output=space.output,
                file_scheme=self.file_scheme,
            ),
            "PWD": space.folder,
            "TMPDIR": space.scratch,
            **self.env,
        }

    def defaults(self) -> dict[str, str]:
        """The base environment. The task's variables and `env` override it."""
        return inherited()

    def _decoded(self, batch: Batch) -> Batch:
        try:
            return Batch(batch.keys.cast(pa.large_string()), batch.values.cast(pa.large_string()))
        except pa.ArrowInvalid:
            raise RayReduceError(
                f"`{self.label}` printed bytes that are not UTF-8. Pass text=False to keep them."
            ) from None

    def _describe(self, status: int, source: str | None, stderr: list[str]) -> str:
        if status > 0:
            ending = f"failed with exit status {status}"
        else:
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        place = f" on {source}" if source else ""
        said = "The end of its stderr:" if stderr else "It printed nothing on stderr."
        first = f"The {self.role} `{self.label}` {ending}{place}. {said}"
        return "\n    ".join(chain([first], stderr))


def _arguments(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    try:
        if not isinstance(command, str):
            arguments = [os.fspath(each) for each in command]
        elif _NEEDS_SHELL.search(command):
            arguments = ["/bin/sh", "-c", command]
        else:  # without a shell in between, a program that cannot start gets a better message
            arguments = shlex.split(command)
    except (TypeError, ValueError) as error:
        raise RayReduceError(f"{command!r} is not a command: {error}.") from None
    if not arguments:
        raise RayReduceError("A command is empty. Name a program.")
    return arguments
