"""From a Streaming command line to an ordinary job."""

import getpass
import re
from dataclasses import dataclass
from typing import Any

from rayreduce.api.job import Job
from rayreduce.compat.streaming import inputs, tallying
from rayreduce.compat.streaming.aggregate import Aggregate
from rayreduce.compat.streaming.arguments import Arguments, split_command, split_paths
from rayreduce.compat.streaming.classes import class_named, is_class_name
from rayreduce.compat.streaming.outputs import output_format
from rayreduce.compat.streaming.properties import (
    MAX_VALUE,
    Properties,
    current_names_last,
    read_configuration,
)
from rayreduce.compat.streaming.scripts import (
    Script,
    StreamingScript,
    combiner_reader,
    is_key_only,
    reader_for,
    writer_for,
)
from rayreduce.compat.streaming.selection import FieldSelection
from rayreduce.compat.streaming.settings import attempt_settings, ordered_roles, partitioner_named
from rayreduce.compat.streaming.shipping import Shipment
from rayreduce.errors import RayReduceError, shown
from rayreduce.fs.uris import absolute, is_local, join
from rayreduce.spec.roles import Transform

_CLASSES = {
    "mapper": ["IdentityMapper", "FieldSelectionMapReduce"],
    "combiner": ["IdentityReducer", "FieldSelectionMapReduce", "ValueAggregatorCombiner"],
    "reducer": ["IdentityReducer", "FieldSelectionMapReduce", "ValueAggregatorReducer"],
}
_REDUCES = "mapreduce.job.reduces"
_IGNORED_FLAGS = ("jt", "libjars", "tokenCacheFile", "mapdebug", "reducedebug")
_CHANNELS = [f"stream.{side}.{end}" for side in ("map", "reduce") for end in ("input", "output")]


@dataclass(frozen=True)
class Translation:
    job: Job
    inputs: list[str]
    output: str
    properties: dict[str, str]
    notes: list[str]


def translate(arguments: Arguments) -> Translation:
    return _Translator(arguments).translate()


def _properties(arguments: Arguments) -> Properties:
    """From weakest to strongest: files, -D, -jobconf and the flags that stand for a property."""
    files = arguments.all("conf", "additionalconfspec")
    settings = [setting for path in files for setting in read_configuration(path)]
    settings += current_names_last([*arguments.pairs("D"), *arguments.pairs("jobconf")])
    for flag, names in {
        "fs": ["fs.defaultFS"],
        "dfs": ["fs.defaultFS"],
        "io": _CHANNELS,
        "numReduceTasks": [_REDUCES],
    }.items():
        if value := arguments.first(flag):
            settings += [(name, value) for name in names]
    if arguments.first("reducer") == "NONE":
        settings.append((_REDUCES, "0"))
    return Properties(settings)


def _tallying_roles(
    mapper: Script, reducer: Script, properties: Properties
) -> dict[str, Transform | None]:
    printer, reducer.stdin = tallying.TallyingMapper(mapper, reducer.stdin), tallying.PrintedLines()
    roles = ordered_roles(printer, None, None, properties)
    return roles | {"reducer": tallying.TallyReducer(reducer, printer.bare_ending())}


