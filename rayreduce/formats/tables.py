"""Outputs whose parts all share one schema, which is discovered as the records arrive."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from typing import Protocol

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.partitions.output import PartitionedOutputFormat, Separated
from rayreduce.formats.partitions.types import partition_types, with_partition_types
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.rows import Column, tables_of
from rayreduce.formats.schemas import conform, merge_schemas, padding, plain
from rayreduce.formats.streams import delete_file, move_file, scratch_beside, task_memory, tick
from rayreduce.fs.stores import store_of
from rayreduce.records.batch import Batch


class TableFile(Protocol):
    def write(self, rows: pa.Table) -> None: ...

    def close(self) -> None: ...


class TableOutputFormat(PartitionedOutputFormat):
    """A file's schema comes before its rows, so a file is rewritten if its schema must widen."""

    buffer_size = 0
    """How many bytes of rows to gather for each write, if the task's memory allows."""
    reconciles = True
    """False where the format's arguments fix the schema, so that no file is ever read back."""

    @abstractmethod
    def stored(self, name: str, column: Column) -> pa.Array:
        """A column in the type that the file stores."""

    @abstractmethod
    def create(self, location: str, schema: pa.Schema) -> TableFile: ...

    @abstractmethod
    def schema_of(self, location: str) -> pa.Schema: ...

    @abstractmethod
    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        """What was written to a file."""

    def table(self, columns: dict[str, Column]) -> pa.RecordBatch:
        stored = [self.stored(name, column) for name, column in columns.items()]
        fields = [self.field(name, each.type) for name, each in zip(columns, stored, strict=True)]
        typed = [
            each if each.type == field.type else pa.nulls(len(each), field.type)
            for each, field in zip(stored, fields, strict=True)
        ]
        return pa.RecordBatch.from_arrays(typed, schema=pa.schema(fields))

    def field(self, name: str, kind: pa.DataType) -> pa.Field:
        return pa.field(name, kind)

    def first_schema(self) -> pa.Schema:
        """The stored schema before any record has widened it."""
        return self.table({name: [] for name in self.file_columns or ()}).schema

    def file_schema(self, schema: pa.Schema) -> pa.Schema:
        """What `schema` becomes in a file. It differs if the format lacks a null type."""
        return schema

    def open(self, location: str) -> RecordWriter:
        return _Writer(self, location)

    def separate(self, batch: Batch) -> Iterator[Separated]:
        for columns in tables_of(batch, self.columns, self.check_rows):
            self.check_columns(columns)
            chosen = {name: columns.pop(name) for name in self.partition_by}
            yield chosen, self.table(columns)

    def write_partition(
        self, location: str, types: pa.Schema, rows: Iterator[pa.RecordBatch]
    ) -> None:
        with closing(_Writer(self, location, None, types)) as writer:
            for some in rows:
                writer.add(some)

    def reconcile(self, files: Sequence[str], table: pa.Schema | None = None) -> None:
        """Give all parts one schema. `table` is that of published files, which cannot widen."""
        if not files or not self.reconciles:
            return
        distinct: dict[bytes, pa.Schema] = {}
        schemas = []
        for schema in store_of(files[0]).each(self.schema_of, files):
            schemas.append(distinct.setdefault(schema.serialize().to_pybytes(), schema))
            tick()
        merged = merge_schemas(distinct.values())
        merged = merged if table is None else within(table, merged)
        types = merge_schemas(map(partition_types, distinct.values()))
        for part, schema in zip(files, schemas, strict=True):
            differs = schema != merged and self.file_schema(schema) != self.file_schema(merged)
            if differs or _is_narrower(partition_types(schema), types):
                self.rewrite([part], part, merged, types)

    def rewrite(
        self, sources: Sequence[str], target: str, schema: pa.Schema, types: pa.Schema | None
    ) -> None:
        """Replace `target`, in one step, by the rows of `sources` in a wider schema."""
        scratch = scratch_beside(target)
        with closing(_Writer(self, scratch, schema, types)) as writer:
            for source in sources:
                for rows in self.rows_in(source):
                    writer.add(rows)
                    tick()
        move_file(scratch, target)


def within(table: pa.Schema, new: pa.Schema) -> pa.Schema:
    """The schema for new files of a table. Other programs cast every file to the first's types."""
    for name in set(table.names).intersection(new.names):
        old, field = pa.field(name, plain(table.field(name).type)), new.field(name)
        with suppress(RayReduceError):
            merged = merge_schemas([pa.schema([old]), pa.schema([field])]).field(0)
            if old.type in (pa.null(), plain(merged.type)):
                new = new.set(new.get_field_index(name), field if merged == field else merged)
                continue
        raise drifted(name, old.type, field.type)
    return new


def drifted(name: str, old: pa.DataType, new: pa.DataType) -> RayReduceError:
    return RayReduceError(
        f"The column {name!r} is {old} in the table's other partitions, and {new} in this run's. "
        "Give schema= the table's type, or write the whole table again in the new one."
    )


def _is_narrower(types: pa.Schema, merged: pa.Schema) -> bool:
    """Whether a file's partition column types need widening. A null type never does."""
    return any(field.type not in (pa.null(), merged.field(field.name).type) for field in types)


class _Writer:
    """Starts a new file whenever the schema widens, and joins the files when it closes."""

    def __init__(
        self,
        format: TableOutputFormat,
        location: str,
        schema: pa.Schema | None = None,
        types: pa.Schema | None = None,
    ) -> None:
        """`types` are those of the partition columns."""
        self._format, self._location, self._types = format, location, types
        self._schema = format.first_schema() if schema is None else schema
        self._buffer: list[pa.RecordBatch] = []
        self._buffered, self._room = 0, task_memory() // 4
        self._file: TableFile | None = None
        self._files: list[str] = []

    def write(self, batch: Batch) -> None:
        for columns in tables_of(batch, self._format.columns):
            self.add(self._format.table(columns))

    def add(self, rows: pa.RecordBatch) -> None:
        if not rows.schema.equals(self._schema, check_metadata=True):
            merged = merge_schemas([self._schema, rows.schema])
            if self._file and not merged.equals(self._schema, check_metadata=True):
                self._file.close()
                self._file = None
            self._schema = merged
        self._buffer.append(rows)
        self._buffered += rows.nbytes
        if self._buffered > min(self._format.buffer_size, self._room):
            self._flush()

    def _flush(self) -> None:
        buffer, self._buffer, self._buffered = self._buffer, [], 0
        if self._file is None:
            self._files.append(scratch_beside(self._location) if self._files else self._location)
            schema = with_partition_types(self._schema, self._types)
            self._file = self._format.create(self._files[-1], schema)
        batches: list[pa.RecordBatch] = []
        added = 0
        for rows, size in chain.from_iterable(map(self._padded, filter(len, buffer))):
            if batches and added + size > self._room:
                self._file.write(pa.Table.from_batches(batches))
                batches, added = [], 0
            batches.append(conform(rows, self._schema))
            added += size
        if batches:
            self._file.write(pa.Table.from_batches(batches))

    def _padded(self, rows: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Pieces that fit in memory in the file's schema, each with the bytes that it gains."""
        if (size := padding(rows, self._schema)) <= self._room or len(rows) == 1:
            yield rows, size
        else:
            yield from self._padded(rows[: len(rows) // 2])
            yield from self._padded(rows[len(rows) // 2 :])

    def close(self) -> None:
        try:
            self._flush()
        finally:
            if self._file:
                self._file.close()
        if len(self._files) > 1:
            self._format.rewrite(self._files, self._location, self._schema, self._types)
            for scratch in self._files[1:]:
                delete_file(scratch)
