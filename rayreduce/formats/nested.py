"""Changing the values inside a column's structs, lists and maps."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.formats.casting import cast
from rayreduce.records.arrays import items_of, view


def with_leaves(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to each innermost column. It returns the same object to leave one alone."""
    kind, types = column.type, pa.types
    if types.is_fixed_size_list(kind):
        return with_leaves(cast(column, pa.list_(kind.value_type)), change)
    if types.is_struct(kind):
        parts = column.flatten()
    elif types.is_map(kind):
        parts = items_of(column).flatten()
    elif types.is_list(kind):
        parts = [items_of(column)]
    else:
        return change(column)
    changed = [with_leaves(part, change) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return column
    mask = column.is_null()
    if types.is_struct(kind):
        return pa.StructArray.from_arrays(changed, kind.names, mask=mask)
    sizes = pc.list_value_length(view(column, pa.list_(kind.field(0)))).fill_null(0)
    bounds = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(sizes)])
    if types.is_list(kind):
        return pa.ListArray.from_arrays(bounds, changed[0], mask=mask)
    keys = parts[0] if changed[0].type == pa.null() else changed[0]
    return pa.MapArray.from_arrays(bounds, keys, changed[1], mask=mask)
