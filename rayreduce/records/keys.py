"""Which objects can be keys, which of them are equal, and how they are ordered.

Within a type the order is Python's. Between types it is

    None < numbers < NaN < str < bytes < date < naive datetime < aware datetime < UUID < tuple

`encode` is the definition. Sorting and hashing follow it a column at a time where the keys have
one Arrow type, and call it where they do not.
"""

import math
import struct
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.records.columns import (
    MAX_TUPLE_DEPTH,
    SCALAR_TYPES,
    adopt,
    holds_objects,
    pickled_column,
    short_text_column,
    to_python,
    tuple_column,
)
from rayreduce.records.mixtures import mixed_column

MAX_NESTING = 64
EPOCH = datetime(1970, 1, 1)

_SCALARS = (*SCALAR_TYPES, Decimal, datetime, UUID)
_EXACT_SCALARS = frozenset(_SCALARS)
_SIGN = 1 << 63
_INVERT = bytes(range(255, -1, -1))


class UnsupportedKey(RayReduceError):
    def __init__(self, key: object, why: str = "") -> None:
        why = why or f"its type is {type(key).__name__}"
        super().__init__(
            f"{brief(key)} cannot be a key: {why}. A key is None, a bool, int, float, Decimal, "
            "str, bytes, date, datetime or UUID, or a tuple of these."
        )


def key_column(keys: Sequence[Any], depth: int = 0, kinds: set[type] | None = None) -> pa.Array:
    """`keys` as Arrow, with NumPy scalars as their Python values. Refuses what is not a key.

    `kinds` are their exact types, if those are known.
    """
    if (column := short_text_column(keys)) is not None:
        return column
    kinds = kinds or set(map(type, keys))
    if not kinds <= _EXACT_SCALARS | {tuple} or depth >= MAX_TUPLE_DEPTH:
        keys = [checked_key(key, depth) for key in keys]
        kinds = set(map(type, keys))
    if depth >= MAX_TUPLE_DEPTH and tuple in kinds:
        return pickled_column(keys)
    return mixed_column(
        keys,
        kinds,
        field=lambda field: key_column(field, depth + 1),
        other=lambda other: pickled_column([checked_key(key, depth) for key in other]),
    )


def checked_key(key: Any, depth: int = 0) -> Any:
    if type(key) in _EXACT_SCALARS:
        return key
    if isinstance(key, tuple):
        if depth >= MAX_NESTING:
            raise UnsupportedKey(key, f"it nests more than {MAX_NESTING} tuples deep")
        fields = [checked_key(field, depth + 1) for field in key]
        return getattr(key, "_make", tuple)(fields)
    if isinstance(key, np.datetime64 | np.timedelta64):
        moment = key.item() if not isinstance(key.item(), int) else key.astype("M8[us]").item()
        if isinstance(key, np.timedelta64) or (moment and np.datetime64(moment) != key):
            raise UnsupportedKey(key, "no datetime has its value")
        return moment
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, datetime) and key != key:
        raise UnsupportedKey(key, "it is not a time. Yield None for a missing one")
    if not isinstance(key, _SCALARS):
        raise UnsupportedKey(key)
    return key


def adopt_keys(column: pa.Array | pa.ChunkedArray, depth: int = 0) -> pa.Array:
    """A user's column as a column of keys. A struct's fields become a tuple's."""
    column = adopt(column)
    kind = column.type
    if kind in SCALAR_TYPES.values() or pa.types.is_timestamp(kind):
        return column
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if pa.types.is_integer(kind) and (kind != pa.uint64() or _fits_int64(column)):
        return column.cast(pa.int64())
    if pa.types.is_fixed_size_binary(kind):
        return column.cast(pa.large_binary())
    if pa.types.is_struct(kind) and len(kind) and not holds_objects(kind):
        fields = [adopt_keys(field, depth + 1) for field in column.flatten()]
        column = tuple_column(fields, nulls_of=column)
        if depth < MAX_TUPLE_DEPTH:
            return column
    return key_column(to_python(column), depth)


def _fits_int64(column: pa.Array) -> bool:
    return bool(column.drop_null().to_numpy().max(initial=0) < _SIGN)


def encode(key: Any) -> bytes:
    """Bytes that compare as the keys do.

    One key's bytes are a prefix of another's only where the longer goes on with the 0xFF that
    escapes a NUL. No key starts with 0xFF, so a tuple's fields can be joined end to end.
    """
    match key:
        case None:
            return b"\x01"
        case str():
            return b"\x04" + _terminated(key.encode("utf-8", "surrogatepass"))
        case int() | float() | Decimal():
            return b"\x03" if is_nan(key) else b"\x02" + _encode_number(key)
        case tuple():
            return b"\x0a" + b"".join(map(encode, key)) + b"\x00"
        case bytes():
            return b"\x05" + _terminated(key)
        case datetime():
            tag = b"\x07" if key.utcoffset() is None else b"\x08"
            nanosecond = getattr(key, "nanosecond", 0)  # Arrow reads timestamp[ns] through pandas
            return tag + struct.pack(">QH", microseconds(key) + _SIGN, nanosecond)
        case date():
            return b"\x06" + key.toordinal().to_bytes(4)
        case UUID():
            return b"\x09" + key.bytes
    return encode(checked_key(key))


def family(key: Any) -> int:
    """Keys of different families are never equal, and sort by this number."""
    return 2 if (tag := encode(key)[0]) == 3 else tag  # NaN is a number


def is_nan(number: int | float | Decimal) -> bool:
    return number.is_nan() if isinstance(number, Decimal) else number != number


def microseconds(moment: datetime) -> int:
    """Since 1970, in UTC if `moment` is aware."""
    since = moment.replace(tzinfo=None) - EPOCH - (moment.utcoffset() or timedelta())
    return since // timedelta.resolution


def nearest_float(number: int | float | Decimal) -> float:
    try:
        return float(number) + 0.0  # -0.0 becomes 0.0
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _terminated(data: bytes) -> bytes:
    return data.replace(b"\x00", b"\x00\xff") + b"\x00"


def _encode_number(number: int | float | Decimal) -> bytes:
    """The nearest float, then which side of it the number lies on, then its digits."""
    nearest = nearest_float(number)
    head = struct.pack(">d", nearest)
    head = head.translate(_INVERT) if nearest < 0 else bytes([head[0] | 0x80]) + head[1:]
    if number == nearest:
        return head + b"\x01"
    exact = Decimal(number)
    digits = bytes(exact.as_tuple().digits).rstrip(b"\x00")
    magnitude = (exact.adjusted() + _SIGN).to_bytes(8) + bytes(d + 1 for d in digits) + b"\x00"
    side = b"\x00" if number < nearest else b"\x02"
    return head + side + (magnitude.translate(_INVERT) if number < 0 else magnitude)


def key_at(column: pa.Array, row: int) -> Any:
    return to_python(column.slice(row, 1))[0]
