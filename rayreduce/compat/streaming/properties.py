"""A job's Hadoop properties: their names, old and new, and which of them we can honour."""

import getpass
import os
import re
from collections.abc import Iterable, Iterator

from rayreduce.errors import RayReduceError
from rayreduce.masking.shortening import beginning
from rayreduce.sizes import KiB

_CURRENT_NAMES = {
    "dfs.block.size": "dfs.blocksize",
    "fs.default.name": "fs.defaultFS",
    "io.sort.factor": "mapreduce.task.io.sort.factor",
    "io.sort.mb": "mapreduce.task.io.sort.mb",
    "io.sort.spill.percent": "mapreduce.map.sort.spill.percent",
    "key.value.separator.in.input.line": (
        "mapreduce.input.keyvaluelinerecordreader.key.value.separator"
    ),
    "map.output.key.field.separator": "mapreduce.map.output.key.field.separator",
    "map.output.key.value.fields.spec": "mapreduce.fieldsel.map.output.key.value.fields.spec",
    "mapred.cache.archives": "mapreduce.job.cache.archives",
    "mapred.cache.files": "mapreduce.job.cache.files",
    "mapred.compress.map.output": "mapreduce.map.output.compress",
    "mapred.data.field.separator": "mapreduce.fieldsel.data.field.separator",
    "mapred.input.dir.recursive": "mapreduce.input.fileinputformat.input.dir.recursive",
    "mapred.input.pathFilter.class": "mapreduce.input.pathFilter.class",
    "mapred.job.map.memory.mb": "mapreduce.map.memory.mb",
    "mapred.job.name": "mapreduce.job.name",
    "mapred.job.priority": "mapreduce.job.priority",
    "mapred.job.queue.name": "mapreduce.job.queuename",
    "mapred.job.reduce.memory.mb": "mapreduce.reduce.memory.mb",
    "mapred.line.input.format.linespermap": "mapreduce.input.lineinputformat.linespermap",
    "mapred.linerecordreader.maxlength": "mapreduce.input.linerecordreader.line.maxlength",
    "mapred.map.child.env": "mapreduce.map.env",
    "mapred.map.max.attempts": "mapreduce.map.maxattempts",
    "mapred.map.output.compression.codec": "mapreduce.map.output.compress.codec",
    "mapred.map.tasks": "mapreduce.job.maps",
    "mapred.map.tasks.speculative.execution": "mapreduce.map.speculative",
    "mapred.mapoutput.key.class": "mapreduce.map.output.key.class",
    "mapred.mapoutput.value.class": "mapreduce.map.output.value.class",
    "mapred.max.map.failures.percent": "mapreduce.map.failures.maxpercent",
    "mapred.max.reduce.failures.percent": "mapreduce.reduce.failures.maxpercent",
    "mapred.max.split.size": "mapreduce.input.fileinputformat.split.maxsize",
    "mapred.min.split.size": "mapreduce.input.fileinputformat.split.minsize",
    "mapred.output.compress": "mapreduce.output.fileoutputformat.compress",
    "mapred.output.compression.codec": "mapreduce.output.fileoutputformat.compress.codec",
    "mapred.output.compression.type": "mapreduce.output.fileoutputformat.compress.type",
    "mapred.output.key.class": "mapreduce.job.output.key.class",
    "mapred.output.key.comparator.class": "mapreduce.job.output.key.comparator.class",
    "mapred.output.value.class": "mapreduce.job.output.value.class",
    "mapred.output.value.groupfn.class": "mapreduce.job.output.group.comparator.class",
    "mapred.reduce.child.env": "mapreduce.reduce.env",
    "mapred.reduce.max.attempts": "mapreduce.reduce.maxattempts",
    "mapred.reduce.slowstart.completed.maps": "mapreduce.job.reduce.slowstart.completedmaps",
    "mapred.reduce.tasks": "mapreduce.job.reduces",
    "mapred.reduce.tasks.speculative.execution": "mapreduce.reduce.speculative",
    "mapred.skip.map.max.skip.records": "mapreduce.map.skip.maxrecords",
    "mapred.skip.reduce.max.skip.groups": "mapreduce.reduce.skip.maxgroups",
    "mapred.task.timeout": "mapreduce.task.timeout",
    "mapred.text.key.comparator.options": "mapreduce.partition.keycomparator.options",
    "mapred.text.key.partitioner.options": "mapreduce.partition.keypartitioner.options",
    "mapred.textoutputformat.separator": "mapreduce.output.textoutputformat.separator",
    "min.num.spills.for.combine": "mapreduce.map.combine.minspills",
    "reduce.output.key.value.fields.spec": (
        "mapreduce.fieldsel.reduce.output.key.value.fields.spec"
    ),
}

