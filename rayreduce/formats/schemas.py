"""Plain Arrow types for files that other programs read. No value is coerced to fit one."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.rows import MAX_COLUMNS, Column, too_many_columns, transpose
from rayreduce.records.arrays import from_numpy

MAX_DEPTH = 32  # Parquet's readers stop at 100 levels, and a list takes three

SchemaLike: TypeAlias = pa.Schema | Mapping[str, Any]

_TYPES: dict[type, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    bytearray: pa.binary(),
    datetime: pa.timestamp("us"),
    date: pa.date32(),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}
_PLAIN = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}
_SEQUENCES = (list, tuple, set, frozenset, np.ndarray)
_KINDS = (*_TYPES, Decimal, UUID, Mapping, *_SEQUENCES)
_DIGITS = 38


def checked_schema(schema: SchemaLike | None) -> pa.Schema | None:
    """A `schema=` argument: Arrow's, or a dict of Arrow types, their names or Python types."""
    if schema is None or isinstance(schema, pa.Schema):
        return schema
    try:
        return pa.schema([(name, _TYPES.get(kind, kind)) for name, kind in dict(schema).items()])
    except (TypeError, ValueError) as error:
        raise RayReduceError(
            'schema must be a pyarrow.Schema, or a dict such as {"age": int, "price": '
            f"pyarrow.decimal128(12, 2)}} ({error})."
        ) from None


def to_arrow(name: str, values: Column, wanted: pa.DataType | None = None) -> pa.Array:
    """A column in the type `wanted`, or else in the plainest one that holds its values."""
    try:
        if isinstance(values, list):
            is_map = wanted is not None and pa.types.is_map(wanted)
            values = _build(values, 0, as_map=is_map)
        kind = plain(values.type) if wanted is None else wanted
        if values.type == kind:
            return values
        _check_nothing_is_lost(values, kind)
        return values.cast(kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise unfit(name, error) from None


def _check_nothing_is_lost(values: pa.Array, wanted: pa.DataType) -> None:
    """Even Arrow's safe cast drops a struct's fields, a time of day, or the size of a number."""
    found, types = values.type, pa.types
    if types.is_struct(found) and types.is_struct(wanted):
        for name, field in zip(found.names, values.flatten(), strict=True):
            if name not in wanted.names:
                raise ValueError(f"{wanted} has no field {name!r}")
            _check_nothing_is_lost(field, wanted.field(name).type)
    elif types.is_list(found) and types.is_list(wanted):
        _check_nothing_is_lost(values.flatten(), wanted.value_type)
    elif (
        types.is_primitive(found)
        and (types.is_date(wanted) or types.is_boolean(wanted))
        and values.null_count < len(values)
        and not values.cast(wanted).cast(found).equals(values)
    ):
        raise ValueError(f"{wanted} would lose part of a {found}")


def inferred_column(values: Sequence[Any]) -> pa.Array:
    """Python values in the plainest type that holds them. Raises ValueError if none does."""
    return _build(values, -1)


def unfit(name: str, error: Exception) -> RayReduceError:
    return RayReduceError(
        f"The values of the column {name!r} do not fit one type: {error}. Convert them to one."
    )


def _build(values: Sequence[Any], depth: int, *, as_map: bool = False) -> pa.Array:
    if depth > MAX_DEPTH:
        raise ValueError(f"they nest more than {MAX_DEPTH} deep")
    types = set(map(type, values)) - {NoneType}
    if any(issubclass(each, np.generic) for each in types):
        return _build([_from_numpy(value) for value in values], depth)
    kinds = {next((kind for kind in _KINDS if issubclass(each, kind)), object) for each in types}
    if not kinds:
        return pa.nulls(len(values))
    if kinds == {Mapping}:
        return _build_dicts(values, depth, as_map)
    if kinds.issubset(_SEQUENCES):
        lists = [v if v is None or isinstance(v, list | tuple) else _listed(v) for v in values]
        items = _build(list(chain.from_iterable(filter(None, lists))), depth + 1)
        return pa.ListArray.from_arrays(_bounds(lists), items, mask=_nulls(values))
    if kinds == {int, float}:
        return pa.array(values, pa.float64())  # which refuses an int that a float cannot hold
    if kinds == {int}:
        try:
            return pa.array(values, pa.int64())
        except OverflowError:
            return pa.array(values, pa.decimal128(_DIGITS))
    if kinds <= {int, Decimal}:
        exponents = (value.as_tuple().exponent for value in values if isinstance(value, Decimal))
        scale = -min(0, *(exponent for exponent in exponents if isinstance(exponent, int)), 0)
        return pa.array(values, pa.decimal128(_DIGITS, scale))
    if len(kinds) > 1 or object in kinds:
        examples = {type(value): value for value in values if value is not None}
        raise ValueError(f"it holds {' and '.join(map(brief, examples.values()))}")
    (kind,) = kinds
    if kind in (datetime, time):
        aware = {value.tzinfo is not None for value in values if value is not None}
        if aware == {True} and kind is datetime:
            return pa.array(values, pa.timestamp("us", "UTC"))
        if True in aware:
            raise ValueError("some of its times have a time zone, which would be lost")
    return pa.array(values, _TYPES.get(kind))


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] == "ns":
        value = value.astype("datetime64[us]")
    return value.item() if isinstance(value, np.generic) else value


