"""Values as text: what Python's `str` gives, whichever Arrow type holds them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import (
    BYTES,
    concatenate,
    constant,
    or_else,
    rewrite_rows,
)
from rayreduce.guard import guarded
from rayreduce.records.arrays import bytes_column, from_numpy, to_numpy
from rayreduce.records.columns import is_tuple, to_python

# Between these, Arrow prints a float with Python's digits and, like Python, with no exponent.
_PLAIN_FLOATS = 1e-4, 1e10


def print_value(value: Any, separator: bytes = b"\t") -> bytes:
    """Bytes stay as they are, a tuple is its fields with separators, and `None` is empty."""
    if value is None:
        return b""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, tuple):
        return separator.join([print_value(field, separator) for field in value])
    try:
        return str(value).encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise RayReduceError(
            f"{brief(value)} holds half of a surrogate pair, which UTF-8 cannot store. "
            "Remove it, or use RecordOutput."
        ) from None


def print_column(column: pa.Array, separator: bytes = b"\t") -> pa.Array:
    """`print_value` of each row, as large_binary. Nulls stay null."""
    if (printed := print_scalars(column)) is not None:
        return printed
    if is_tuple(column.type):
        fields = [or_empty(print_column(field, separator)) for field in column.flatten()]
        printed = concatenate(fields, separator)
        return pc.if_else(column.is_valid(), printed, None) if column.null_count else printed
    return print_each(to_python(column), lambda value: print_value(value, separator))


@guarded
def print_each(values: Sequence[Any], printer: Callable[[Any], bytes]) -> pa.Array:
    with np.printoptions(threshold=sys.maxsize, linewidth=sys.maxsize):  # or it cuts arrays short
        return bytes_column([None if value is None else printer(value) for value in values])


def print_scalars(column: pa.Array) -> pa.Array | None:
    """`print_column`, for the types that Arrow can print as Python does."""
    kind, types = column.type, pa.types
    if kind == pa.large_string():
        return column.view(BYTES)
    if types.is_dictionary(kind):
        return print_scalars(column.dictionary_decode())
    if kind in (BYTES, pa.null(), pa.string(), pa.binary(), pa.string_view(), pa.binary_view()):
        return column.cast(BYTES)
    if types.is_integer(kind) or types.is_date32(kind):
        return column.cast(pa.large_string()).view(BYTES)
    if types.is_boolean(kind):
        return pc.if_else(column, constant(b"True"), constant(b"False"))
    if types.is_floating(kind):
        return print_floats(column)
    if types.is_timestamp(kind) and kind.tz is None and kind.unit != "ns":
        printed = column.cast(pa.timestamp("us")).cast(pa.large_string())
        return pc.replace_substring(printed, ".000000", "").view(BYTES)
    return None


def print_floats(column: pa.Array, printer: Callable[[float], bytes] = print_value) -> pa.Array:
    """Floats as Python prints them, but `printer` takes the tiny, the huge and the not finite."""
    column = column.cast(pa.float64())
    printed, values = column.cast(pa.large_string()).view(BYTES), to_numpy(column, np.float64)
    with np.errstate(invalid="ignore"):
        size = np.abs(values)
        plain = (size >= _PLAIN_FLOATS[0]) & (size < _PLAIN_FLOATS[1]) | (size == 0)
        whole = plain & (values == np.floor(values))
    if whole.any():
        printed = rewrite_rows(printed, whole, lambda rows: concatenate([rows, b".0"]))
    if not plain.all():
        others = column.filter(from_numpy(~plain)).to_pylist()
        printed = rewrite_rows(printed, ~plain, lambda _: print_each(others, printer))
    return printed


def or_empty(printed: pa.Array) -> pa.Array:
    return or_else(printed, b"")
