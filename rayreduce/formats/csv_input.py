"""Reading CSV, in parallel and the same at every split size."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.csv_layout import TITLE_MEND, Layout, LayoutOptions
from rayreduce.formats.csv_rows import Dialect
from rayreduce.formats.decoding import UTF8, can_scan, checked_encoding, scannable, undecodable
from rayreduce.formats.files import FileInputFormat, FileSplit
from rayreduce.formats.lines import LF, Lines, join_lines
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import as_records, checked_names
from rayreduce.formats.schemas import SchemaLike, checked_schema
from rayreduce.formats.streams import open_file
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

# Less than other formats allow: a split of a file without quotes looks back this far for one.
MAX_ROW_SIZE = 16 * MiB


def checked_mark(mark: str, option: str) -> bytes:
    if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()) or mark in "\r\n\0":
        raise RayReduceError(f"{option} must be one ASCII character but a newline, not {mark!r}.")
    return mark.encode()


def parse(data: bytes, dialect: Dialect, schema: pa.Schema, **convert: Any) -> pa.RecordBatch:
    """Whole rows of UTF-8, as Arrow. Blank lines are left out."""
    from pyarrow import csv

    if not data or data.startswith(BOM_UTF8):  # which Arrow would refuse, or drop
        data = b"\n" + data
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=schema.names),
        csv.ParseOptions(
            delimiter=dialect.delimiter.decode(),
            quote_char=dialect.quote.decode() or False,
            newlines_in_values=True,
        ),
        csv.ConvertOptions(column_types=schema, **convert),
    )
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    return pa.RecordBatch.from_arrays(columns, schema=table.schema)


class CsvInput(FileInputFormat):
    """`None` and a dict for each row. A field is `str`, unless `schema` gives its column a type.

    `delimiter` is whichever of comma, semicolon and tab the header uses, unless it is given.
    `names` replace the header's, or stand in for it if `header` is false. In a typed column the
    texts in `nulls` are None. Rows of nothing but delimiters are skipped.
    """

    def __init__(
        self,
        schema: SchemaLike | None = None,
        delimiter: str | None = None,
        *,
        header: bool = True,
        names: Iterable[str] | None = None,
        skip_rows: int = 0,
        quote: str | None = '"',
        nulls: Iterable[str] = ("",),
        encoding: str = UTF8,
        errors: str = "strict",
        max_record_size: int | str = MAX_ROW_SIZE,
    ) -> None:
        super().__init__(max_record_size=max_record_size)
        self.schema = checked_schema(schema) or pa.schema([])
        for field in self.schema:
            if pa.types.is_nested(field.type):
                raise RayReduceError(f"CSV cannot hold {field.type}. Read {field.name!r} as str.")
        if type(skip_rows) is not int or skip_rows < 0:
            raise RayReduceError(f"skip_rows must be a number of lines, not {skip_rows!r}.")
        if quote is not None and quote == delimiter:
            raise RayReduceError(f"delimiter and quote are both {quote!r}. Change one.")
        if names is None and not header:
            names = self.schema.names or None
        self.layout = LayoutOptions(
            None if delimiter is None else checked_mark(delimiter, "delimiter"),
            b"" if quote is None else checked_mark(quote, "quote"),
            bool(header),
            checked_names(names, "names"),
            skip_rows,
        )
        self.nulls = [nulls] if isinstance(nulls, str) else list(map(str, nulls))
        self.encoding, self.errors = checked_encoding(encoding, errors), errors
        self.splittable = can_scan(self.encoding, ',"')
        self._scanned = self.encoding if self.splittable else UTF8

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self.batch_reader(split))

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        with open_file(split.source, split.length) as file:
            file = scannable(file, split, self.encoding, self.errors, self._scanned)
            decode = partial(self._decode_name, split.source)
            layout, head = self.layout.read(file, split.source, decode, self.max_record_size)
            if layout:
                parser = _Parser(self, layout, split.source)
                for offset, data in self._blocks(file, split, layout, head):
                    yield from parser.block(data, offset)

    def _blocks(
        self, file: BinaryIO, split: FileSplit, layout: Layout, head: bytes
    ) -> Iterator[tuple[int, bytes]]:
        dialect, limit = layout.dialect, self.max_record_size
        position, before = layout.start, head[layout.start :]
        if split.start > layout.start:
            position, quoted = dialect.seek_before(file, split.start, layout.start, limit)
            # The row before the split is dropped unread, so a stand-in can set its state.
            position, before = position - quoted, dialect.quote * quoted
        start, end = max(split.start, layout.start), None if split.is_whole else split.end
        read = _prefixed(before, file)
        return dialect.blocks(
            read, split.source, position=position, start=start, end=end, limit=limit
        )

    def _decode_name(self, source: str, name: bytes) -> str:
        try:
            return self.to_utf8(name).decode()
        except UnicodeError as error:
            raise RayReduceError(
                f"Cannot read the header of {source}. {undecodable(self.encoding, error)}"
            ) from None

    def to_utf8(self, data: bytes) -> bytes:
        if self._scanned == UTF8 and self.errors == "strict":
            return data
        return data.decode(self._scanned, self.errors).encode()


def _prefixed(prefix: bytes, file: BinaryIO) -> Callable[[int], bytes]:
    first = io.BytesIO(prefix)
    return lambda size: first.read(size) or file.read(size)


class _Parser:
    """Parses a block in one call. Only if something is amiss does it look at the rows."""

    def __init__(self, format: CsvInput, layout: Layout, source: str) -> None:
        if unknown := [name for name in format.schema.names if name not in layout.names]:
            raise RayReduceError(
                f"schema names the column {unknown[0]!r}, but {source} has "
                f"{brief(list(layout.names))}. Correct the name. {TITLE_MEND}"
            )
        types = dict(zip(format.schema.names, format.schema.types, strict=True))
        fields = [(name, types.get(name, pa.string())) for name in layout.names]
        padding = [(f"\0{position}", pa.null()) for position in range(layout.padding)]
        self._format, self._layout, self._dialect = format, layout, layout.dialect
        self._schema = pa.schema(fields + padding)
        # In a file of one column, a line of spaces is a value.
        self._blank = layout.dialect.delimiter + (b" \t" if len(self._schema) > 1 else b"")

    def _parse(self, data: bytes) -> pa.RecordBatch:
        text = self._format.to_utf8(data)
        if self._layout.is_spaced:
            text = self._dialect.without_spaces(text)
        rows = parse(text, self._dialect, self._schema, null_values=self._format.nulls)
        return rows.select(range(len(self._layout.names))) if self._layout.padding else rows

    def block(self, data: bytes, offset: int) -> Iterator[Batch | BadRecord]:
        try:
            rows = self._parse(data)
        except (pa.ArrowInvalid, UnicodeError):
            pass
        else:
            if not self._may_have_blank(rows) and not self._has_runaway(data, len(rows)):
                if len(rows):
                    yield Batch.of_table(rows, _RowOffsets(self._dialect, data, offset))
                return
        lines = self._dialect.rows(data, position=offset)[0]
        quotes = self._dialect.has_quotes(data)
        runaway = self._dialect.runaway_quotes(lines) if quotes else np.zeros(len(lines), bool)
        filled = np.array([bool(line.strip(self._blank)) for line in lines], bool)
        lines, start = lines[filled], 0
        for row in runaway[filled].nonzero()[0].tolist():
            yield from self._isolate(lines[start:row])
            start = row + 1
            yield BadRecord(
                int(lines.offsets[row]),
                "A cell opens with a quote that its line does not close, and swallows the lines "
                "after it. Mend the row, or pass quote=None if quotes are ordinary text here.",
            )
        yield from self._isolate(lines[start:])

    def _may_have_blank(self, rows: pa.RecordBatch) -> bool:
        """Whether some row has no cell with more than spaces in it."""
        suspects = rows
        for position in range(rows.num_columns):
            column = suspects.column(position)
            if column.type == pa.string():
                empty = pc.invert(pc.cast(pc.binary_length(column), pa.bool_()))
                suspects = suspects.filter(pc.or_(empty, pc.ascii_is_space(column)))
            elif pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
                suspects = suspects.filter(column.is_null())
            if not len(suspects):
                return False
        return True

    def _has_runaway(self, data: bytes, count: int) -> bool:
        if not self._dialect.has_quotes(data):
            return False
        last = data[data.rfind(b"\n", 0, -1) + 1 :]
        one_line_each = np.count_nonzero(np.frombuffer(data, np.uint8)[:-1] == LF) + 1 == count
        if one_line_each and count > 1:  # then only the last row can be open
            data = last
        rows = self._dialect.rows(data)[0]
        return self._dialect.has_quotes(data) and bool(self._dialect.runaway_quotes(rows).any())

    def _isolate(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        """The good rows in batches and the bad ones alone, found by halving."""
        if not lines:
            return
        data = bytes(join_lines([lines.column()]))
        try:
            rows = self._parse(data)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if len(lines) == 1:
                yield BadRecord(int(lines.offsets[0]), self._explain(data[:-1], error))
                return
        else:
            yield Batch.of_table(rows, lines.offsets)
            return
        yield from self._isolate(lines[: len(lines) // 2])
        yield from self._isolate(lines[len(lines) // 2 :])

    def _explain(self, row: bytes, error: Exception) -> str:
        try:
            text = self._format.to_utf8(row).decode()
        except UnicodeError as cause:
            return undecodable(self._format.encoding, cause)
        cells, names = self._dialect.cells(text.encode()), self._layout.names
        column = re.search(r"CSV column #(\d+)", str(error))
        if len(cells) != len(self._schema) or not column or int(column[1]) >= len(names):
            return (
                f"The row {brief(text)} has {len(cells)} fields, but the file has {len(names)} "
                f"columns, {brief(list(names))}. Mend the row or pass the right delimiter=. "
                f"{TITLE_MEND}"
            )
        field = self._schema.field(int(column[1]))
        return (
            f"{brief(cells[int(column[1])].decode())} in the column {brief(field.name)} is not "
            f"{field.type}. Change schema=, or list it in nulls= if it means no value."
        )


class _RowOffsets:
    """Where each row of a block starts. They are found only for an error message."""

    def __init__(self, dialect: Dialect, data: bytes, offset: int) -> None:
        self._dialect, self._data, self._offset = dialect, data, offset

    @cached_property
    def _offsets(self) -> Offsets:
        rows = self._dialect.rows(self._data, position=self._offset)[0]
        return rows.offsets[rows.ends > rows.starts]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, int) and row == 0 and self._data[0] not in b"\r\n":
            return self._offset  # which a task asks of every batch, to tell its progress
        return self._offsets[row]