def _listed(values: Any) -> list[Any]:
    # A set's own order differs from one process to the next.
    return list(values.tolist()) if isinstance(values, np.ndarray) else sorted(values)


def _bounds(values: Sequence[Any]) -> pa.Array:
    return pa.array(np.cumsum([0, *(len(value or ()) for value in values)]), pa.int32())


def _nulls(values: Sequence[Any]) -> pa.Array:
    return from_numpy(np.array([value is None for value in values], bool))


def _build_dicts(values: Sequence[Any], depth: int, as_map: bool) -> pa.Array:
    dicts = [value or {} for value in values]
    keys = list(chain.from_iterable(dicts))
    if as_map or not all(issubclass(kind, str) for kind in set(map(type, keys))):
        items = _build([item for each in dicts for item in each.values()], depth + 1)
        labels = _build(keys, depth + 1) if keys else pa.array([], pa.string())
        return pa.MapArray.from_arrays(_bounds(dicts), labels, items, mask=_nulls(values))
    if not keys:
        return pa.array(values, pa.struct([]))
    columns = transpose(dicts)
    fields = [_build(column, depth + 1) for column in columns.values()]
    return pa.StructArray.from_arrays(fields, list(columns), mask=_nulls(values))


def plain(kind: pa.DataType) -> pa.DataType:
    """One of the Arrow types that hold the same values, so that a file's types do not vary."""
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(plain(kind.value_type))
    return _PLAIN.get(kind, kind)


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column, in the order of first appearance, in a type that holds all its values."""
    merged: dict[str, pa.DataType] = {}
    for field in chain.from_iterable(schemas):
        try:
            merged[field.name] = merge_types(merged.get(field.name, pa.null()), field.type)
        except pa.ArrowException:
            raise unfit(field.name, TypeError(f"{merged[field.name]} and {field.type}")) from None
    if len(merged) > MAX_COLUMNS:
        raise too_many_columns()
    return pa.schema(merged.items())


def merge_types(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    kinds, types = (one, other), pa.types
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if all(map(types.is_struct, kinds)):
        return pa.struct(list(merge_schemas(map(pa.schema, kinds))))
    if all(map(types.is_list, kinds)):
        return pa.list_(merge_types(one.value_type, other.value_type))
    if any(map(types.is_decimal128, kinds)):
        if all(types.is_decimal128(kind) or types.is_integer(kind) for kind in kinds):
            return pa.decimal128(_DIGITS, max(getattr(kind, "scale", 0) for kind in kinds))
        raise pa.ArrowTypeError
    if pa.string() in kinds:  # Arrow would turn it into bytes
        raise pa.ArrowTypeError
    schemas = [pa.schema([("", kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def conform(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`rows` in a schema that has all their columns. The others are null."""
    if rows.schema == schema:
        return rows
    have = dict(zip(rows.schema.names, rows.columns, strict=True))
    columns = [to_arrow(f.name, have.get(f.name, pa.nulls(len(rows))), f.type) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
