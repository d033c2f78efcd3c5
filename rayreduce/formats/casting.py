"""Arrow's cast, for columns that may hold lists of nothing but nulls."""

import pyarrow as pa


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast a column. Arrow's cast can corrupt lists of nulls, so rebuild an invalid result."""
    result = column.cast(kind)
    try:
        result.validate()
    except pa.ArrowInvalid:
        return pa.array(column.to_pylist(), kind)
    return result
