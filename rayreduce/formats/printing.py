"""Values as text: what Python's `str` gives, whichever Arrow type holds them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import concatenate, constant
from rayreduce.records.columns import is_tuple, to_python

BYTES = pa.large_binary()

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


def print_each(values: Sequence[Any], printer: Callable[[Any], bytes]) -> pa.Array:
    return pa.array([None if value is None else printer(value) for value in values], BYTES)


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
        return _print_floats(column.cast(pa.float64()))
    if types.is_timestamp(kind) and kind.tz is None and kind.unit != "ns":
        printed = column.cast(pa.timestamp("us")).cast(pa.large_string())
        return pc.replace_substring(printed, ".000000", "").view(BYTES)
    return None


def _print_floats(column: pa.Array) -> pa.Array:
    printed = column.cast(pa.large_string()).view(BYTES)
    numbers = (column.fill_null(0.5) if column.null_count else column).to_numpy()
    size = np.abs(numbers)
    with np.errstate(invalid="ignore"):
        plain = (size >= _PLAIN_FLOATS[0]) & (size < _PLAIN_FLOATS[1]) | (size == 0)
        whole = plain & (numbers == np.floor(numbers))
    if whole.any():
        printed = concatenate([printed, pc.if_else(whole, constant(b".0"), constant(b""))])
    if not plain.all():
        others = pa.array(list(map(repr, numbers[~plain].tolist())), BYTES)
        printed = pc.replace_with_mask(printed, ~plain, others)
    return printed


def or_empty(printed: pa.Array) -> pa.Array:
    return printed.fill_null(constant(b"")) if printed.null_count else printed
