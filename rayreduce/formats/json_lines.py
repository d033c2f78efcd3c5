"""Files with a JSON object on each line."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.formats.buffers import concatenate, content
from rayreduce.formats.decoding import UTF8, checked_encoding, scannable
from rayreduce.formats.files import (
    MAX_NESTING,
    MAX_RECORD_SIZE,
    Directory,
    FileInputFormat,
    FileOutputFormat,
    FileSplit,
)
from rayreduce.formats.json_printing import object_pieces, print_json_lines
from rayreduce.formats.json_tables import TableParser, look_like_objects, parse_slowly
from rayreduce.formats.lines import Lines, lines_of_split
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import arrow_columns, as_records, checked_names, rows_of
from rayreduce.formats.schemas import SchemaLike, checked_schema
from rayreduce.formats.streams import open_file
from rayreduce.records.batch import Batch
from rayreduce.sizes import KiB

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_SAMPLE = 64 * KiB
_OBJECTS = 2048  # in a batch: few enough to die young, before the garbage collector visits them


class JsonLinesInput(FileInputFormat):
    """`None` and a dict for each line. Blank lines are skipped.

    With `schema`, only its fields are read, as its types.
    """

    def __init__(
        self,
        schema: SchemaLike | None = None,
        *,
        encoding: str = UTF8,
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(max_record_size=max_record_size)
        self.schema = checked_schema(schema)
        self.encoding, self.errors = checked_encoding(encoding, errors), errors
        self.splittable = self.encoding == UTF8

    def _lines(self, file: BinaryIO, split: FileSplit) -> Iterator[Lines | BadRecord]:
        """The lines that are not empty, and can be given to a parser without harm."""
        file = scannable(file, split, self.encoding, self.errors, UTF8)
        for lines in lines_of_split(file, split, None, self.max_record_size):
            lines, start = lines[lines.ends > lines.starts], 0
            for row in _too_deep(lines):
                yield lines[start:row]
                start = row + 1
                yield BadRecord(
                    int(lines.offsets[row]),
                    f"The line nests more than {MAX_NESTING} levels deep. Flatten it.",
                )
            yield lines[start:]

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        if self.schema is not None:
            yield from as_records(self.batch_reader(split))
            return
        with open_file(split.source, split.length) as file:
            for lines in self._lines(file, split):
                if isinstance(lines, BadRecord):
                    yield lines
                    continue
                for start in range(0, len(lines), _OBJECTS):
                    yield from self._objects(lines[start : start + _OBJECTS])

    def _objects(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        import msgspec

        rows = []
        if look_like_objects(lines):
            with suppress(msgspec.MsgspecError, ValueError):
                rows = msgspec.json.Decoder(dict).decode_lines(lines.span())
        if len(rows) == len(lines):
            yield Batch.of([None] * len(rows), rows, lines.offsets)
        else:
            yield from parse_slowly(lines, self.errors)

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        parser = TableParser(self.schema, self.errors)
        if self.schema is None:  # so that every batch has the usual fields
            with open_file(split.source, _SAMPLE) as file:
                for lines in self._lines(file, FileSplit(split.source, 0, _SAMPLE)):
                    if isinstance(lines, Lines):
                        parser.learn(lines)
        with open_file(split.source, split.length) as file:
            for lines in self._lines(file, split):
                yield from [lines] if isinstance(lines, BadRecord) else parser.batches(lines)


def _too_deep(lines: Lines) -> Iterator[int]:
    long = (lines.ends - lines.starts > MAX_NESTING).nonzero()[0]
    if not len(long):
        return
    opens = _brackets(lines.data, b"{").nonzero()[0]
    counts = opens.searchsorted(lines.ends[long]) - opens.searchsorted(lines.starts[long])
    for row in long[counts > MAX_NESTING].tolist():
        bare = _STRING.sub(b"", lines.data[lines.starts[row] : lines.ends[row]])
        steps = _brackets(bare, b"{").view(np.int8) - _brackets(bare, b"}").view(np.int8)
        if steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
            yield row


def _brackets(data: bytes, brace: bytes) -> Any:
    """Where the brace is, or the square bracket that faces the same way: they differ by one bit."""
    return np.frombuffer(data, np.uint8) | 0x20 == brace[0]


class JsonLinesOutput(FileOutputFormat):
    """An object for each record, in UTF-8."""

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        compression: str | None = None,
        directory: Directory | None = None,
    ) -> None:
        super().__init__(compression=compression, directory=directory)
        self.columns = checked_names(columns, "columns")

    def write(self, file: BinaryIO, batch: Batch) -> None:
        if (columns := arrow_columns(batch, self.columns)) is None:
            file.write(print_json_lines(rows_of(batch, self.columns)))
        else:
            *pieces, last = object_pieces(columns)
            file.write(content(concatenate([*pieces, last + b"\n"])).data)

    def empty_schema(self) -> pa.Schema:
        return pa.schema([(name, pa.null()) for name in self.columns or ()])

    def input_format(self) -> JsonLinesInput:
        return JsonLinesInput()
