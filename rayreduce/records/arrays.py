"""Arrow columns to and from NumPy arrays and bytes, by their buffers.

Arrow's own conversions import pandas where it is installed, which takes longer than a small job.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def from_numpy(array: NDArray[Any], dtype: Any = None) -> pa.Array:
    """Numbers, uncopied, or bools."""
    array = np.ascontiguousarray(array, dtype)
    data = np.packbits(array, bitorder="little") if array.dtype == np.bool_ else array
    kind = pa.from_numpy_dtype(array.dtype)
    return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(data)])


def to_numpy(column: pa.Array, dtype: Any) -> NDArray[Any]:
    """A column whose values are laid out as `dtype`, uncopied. A null's value is undefined."""
    width = np.dtype(dtype).itemsize
    return np.frombuffer(column.buffers()[1] or b"", dtype, len(column), column.offset * width)


def is_valid(column: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """Which rows are not null."""
    flags = column.is_valid().cast(pa.uint8())
    if isinstance(flags, pa.ChunkedArray):
        flags = flags.combine_chunks()
    return to_numpy(flags, np.bool_)


def bytes_column(values: Sequence[Any]) -> pa.Array:
    """`bytes` and `None` as large_binary. Each value is copied once."""
    validity = None
    try:
        data = b"".join(values)
    except TypeError:  # some are None
        validity = from_numpy(np.array([value is not None for value in values])).buffers()[1]
        values = [b"" if value is None else value for value in values]
        data = b"".join(values)
    bounds = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=bounds[1:])
    buffers = [validity, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


def spread(column: pa.Array, present: bytes) -> pa.Array:
    """`column`'s values in the rows where `present` has a 1, with nulls in the others."""
    flags = np.frombuffer(present, np.bool_)
    buffers = [from_numpy(flags).buffers()[1], pa.py_buffer(flags.cumsum(dtype=np.int64) - 1)]
    return column.take(pa.Array.from_buffers(pa.int64(), len(present), buffers))


def zero_filled(column: pa.Array) -> pa.Array:
    """A column of numbers or bytes, with zero or no bytes for each null."""
    if not column.null_count:
        return column
    zeros = [pa.py_buffer(bytes(16))] * (column.type.num_buffers - 1)
    return column.fill_null(pa.Array.from_buffers(column.type, 1, [None, *zeros])[0])


def take(column: pa.Array, rows: NDArray[np.int64]) -> pa.Array:
    return column.take(from_numpy(rows))


def leaves(column: pa.Array) -> Iterator[pa.Array]:
    """The columns of plain values inside a column of structs, lists or maps."""
    if pa.types.is_struct(column.type):
        for field in column.flatten():
            yield from leaves(field)
    elif column.type.num_fields and hasattr(column, "values"):
        yield from leaves(items_of(column))
    else:
        yield column


def items_of(column: pa.Array) -> pa.Array:
    """What the rows of a column of lists or maps hold, end to end."""
    return _as_lists(column).flatten()


def rebuilt(column: pa.Array, kind: pa.DataType, children: list[pa.Array]) -> pa.Array:
    """A column of structs, lists or maps with the nulls and lengths of `column`, and new content.

    `children` are the struct's fields, or else one column that stands for `items_of(column)`.
    """
    # Arrow 24 aborts on a map whose entries have a bitmap of nulls, even if it shows none.
    buffers = [from_numpy(is_valid(column)).buffers()[1] if column.null_count else None]
    if not pa.types.is_struct(kind):
        lengths = zero_filled(_as_lists(column).value_lengths().cast(pa.int64()))
        bounds = from_numpy(np.append(0, to_numpy(lengths, np.int64).cumsum()))
        buffers.append(
            bounds.cast("int64" if pa.types.is_large_list(kind) else "int32").buffers()[1]
        )
    return pa.Array.from_buffers(kind, len(column), buffers, children=children)


def _as_lists(column: pa.Array) -> pa.Array:
    is_map = pa.types.is_map(column.type)
    return view(column, pa.list_(column.type.field(0))) if is_map else column


def view(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """The same data as another type. Arrow's own view corrupts a null column inside a list."""
    if column.type == kind:
        return column
    if pa.types.is_struct(kind):
        fields = [view(column.field(number), field.type) for number, field in enumerate(kind)]
        return rebuilt(column, kind, fields)
    if not kind.num_fields:
        return column.view(kind)
    buffers, items = column.buffers()[: kind.num_buffers], view(column.values, kind.field(0).type)
    return pa.Array.from_buffers(kind, len(column), buffers, offset=column.offset, children=[items])
