"""Dates and times as Hive and Spark meant them, where Arrow reads only the stored numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.formats.nested import with_leaves
from rayreduce.records.arrays import from_numpy, to_numpy, view

# Days since 1970
_GREGORIAN_START = -141_427  # 15 October 1582
_JULIAN_MARCH_OF_YEAR_0 = -719_470
_JULIAN_CENTURY = 36_525


def meant_field(field: pa.Field) -> pa.Field:
    """The field with the type that Spark meant: it stores TIMESTAMP_NTZ as an annotated integer."""
    kind, types = field.type, pa.types
    note = (field.metadata or {}).get(b"spark.sql.catalyst.type")
    if kind == pa.int64() and note == b"timestamp_ntz":
        kind = pa.timestamp("us")
    elif types.is_struct(kind):
        kind = pa.struct(map(meant_field, kind))
    elif types.is_map(kind):
        kind = pa.map_(meant_field(kind.key_field), meant_field(kind.item_field))
    elif types.is_list(kind):
        kind = pa.list_(meant_field(kind.value_field))
    return pa.field(field.name, kind, field.nullable)


def as_meant(rows: pa.RecordBatch, schema: pa.Schema, is_julian: bool) -> pa.RecordBatch:
    """Convert rows to `schema`, which has each column's `meant_field`, and fix Julian dates."""
    columns = []
    for column, kind in zip(rows.columns, schema.types, strict=True):
        column = view(column, kind)
        columns.append(with_leaves(column, _gregorian) if is_julian else column)
    return pa.RecordBatch.from_arrays(columns, schema.names)


def _gregorian(leaf: pa.Array) -> pa.Array:
    """Convert dates from Java's Julian calendar, keeping their year, month and day."""
    if leaf.type != pa.date32() or (pc.min(numbers := leaf.view(pa.int32())).as_py() or 0) >= 0:
        return leaf
    days = to_numpy(numbers.fill_null(0), np.int32).astype(np.int64)
    century = (days - _JULIAN_MARCH_OF_YEAR_0) // _JULIAN_CENTURY
    lag = np.where(days < _GREGORIAN_START, century - century // 4 - 2, 0).astype(np.int32)
    return pc.subtract(numbers, from_numpy(lag)).view(pa.date32())
