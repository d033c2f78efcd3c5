"""Files of lines."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import concatenate
from rayreduce.formats.containers import ANY_BYTES, TEXT
from rayreduce.formats.decoding import UTF8, can_scan, checked_encoding, decode_lines, scannable
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import MAX_RECORD_SIZE, FileInputFormat, FileOutputFormat, FileSplit
from rayreduce.formats.lines import (
    Lines,
    find_line_break,
    join_lines,
    lines_of_split,
    split_pairs,
)
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.streams import BUFFER
from rayreduce.records.batch import Batch
from rayreduce.records.columns import PICKLED


def _mark(mark: str | bytes, name: str, encoding: str = UTF8) -> bytes:
    """The bytes of a delimiter or a separator."""
    if not isinstance(mark, str | bytes) or not mark:
        raise RayReduceError(f"{name} must be some text, not {mark!r}.")
    try:
        return mark if isinstance(mark, bytes) else mark.encode(encoding, "surrogateescape")
    except UnicodeEncodeError:
        raise RayReduceError(f"The {name} {mark!r} cannot be written in {encoding}.") from None


class TextInput(FileInputFormat):
    """Each line's byte offset, and the line without its ending: `bytes` if `encoding` is None.

    A line ends at LF, CRLF or CR, or only at `delimiter` if there is one. Without `detect`, no
    file is refused or unpacked for how it starts, and only the codec of its extension is undone.
    """

    _content = TEXT
    _override = "detect=False (to a built-in job, --param detect=false)"
    _lead_in = BUFFER

    def __init__(
        self,
        encoding: str | None = UTF8,
        errors: str = "strict",
        delimiter: str | bytes | None = None,
        *,
        max_record_size: int | str = MAX_RECORD_SIZE,
        detect: bool = True,
    ) -> None:
        super().__init__(max_record_size=max_record_size)
        if not detect:
            self._content, self.unpack = ANY_BYTES, False
        self.encoding = None if encoding is None else checked_encoding(encoding, errors)
        self.errors = errors
        marks = delimiter if isinstance(delimiter, str) else ""
        self.splittable = self.encoding is None or can_scan(self.encoding, marks)
        self._scanned = self.encoding if self.splittable else UTF8
        self.delimiter = (
            None if delimiter is None else _mark(delimiter, "delimiter", self._scanned or UTF8)
        )
        self._ending = (self.delimiter or b"\n") if self.splittable else b""
        self._takes_warc = True

    def lines(self, file: BinaryIO, split: FileSplit) -> Iterator[Lines]:
        if self.encoding and self._scanned:
            file = scannable(file, split, self.encoding, self.errors, self._scanned)
        return lines_of_split(file, split, self.delimiter, self.max_record_size)

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        for lines in self.lines(file, split):
            yield from decode_lines(lines, self._scanned, self.errors)


class KeyValueInput(TextInput):
    """Each line before and after its first `separator`. With none, the value is empty."""

    def __init__(self, separator: str | bytes = "\t", **options: Any) -> None:
        super().__init__(**options)
        self.separator = _mark(separator, "separator")

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        for item in super().read(file, split):
            if isinstance(item, BadRecord):
                yield item
            elif item.values.type == PICKLED:  # errors="surrogateescape" made text Arrow refuses
                separator = self.separator.decode(UTF8, "surrogateescape")
                keys, _, values = zip(*(line.partition(separator) for _, line in item), strict=True)
                yield Batch.of(keys, values, item.offsets)
            else:
                yield Batch(*split_pairs(item.values, self.separator), item.offsets)


def _plain_lines(sides: list[pa.Array], separator: bytes) -> pa.Buffer | None:
    """Pairs of integers and text by Arrow's CSV writer, which is faster than its join."""
    from pyarrow import csv

    if separator != b"\t" or len(sides) != 2:
        return None
    for side in sides:
        is_text = side.type in (pa.string(), pa.large_string())
        if side.null_count or not (is_text or pa.types.is_integer(side.type)):
            return None
    lines = pa.BufferOutputStream()
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    try:
        csv.write_csv(pa.record_batch(sides, ["key", "value"]), lines, options)
    except pa.ArrowInvalid:  # some text holds a tab, a quote or a newline
        return None
    return lines.getvalue()


class TextOutput(FileOutputFormat):
    """A line for each record: the key, `separator`, the value.

    A `None` side and its separator are left out. Bytes are written as they are, a tuple as its
    fields with separators between them, and anything else as `str` gives it, in UTF-8.
    """

    def __init__(
        self,
        separator: str | bytes = "\t",
        *,
        compression: str | None = None,
        directory: Directory | None = None,
    ) -> None:
        super().__init__(compression=compression, directory=directory)
        self.separator = b"" if separator in ("", b"") else _mark(separator, "separator")
        if b"\n" in self.separator or b"\r" in self.separator:
            raise RayReduceError(f"The separator {separator!r} holds a newline. Choose another.")

    def write(self, file: BinaryIO, batch: Batch) -> None:
        sides = [side for side in (batch.keys, batch.values) if side.null_count < len(side)]
        if (lines := _plain_lines(sides, self.separator)) is not None:
            file.write(lines)
            return
        fields = [print_column(side, self.separator) for side in sides or [batch.keys]]
        for field in fields:
            if (row := find_line_break(field)) is not None:
                key, value = next(iter(batch.slice(row, row + 1)))
                raise RayReduceError(
                    f"The record ({brief(key)}, {brief(value)}) holds a newline, so TextOutput "
                    "cannot write it as one line. Strip or escape the newline, or use "
                    "JsonLinesOutput or RecordOutput."
                )
        if len(fields) == 2 and any(field.null_count for field in fields):
            fields = [pc.coalesce(concatenate(fields, self.separator), *fields)]
        if len(batch):
            file.write(join_lines([or_empty(field) for field in fields], self.separator))

    def empty_schema(self) -> pa.Schema:
        return pa.schema({"key": pa.large_string(), "value": pa.large_string()})

    def input_format(self) -> KeyValueInput:
        return KeyValueInput(self.separator or "\t", errors="surrogateescape", detect=False)
