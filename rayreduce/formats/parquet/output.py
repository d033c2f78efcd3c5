"""Writing Parquet files."""

from collections.abc import Iterator

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.parquet.input import ParquetInput, batches, opened
from rayreduce.formats.streams import create_file, open_raw
from rayreduce.formats.tables import TableFile
from rayreduce.formats.typed_output import TypedOutputFormat
from rayreduce.sizes import MiB


class ParquetOutput(TypedOutputFormat):
    """Writes Parquet files, with a row for each record.

    All parts share one schema. Types come from `schema`, or else from the values.
    """

    _name, _extension = "Parquet", ".parquet"
    _codecs = ("snappy", "zstd", "gzip", "lz4", "brotli", "none")
    buffer_size = 32 * MiB  # a row group

    def storable(self, column: pa.Array) -> pa.Array:
        return _storable(column)

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        return _File(location, schema, self.codec)

    def schema_of(self, location: str) -> pa.Schema:
        with open_raw(location) as file, opened(file, location) as parquet:
            return parquet.schema_arrow

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        with open_raw(location) as file, opened(file, location) as parquet:
            yield from batches(file, parquet, range(parquet.num_row_groups))

    def input_format(self) -> ParquetInput:
        return ParquetInput(partitioning=bool(self.partition_by))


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
