"""Finds the Python values that Arrow changes, without an error, to fit them in one column.

It drops the time of a datetime among dates, takes a naive datetime for UTC, encodes text among
bytes, and takes a bool among floats for a number. Among integers, dates, times and durations it
takes anything that has an `int`, such as a UUID. In a list, it also takes bytes for text. It drops
the zone of a time of day, and an array's mask.
"""

from collections.abc import Callable, Collection, Iterable
from datetime import date, datetime, time, timedelta
from itertools import chain, filterfalse
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

_LISTS: Any = list, tuple, set, type({}.values())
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
    """What Arrow would change at some depth of `values`, for which it inferred `kind`, if any."""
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
        if any(hasattr(value, "mask") and np.ma.is_masked(value) for value in values):
            return "a masked array"
        items = list(chain.from_iterable(map(_items, values)))
        return coerced(items, kind.value_type, is_null, in_list=True)
    if pa.types.is_time(kind) and any(getattr(value, "tzinfo", None) for value in values):
        return "a time of day with a zone"
    types = set(map(type, values)) - {NoneType}
    if types <= {int, float} or (len(types) == 1 and not pa.types.is_timestamp(kind)):
        return None
    found = {name for each in types for name in _kinds_of_type(values, each, is_null)}
    return "both " + " and ".join(sorted(found)) if len(found) > 1 else None


def _items(value: Any) -> Iterable[Any]:
    """What Arrow takes as the items of a list. One item stands for all in an array of one type."""
    if isinstance(value, np.ndarray):
        return value if value.dtype == object else value[:1]
    return value if isinstance(value, _LISTS) else ()


def _kinds_of_type(values: Iterable[Any], of: type, is_null: Callable[[Any], bool]) -> set[str]:
    """The first value that is not null decides, but for datetimes, which may differ in zone."""
    same = (value for value in values if type(value) is of)
    for first in filterfalse(is_null, same):
        return set(map(_kind_of, chain([first], same if isinstance(first, datetime) else ())))
    return set()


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
