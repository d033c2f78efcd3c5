"""Arrow tables and streams, DataFrames and Ray Datasets, as inputs."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from rayreduce.api.memory.notes import Notes
from rayreduce.api.memory.pieces import (
    Content,
    MemoryInput,
    Piece,
    RowSplit,
    fetch,
    spooled,
    supplies,
)
from rayreduce.errors import RayReduceError
from rayreduce.formats.casting import cast_rows
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import as_records, first_repeated
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB
from rayreduce.spec import references
from rayreduce.tasks.batches.frames import from_pandas
from rayreduce.tasks.plan import split_size_for

_BATCH, _SMALL_BATCH = 2 * MiB, MiB
_SMALLEST_PIECE, _LARGEST_PIECE = 4 * MiB, 64 * MiB
_GROWTH = 64  # each piece is 1/64 of all those before it, so a large table has few pieces
_REREADABLE = [("polars", "DataFrame"), ("polars", "Series"), ("duckdb", "DuckDBPyRelation")]
"""Types whose every new stream starts again at the first row."""


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None, /) -> object: ...


class RayDataset(Protocol):
    def iter_internal_ref_bundles(self) -> Any: ...


class TableInput(MemoryInput):
    """Gives `None` and a dict for each row. Each piece is an Arrow IPC stream."""

    def __init__(self, pieces: list[Piece], schema: pa.Schema | None) -> None:
        super().__init__(pieces)
        self._schema = schema

    def column_types(self, whole: RowSplit) -> pa.Schema | None:
        return self._schema

    def reader(self, split: RowSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self.batch_reader(split))

    def batch_reader(self, split: RowSplit) -> Iterator[Batch]:
        for content, part, offsets in self._parts(split):
            table = self._table(content)
            for rows in table[part].to_batches(max(_BATCH * len(table) // (table.nbytes + 1), 1)):
                yield Batch.of_table(rows, offsets[: len(rows)])
                offsets = offsets[len(rows) :]

    def _table(self, content: Any) -> pa.Table:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(pa.py_buffer(fetch(content)), options=options).read_all()


class _Block:
    """A Ray block. It unpickles as a name, so no copy of the job pins it in the object store."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def __reduce__(self) -> tuple[Any, ...]:
        references.collect(name := self._reference.hex(), self._reference)
        return str, (name,)


class DatasetInput(TableInput):
    """Each piece is a block of a Ray Dataset. Tasks fetch it without going through the driver."""

    kind = "dataset"

    def _table(self, content: Any) -> pa.Table:
        import ray
        from ray.data.block import BlockAccessor

        table = BlockAccessor.for_block(ray.get(supplies().reference(content))).to_arrow()
        return cast_rows(table, _plain_schema(table.schema))


class _KeptRows:
    """Keeps the rows read from a one-time stream, so that a second run does not find it empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces: list[Piece] = []
        self._exported: pa.RecordBatchReader | None = None
        self._schema: pa.Schema | None = None
        self.count = 0
        self.ended = self._broken = False

    def read(self, data: Any, limit: int | None) -> TableInput:
        """Read until the stream ends or `limit` rows are kept, and return all so far."""
        with self._lock:
            if self._broken:
                raise RayReduceError(
                    "An earlier run stopped partway through this stream, and the rows that it "
                    "had read are gone. Open it again."
                )
            if not self.ended:
                reader = self._reader(data)
                self._schema = _plain_schema(reader.schema)
                self._broken = True  # stays set if the next line fails, having consumed some rows
                self._pieces += _spooled(self._batches(reader, limit), self._schema)
                self._broken = False
            return TableInput(self._pieces, self._schema)

    def _reader(self, data: Any) -> pa.RecordBatchReader:
        if isinstance(data, pa.RecordBatchReader):
            return data  # not stored on `self`, which would keep it alive in `_kept` forever
        if self._exported is None:
            self._exported = pa.RecordBatchReader.from_stream(data)
        return self._exported

    def _batches(self, reader: pa.RecordBatchReader, limit: int | None) -> Iterator[pa.RecordBatch]:
        while limit is None or self.count < limit:
            try:
                rows = reader.read_next_batch()
            except StopIteration:
                self.ended, self._exported = True, None
                return
            self.count += len(rows)
            yield rows


class _Exports:
    """Reads an object that exports Arrow streams, and may or may not be readable twice.

    The only way to find out is to open a new stream after the last one has ended.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unused = _KeptRows()
        """The latest stream. A preview leaves it here, and a full run uses it up."""
        self._had_rows = False

    def read(self, data: Any, limit: int | None) -> TableInput:
        with self._lock:
            rows = self._unused
            was_opened = rows.count or rows.ended
            table = rows.read(data, limit)
            self._had_rows |= rows.count > 0
            if was_opened and rows.ended:  # a preview opened it, and the object may have changed
                self._unused = anew = _KeptRows()
                newer = anew.read(data, limit)
                if anew.count:
                    rows, table, self._had_rows = anew, newer, True
            self._unused = rows if limit else _KeptRows()
            if self._had_rows and not rows.count:
                raise RayReduceError(
                    f"This {type(data).__name__} had rows for an earlier run and now has none, so "
                    "it seems that it gives its rows only once. Open it again, or pass "
                    "pyarrow.table(it), which any number of runs can read."
                )
            return table


