"""Writing Parquet files."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.directories import Directory
from rayreduce.formats.parquet.input import ParquetInput, batches, opened
from rayreduce.formats.rows import Column, checked_names
from rayreduce.formats.schemas import (
    SchemaLike,
    checked_schema,
    inheriting_field,
    plain,
    stand_in,
    to_arrow,
)
from rayreduce.formats.streams import create_file, open_raw
from rayreduce.formats.tables import TableFile, TableOutputFormat
from rayreduce.sizes import MiB

CODECS = ("snappy", "zstd", "gzip", "lz4", "brotli", "none")


class ParquetOutput(TableOutputFormat):
    """A row for each record. All parts share one schema: `schema`'s types, else the values'."""

    _extension = ".parquet"
    buffer_size = 32 * MiB  # a row group

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        schema: SchemaLike | None = None,
        compression: str | None = "snappy",
        directory: Directory | None = None,
    ) -> None:
        super().__init__(directory=directory)
        self.codec = "none" if compression is None else str(compression).lower()
        if self.codec not in CODECS:
            raise RayReduceError(
                f"Parquet's compression must be one of {', '.join(CODECS)}, not {compression!r}."
            )
        known = checked_schema(schema)
        self.types = dict(zip(known.names, known.types, strict=True)) if known else {}
        self.columns = checked_names(columns or self.types or columns, "columns")
        if unknown := [name for name in self.types if name not in (self.columns or ())]:
            raise RayReduceError(f"schema has {unknown[0]!r}, but columns does not. Add it there.")
        self.reconciles = not self.columns or len(self.types) < len(self.columns)
        self._models: dict[str, pa.DataType] = {}

    def inherit_types(self, types: pa.Schema) -> None:
        """Learn the types of the input's columns."""
        self._models = {field.name: plain(field.type) for field in types}

    def stored(self, name: str, column: Column) -> pa.Array:
        return _storable(to_arrow(name, column, self.types.get(name), self._models.get(name)))

    def field(self, name: str, kind: pa.DataType) -> pa.Field:
        if name in self.types or (model := self._models.get(name)) is None:
            return pa.field(name, kind)
        return stand_in(name, model) if kind == pa.null() else inheriting_field(name, kind, model)

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        return _File(location, schema, self.codec)

    def schema_of(self, location: str) -> pa.Schema:
        with open_raw(location) as file, opened(file, location) as parquet:
            return parquet.schema_arrow

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        with open_raw(location) as file, opened(file, location) as parquet:
            yield from batches(file, parquet, range(parquet.num_row_groups))

    def empty_schema(self) -> pa.Schema:
        return self.first_schema()

    def input_format(self) -> ParquetInput:
        return ParquetInput()


def _storable(column: pa.Array) -> pa.Array:
    """Parquet has no struct without fields, so a column of nothing but empty dicts is null."""
    kind = column.type
    if "struct<>" not in str(kind):
        return column
    if pa.types.is_list(kind):
        offsets = pa.concat_arrays([column.offsets])  # unsliced, as a mask requires
        return pa.ListArray.from_arrays(offsets, _storable(column.values), mask=column.is_null())
    if pa.types.is_struct(kind) and len(kind):
        fields = list(map(_storable, column.flatten()))
        return pa.StructArray.from_arrays(fields, kind.names, mask=column.is_null())
    return pa.nulls(len(column)) if pa.types.is_struct(kind) else column


class _File:
    def __init__(self, location: str, schema: pa.Schema, codec: str) -> None:
        import pyarrow.parquet as pq

        self._file = create_file(location)
        try:
            self._writer = pq.ParquetWriter(
                self._file, schema, compression=codec, write_page_checksum=True
            )
        except pa.ArrowNotImplementedError as error:
            self._file.close()
            raise RayReduceError(
                f"Parquet cannot store a column ({error}). Convert it, or use RecordOutput."
            ) from None

    def write(self, rows: pa.Table) -> None:
        self._writer.write_table(rows)

    def close(self) -> None:
        with self._file:
            self._writer.close()
