"""Finds the Python values that Arrow changes, without an error, to fit them in one column.

It drops the time of a datetime among dates, takes a naive datetime for UTC, encodes text among
bytes, and takes a bool among floats for a number. Among integers, dates, times and durations it
takes anything that has an `int`, such as a UUID. In a list, it also takes bytes for text.
"""

from collections.abc import Callable, Collection
from datetime import date, datetime, time, timedelta
from itertools import chain, filterfalse
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

_KINDS: dict[Any, str] = {
    bool | np.bool_: "bools",
    timedelta | np.timedelta64: "durations",
    Number: "numbers",
    str: "text",
    bytes | bytearray | memoryview: "bytes",
    np.datetime64: "naive datetimes",
    date: "dates",
    time: "times",
}


def coerced(
    values: Collection[Any],
    kind: pa.DataType,
    is_null: Callable[[Any], bool] = lambda value: value is None,
    in_list: bool = False,
) -> str | None:
    """What is mixed at some depth of `values`, for which Arrow inferred `kind`, or else None."""
    if not _may_coerce(kind, in_list):
        return None
    if pa.types.is_struct(kind):
        dicts = [value for value in values if isinstance(value, dict)]
        fields = (field for field in kind if _may_coerce(field.type, in_list))
        mixes = (
            coerced([row.get(f.name) for row in dicts], f.type, is_null, in_list) for f in fields
        )
        return next(filter(None, mixes), None)
    if pa.types.is_list(kind):
        lists = (value for value in values if isinstance(value, list | tuple | set))
        return coerced(list(chain.from_iterable(lists)), kind.value_type, is_null, in_list=True)
    types = set(map(type, values)) - {NoneType}
    if types <= {int, float} or (len(types) == 1 and not pa.types.is_timestamp(kind)):
        return None
    found = set(map(_kind_of, filterfalse(is_null, values)))
    return " and ".join(sorted(found)) if len(found) > 1 else None


def _may_coerce(kind: pa.DataType, in_list: bool) -> bool:
    types = pa.types
    if types.is_struct(kind):
        return any(_may_coerce(field.type, in_list) for field in kind)
    if types.is_list(kind):
        return _may_coerce(kind.value_type, in_list=True)
    if types.is_string(kind):
        return in_list
    is_number = types.is_integer(kind) or types.is_floating(kind)
    return bool(is_number or types.is_temporal(kind) or types.is_binary(kind))


def _kind_of(value: Any) -> str:
    if isinstance(value, datetime):
        return "aware datetimes" if value.tzinfo else "naive datetimes"
    names = (name for types, name in _KINDS.items() if isinstance(value, types))
    return next(names, type(value).__name__)