_RUNS_JAVA = "it names Java code to run"
_DROPS_RECORDS = "it drops the records of failing tasks. Let the script skip its bad records"
_REFUSED = {
    "mapred.map.runner.class": _RUNS_JAVA,
    "mapreduce.input.pathFilter.class": f"{_RUNS_JAVA}. Choose the files with a glob",
    "mapreduce.job.combine.class": f"{_RUNS_JAVA}. Use -combiner",
    "mapreduce.job.combiner.group.comparator.class": _RUNS_JAVA,
    "mapreduce.job.inputformat.class": f"{_RUNS_JAVA}. Use -inputformat",
    "mapreduce.job.map.class": f"{_RUNS_JAVA}. Use -mapper",
    "mapreduce.job.outputformat.class": f"{_RUNS_JAVA}. Use -outputformat",
    "mapreduce.job.partitioner.class": f"{_RUNS_JAVA}. Use -partitioner",
    "mapreduce.job.reduce.class": f"{_RUNS_JAVA}. Use -reducer",
    "mapreduce.map.failures.maxpercent": _DROPS_RECORDS,
    "mapreduce.map.skip.maxrecords": _DROPS_RECORDS,
    "mapreduce.reduce.failures.maxpercent": _DROPS_RECORDS,
    "mapreduce.reduce.skip.maxgroups": _DROPS_RECORDS,
    "stream.io.identifier.resolver.class": _RUNS_JAVA,
}

# Any other property is the user's own, and meant for the scripts.
_HADOOP_PREFIXES = (
    "dfs.",
    "fs.",
    "hadoop.",
    "io.",
    "ipc.",
    "mapred.",
    "mapreduce.",
    "stream.",
    "yarn.",
)

_REFERENCE = re.compile(r"\$\{([^}$ ]+)\}")
_MAX_DEPTH = 20
MAX_VALUE = 120 * KiB  # Linux takes no environment variable over 128 KiB


def current_names_last(settings: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Sort current names after deprecated ones, since on Hadoop's command line they always win."""
    return sorted(settings, key=lambda setting: setting[0] not in _CURRENT_NAMES)


class Properties:
    """Properties by current name.

    It tracks which were read, so that unused ones can be reported.
    """

    def __init__(self, settings: Iterable[tuple[str, str]] = ()) -> None:
        self._values: dict[str, str] = {}
        self._read = set(_REFUSED)
        self.notes: list[str] = []
        """What the user should know about how the settings were taken."""
        for name, value in settings:
            self[name] = value
        for name, reason in _REFUSED.items():
            if self.text(name, "0").strip() != "0":
                raise RayReduceError(f"The property {name} is not supported: {reason}.")

    def __setitem__(self, name: str, value: str) -> None:
        name = _CURRENT_NAMES.get(name, name)
        if value:
            self._values[name] = value
        else:
            self._values.pop(name, None)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def text(self, name: str, default: str = "") -> str:
        self._read.add(name)
        return self.expand(self._values.get(name, default))

    def separator(self, name: str) -> bytes:
        return os.fsencode(self.text(name, "\t"))

    def flag(self, name: str, default: bool) -> bool:
        word = self.text(name).strip().lower()
        if word not in ("true", "false"):  # Hadoop ignores any other word
            self._read.discard(name)
            return default
        return word == "true"

    def number(self, name: str, default: int, least: int = 0) -> int:
        text = self.text(name, str(default)).strip()
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or (name in self and int(text) < least):
            raise RayReduceError(f"{name} must be a whole number, {least} or more, not {text!r}.")
        return int(text)

    def expand(self, text: str) -> str:
        """Replace each `${property}` and `${env.VARIABLE}` in `text` that has a value."""
        expanded = text
        for _ in range(_MAX_DEPTH):
            before, expanded = expanded, _REFERENCE.sub(self._look_up, expanded)
            if len(expanded) > MAX_VALUE:
                raise RayReduceError(
                    f"The setting {beginning(text, 60)!r} is longer than {MAX_VALUE:,} "
                    "characters, which no environment can hold. Ship it as a file, with -files."
                )
            if expanded == before:
                return expanded
        raise RayReduceError(f"The setting {text!r} refers to itself. Break the circle.")

    def _look_up(self, reference: re.Match[str]) -> str:
        name = reference[1]
        if name.startswith("env."):
            name, _, default = name.removeprefix("env.").partition(":-")
            return os.environ.get(name) or default or reference[0]
        default = getpass.getuser() if name == "user.name" else reference[0]
        return self._values.get(_CURRENT_NAMES.get(name, name), default)

    def all(self) -> dict[str, str]:
        return {name: self.expand(value) for name, value in self._values.items()}

    def unread(self) -> list[str]:
        """The settings meant for Hadoop itself that had no effect here."""
        return [n for n in self._values if n.startswith(_HADOOP_PREFIXES) and n not in self._read]


def read_configuration(path: str) -> Iterator[tuple[str, str]]:
    """The settings in a Hadoop XML file."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise RayReduceError(f"Cannot read the configuration {path}: {error}.") from None
    if root.find(".//{http://www.w3.org/2001/XInclude}include") is not None:
        raise RayReduceError(f"{path} uses xi:include, which is not supported. Repeat -conf.")
    for entry in root.iter("property"):
        name, value = (entry.findtext(tag, entry.get(tag, "")) for tag in ("name", "value"))
        yield name.strip(), value
