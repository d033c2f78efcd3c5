"""Changing the values inside a column's structs, lists and maps."""

from collections.abc import Callable

import pyarrow as pa

from rayreduce.formats.casting import cast
from rayreduce.records.arrays import items_of, rebuilt


def with_leaves(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to each innermost column. It returns the same object to leave one alone."""
    kind, types = column.type, pa.types
    if types.is_fixed_size_list(kind):
        return with_leaves(cast(column, pa.list_(kind.value_type)), change)
    if types.is_struct(kind):
        parts = column.flatten()
    elif types.is_map(kind):
        parts = (entries := items_of(column)).flatten()
    elif types.is_list(kind):
        parts = [items_of(column)]
    else:
        return change(column)
    changed = [with_leaves(part, change) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return column
    if types.is_struct(kind):
        return pa.StructArray.from_arrays(changed, kind.names, mask=column.is_null())
    if types.is_list(kind):
        return rebuilt(column, pa.list_(changed[0].type), changed)
    keys = parts[0] if changed[0].type == pa.null() else changed[0]
    kind = pa.map_(keys.type, changed[1].type)
    return rebuilt(column, kind, [rebuilt(entries, kind.field(0).type, [keys, changed[1]])])