class _Translator:
    def __init__(self, arguments: Arguments) -> None:
        for flag in ("input", "output"):
            if flag not in arguments:
                raise RayReduceError(f"-{flag} is required. -help lists the flags.")
        self.arguments = arguments
        self.properties = properties = _properties(arguments)
        paths = [path for each in arguments.all("input") for path in split_paths(each)]
        self.inputs = [self._locate(path.replace("[^", "[!")) for path in paths]
        self.output = self._locate(arguments.all("output")[0])
        self.env = {name: properties.expand(value) for name, value in arguments.pairs("cmdenv")}
        self.shipment = Shipment()
        self.format_name = arguments.first("inputformat") or "TextInputFormat"
        self.is_text = self.format_name.split(".")[-1] == "TextInputFormat"
        self.is_text &= "inputreader" not in arguments

    def translate(self) -> Translation:
        arguments, properties = self.arguments, self.properties
        reducers = properties.number(_REDUCES, 1)
        self._describe_job()
        self._ship()
        for channel in _CHANNELS:
            is_key_only(channel, properties)
        format = self._input_format()
        job = Job(
            name=properties.text("mapreduce.job.name"),
            input_format=format,
            reducers=reducers,
            **(self._shuffle() if reducers else {"mapper": self._role("mapper")}),
            output_format=output_format(
                arguments.first("outputformat") or "TextOutputFormat",
                properties,
                classes=self._output_classes(reducers),
                is_lazy="lazyOutput" in arguments,
            ),
            files=self.shipment.files,
            **attempt_settings(properties, timeout_ms=600_000),
        )
        notes = list(dict.fromkeys(properties.notes))
        if (
            idle := [f"-{flag}" for flag in _IGNORED_FLAGS if flag in arguments]
            + properties.unread()
        ):
            notes.append(f"Accepted, but with no effect here: {', '.join(idle)}.")
        return Translation(job, self.inputs, self.output, properties.all(), notes)

    def _locate(self, path: str, *, local_by_default: bool = False) -> str:
        """Resolve a path. With no scheme it is on `fs.defaultFS`, unless `local_by_default`."""
        default = self.properties.text("fs.defaultFS", "local")
        if path.startswith("file:"):
            return absolute(re.sub("^file:(//(localhost)?(?=/))?", "", path))
        if local_by_default or not is_local(path) or re.match("local$|file:", default):
            return absolute(path)
        root = absolute(default if "://" in default else f"hdfs://{default}")
        home = [] if path.startswith("/") else ["user", getpass.getuser()]
        return join(root if root.endswith(":///") else root.rstrip("/"), *home, path.lstrip("/"))

    def _describe_job(self) -> None:
        """Set the properties that Hadoop sets for itself, since scripts can read them."""
        paths = *self.inputs, self.output
        uris = [f"file:{path}" if is_local(path) else shown(path) for path in paths]
        for name, value in {
            "mapreduce.job.name": "streamjob",
            "mapreduce.input.fileinputformat.inputdir": ",".join(uris[:-1])[: MAX_VALUE // 4],
            "mapreduce.output.fileoutputformat.outputdir": uris[-1],
        }.items():
            self.properties[name] = self.properties.text(name) or value

    def _ship(self) -> None:
        def add(lists: list[str], *, local_by_default: bool, unpack: bool = False) -> None:
            for entry in (entry for each in lists for entry in split_paths(each)):
                path, _, alias = entry.partition("#")
                self.shipment.add(
                    self._locate(path, local_by_default=local_by_default), alias, unpack
                )

        given, text = self.arguments.all, self.properties.text
        add([*given("files", "file"), text("tmpfiles")], local_by_default=True)
        add([*given("archives"), text("tmparchives")], local_by_default=True, unpack=True)
        add([*given("cacheFile"), text("mapreduce.job.cache.files")], local_by_default=False)
        cached = [*given("cacheArchive"), text("mapreduce.job.cache.archives")]
        add(cached, local_by_default=False, unpack=True)

    def _input_format(self) -> inputs.HadoopInput:
        if reader := self.arguments.first("inputreader"):
            format = inputs.record_reader(reader, self.properties)
            return inputs.hadoop_input(format, self.properties, self.inputs)
        sorts_keys = not self._is_active("mapper") and self.properties.number(_REDUCES, 1) > 0
        return inputs.input_format(self.format_name, self.properties, self.inputs, sorts_keys)

    def _output_classes(self, reducers: int) -> tuple[str, str]:
        """The Writable classes of the keys and values that the last active role makes."""
        roles = [("reducer", "reduce"), ("mapper", "map")] if reducers else [("mapper", "map")]
        for role, side in roles:
            if self._is_active(role):
                has_values = not is_key_only(f"stream.{side}.output", self.properties)
                return "Text", "Text" if has_values else "NullWritable"
        return "LongWritable" if self.is_text else "Text", "Text"

    def _is_active(self, role: str) -> bool:
        return not re.fullmatch(r"([a-z.]+\.Identity\w+)?", self._named(role))

    def _named(self, flag: str) -> str:
        return self.arguments.first(flag) or self.properties.text(f"mapred.{flag}.class")

    def _shuffle(self) -> dict[str, Any]:
        combiner: Transform | None
        reducer: Transform | None
        if self._named("reducer").lower() == "aggregate":
            combiner, reducer = Aggregate(final=False), Aggregate(final=True)
        else:
            combiner, reducer = self._role("combiner"), self._role("reducer")
        mapper, properties = self._role("mapper"), self.properties
        if isinstance(mapper, Script) and isinstance(reducer, Script) and not combiner:
            roles = _tallying_roles(mapper, reducer, properties)
        else:
            roles = ordered_roles(mapper, combiner, reducer, properties)
        partitioner = self._named("partitioner") or "HashPartitioner"
        return {**roles, "partitioner": partitioner_named(partitioner, properties)}

    def _role(self, role: str) -> Transform | None:
        if not (text := self._named(role)):
            return None
        words = self.shipment.adopt(split_command(text))
        if is_class_name(text) and not self.shipment.holds(text):
            return self._built_in(role, class_named(f"-{role}", text, _CLASSES[role]))
        properties = self.properties
        script = StreamingScript(role, words, properties, self.env, self.shipment.layout)
        script.label = text
        if role == "mapper":
            keys = not properties.flag("stream.map.input.ignoreKey", self.is_text)
            script.stdin = writer_for("map", properties, keys=keys)
            script.stdout = reader_for("map", properties)
        else:
            script.stdin = writer_for("reduce", properties)
            is_last = role == "reducer"
            script.stdout = (
                reader_for("reduce", properties) if is_last else combiner_reader(properties)
            )
        return script

    def _built_in(self, role: str, name: str) -> Transform | None:
        if name.startswith("ValueAggregator"):
            return Aggregate(final=role == "reducer")
        if name != "FieldSelectionMapReduce":
            return None
        side = "map" if role == "mapper" else "reduce"
        return FieldSelection(
            self.properties.text(f"mapreduce.fieldsel.{side}.output.key.value.fields.spec", "0-:"),
            self.properties.separator("mapreduce.fieldsel.data.field.separator"),
            is_mapper=role == "mapper",
            reads_keys=not (role == "mapper" and self.is_text),
        )