_kept, _exports = Notes(_KeptRows), Notes(_Exports)


def is_table(data: object) -> bool:
    return hasattr(type(data), "__arrow_c_stream__") or _is_a(data, "ray.data", "Dataset")


def table_input(data: Any, limit: int | None) -> TableInput:
    """The input format for a table. With a `limit`, rows beyond that many may be left out."""
    if _is_a(data, "ray.data", "Dataset"):
        return _of_dataset(data.limit(limit) if limit else data)
    try:
        if isinstance(data, pa.Table | pa.RecordBatch):
            return _of_table(pa.table(data)[:limit])
        if _is_a(data, "pandas", "DataFrame"):
            return _of_stream(from_pandas(data.iloc[:limit]).to_reader())
        if isinstance(data, pa.RecordBatchReader | Iterator):
            return _kept.on(data).read(data, limit)
        if any(_is_a(data, *each) for each in _REREADABLE):
            return _of_stream(pa.RecordBatchReader.from_stream(data), limit)
        return _exports.on(data).read(data, limit)
    except pa.ArrowException as error:
        raise RayReduceError(
            f"The {type(data).__name__} cannot be read as an Arrow table: {error}"
        ) from error


def _is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _of_table(table: pa.Table) -> TableInput:
    """An Arrow table is immutable, so each piece is encoded only when it is needed."""
    schema = _plain_schema(table.schema)
    pieces = [
        Piece(Content(partial(_encode, rows, schema)), len(rows), size)
        for rows, size in _in_pieces(table.to_batches(), split_size_for(table.nbytes))
    ]
    return TableInput(pieces, schema)


def _of_stream(stream: pa.RecordBatchReader, limit: int | None = None) -> TableInput:
    schema = _plain_schema(stream.schema)
    return TableInput(_spooled(_first_rows(stream, limit) if limit else stream, schema), schema)


def _spooled(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> list[Piece]:
    return spooled((_encode(rows, schema), len(rows)) for rows, _ in _in_pieces(batches))


def _of_dataset(dataset: Any) -> TableInput:
    pieces = [
        Piece(_Block(block), about.num_rows, about.size_bytes)
        for bundle in dataset.iter_internal_ref_bundles()
        for block, about in zip(bundle.block_refs, bundle.metadata, strict=True)
    ]
    return DatasetInput(pieces, None)


def _first_rows(batches: Iterable[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    for rows in batches:
        yield rows[:count]
        if (count := count - len(rows)) <= 0:
            return


def _in_pieces(
    batches: Iterable[pa.RecordBatch], least: int = _SMALLEST_PIECE
) -> Iterator[tuple[pa.Table, int]]:
    """Regroup batches into pieces, and yield each piece with its approximate size in bytes."""
    held: list[pa.RecordBatch] = []
    size = total = 0
    for rows in filter(len, batches):
        width = max(rows.nbytes / len(rows), 1)
        while len(rows):
            room = min(max(total // _GROWTH, least), _LARGEST_PIECE) - size
            count = int(room / width) + 1
            held.append(rows[:count])
            size += round(len(held[-1]) * width)
            if count <= len(rows):
                yield pa.Table.from_batches(held), size
                held, size, total = [], 0, total + size
            rows = rows[count:]
    if held:
        yield pa.Table.from_batches(held), size


def _encode(rows: pa.Table, schema: pa.Schema) -> pa.Buffer:
    """Encode rows as an IPC stream. Maps wait for this, so large batches are copied only once."""
    rows = cast_rows(rows, schema)
    # Combine small batches, but allow for a small one at each end.
    if len(rows.to_batches()) > 2 + rows.nbytes // _SMALL_BATCH:
        # Raised for dictionaries that hold a null or overflow their index.
        with suppress(pa.ArrowInvalid):
            rows = rows.combine_chunks()
    _write(rows, measure := pa.MockOutputStream())
    data = pa.allocate_buffer(measure.size())
    _write(rows, pa.FixedSizeBufferWriter(data))
    return data


def _write(rows: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows)


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    if (name := first_repeated(schema.names)) is not None:
        raise RayReduceError(f"The table has two columns named {name!r}. Rename one.")
    return pa.schema(map(_without_views, schema))


def _without_views(field: pa.Field) -> pa.Field:
    """Replace view types, which Polars uses: a slice of one carries the whole column's text."""
    kind = field.type
    inner = [_without_views(kind.field(number)) for number in range(kind.num_fields)]
    if kind in (pa.string_view(), pa.binary_view()):
        kind = pa.large_string() if kind == pa.string_view() else pa.large_binary()
    elif pa.types.is_dictionary(kind):
        entries = _without_views(pa.field("", kind.value_type)).type
        kind = pa.dictionary(kind.index_type, entries, kind.ordered)
    elif pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(*inner)
    elif pa.types.is_list(kind):
        kind = pa.list_(*inner)
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(*inner, kind.list_size)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type, kind.keys_sorted)
    return field.with_type(kind)
