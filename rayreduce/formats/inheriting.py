"""Gives output columns the types of the input's columns, which Python's int and float lose."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.records.arrays import items_of

_types = pa.types
_FAMILIES = (
    _types.is_integer,
    _types.is_floating,
    _types.is_decimal,
    _types.is_time,
    _types.is_date,
    _types.is_duration,
    lambda kind: _types.is_binary(kind) or _types.is_fixed_size_binary(kind),
    lambda kind: _types.is_timestamp(kind) and kind.tz is None,
    lambda kind: _types.is_timestamp(kind) and kind.tz is not None,
)


def inherited_type(column: pa.Array, model: pa.DataType | None) -> pa.DataType:
    """The column's type, with `model`'s type wherever the values fit that exactly."""
    kind = column.type
    if model is None or model == kind:
        return kind
    if _types.is_struct(kind) and _types.is_struct(model):
        models = {field.name: field.type for field in model}
        fields = zip(kind.names, column.flatten(), strict=True)
        return pa.struct([(name, inherited_type(each, models.get(name))) for name, each in fields])
    if _types.is_map(kind) and _types.is_map(model):
        keys, items = items_of(column).flatten()
        return pa.map_(inherited_type(keys, model.key_type), inherited_type(items, model.item_type))
    if _types.is_list(kind) and (_types.is_list(model) or _types.is_fixed_size_list(model)):
        item = inherited_type(column.flatten(), model.value_type)
        lengths = pc.list_value_length(column).unique().to_pylist()
        is_fixed = _types.is_fixed_size_list(model) and lengths == [model.list_size]
        return pa.list_(item, model.list_size if is_fixed else -1)
    is_large_count = model == pa.uint64() and _types.is_decimal(kind)
    if not (is_large_count or any(family(kind) and family(model) for family in _FAMILIES)):
        return kind
    with suppress(pa.ArrowException):
        differs = pc.not_equal(column.cast(model).cast(kind), column)
        if _types.is_floating(kind):
            differs = pc.and_not(differs, pc.is_nan(column))
        if not differs.true_count:
            return model
    return pa.timestamp(kind.unit, model.tz) if _types.is_timestamp(kind) else kind
