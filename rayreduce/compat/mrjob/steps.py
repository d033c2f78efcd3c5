"""An MRJob's steps as ordinary jobs.

A record is one line, cut where its key ends and with nothing left out, so every line reaches the
next script, or the output, exactly as it was printed.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rayreduce.api.job import Job
from rayreduce.compat.framing import LineReader, LineWriter
from rayreduce.compat.streaming import inputs, outputs
from rayreduce.compat.streaming.properties import Properties
from rayreduce.compat.streaming.scripts import Script, reader_for
from rayreduce.compat.streaming.settings import attempt_settings, ordered_roles, partitioner_named
from rayreduce.compat.streaming.shipping import Shipment
from rayreduce.compat.workspace import Workspace
from rayreduce.context import context
from rayreduce.errors import shown
from rayreduce.formats.compression import codec_of
from rayreduce.formats.files import FileInputFormat, FileSplit, Records
from rayreduce.formats.streams import open_file
from rayreduce.fs.uris import is_local
from rayreduce.records.batch import Batch
from rayreduce.spec.partitioners import Partitioner, RangePartitioner

PYTHON = "@rayreduce-python@"
"""A placeholder in a command, for the Python interpreter of the slot that runs it."""

TASK = ".task.py"
"""The name that task.py is shipped under."""

_WHOLE_LINES = LineReader(key_fields=None, delimiter=b"\n")


@dataclass(frozen=True)
class Step:
    commands: Mapping[str, Sequence[str]]
    """The command for each role."""
    properties: Properties
    partitioner: str | None
    env: Mapping[str, str]
    is_raw: bool
    """Whether the mapper is given each file's path instead of its lines."""

    def reader(self) -> LineReader:
        """How the lines that go into this step's shuffle are cut."""
        return replace(reader_for("map", self.properties), keeps_separator=True, delimiter=b"\n")


class _Task(Script):
    file_scheme = "file://"

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """One process for the task, even where it reads several parts of the step before."""
        return self.run(batches)

    def command_line(self, space: Workspace) -> Sequence[str]:
        return [
            sys.executable if word == PYTHON else word.replace(PYTHON, shlex.quote(sys.executable))
            for word in self.arguments
        ]


def _map_only(mapper: _Task) -> dict[str, Any]:
    return {"mapper": mapper, "reducers": 0}


class _RawMapper(_Task):
    def command_line(self, space: Workspace) -> Sequence[str]:
        path = source = context().split.source
        if codec_of(source) or not is_local(source):
            name = source.rpartition("/")[2]
            path = os.path.join(
                space.scratch, os.path.splitext(name)[0] if codec_of(name) else name
            )
            with open_file(source) as content, open(path, "wb") as copy:
                shutil.copyfileobj(content, copy)
        return [*super().command_line(space), path, shown(source)]


class _Unread(FileInputFormat):
    unpack = False

    def _fetched(self, split: FileSplit) -> Iterable[range]:
        return ()

    def reader(self, split: FileSplit) -> Records:
        yield from ()


@dataclass(frozen=True)
class Plan:
    """The settings that all the steps share."""

    name: str
    steps: Sequence[Step]
    sources: Sequence[str]
    shipment: Shipment
    sorts_values: bool
    input_format: str | None
    output_format: str | None
    as_hadoop: bool
    """Whether to split files as Hadoop does. mrjob's own runners split even a small file."""

    def jobs(self) -> list[list[Job]]:
        """The stages of each step."""
        return [self._stages(number) for number in range(len(self.steps))]

    def _stages(self, number: int) -> list[Job]:
        step, later = self.steps[number], self.steps[number + 1 :]
        tasks = {role: self._task(role, step) for role in step.commands}
        last = tasks.get("reducer") or tasks["mapper"]
        last.stdout = later[0].reader() if later else _WHOLE_LINES
        stages = self._shuffle(step, tasks) if "reducer" in tasks else [_map_only(last)]
        if number == 0:
            stages[0]["input_format"] = self._input_format(step)
            is_text = (self.input_format or "TextInputFormat").split(".")[-1] == "TextInputFormat"
            tasks["mapper"].stdin = LineWriter(keys=not is_text)
        if not later:
            name = self.output_format or "TextOutputFormat"
            stages[-1]["output_format"] = outputs.output_format(
                name, step.properties, classes=("Text", "NullWritable")
            )
        shared = attempt_settings(step.properties, timeout_ms=0)
        name = f"{self.name} step {number + 1}"
        return [Job(name=name, files=self.shipment.files, **shared, **each) for each in stages]

    def _task(self, role: str, step: Step) -> _Task:
        kind = _RawMapper if step.is_raw and role == "mapper" else _Task
        task = kind(role, step.commands[role], step.properties, step.env, self.shipment.layout)
        task.label = task.label.replace(f"{PYTHON} {TASK}", "python")
        task.stdin, task.stdout = LineWriter(b""), step.reader()
        return task

    def _shuffle(self, step: Step, tasks: Mapping[str, _Task]) -> list[dict[str, Any]]:
        """The stages of a step that has a reducer.

        It uses Hadoop's partitions if the job asks for them. Otherwise the output is sorted as a
        whole, as with mrjob's own runners, which needs a sample of the keys. The mapper then gets a
        stage to itself, so that the sample comes from its output and it sees each record only once.
        """
        properties = step.properties
        mapper, combiner, reducer = map(tasks.get, ("mapper", "combiner", "reducer"))
        reducers = properties.number("mapreduce.job.reduces", 0) or None
        partitioner: Partitioner = RangePartitioner()
        before = []
        if not step.partitioner and reader_for("map", properties) != LineReader():
            # As on Hadoop: more reducers could split one mrjob key between them.
            reducers = reducers or 1
        if step.partitioner or reducers:
            partitioner = partitioner_named(step.partitioner or "HashPartitioner", properties)
        elif mapper:
            before, mapper = [_map_only(mapper)], None
        settings = {
            "reducers": reducers,
            "partitioner": partitioner,
            "sort_values": self.sorts_values,
        }
        return [*before, settings | ordered_roles(mapper, combiner, reducer, properties)]

    def _input_format(self, step: Step) -> inputs.HadoopInput:
        if step.is_raw:
            return inputs.HadoopInput(_Unread())
        if self.input_format:
            return inputs.input_format(self.input_format, step.properties, self.sources)
        delimiter = os.fsencode(step.properties.text("textinputformat.record.delimiter", "\n"))
        text = inputs.Text(step.properties, delimiter)
        return inputs.hadoop_input(text, step.properties, self.sources, as_hadoop=self.as_hadoop)
