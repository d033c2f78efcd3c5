"""Hadoop's input formats, by class name."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import BinaryIO

import numpy as np

from rayreduce.compat.framing import InputLines, LineReader, following, occurrences
from rayreduce.compat.streaming.classes import class_named
from rayreduce.compat.streaming.properties import Properties
from rayreduce.errors import RayReduceError
from rayreduce.formats.buffers import Offsets, concatenate, empty_bytes, gather
from rayreduce.formats.files import FileInputFormat, FileSplit, Pieces, Records, whole_splits
from rayreduce.formats.finding import list_files
from rayreduce.formats.lines import Lines
from rayreduce.formats.protocols import InputFormat
from rayreduce.formats.sequence_file import writables
from rayreduce.formats.sequence_file.input import Header, SequenceFileInput
from rayreduce.formats.text.n_lines import NLineInput
from rayreduce.formats.text.plain import TextInput
from rayreduce.fs.listing import glob
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

_MAX_LENGTH = "mapreduce.input.linerecordreader.line.maxlength"
_DETECT = "rayreduce.input.detect"
_PRINTED = ("BooleanWritable", "FloatWritable", "DoubleWritable")
_HADOOP_ONLY_CODECS = (".lzo", ".lzo_deflate")
_BLOCK = 128 * MiB


class Text(TextInput):
    """TextInputFormat, or KeyValueTextInputFormat if it has a `separator`."""

    _override = f"-D {_DETECT}=false"

    def __init__(
        self,
        properties: Properties,
        delimiter: bytes | None,
        separator: bytes | None = None,
        too_long: int = 0,
    ) -> None:
        super().__init__(None, delimiter=delimiter, detect=properties.flag(_DETECT, True))
        self._pairs = LineReader(separator) if separator else None
        self._too_long = too_long

    def lines(self, file: BinaryIO, split: FileSplit) -> Iterator[Lines]:
        # A line that starts just at a cut belongs to the split before it.
        shift = int(split.start > 0)
        owned = replace(split, start=split.start + shift, length=split.length + 1 - shift)
        for lines in super().lines(file, owned):
            if self._too_long:
                self._check_lengths(lines, split.source)
            yield lines

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        return map(self._pairs.read if self._pairs else InputLines, self.lines(file, split))

    def _check_lengths(self, lines: Lines, source: str) -> None:
        sizes = lines.ends - lines.starts + len(self.delimiter or b"\n")
        if sizes.max() >= self._too_long:
            raise RayReduceError(
                f"The line at offset {lines.offsets[sizes.argmax()]} of {source} reaches "
                f"{_MAX_LENGTH}. Hadoop would drop it, which is not supported: unset the property, "
                "and let the mapper skip such lines."
            )


class Marked(Text):
    """StreamXmlRecordReader: each stretch from `begin` to `end` is a key, with an empty value."""

    def __init__(self, properties: Properties, begin: bytes, end: bytes) -> None:
        super().__init__(properties, end)
        self._begin, self._end = begin, end

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        for lines in self.lines(file, split):
            data = np.frombuffer(lines.data, np.uint8)
            found = occurrences(data, self._begin, int(lines.starts[0]), int(lines.ends[-1]))
            starts = following(found, lines.starts)
            kept = starts + len(self._begin) <= lines.ends
            if kept[-1] and lines.ends[-1] == len(data):
                raise RayReduceError(
                    f"The last record of {split.source} has no end mark. Fetch the file again, or "
                    "correct end= in -inputreader."
                )
            keys = concatenate([gather(data, starts[kept], lines.ends[kept]), self._end])
            yield Batch(keys, empty_bytes(len(keys)))


class NLines(NLineInput):
    """NLineInputFormat."""

    _override = Text._override

    def __init__(self, properties: Properties) -> None:
        count = properties.number("mapreduce.input.lineinputformat.linespermap", 1, least=1)
        super().__init__(count, encoding=None, detect=properties.flag(_DETECT, True))


class Writables(SequenceFileInput):
    """SequenceFileInputFormat: bytes and integers as they are, the rest as Java prints it."""

    def __init__(self, sorts_keys: bool) -> None:
        super().__init__()
        self._sorts_keys = sorts_keys

    def _decode(
        self, header: Header, keys: writables.Fields, values: writables.Fields, offsets: Offsets
    ) -> Iterator[Batch]:
        if self._sorts_keys and header.key_class in _PRINTED:
            raise RayReduceError(
                f"Sorting by {header.key_class} keys is not supported. Add -mapper cat to sort by "
                "their text."
            )
        columns = []
        for name, fields in ((header.key_class, keys), (header.value_class, values)):
            column = writables.decode(name, fields)
            columns.append(writables.as_java_text(name, column) if name in _PRINTED else column)
        yield Batch(columns[0], columns[1], offsets)


@dataclass
class HadoopInput(InputFormat):
    """A format with Hadoop's rules for finding and cutting files. No map reads two of them."""

    format: FileInputFormat
    packs: bool = False
    skips_folders: bool = False
    sizes: tuple[int, int, int] | None = None
    """(minimum split size, target split size, block size). None leaves splitting to the job."""

    def find(self, source: str) -> Sequence[FileSplit]:
        files = whole_splits(list_files(source, side_files=True))  # as Hadoop would read them
        if self.skips_folders:
            named = {entry.location for entry in glob(source)}
            files = [f for f in files if f.source in named or f.source.rpartition("/")[0] in named]
        for file in files:
            if file.source.endswith(_HADOOP_ONLY_CODECS):
                raise RayReduceError(
                    f"{file.source} is compressed with a codec that is not supported. "
                    "Recompress it with gzip, bzip2 or zstd."
                )
        return files

    def cut(self, whole: FileSplit, size: int) -> Iterable[FileSplit]:
        if self.sizes is None or isinstance(self.format, NLineInput):
            return self.format.cut(whole, size)
        least, goal, block = self.sizes
        size = max(least, min(goal, block), 1)
        if whole.length <= size or not self.format.can_cut(whole):
            return [whole]
        cuts = takewhile(
            lambda at: (whole.length - at + size) / size > 1.1, range(size, whole.length, size)
        )
        return Pieces(whole, [0, *cuts])

    def read_ahead(self, splits: Iterable[FileSplit]) -> Iterator[FileSplit]:
        return self.format.read_ahead(splits)

    def reader(self, split: FileSplit) -> Records:
        return self.format.reader(split)


