"""Writing Avro files."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_digest

from rayreduce.errors import RayReduceError
from rayreduce.formats.avro.blocks import read_header
from rayreduce.formats.avro.input import AvroInput
from rayreduce.formats.avro.records import fastavro
from rayreduce.formats.avro.schemas import avro_schema
from rayreduce.formats.extras import library
from rayreduce.formats.files import FileSplit
from rayreduce.formats.nested import with_leaves
from rayreduce.formats.streams import create_file, open_raw
from rayreduce.formats.tables import TableFile
from rayreduce.formats.typed_output import JAVA_TYPES, TypedOutputFormat, as_plain
from rayreduce.records.batch import Batch
from rayreduce.records.weights import LEAST_MEMORY, bounded
from rayreduce.sizes import KiB, MiB

# A metadata key; the Arrow schema also shows which columns have had no values yet.
_ARROW_SCHEMA = "rayreduce.schema"
_BLOCK = 64 * KiB
_NEAREST = JAVA_TYPES | {
    **dict.fromkeys([pa.int8(), pa.int16(), pa.uint8()], pa.int32()),
    pa.time32("s"): pa.time32("ms"),
    pa.time64("ns"): pa.time64("us"),
}


class AvroOutput(TypedOutputFormat):
    """Writes Avro files, with an Avro record for each record.

    All parts share one schema. Types come from `schema`, or else from the values.
    """

    _name, _extension = "Avro", ".avro"
    _codecs = ("snappy", "deflate", "zstd", "bzip2", "xz", "none")
    buffer_size = 4 * MiB

    def _check(self) -> None:
        fastavro()
        if self.codec == "snappy":
            library("cramjam", "avro")
        avro_schema(self.first_schema())

    def storable(self, column: pa.Array) -> pa.Array:
        stored = with_leaves(as_plain(column), _nearest)
        avro_schema(pa.schema({"column": stored.type}))
        return stored

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        codec = {"zstd": "zstandard", "none": "null"}.get(self.codec, self.codec)
        return _File(location, schema, codec)

    def schema_of(self, location: str) -> pa.Schema:
        with open_raw(location) as file:
            header = read_header(file, location)
        assert header
        return pa.ipc.read_schema(pa.py_buffer(b64decode(header.metadata[_ARROW_SCHEMA.encode()])))

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        schema, format = self.schema_of(location), AvroInput(max_record_size=1 << 40)
        with open_raw(location) as file:
            for batch in format.tables(file, FileSplit(location, 0, 0, is_whole=True)):
                assert isinstance(batch, Batch)
                yield pa.RecordBatch.from_arrays(batch.values.flatten(), schema=schema)

    def input_format(self) -> AvroInput:
        return AvroInput(partitioning=bool(self.partition_by))


def _nearest(leaf: pa.Array) -> pa.Array:
    """Cast a column to the Avro type that holds the same values."""
    kind = leaf.type
    if pa.types.is_timestamp(kind):
        wanted = pa.timestamp("ms" if kind.unit == "s" else kind.unit, kind.tz and "UTC")
    elif pa.types.is_decimal(kind) and kind.precision <= 38:
        wanted = pa.decimal128(kind.precision, kind.scale)
    else:
        wanted = _NEAREST.get(kind, kind)
    return leaf if wanted == kind else leaf.cast(wanted)


def _as_numbers(leaf: pa.Array) -> pa.Array:
    """Avro stores times as Arrow does, so they need not pass through Python's narrower types."""
    if not pa.types.is_temporal(leaf.type):
        return leaf
    return leaf.view(pa.int32() if leaf.type.bit_width == 32 else pa.int64())


class _File:
    def __init__(self, location: str, schema: pa.Schema, codec: str) -> None:
        self._schema, self._codec = avro_schema(schema), codec
        self._metadata = {_ARROW_SCHEMA: b64encode(schema.serialize()).decode()}
        self._metadata |= {k.decode(): v.decode() for k, v in (schema.metadata or {}).items()}
        self._file = create_file(location)
        self._writer: Any = None

    def _started(self, first: list[dict[str, Any]]) -> Any:
        """The writer, created on first use. Its sync marker is a hash of the first record.

        A random marker would change with each run, and a fixed one could occur in the data.
        """
        self._writer = self._writer or fastavro().write.Writer(
            _Stream(self._file),
            self._schema,
            self._codec,
            _BLOCK,
            self._metadata,
            sync_marker=xxh3_128_digest(ascii((self._schema, first)).encode()),
        )
        return self._writer

    def write(self, rows: pa.Table) -> None:
        for batch in rows.to_batches():
            for piece in bounded(Batch.of_table(batch), LEAST_MEMORY):
                records = _records(with_leaves(piece.values, _as_numbers))
                write = self._started(records[:1]).write
                for record in records:
                    write(record)

    def close(self) -> None:
        with self._file:
            self._started([]).flush()


def _records(rows: pa.Array) -> list[dict[str, Any]]:
    try:
        maps = "strict" if "map<" in str(rows.type) else None
        return rows.to_pylist(maps_as_pydicts=maps)  # type: ignore[no-any-return]
    except (KeyError, ValueError) as error:
        raise RayReduceError(
            f"Avro cannot store a field or a key twice ({error}). Keep one."
        ) from None


class _Stream:
    """All that fastavro needs of a file, and that every store's files have."""

    def __init__(self, file: Any) -> None:
        self.write = file.write

    def seekable(self) -> bool:
        return False

    def flush(self) -> None:
        pass
