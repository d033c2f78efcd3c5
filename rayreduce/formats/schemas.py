"""Plain Arrow types for files that other programs read. No value is coerced to fit one."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.casting import cast
from rayreduce.formats.inheriting import inherited_type
from rayreduce.formats.rows import MAX_COLUMNS, MAX_DEPTH, Column, too_many_columns, transpose
from rayreduce.records.arrays import from_numpy, items_of
from rayreduce.records.columns import SCALAR_TYPES, native_column, null_width, to_column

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
_NUMBERS = {np.dtype(code).type for code in "bhilqBHILQefd"}
_KINDS = (*_TYPES, Decimal, UUID, Mapping, *_SEQUENCES)
_DIGITS = 38
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_STAND_IN = {b"rayreduce": b"no values"}
_OUTGROWN = {b"rayreduce": b"outgrown"}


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


def to_arrow(
    name: str, values: Column, wanted: pa.DataType | None = None, model: pa.DataType | None = None
) -> pa.Array:
    """Convert a column to the type `wanted`, or else to the plainest type that holds its values.

    Without `wanted`, Python values take the type `model` wherever they fit it exactly.
    """
    try:
        if isinstance(values, list):
            values = _build(values, 0, model if wanted is None else wanted)
            kind = inherited_type(values, model) if wanted is None else wanted
        else:
            kind = plain(values.type) if wanted is None else wanted
        if values.type != kind and values.null_count == len(values):
            return pa.nulls(len(values), kind)
        if values.type == kind:
            return values
        _check_nothing_is_lost(values, kind)
        return cast(values, kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise unfit(name, error) from None


def _check_nothing_is_lost(values: pa.Array, wanted: pa.DataType) -> None:
    """Refuse a lossy cast.

    Even Arrow's safe cast drops struct fields, times of day or magnitudes.
    """
    found, types = values.type, pa.types
    if found == wanted:
        return
    if types.is_dictionary(found):
        _check_nothing_is_lost(values.dictionary_decode(), wanted)
    elif types.is_dictionary(wanted):
        _check_nothing_is_lost(values, wanted.value_type)
    elif types.is_struct(found) and types.is_struct(wanted):
        for name, field in zip(found.names, values.flatten(), strict=True):
            if name not in wanted.names:
                raise ValueError(f"{wanted} has no field {name!r}")
            _check_nothing_is_lost(field, wanted.field(name).type)
    elif types.is_map(found) and types.is_map(wanted):
        keys, items = items_of(values).flatten()
        _check_nothing_is_lost(keys, wanted.key_type)
        _check_nothing_is_lost(items, wanted.item_type)
    elif isinstance(found, _LISTS) and isinstance(wanted, _LISTS):
        _check_nothing_is_lost(items_of(values), wanted.field(0).type)
    elif (
        types.is_primitive(found)
        and (types.is_date(wanted) or types.is_boolean(wanted))
        and values.null_count < len(values)
        and not values.cast(wanted).cast(found).equals(values)
    ):
        raise ValueError(f"{wanted} would lose part of a {found}")
    elif wanted in (pa.float16(), pa.float32()):
        narrowed = values.cast(wanted).cast(pa.float64())
        if pc.is_inf(narrowed).true_count > pc.is_inf(values.cast(pa.float64())).true_count:
            raise ValueError(f"a value is too large for {wanted}")


def inferred_column(values: Sequence[Any]) -> pa.Array:
    """Python values in the plainest type that holds them. Raises ValueError if none does."""
    return _build(values, -1)


def unfit(name: str, error: Exception) -> RayReduceError:
    return RayReduceError(
        f"The values of the column {name!r} do not fit one type: {error}. Convert them to one."
    )


def _build(values: Sequence[Any], depth: int, like: pa.DataType | None = None) -> pa.Array:
    """Build a column from Python values. `like` tells a map from a struct or a list of pairs."""
    if depth > MAX_DEPTH:
        raise ValueError(f"they nest more than {MAX_DEPTH} deep")
    found = set(map(type, values))
    types = found - {NoneType}
    if types <= SCALAR_TYPES.keys() and (column := native_column(values, found, to_column)):
        return column.cast(plain(column.type))  # unlike `pa.array`, this does not import pandas
    if any(issubclass(each, np.generic) for each in types):
        if len(types) == 1 and types <= _NUMBERS:
            return pa.array(values, pa.from_numpy_dtype(types.pop()))
        return _build([_from_numpy(value) for value in values], depth, like)
    kinds = {next((kind for kind in _KINDS if issubclass(each, kind)), object) for each in types}
    if not kinds:
        return pa.nulls(len(values))
    if like is not None and pa.types.is_map(like) and all(map(_is_map, values)):
        return _build_maps(values, depth, like)
    if kinds == {Mapping}:
        return _build_dicts(values, depth, like)
    if kinds.issubset(_SEQUENCES):
        return _build_lists(values, depth, getattr(like, "value_type", None))
    if kinds == {int, float}:
        return pa.array(values, pa.float64())  # this refuses an int that a float cannot hold
    if kinds == {int}:
        try:
            return pa.array(values, pa.int64())
        except OverflowError:
            return pa.array(values, pa.decimal128(_DIGITS))
    if kinds <= {int, Decimal}:
        exponents = (value.as_tuple().exponent for value in values if isinstance(value, Decimal))
        scale = -min(0, *(exponent for exponent in exponents if isinstance(exponent, int)), 0)
        if like is not None and pa.types.is_decimal256(like):
            return pa.array(values, pa.decimal256(2 * _DIGITS, scale))
        return pa.array(values, pa.decimal128(_DIGITS, scale))
    if len(kinds) > 1 or object in kinds:
        examples = {type(value): value for value in values if value is not None}
        raise ValueError(f"it holds {' and '.join(map(brief, examples.values()))}")
    (kind,) = kinds
    # pandas has subclasses that hold nanoseconds.
    unit = "ns" if types != kinds and any(map(_has_nanoseconds, values)) else "us"
    if kind in (datetime, time):
        aware = {value.tzinfo is not None for value in values if value is not None}
        if kind is datetime and len(aware) == 1:
            return pa.array(values, pa.timestamp(unit, "UTC" if True in aware else None))
        if True in aware:
            raise ValueError("some of its times have a time zone, which would be lost")
    return pa.array(values, pa.duration(unit) if kind is timedelta else _TYPES.get(kind))


def _has_nanoseconds(value: Any) -> bool:
    return getattr(value, "nanosecond", 0) > 0 or getattr(value, "nanoseconds", 0) > 0


def _from_numpy(value: Any) -> Any:
    is_time = isinstance(value, np.datetime64 | np.timedelta64)
    if is_time and np.datetime_data(value.dtype)[0] == "ns":  # `item` would return an int for these
        return pa.array(np.array([value]))[0].as_py()
    return value.item() if isinstance(value, np.generic) else value


def _build_lists(values: Sequence[Any], depth: int, like: pa.DataType | None) -> pa.Array:
    # A set's own order differs from one process to the next.
    lists = [sorted(each) if isinstance(each, set | frozenset) else each for each in values]
    present = [each for each in lists if each is not None]
    forms: set[Any] = {
        (type(e), getattr(e, "dtype", None), getattr(e, "ndim", None)) for e in present
    }
    (kind, dtype, axes), *others = forms
    if not others and kind is np.ndarray and axes == 1 and dtype.type in _NUMBERS:
        items = from_numpy(np.concatenate(present), dtype.newbyteorder("="))
    else:
        masks_undone = (e.tolist() if isinstance(e, np.ma.MaskedArray) else e for e in present)
        items = _build(list(chain.from_iterable(masks_undone)), depth + 1, like)
    return pa.ListArray.from_arrays(_bounds(lists), items, mask=_nulls(values))


def _bounds(values: Sequence[Any]) -> pa.Array:
    lengths = (0 if value is None else len(value) for value in values)
    return from_numpy(np.cumsum([0, *lengths])).cast(pa.int32())


def _nulls(values: Sequence[Any]) -> pa.Array:
    return from_numpy(np.array([value is None for value in values], bool))


def _is_map(value: Any) -> bool:
    """Whether `value` can be a map. Arrow gives a map as a list of pairs."""
    if isinstance(value, list):
        return all(type(pair) is tuple and len(pair) == 2 for pair in value)
    return value is None or isinstance(value, Mapping)


def _build_maps(values: Sequence[Any], depth: int, like: pa.DataType | None) -> pa.Array:
    pairs = [p for v in values if v for p in (v.items() if isinstance(v, Mapping) else v)]
    key_type, item_type = (pa.string(), None) if like is None else (like.key_type, like.item_type)
    keys = _build([key for key, _ in pairs], depth + 1) if pairs else pa.array([], key_type)
    items = _build([item for _, item in pairs], depth + 1, item_type)
    return pa.MapArray.from_arrays(_bounds(values), keys, items, mask=_nulls(values))


def _build_dicts(values: Sequence[Any], depth: int, like: pa.DataType | None) -> pa.Array:
    dicts = [value or {} for value in values]
    kinds = set(map(type, chain.from_iterable(dicts)))
    if not all(issubclass(kind, str) for kind in kinds):
        return _build_maps(values, depth, None)
    if not kinds:
        return pa.array(values, pa.struct([]))
    columns = transpose(dicts)
    likes = {f.name: f.type for f in like} if like is not None and pa.types.is_struct(like) else {}
    fields = [_build(column, depth + 1, likes.get(name)) for name, column in columns.items()]
    return pa.StructArray.from_arrays(fields, list(columns), mask=_nulls(values))


def plain(kind: pa.DataType) -> pa.DataType:
    """The standard one among equivalent Arrow types, so that a file's types do not vary."""
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(plain(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type), kind.list_size)
    if pa.types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    return _PLAIN.get(kind, kind)


