"""Hadoop's output formats, by class name."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from rayreduce.compat.framing import LineWriter
from rayreduce.compat.streaming.classes import class_named
from rayreduce.compat.streaming.properties import Properties
from rayreduce.formats.files import FileOutputFormat
from rayreduce.formats.protocols import OutputFormat, RecordWriter
from rayreduce.fs.threads import Backlog
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

_COMPRESS = "mapreduce.output.fileoutputformat.compress"
_CODECS = {
    "DefaultCodec": "deflate",
    "DeflateCodec": "deflate",
    "GzipCodec": "gzip",
    "BZip2Codec": "bzip2",
    "ZStandardCodec": "zstd",
}
_FORMATS = ("TextOutputFormat", "SequenceFileOutputFormat", "NullOutputFormat")
_BACKLOG_BYTES = 12 * MiB


class Text(FileOutputFormat):
    """TextOutputFormat, which takes any bytes as they are."""

    def __init__(self, separator: bytes, compression: str | None) -> None:
        super().__init__(compression=compression)
        self._lines = LineWriter(separator)

    def write(self, file: BinaryIO, batch: Batch) -> None:
        file.write(self._lines.write(batch))

    def open(self, location: str) -> RecordWriter:
        return _BackgroundWriter(super().open(location))


class _BackgroundWriter:
    """Writes each batch in the background while the task makes the next, to use a spare core."""

    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self._backlog = Backlog(1, _BACKLOG_BYTES)

    def write(self, batch: Batch) -> None:
        self._backlog.add(partial(self._writer.write, batch), batch.nbytes)

    def close(self) -> None:
        with closing(self._writer):
            self._backlog.finish()


@dataclass
class Lazy(OutputFormat):
    """Creates a part only when there is a record for it. With no `format`, it writes nothing."""

    format: OutputFormat | None

    def writer(self, folder: str, name: str) -> RecordWriter:
        return _LazyWriter(partial(self.format.writer, folder, name) if self.format else None)


class _LazyWriter:
    def __init__(self, start: Callable[[], RecordWriter] | None) -> None:
        self._start = start
        self._writer: RecordWriter | None = None

    def write(self, batch: Batch) -> None:
        if self._start and len(batch):
            self._writer = self._writer or self._start()
            self._writer.write(batch)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def output_format(
    name: str, properties: Properties, *, classes: tuple[str, str], is_lazy: bool = False
) -> OutputFormat:
    kind = class_named("-outputformat", name, _FORMATS)
    if kind == "NullOutputFormat":
        return Lazy(None)
    codec = None
    if properties.flag(_COMPRESS, False):
        setting = f"{_COMPRESS}.codec"
        codec = _CODECS[class_named(setting, properties.text(setting, "DefaultCodec"), _CODECS)]
    format: OutputFormat
    if kind == "TextOutputFormat":
        format = Text(properties.separator("mapreduce.output.textoutputformat.separator"), codec)
    else:
        format = _sequence_file(properties, codec, classes)
    return Lazy(format) if is_lazy else format


def _sequence_file(
    properties: Properties, codec: str | None, classes: tuple[str, str]
) -> OutputFormat:
    from rayreduce.formats.sequence_file.output import SequenceFileOutput

    unit = properties.text(f"{_COMPRESS}.type", "RECORD").upper() if codec else "NONE"
    return SequenceFileOutput(
        properties.text("mapreduce.job.output.key.class", classes[0]),
        properties.text("mapreduce.job.output.value.class", classes[1]),
        compression=None if unit == "NONE" else codec,
        block=unit == "BLOCK",
    )
