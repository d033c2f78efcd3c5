"""Parquet files, cut at their row groups."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import BATCH_BYTES, Directory, FileInputFormat, FileSplit, Pieces
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import Column, as_records, checked_names, first_repeated
from rayreduce.formats.schemas import SchemaLike, checked_schema, to_arrow
from rayreduce.formats.streams import create_file, open_native
from rayreduce.formats.tables import TableFile, TableOutputFormat
from rayreduce.fs.uris import is_local
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

CODECS = ("snappy", "zstd", "gzip", "lz4", "brotli", "none")

_FIRST_ROWS, _MAX_ROWS = 64, 128 * 1024  # in a batch: few, until their size is known


@contextmanager
def _opened(location: str) -> Iterator[Any]:
    """A ParquetFile that reads a little of each column at a time."""
    import pyarrow.parquet as pq

    local = is_local(location)
    with open_native(location) as file:
        try:
            yield pq.ParquetFile(
                file,
                buffer_size=MiB // 8 if local else 4 * MiB,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            # Arrow raises OSError for a damaged page too. A remote store's deserves a retry.
            if isinstance(error, MemoryError) or (
                isinstance(error, OSError) and (error.errno or not local)
            ):
                raise
            raise RayReduceError(
                f"{location} is cut short, damaged or not Parquet ({str(error).strip()}). "
                "Fetch it again, or choose the input format that suits it."
            ) from None


def _first_rows(metadata: Any) -> list[int]:
    """The number of each row group's first row, and then the number of rows."""
    counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return list(accumulate(counts, initial=0))


def _batches(file: Any, groups: list[int], columns: Any = None) -> Iterator[pa.RecordBatch]:
    for rows in file.iter_batches(_FIRST_ROWS, groups, columns, use_threads=False):
        yield rows
        fitting = 2 * BATCH_BYTES * len(rows) // max(1, rows.nbytes)
        file.reader.set_batch_size(max(1, min(fitting, _MAX_ROWS)))


class ParquetInput(FileInputFormat):
    """`None` and a dict for each row. Only `columns` are read, if it is given."""

    def __init__(self, columns: Iterable[str] | None = None) -> None:
        super().__init__()
        self.columns = checked_names(columns, "columns")

    def cut(self, whole: FileSplit, size: int) -> Iterable[FileSplit]:
        if whole.length <= size:
            return [whole]
        with _opened(whole.source) as file:
            places = _places(_first_rows(file.metadata), whole.length)
        firsts = {place // size: place for place in reversed(places)}
        return Pieces(whole, sorted(firsts.values()))

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self.batch_reader(split))

    def batch_reader(self, split: FileSplit) -> Iterator[Batch]:
        if not split.length:
            return
        with _opened(split.source) as file:
            self._check(file.schema_arrow.names, split.source)
            firsts = _first_rows(file.metadata)
            places = _places(firsts, split.length if split.is_whole else _size(split.source))
            groups = [g for g, place in enumerate(places) if split.start <= place < split.end]
            if not groups:
                return
            row = firsts[groups[0]]
            for rows in _batches(file, groups, self.columns and list(self.columns)):
                rows = rows.select(self.columns) if self.columns else rows
                yield Batch.of_table(rows, range(row, row + len(rows)))
                row += len(rows)

    def _check(self, names: list[str], source: str) -> None:
        if missing := [name for name in self.columns or () if name not in names]:
            raise RayReduceError(
                f"{source} has no column {missing[0]!r}. Choose columns= from {names}."
            )
        name = first_repeated(name for name in names if name in (self.columns or (name,)))
        if name is not None:
            raise RayReduceError(
                f"{source} has two columns named {name!r}. Choose the others with columns=."
            )


def _places(firsts: list[int], size: int) -> list[int]:
    """About where each row group starts. Some writers record the true offsets wrongly."""
    return [size * first // (firsts[-1] + 1) for first in firsts[:-1]]


def _size(location: str) -> int:
    with open_native(location) as file:
        return int(file.size())


class ParquetOutput(TableOutputFormat):
    """A row for each record. All parts share one schema: `schema`'s types, else the values'."""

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

    def stored(self, name: str, column: Column) -> pa.Array:
        return _storable(to_arrow(name, column, self.types.get(name)))

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        return _File(location, schema, self.codec)

    def schema_of(self, location: str) -> pa.Schema:
        with _opened(location) as file:
            return file.schema_arrow

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        with _opened(location) as file:
            yield from _batches(file, list(range(file.num_row_groups)))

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
