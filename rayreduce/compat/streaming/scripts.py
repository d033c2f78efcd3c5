"""Commands as Hadoop Streaming runs them, set up from its properties."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from string import Template

from rayreduce.compat.command import Command
from rayreduce.compat.environment import inherited, variables
from rayreduce.compat.framing import LineBatch, LineReader, LineWriter
from rayreduce.compat.streaming.properties import Properties
from rayreduce.compat.workspace import Layout
from rayreduce.errors import RayReduceError
from rayreduce.formats.lines import Lines, split_lines
from rayreduce.formats.protocols import InputFormat
from rayreduce.masking.values import secrets_in
from rayreduce.records.batch import Batch


class Script(Command):
    def __init__(
        self,
        role: str,
        arguments: Sequence[str],
        properties: Properties,
        env: Mapping[str, str],
        layout: Layout,
    ) -> None:
        check = properties.flag("stream.non.zero.exit.is.failure", True)
        super().__init__(arguments, text=False, env=env, check=check)
        self.role, self.layout = role, layout
        self.report_prefix = properties.text("stream.stderr.reporter.prefix", self.report_prefix)
        limit = properties.number("stream.jobconf.truncate.limit", -1, least=-1)
        exported = {n: v if limit < 0 else v[:limit] for n, v in properties.all().items()}
        self._variables = _task_env(properties, role) | variables(exported)

    def given_secrets(self) -> set[str]:
        return super().given_secrets() | secrets_in(repr(self._variables))

    def cast(self, role: str, input_format: InputFormat | None) -> None:
        """Do nothing: the properties already decide what the script reads."""

    def defaults(self) -> dict[str, str]:
        return inherited() | self._variables | {"HADOOP_ROOT_LOGGER": ""}


class StreamingScript(Script):
    def run_idle(self) -> Iterator[Batch]:
        if self.role == "mapper":
            return super().run_idle()
        # For a reducer with no input, Hadoop uses only the exit status.
        for _ in self.run(iter(()), counts=False):
            pass
        return iter(())


def _task_env(properties: Properties, role: str) -> dict[str, str]:
    """The variables from a property such as `mapreduce.map.env=A=1,B=2`."""
    name = "mapreduce.reduce.env" if role == "reducer" else "mapreduce.map.env"
    settings = properties.text(name, properties.text("mapred.child.env")).split(",")
    pairs = (setting.strip().partition("=") for setting in settings)
    return {
        variable: Template(value).safe_substitute(os.environ)
        for variable, equals, value in pairs
        if equals
    }


def writer_for(side: str, properties: Properties, *, keys: bool = True) -> LineWriter:
    """How records are printed for the scripts on the `map` or `reduce` side."""
    separator = properties.separator(f"stream.{side}.input.field.separator")
    if is_key_only(f"stream.{side}.input", properties):
        return LineWriter(values=False, null=b"(null)")
    return LineWriter(separator, keys=keys, null=b"(null)")


def reader_for(side: str, properties: Properties) -> LineReader:
    """How the lines printed on the `map` or `reduce` side are split into key and value."""
    separator = properties.separator(f"stream.{side}.output.field.separator")
    fields = max(1, properties.number(f"stream.num.{side}.output.key.fields", 1))
    return LineReader(
        separator, None if is_key_only(f"stream.{side}.output", properties) else fields
    )


@dataclass(frozen=True)
class _CombinerReader(LineReader):
    """Hadoop splits a combiner's lines as a reducer's, but leaves them where their input was.

    Here they are sorted and partitioned afterwards. So each line is printed as the reducer will
    read it, and cut again where the mapper's key ends.
    """

    first: LineReader = field(default_factory=LineReader)

    def read(self, lines: Lines) -> LineBatch:
        printed = LineWriter(self.separator).write(self.first.read(lines))
        return super().read(split_lines(bytes(printed))[0])


def combiner_reader(properties: Properties) -> LineReader:
    maps, reduces = reader_for("map", properties), reader_for("reduce", properties)
    stdin = writer_for("reduce", properties)
    if maps.key_fields is None or not stdin.values:
        return reduces
    fields = maps.key_fields if maps.separator == stdin.separator else 1
    if reduces == LineReader(stdin.separator, fields):
        return reduces
    return _CombinerReader(stdin.separator, fields, fewer_key_fields=1, first=reduces)


def is_key_only(name: str, properties: Properties) -> bool:
    kind = properties.text(name).lower()
    if kind in ("rawbytes", "typedbytes"):
        raise RayReduceError(
            f"{kind} (-io, or {name}) is not supported. Have the scripts read and print lines."
        )
    return kind == "keyonlytext"
