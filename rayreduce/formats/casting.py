"""Arrow's cast, for columns that may hold lists of nothing but nulls."""

import pyarrow as pa


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow can leave such lists too few items, and then loses them or crashes on reading."""
    result = column.cast(kind)
    try:
        result.validate()
    except pa.ArrowInvalid:
        return pa.array(column.to_pylist(), kind)
    return result
