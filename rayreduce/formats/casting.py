"""Arrow's casts, for columns that may hold lists of nothing but nulls."""

from collections.abc import Sequence
from typing import TypeVar

import pyarrow as pa

from rayreduce.records.arrays import items_of, leaves, rebuilt
from rayreduce.records.columns import arrow_values

Rows = TypeVar("Rows", pa.Table, pa.RecordBatch)

_TEXT = pa.string(), pa.large_string()
_VIEWS = pa.string_view(), pa.binary_view()
_INNER_TYPES = "value_type", "key_type", "item_type"  # of lists, dictionaries and maps


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast a column. Arrow's cast can corrupt lists of nulls, so rebuild an invalid result."""
    if column.type == kind:
        return column
    if pa.types.is_null(column.type):  # which Arrow cannot cast to every type
        return pa.nulls(len(column), kind)
    result = column.cast(kind)
    return result if _is_sound(result) else _cast_in_parts(column, kind)


def _cast_in_parts(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """Only the part that Arrow gets wrong goes through Python, which cannot hold every value."""
    types = pa.types
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([cast(chunk, kind) for chunk in column.chunks], kind)
    if types.is_struct(kind):
        found = {name: column.field(number) for number, name in enumerate(column.type.names)}
        fields = [cast(found.get(each.name, pa.nulls(len(column))), each.type) for each in kind]
        return rebuilt(column, kind, fields)
    if types.is_map(kind):
        entries, entry = items_of(column), kind.field(0).type
        fields = [cast(entries.field(number), each.type) for number, each in enumerate(entry)]
        return rebuilt(column, kind, [rebuilt(entries, entry, fields)])
    if types.is_list(kind) or types.is_large_list(kind):
        return rebuilt(column, kind, [cast(items_of(column), kind.value_type)])
    return pa.array(arrow_values(column), kind)


def _is_sound(column: pa.Array | pa.ChunkedArray) -> bool:
    if isinstance(column, pa.ChunkedArray):
        return all(map(_is_sound, column.chunks))
    try:
        column.validate()
    except pa.ArrowInvalid:
        return False
    # Arrow 24 gives a view of short strings a missing buffer, and crashes when asked its size.
    candidates = leaves(column) if "_view" in str(column.type) else ()
    views = (leaf for leaf in candidates if leaf.type in _VIEWS)
    return all(data is not None for leaf in views for data in leaf.buffers()[2:])


def cast_rows(rows: Rows, schema: pa.Schema) -> Rows:
    """Cast each column to its type in `schema`, which must have the same names."""
    if rows.schema == schema:
        return rows
    if rows.schema.names != schema.names:
        raise ValueError(f"the columns are {rows.schema.names}, not {schema.names}")
    return rows.from_arrays(list(map(cast, rows.columns, schema.types)), schema=schema)


def concat_widened(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables. A column that a table lacks is filled with nulls, and types widen."""
    schema = pa.unify_schemas([table.schema for table in tables], promote_options="permissive")
    for table in tables:
        for field in () if table.schema == schema else table.schema:
            if mix := _lossy_mix(field.type, schema.field(field.name).type):
                raise pa.ArrowTypeError(f"the column {field.name!r} holds both {mix}")
    widened = [
        cast_rows(table, pa.schema(map(schema.field, table.schema.names), table.schema.metadata))
        for table in tables
    ]
    return pa.concat_tables(widened, promote_options="default")


def _lossy_mix(found: pa.DataType, wide: pa.DataType) -> str | None:
    """The two kinds of value that are mixed, if widening `found` would change its values."""
    if found in _TEXT and wide not in _TEXT:
        return "text and bytes"
    if pa.types.is_decimal(found) and pa.types.is_floating(wide):
        return "decimals and floats"
    if pa.types.is_struct(found):
        mixes = (_lossy_mix(field.type, wide.field(field.name).type) for field in found)
    else:
        inner = [part for part in _INNER_TYPES if hasattr(found, part) and hasattr(wide, part)]
        mixes = (_lossy_mix(getattr(found, part), getattr(wide, part)) for part in inner)
    return next(filter(None, mixes), None)
