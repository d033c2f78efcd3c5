"""Writing CSV."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError
from rayreduce.formats.buffers import (
    BYTES,
    concatenate,
    constant,
    content,
    rewrite_rows,
    rows_holding,
)
from rayreduce.formats.csv.formulas import ESCAPED, escape_formulas, unescape_formulas
from rayreduce.formats.csv.input import CsvInput, checked_mark
from rayreduce.formats.csv.parser import parse
from rayreduce.formats.csv.rows import Dialect
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import MAX_RECORD_SIZE
from rayreduce.formats.json_lines.printing import print_json
from rayreduce.formats.lines import join_lines
from rayreduce.formats.printing import or_empty, print_each, print_scalars, print_value
from rayreduce.formats.rows import Column, as_scalars, rows_at_a_time
from rayreduce.formats.streams import create_file, open_file
from rayreduce.formats.tables import TableFile, TableOutputFormat
from rayreduce.records.arrays import bytes_column
from rayreduce.records.columns import byte_ranges, to_python

_ARROW_ARRAYS = pa.Array, pa.ChunkedArray
_WIDEST = 4 * MAX_RECORD_SIZE  # the largest row that `reconcile` can read back


def _print_cell(value: Any) -> bytes:
    """An array is JSON, or else refused, because its `str` would drop items and digits."""
    is_array = getattr(value, "ndim", 0) != 0 or isinstance(value, _ARROW_ARRAYS)
    is_json = is_array or isinstance(value, list | tuple | dict)
    return print_json(value) if is_json else print_value(value)


class CsvOutput(TableOutputFormat):
    """Writes CSV files in UTF-8, with a row for each record and the same header in every part.

    A cell is `str(value)`, or JSON for a list, an array or a dict. None is an empty cell. Text that
    a spreadsheet would run as a formula gets a leading apostrophe, unless `escape_formulas` is off.
    """

    _extension = ".csv"

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        delimiter: str = ",",
        header: bool = True,
        escape_formulas: bool = True,
        compression: str | None = None,
        directory: Directory | None = None,
        partition_by: Iterable[str] | None = None,
    ) -> None:
        super().__init__(
            columns, compression=compression, directory=directory, partition_by=partition_by
        )
        self.dialect = Dialect(checked_mark(delimiter, "delimiter"), b'"')
        self.header, self.escape_formulas = bool(header), bool(escape_formulas)
        self.record_notes += (ESCAPED,) if escape_formulas else ()
        self.reconciles = not self.columns
        if delimiter in "\"'":
            raise RayReduceError("The delimiter cannot be a quote. Choose another.")
        if not header and not self.columns:
            raise RayReduceError("Without a header, columns= must fix the order of the fields.")

    def stored(self, name: str, column: Column) -> pa.Array:
        scalars = as_scalars(column) if isinstance(column, list) else column
        cells = None if scalars is None else print_scalars(scalars)
        if cells is None:
            cells = print_each(
                column if isinstance(column, list) else to_python(column), _print_cell
            )
        elif scalars is not None and pa.types.is_primitive(scalars.type):  # numbers and dates
            return cells
        return escape_formulas(cells) if self.escape_formulas else cells

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        file = _File(location, self.compression, self.dialect)
        if self.header and schema.names:
            file.write_cells([self.stored(name, [name]) for name in schema.names])
        return file

    def empty_schema(self) -> pa.Schema:
        names = [*(self.file_columns or ()), *self.partition_by]
        return pa.schema([(name, pa.string()) for name in names])

    def schema_of(self, location: str) -> pa.Schema:
        with open_file(location) as file:
            blocks = self.dialect.blocks(
                file.read, location, position=0, start=0, end=1, limit=_WIDEST
            )
            names = [name for _, row in blocks for name in self.dialect.cells(row)]
        plain = self._unescaped(bytes_column(names)).cast(pa.string()).to_pylist()
        return pa.schema([(name, BYTES) for name in plain])

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        schema = self.schema_of(location)
        nulls = {
            "null_values": [""],
            "strings_can_be_null": True,
            "quoted_strings_can_be_null": False,
        }
        with open_file(location) as file:
            blocks = self.dialect.blocks(
                file.read, location, position=0, start=1, end=None, limit=_WIDEST
            )
            yield from (parse(data, self.dialect, schema, **nulls) for _, data in blocks)

    def _unescaped(self, cells: pa.Array) -> pa.Array:
        return unescape_formulas(cells) if self.escape_formulas else cells

    def input_format(self) -> CsvInput:
        format = CsvInput(
            delimiter=self.dialect.delimiter.decode(),
            header=self.header,
            names=self.file_columns,
            skip_rows=0,
            partitioning=bool(self.partition_by),
        )
        format.unescapes = self.escape_formulas
        return format


class _File:
    def __init__(self, location: str, codec: str | None, dialect: Dialect) -> None:
        self._file, self._delimiter = create_file(location, codec), dialect.delimiter
        # A spreadsheet may guess another delimiter, and find a formula after it.
        self._special = bytes({*b'"\r\n;\t', *dialect.delimiter})

    def write(self, rows: pa.Table) -> None:
        for batch in rows.to_batches(rows_at_a_time(rows.num_columns)):
            self.write_cells(batch.columns)

    def write_cells(self, columns: list[pa.Array]) -> None:
        fields = list(map(self._quoted, columns))
        if all(field.null_count for field in fields):  # a row of bare delimiters reads as blank
            blank = pc.is_null(pc.coalesce(*fields))
            fields[0] = pc.if_else(blank, constant(b'""'), fields[0])
        self._file.write(join_lines(list(map(or_empty, fields)), self._delimiter))

    def _quoted(self, cells: pa.Array) -> pa.Array:
        """Quote the cells that need it, and blank text too, so that it differs from None."""
        offsets, data = byte_ranges(cells)
        rows = offsets[1:] == offsets[:-1]
        if len(data) and content(cells).min(initial=255) <= ord(" "):
            rows |= data.take(offsets[:-1], mode="clip") == ord(" ")
        if (special := rows_holding(cells, self._special)) is not None:
            rows |= special
        return rewrite_rows(cells, rows, _quote) if rows.any() else cells

    def close(self) -> None:
        self._file.close()


def _quote(cells: pa.Array) -> pa.Array:
    if (rows := rows_holding(cells, b'"')) is not None:
        cells = rewrite_rows(cells, rows, lambda some: pc.replace_substring(some, '"', '""'))
    return concatenate([b'"', cells, b'"'])
