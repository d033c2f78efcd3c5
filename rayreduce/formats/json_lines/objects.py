"""Files with a JSON object on each line."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.formats.containers import TEXT
from rayreduce.formats.decoding import UTF8, can_scan, checked_encoding, scannable, text_or_bytes
from rayreduce.formats.files import (
    MAX_NESTING,
    MAX_RECORD_SIZE,
    FileSplit,
)
from rayreduce.formats.json_lines.partitions import tagged_type
from rayreduce.formats.json_lines.tables import TableParser, look_like_objects, parse_slowly
from rayreduce.formats.lines import Lines, in_blocks, lines_of_split
from rayreduce.formats.partitions.input import PartitionedInputFormat, Partitioning
from rayreduce.formats.partitions.types import JSON_GUESSES
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import as_records
from rayreduce.formats.schemas import SchemaLike, checked_schema
from rayreduce.records.batch import Batch
from rayreduce.sizes import KiB, parse_size

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_SAMPLE = 64 * KiB
# Types are inferred afresh for the lines that start in each block of a file. The blocks lie where
# they do however the file is cut, so that no type depends on the size of a split.
_BLOCK = 1024 * KiB
_OBJECTS = 2048  # in a batch: few enough to be freed before the garbage collector visits them


class JsonLinesInput(PartitionedInputFormat):
    """`None` and a dict for each line. Blank lines are skipped.

    With `schema`, only its fields are read, as its types.
    """

    _content = TEXT
    _lead_in = _BLOCK + _SAMPLE
    _guesses = JSON_GUESSES
    _fills_nulls = True

    def __init__(
        self,
        schema: SchemaLike | None = None,
        *,
        encoding: str = UTF8,
        errors: str = "strict",
        partitioning: Partitioning = True,
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(partitioning=partitioning)
        self.max_record_size = parse_size(max_record_size, "max_record_size")
        self.schema = checked_schema(schema)
        self.columns = tuple(self.schema.names) if self.schema else None
        self.encoding, self.errors = checked_encoding(encoding, errors), errors
        self.splittable = self.encoding == UTF8
        self._ending = b"\n" if can_scan(self.encoding, "") else b""

    def recorded_type(self, name: str, parts: Sequence[FileSplit]) -> pa.DataType | None:
        return tagged_type(name, parts)

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        return super()._cut_points(whole, size // _BLOCK * _BLOCK or size)

    def _lines(self, file: BinaryIO, split: FileSplit) -> Iterator[Lines]:
        file = scannable(file, split, self.encoding, self.errors, UTF8)
        return lines_of_split(file, split, None, self.max_record_size)

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        if self.schema is not None:
            return as_records(self.batch_reader(split))
        return self._read_each(split, self.read)

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        for found in self._lines(file, split):
            for lines in _parsable(found):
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
        return self._read_each(split, self._tables)

    def _tables(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        parser = TableParser(self.schema, self.errors)
        if self.schema is not None:
            for lines in self._lines(file, split):
                yield from _parsed(parser, lines)
            return
        start, stop = split.start // _BLOCK * _BLOCK, -(-split.end // _BLOCK) * _BLOCK
        top = self._lines(file, FileSplit(split.source, 0, _SAMPLE)) if start else ()
        for block in in_blocks(top, _BLOCK):
            _learn(parser, block)
        around = replace(split, start=start, length=stop - start)
        for block in in_blocks(self._lines(file, around), _BLOCK):
            if block.offsets[0] < _SAMPLE:
                _learn(parser, block[block.offsets < _SAMPLE])
            parser.restart()
            for item in _parsed(parser, block):
                yield from [item] if split.is_whole else _within(item, split)


def _parsable(lines: Lines) -> Iterator[Lines | BadRecord]:
    """The lines that are not empty. One that nests too deep for a parser is a bad record."""
    lines, start = lines[lines.ends > lines.starts], 0
    for row in _too_deep(lines):
        yield lines[start:row]
        start = row + 1
        reason = f"The line nests more than {MAX_NESTING} levels deep. Flatten it."
        yield BadRecord(int(lines.offsets[row]), reason, text_or_bytes(lines[row:start].span()))
    yield lines[start:]


def _parsed(parser: TableParser, lines: Lines) -> Iterator[Batch | BadRecord]:
    for some in _parsable(lines):
        yield from [some] if isinstance(some, BadRecord) else parser.block(some)


def _learn(parser: TableParser, sample: Lines) -> None:
    """Show the parser the file's first lines, so that every batch has their fields."""
    for _ in _parsed(parser, sample):
        pass
    parser.settle()


def _within(item: Batch | BadRecord, split: FileSplit) -> list[Batch | BadRecord]:
    if isinstance(item, BadRecord):
        return [item] if split.start <= item.offset < split.end else []
    first, last = np.searchsorted(item.offsets, [split.start, split.end])
    if last - first == len(item):
        return [item]
    return [item.take(np.arange(first, last))] if last > first else []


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
