"""Writing ORC files.

ORC has no null type. A column of only nulls is stored as text, and recognised by its zero count.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rayreduce.formats.files import FileSplit
from rayreduce.formats.nested import with_leaves
from rayreduce.formats.orc.footer import attributes, value_counts
from rayreduce.formats.orc.input import OrcInput, opened
from rayreduce.formats.schemas import stand_in
from rayreduce.formats.streams import create_file, open_raw, task_memory
from rayreduce.formats.tables import TableFile
from rayreduce.formats.typed_output import JAVA_TYPES, TypedOutputFormat, as_plain
from rayreduce.records.arrays import to_numpy
from rayreduce.sizes import MiB

_STRIPE = 32 * MiB
_PLAIN = {
    *(pa.null(), pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64()),
    *(pa.float32(), pa.float64(), pa.string(), pa.binary(), pa.date32(), JAVA_TYPES[pa.uint64()]),
}


class OrcOutput(TypedOutputFormat):
    """Writes ORC files, with a row for each record.

    All parts share one schema. Types come from `schema`, or else from the values.
    """

    _name, _extension = "ORC", ".orc"
    _codecs = ("snappy", "zstd", "zlib", "lz4", "none")
    buffer_size = 4 * MiB

    def _check(self) -> None:
        self.first_schema()  # raises for a type that ORC lacks

    def storable(self, column: pa.Array) -> pa.Array:
        return with_leaves(as_plain(column), _nearest)

    def file_schema(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema((f.name, _without_null_type(pa.nulls(0, f.type)).type) for f in schema)

    def create(self, location: str, schema: pa.Schema) -> TableFile:
        stored = self.file_schema(schema)
        if schema.metadata:
            stored = stored.set(0, stored.field(0).with_metadata(schema.metadata))
        return _File(location, stored, self.codec)

    def schema_of(self, location: str) -> pa.Schema:
        with open_raw(location) as file, opened(file, location) as orc:
            stored, counts, metadata = orc.schema, deque(value_counts(orc)[1:]), attributes(orc)
        fields = []
        for field in stored:
            has_values, kind = counts[0] > 0, _seen(field.type, counts)
            is_known = has_values or kind == pa.null()
            fields.append(pa.field(field.name, kind) if is_known else stand_in(field.name, kind))
        return pa.schema(fields, metadata)

    def rows_in(self, location: str) -> Iterator[pa.RecordBatch]:
        with open_raw(location) as file:
            for batch in OrcInput().read(file, FileSplit(location, 0, 0, is_whole=True)):
                columns = [with_leaves(_typeless(e), _typeless) for e in batch.values.flatten()]
                yield pa.record_batch(columns, batch.values.type.names)

    def input_format(self) -> OrcInput:
        return OrcInput(partitioning=bool(self.partition_by))


def _nearest(leaf: pa.Array) -> pa.Array:
    """Cast a column to the ORC type that holds the same values."""
    kind, types = leaf.type, pa.types
    if kind == pa.uuid():
        return pa.array([each and str(each) for each in leaf.to_pylist()], pa.string())
    if types.is_timestamp(kind):
        return _times(leaf)
    if types.is_decimal(kind) and 0 <= kind.scale <= 38:
        wanted = pa.decimal128(min(max(kind.precision, kind.scale), 38), kind.scale)
    elif types.is_fixed_size_binary(kind):
        wanted = pa.binary()
    elif (wanted := JAVA_TYPES.get(kind, kind)) not in _PLAIN:
        raise ValueError(f"it has no {kind}")
    return leaf if wanted == kind else leaf.cast(wanted)


def _times(leaf: pa.Array) -> pa.Array:
    try:
        times = leaf.cast(pa.timestamp("ns", leaf.type.tz and "UTC"))
    except pa.ArrowInvalid:
        raise ValueError("Arrow reads ORC's times only from 1677 to 2262") from None
    nanoseconds = to_numpy(times.drop_null(), np.int64)
    if (nanoseconds[nanoseconds < 0] % 10**9).any():
        raise ValueError(
            "Spark and Hive cannot read what Arrow writes for a time before 1970 with a fraction "
            "of a second"
        )
    return times


def _without_null_type(column: pa.Array) -> pa.Array:
    return with_leaves(column, lambda e: e.cast(pa.string()) if e.type == pa.null() else e)


def _typeless(column: pa.Array) -> pa.Array:
    """Give a column of only nulls the null type, which fits whatever type other parts have."""
    return pa.nulls(len(column)) if column.null_count == len(column) else column


def _seen(kind: pa.DataType, counts: deque[int]) -> pa.DataType:
    """A stored type, with null in place of text that has no values. It pops from `counts`."""
    count, types = counts.popleft(), pa.types
    if types.is_struct(kind):
        return pa.struct([(field.name, _seen(field.type, counts)) for field in kind])
    if types.is_list(kind):
        return pa.list_(_seen(kind.value_type, counts))
    if types.is_map(kind):
        _seen(kind.key_type, counts)
        return pa.map_(kind.key_type, _seen(kind.item_type, counts))
    return pa.null() if kind == pa.string() and not count else kind


class _File:
    def __init__(self, location: str, schema: pa.Schema, codec: str) -> None:
        import pyarrow.orc

        self._file, self._schema = create_file(location), schema
        self._writer = pyarrow.orc.ORCWriter(
            self._file,
            compression="uncompressed" if codec == "none" else codec,
            stripe_size=min(_STRIPE, task_memory() // 4),
        )
        self._writer.write(schema.empty_table())

    def write(self, rows: pa.Table) -> None:
        self._writer.write(rows.cast(self._schema))

    def close(self) -> None:
        with self._file:
            self._writer.close()