def stand_in(name: str, kind: pa.DataType) -> pa.Field:
    """A field for a column with only nulls so far.

    It keeps this type unless values need another.
    """
    return pa.field(name, kind, metadata=_STAND_IN)


def inheriting_field(name: str, kind: pa.DataType, model: pa.DataType) -> pa.Field:
    """A field, marked as outgrown if its values are out of range for the `model` type."""
    has_outgrown = any(str(kind).count(e) < str(model).count(e) for e in ("[ns", "uint64"))
    return pa.field(name, kind, metadata=_OUTGROWN if has_outgrown else None)


def merge_schemas(schemas: Iterable[pa.Schema], is_outgrown: bool = False) -> pa.Schema:
    """Every column, in the order of first appearance, in a type that holds all its values."""
    merged: dict[str, pa.DataType] = {}
    stand_ins: dict[str, pa.Field] = {}
    outgrown: set[str] = set()
    for field in chain.from_iterable(schemas):
        name, known = field.name, merged.setdefault(field.name, pa.null())
        if field.metadata == _OUTGROWN:
            outgrown.add(name)
        try:
            if field.metadata == _STAND_IN:
                stand_ins[name] = field
            else:
                merged[name] = merge_types(known, field.type, is_outgrown or name in outgrown)
        except pa.ArrowException:
            raise unfit(name, TypeError(f"{known} and {field.type}")) from None
    if len(merged) > MAX_COLUMNS:
        raise too_many_columns()
    return pa.schema(
        stand_ins[name]
        if name in stand_ins and kind == pa.null()
        else pa.field(name, kind, metadata=_OUTGROWN if name in outgrown else None)
        for name, kind in merged.items()
    )


