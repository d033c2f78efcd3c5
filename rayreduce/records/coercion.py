"""Finds the Python values that Arrow changes, without an error, to fit them in one column.

It drops the time of a datetime among dates, takes a naive datetime for UTC, encodes text among
bytes, and takes a bool among floats for a number. In a list, it also takes bytes for text.
"""

from collections.abc import Collection
from datetime import date, datetime
from itertools import chain
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

_KINDS: dict[Any, str] = {
    bool | np.bool_: "bools",
    Number: "numbers",
    str: "text",
    bytes | bytearray | memoryview: "bytes",
    date: "dates",
}


def coerced(values: Collection[Any], kind: pa.DataType, in_list: bool = False) -> str | None:
    """What is mixed at some depth of `values`, for which Arrow inferred `kind`, or else None."""
    if not _may_coerce(kind, in_list):
        return None
    if pa.types.is_struct(kind):
        dicts = [value for value in values if isinstance(value, dict)]
        fields = (field for field in kind if _may_coerce(field.type, in_list))
        mixes = (coerced([row.get(f.name) for row in dicts], f.type, in_list) for f in fields)
        return next(filter(None, mixes), None)
    if pa.types.is_list(kind):
        lists = (value for value in values if isinstance(value, list | tuple | set))
        return coerced(list(chain.from_iterable(lists)), kind.value_type, in_list=True)
    types = set(map(type, values)) - {NoneType}
    if types <= {int, float} or (len(types) == 1 and not pa.types.is_timestamp(kind)):
        return None
    found = set(filter(None, map(_kind_of, values)))
    return " and ".join(sorted(found)) if len(found) > 1 else None


def _may_coerce(kind: pa.DataType, in_list: bool) -> bool:
    types = pa.types
    if types.is_struct(kind):
        return any(_may_coerce(field.type, in_list) for field in kind)
    if types.is_list(kind):
        return _may_coerce(kind.value_type, in_list=True)
    if types.is_string(kind):
        return in_list
    return bool(types.is_temporal(kind) or types.is_binary(kind) or types.is_floating(kind))


def _kind_of(value: Any) -> str | None:
    """None for a value that is no evidence of a mix, such as the NaN and NaT that mean null."""
    if isinstance(value, float | datetime) and value != value:
        return None
    if isinstance(value, datetime):
        return "aware datetimes" if value.tzinfo else "naive datetimes"
    return next((name for types, name in _KINDS.items() if isinstance(value, types)), None)
