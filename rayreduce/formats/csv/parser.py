"""From blocks of CSV rows to typed columns, and from a bad row to its reason."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief, in_full
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.csv.dates import in_iso, is_ambiguous, is_dated
from rayreduce.formats.csv.layout import TITLE_ADVICE, Layout
from rayreduce.formats.csv.rows import Dialect
from rayreduce.formats.decoding import UTF8, text_or_bytes, undecodable
from rayreduce.formats.lines import LF, Lines, join_lines
from rayreduce.formats.protocols import BadRecord
from rayreduce.records.batch import Batch

_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d*,\d+\s*")
_WITH_ZONE = re.compile(r".*:\d\d[\d.]*(?:Z|[-+]\d\d(?::?\d\d)?)\s*")


@dataclass(frozen=True)
class Cells:
    """How a file's cells are to be read."""

    schema: pa.Schema
    nulls: list[str]
    decimal: str
    day_first: bool | None
    encoding: str
    errors: str

    def to_utf8(self, data: bytes) -> bytes:
        if self.encoding == UTF8 and self.errors == "strict":
            return data
        return data.decode(self.encoding, self.errors).encode()


def parse(data: bytes, dialect: Dialect, schema: pa.Schema, **convert: Any) -> pa.RecordBatch:
    """Parse whole rows of UTF-8 into an Arrow batch. Blank lines are left out."""
    from pyarrow import csv

    # Arrow would refuse empty data, and drop a byte-order mark.
    if not data or data.startswith(BOM_UTF8):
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