def input_format(
    name: str, properties: Properties, sources: Sequence[str], sorts_keys: bool = False
) -> HadoopInput:
    """The format for a class name. `sorts_keys` means that its keys go straight to the shuffle."""
    kind = class_named("-inputformat", name, [*_TEXT_FORMATS, *_SEQUENCE_FORMATS])
    format: FileInputFormat
    if kind in _TEXT_FORMATS:
        format = _TEXT_FORMATS[kind](properties)
    else:
        format = SequenceFileInput(as_text=True) if "AsText" in kind else Writables(sorts_keys)
    return hadoop_input(format, properties, sources, packs="Combine" in kind)


def hadoop_input(
    format: FileInputFormat,
    properties: Properties,
    sources: Sequence[str],
    *,
    packs: bool = False,
    as_hadoop: bool = True,
) -> HadoopInput:
    """Wrap a format in Hadoop's rules for splitting.

    With `as_hadoop`, a file smaller than a block is not split, since a script may rely on that.
    """
    folders = "mapreduce.input.fileinputformat.input.dir"
    recursive = properties.flag(f"{folders}.recursive", False)
    skips = properties.flag(f"{folders}.nonrecursive.ignore.subdirs", False) and not recursive
    result = HadoopInput(format, packs, skips)
    maps = properties.number("mapreduce.job.maps", 0)
    least = properties.number("mapreduce.input.fileinputformat.split.minsize", 0)
    block = properties.number("fs.local.block.size", 0)
    if maps > 1:
        total = sum(file.length for source in sources for file in result.find(source))
        result.sizes = least, total // maps, block or _BLOCK
    elif as_hadoop or maps or least or block:
        result.sizes = least, block or _BLOCK, block or _BLOCK
    return result


def record_reader(reader: str, properties: Properties) -> Marked:
    """The format for `-inputreader CLASS,NAME=VALUE,...`."""
    name, *settings = reader.split(",")
    class_named("-inputreader", name, ["StreamXmlRecordReader"])
    for setting in settings:
        key, _, value = setting.partition("=")
        properties[f"stream.recordreader.{key}"] = value
    begin, end = (properties.text(f"stream.recordreader.{mark}") for mark in ("begin", "end"))
    if not (begin and end):
        raise RayReduceError("StreamXmlRecordReader needs both marks: add ,begin=TEXT,end=TEXT")
    if properties.flag("stream.recordreader.slowmatch", False) or end in begin:
        raise RayReduceError(
            "StreamXmlRecordReader supports neither slowmatch=true nor an end mark that is part of "
            "the begin mark. Give two plain, different marks."
        )
    return Marked(properties, os.fsencode(begin), os.fsencode(end))


def _text(properties: Properties) -> Text:
    delimiter = os.fsencode(properties.text("textinputformat.record.delimiter"))
    return Text(properties, delimiter or None, too_long=properties.number(_MAX_LENGTH, 0))


def _key_value(properties: Properties) -> Text:
    separator = properties.text(
        "mapreduce.input.keyvaluelinerecordreader.key.value.separator", "\t"
    )
    byte = bytes([ord(separator[0]) & 0xFF])
    return Text(properties, None, byte, properties.number(_MAX_LENGTH, 0))


_TEXT_FORMATS: dict[str, Callable[[Properties], FileInputFormat]] = {
    "TextInputFormat": _text,
    "CombineTextInputFormat": _text,
    "KeyValueTextInputFormat": _key_value,
    "NLineInputFormat": NLines,
}
_SEQUENCE_FORMATS = ("SequenceFileInputFormat", "SequenceFileAsTextInputFormat")
