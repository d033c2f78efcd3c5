"""Python objects to and from Arrow columns, type for type.

Arrow is never left to infer or coerce. A column's Arrow type says what Python type it holds:

    None, bool, int, float, str, bytes    null, bool, int64, float64, large_string, large_binary
    tuples of one length                  a struct with the fields "0", "1", ...
    anything else, or a mixture           PICKLED

`None` is a null in any of them. Columns that users make may have any other Arrow type, and read
as `to_pylist` reads them.
"""

import pickle
from collections.abc import Sequence
from operator import itemgetter
from types import NoneType
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.errors import RayReduceError, brief

PICKLED = pa.struct([("pickled object", pa.large_binary())])

SCALAR_TYPES: dict[type, pa.DataType] = {
    NoneType: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
}

_MAX_TUPLE_FIELDS = 64  # a longer tuple is a vector, and cheaper in one piece


class Pickled(bytes):
    """A value that was serialised before its owner could change it."""

    __slots__ = ()


def dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, 5)
    except Exception:
        try:
            return cloudpickle.dumps(value, 5)  # type: ignore[no-any-return]
        except Exception as error:
            raise RayReduceError(
                f"The value {brief(value)} will not pickle: {error}. Yield plain data instead."
            ) from None


def is_tuple(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and 0 < kind.num_fields and kind.names == _names(len(kind))


def tuple_column(fields: Sequence[pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(fields, _names(len(fields)))


def _names(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def to_column(values: Sequence[Any], kinds: set[type] | None = None) -> pa.Array:
    """`values` as Arrow. Pass `kinds`, their exact types, if you know them already."""
    kinds = set(map(type, values)) if kinds is None else kinds
    kind, *others = kinds - {NoneType} or {NoneType}
    if not others and kind in SCALAR_TYPES:
        try:
            return pa.array(values, SCALAR_TYPES[kind], from_pandas=False)
        except (OverflowError, UnicodeEncodeError):  # past 64 bits; a lone surrogate
            pass
    elif kinds == {tuple}:
        width, *other_widths = set(map(len, values))
        if not other_widths and 0 < width <= _MAX_TUPLE_FIELDS:
            return tuple_column([to_column(list(map(itemgetter(i), values))) for i in range(width)])
    return pickled_column(values)


def pickled_column(values: Sequence[Any]) -> pa.Array:
    blobs = [v if v is None or type(v) is Pickled else dumps(v) for v in values]
    column = pa.array(blobs, pa.large_binary())
    mask = column.is_null() if column.null_count else None
    return pa.StructArray.from_arrays([column], type=PICKLED, mask=mask)


def to_python(column: pa.Array) -> list[Any]:
    kind = column.type
    if kind == PICKLED:
        return [blob and pickle.loads(blob) for blob in to_python(column.flatten()[0])]
    if is_tuple(kind):
        rows: list[Any] = list(zip(*map(to_python, column.flatten()), strict=True))
        if column.null_count:
            for row in np.flatnonzero(column.is_null()).tolist():
                rows[row] = None
        return rows
    return column.to_pylist()  # type: ignore[no-any-return]


def byte_ranges(column: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The n + 1 offsets and the bytes of a large_string or large_binary column, uncopied."""
    _, offsets, data = column.buffers()
    return (
        np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset),
        np.frombuffer(data or b"", np.uint8),
    )