class Parser:
    """Parses a block in one Arrow call, and looks at single rows only if something is wrong."""

    def __init__(self, cells: Cells, layout: Layout, source: str) -> None:
        self._names = _as_named_in(cells.schema, layout.names, source)
        types = dict(zip(cells.schema.names, cells.schema.types, strict=True))
        fields = [(name, types.get(name, pa.string())) for name in self._names]
        padding = [(f"\0{position}", pa.null()) for position in range(layout.padding)]
        self._cells, self._layout, self._dialect = cells, layout, layout.dialect
        self._schema = pa.schema(fields + padding)
        # In a file of one column, a line of spaces is a value.
        self._blank = layout.dialect.delimiter + (b" \t" if len(self._schema) > 1 else b"")

    def _parse(self, data: bytes) -> pa.RecordBatch:
        text = self._cells.to_utf8(data)
        if self._layout.is_spaced:
            text = self._dialect.without_spaces(text)
        try:
            rows = self._convert(text, self._schema)
        except pa.ArrowInvalid:
            if not any(map(is_dated, self._schema.types)):
                raise
            rows = self._with_dates_respelled(text)
        return rows.select(range(len(self._names))) if self._layout.padding else rows

    def _convert(self, text: bytes, schema: pa.Schema) -> pa.RecordBatch:
        options = {"null_values": self._cells.nulls, "decimal_point": self._cells.decimal}
        return parse(text, self._dialect, schema, check_utf8=not text.isascii(), **options)

    def _with_dates_respelled(self, text: bytes) -> pa.RecordBatch:
        undated = [f.with_type(pa.string()) if is_dated(f.type) else f for f in self._schema]
        rows = self._convert(text, pa.schema(undated))
        for position, field in enumerate(self._schema):
            if is_dated(field.type):
                texts = rows.column(position)
                is_null = pc.is_in(texts, pa.array(self._cells.nulls, pa.string()))
                texts = in_iso(pc.if_else(is_null, None, texts), self._cells.day_first)
                try:
                    rows = rows.set_column(position, field, texts.cast(field.type))
                except pa.ArrowInvalid:
                    raise pa.ArrowInvalid(f"In CSV column #{position}") from None
        return rows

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
            yield self._bad(
                lines[row:start],
                "A cell opens with a quote that its line does not close, and swallows the lines "
                "after it. Fix the row, or pass quote=None if quotes are ordinary text here.",
            )
        yield from self._isolate(lines[start:])

    def _bad(self, row: Lines, reason: str) -> BadRecord:
        data = row.span().rstrip(b"\r\n")  # an open quote swallows the file's last line ends
        return BadRecord(int(row.offsets[0]), reason, text_or_bytes(data, self._cells.encoding))

    def _may_have_blank(self, rows: pa.RecordBatch) -> bool:
        """Whether some row may have nothing but spaces in all its cells."""
        if any(pa.types.is_primitive(each.type) and not each.null_count for each in rows.columns):
            return False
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
            if not self._dialect.has_quotes(data):
                return False
        return bool(self._dialect.runaway_quotes(self._dialect.rows(data)[0]).any())

    def _isolate(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        """Yield the good rows in batches and each bad row by itself, by halving what fails."""
        if not lines:
            return
        data = bytes(join_lines([lines.column()]))
        try:
            rows = self._parse(data)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if len(lines) == 1:
                yield self._bad(lines, self._explain(data[:-1], error))
                return
        else:
            yield Batch.of_table(rows, lines.offsets)
            return
        yield from self._isolate(lines[: len(lines) // 2])
        yield from self._isolate(lines[len(lines) // 2 :])

    def _explain(self, row: bytes, error: Exception) -> str:
        try:
            text = self._cells.to_utf8(row).decode()
        except UnicodeError as cause:
            return undecodable(self._cells.encoding, cause)
        cells, names = self._dialect.cells(text.encode()), self._names
        column = re.search(r"CSV column #(\d+)", str(error))
        if len(cells) != len(self._schema) or not column or int(column[1]) >= len(names):
            return (
                f"The row {in_full(text)} has {len(cells)} fields, but the file has {len(names)} "
                f"columns, {brief(list(names))}. Fix the row or pass the right delimiter=. "
                f"{TITLE_ADVICE}"
            )
        field, cell = self._schema.field(int(column[1])), cells[int(column[1])].decode()
        advice = _advice(cell, field.type)
        return (
            f"{brief(cell)} in the column {brief(field.name)} is not {field.type}. {advice} "
            f"The row is {in_full(text)}."
        )


def _advice(cell: str, kind: pa.DataType) -> str:
    if is_dated(kind) and is_ambiguous(cell):
        return "It could begin with the day or the month. Pass day_first=True or False."
    if pa.types.is_timestamp(kind) and not kind.tz and _WITH_ZONE.fullmatch(cell):
        return 'It has a time zone, so give its column the type pyarrow.timestamp("us", "UTC").'
    if pa.types.is_timestamp(kind) and kind.tz and ":" in cell and not _WITH_ZONE.fullmatch(cell):
        return "It has no time zone, so give its column the type datetime."
    if (pa.types.is_floating(kind) or pa.types.is_decimal(kind)) and _DECIMAL_COMMA.fullmatch(cell):
        return 'If its comma is a decimal point, pass decimal=",". Or else change schema=.'
    return "Change schema=, or list it in nulls= if it means no value."


def loosely(name: str) -> str:
    return name.strip().casefold()


def _as_named_in(schema: pa.Schema, header: tuple[str, ...], source: str) -> list[str]:
    """The header's names, respelled as in `schema` where only case or outer spaces differ."""
    names, wanted = list(header), set(schema.names)
    for name in [name for name in schema.names if name not in header]:
        alike = [n for n in names if n not in wanted and loosely(n) == loosely(name)]
        if len(alike) != 1:
            raise RayReduceError(
                f"schema names the column {name!r}, but {source} has {brief(list(header))}. "
                f"Correct the name. {TITLE_ADVICE}"
            )
        names[names.index(alike[0])] = name
    return names


class _RowOffsets:
    """The offset of each row of a block, computed lazily since only error messages need them."""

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
            return self._offset  # a task asks for this one in every batch, to report progress
        return self._offsets[row]