def merge_types(one: pa.DataType, other: pa.DataType, is_outgrown: bool = False) -> pa.DataType:
    """A type that holds both. With `is_outgrown`, prefer range to nanoseconds or to an integer."""
    kinds, types = (one, other), pa.types
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if all(map(types.is_struct, kinds)):
        return pa.struct(list(merge_schemas(map(pa.schema, kinds), is_outgrown)))
    if all(types.is_list(kind) or types.is_fixed_size_list(kind) for kind in kinds):
        sizes = {getattr(kind, "list_size", -1) for kind in kinds}
        item = merge_types(one.value_type, other.value_type, is_outgrown)
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if all(map(types.is_map, kinds)):
        items = merge_types(one.item_type, other.item_type, is_outgrown)
        return pa.map_(merge_types(one.key_type, other.key_type, is_outgrown), items)
    if any(map(types.is_map, kinds)) and any(map(types.is_list, kinds)):
        return one if types.is_list(one) else other  # empty lists were taken for maps
    if is_outgrown and {getattr(kind, "unit", "") for kind in kinds} == {"us", "ns"}:
        if one.id == other.id and getattr(one, "tz", None) == getattr(other, "tz", None):
            return one if one.unit == "us" else other
        raise pa.ArrowTypeError
    if is_outgrown and pa.uint64() in kinds and any(map(types.is_signed_integer, kinds)):
        return pa.decimal128(_DIGITS)
    if any(map(types.is_decimal, kinds)) and not any(map(types.is_decimal256, kinds)):
        if all(types.is_decimal(kind) or types.is_integer(kind) for kind in kinds):
            return pa.decimal128(_DIGITS, max(getattr(kind, "scale", 0) for kind in kinds))
        raise pa.ArrowTypeError
    if pa.string() in kinds:  # Arrow would turn it into bytes
        raise pa.ArrowTypeError
    schemas = [pa.schema([("", kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def conform(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert `rows` to a schema that includes all their columns. Extra columns are null."""
    if rows.schema == schema:
        return rows
    have = dict(zip(rows.schema.names, rows.columns, strict=True))
    nulls = cache(partial(pa.nulls, len(rows)))  # the missing columns of one type share memory
    columns = [_widened(have[f.name], f) if f.name in have else nulls(f.type) for f in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def padding(rows: pa.RecordBatch, schema: pa.Schema) -> int:
    """About how many bytes of nulls `conform` adds to the columns that `rows` have."""
    if rows.schema == schema:
        return 0
    named = zip(rows.schema.names, rows.columns, strict=True)
    return sum(_padding(column, schema.field(name).type) for name, column in named)


def _padding(column: pa.Array, wanted: pa.DataType) -> int:
    if column.type == wanted:
        return 0
    if pa.types.is_null(column.type):
        return len(column) * null_width(wanted)
    if pa.types.is_struct(column.type) and pa.types.is_struct(wanted):
        have = dict(zip(column.type.names, column.flatten(), strict=True))
        return sum(_padding(have.get(f.name, pa.nulls(len(column))), f.type) for f in wanted)
    if wanted.num_fields == 1 and column.type.num_fields == 1 and hasattr(column, "values"):
        return _padding(items_of(column), wanted.field(0).type)
    return 0


def _widened(column: pa.Array, field: pa.Field) -> pa.Array:
    """Cast a column to a field's type. Maps become lists through Python, as Arrow cannot do it."""
    loses_a_map = str(column.type).count("map<") > str(field.type).count("map<")
    return to_arrow(field.name, column.to_pylist() if loses_a_map else column, field.type)
