"""Python objects to and from Arrow columns, type for type.

Arrow is never left to infer or coerce. A column's Arrow type says what Python type it holds:

    None, bool, int, float, str, bytes    null, bool, int64, float64, large_string, large_binary
    date, naive datetime                  date32, timestamp[us]
    tuples of one length                  a struct with the fields "0", "1", ...
    anything else, or a mixture           PICKLED

Within the shuffle, a mixture has a faster form: see `mixtures`.

`None` is a null in any of them. Columns that users make may have any other Arrow type, and read
as `to_pylist` reads them.
"""

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from itertools import compress, pairwise, repeat
from operator import attrgetter, is_not, itemgetter
from types import NoneType
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.errors import RayReduceError, brief
from rayreduce.guard import guarded
from rayreduce.records.arrays import (
    bytes_column,
    from_numpy,
    is_valid,
    leaves,
    spread,
    to_numpy,
    view,
    zero_filled,
)
from rayreduce.records.vectors import float_lists

PICKLED = pa.struct([("pickled object", pa.large_binary())])

SCALAR_TYPES: dict[type, pa.DataType] = {
    NoneType: pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
    date: pa.date32(),
}

MAX_TUPLE_FIELDS = 64  # a longer tuple is cheaper as one pickle than as a column for each field
MAX_TUPLE_DEPTH = 28
"""Deeper tuples are pickled. Arrow stores 64 levels, and a tuple in a mixture takes two."""
_MAX_LEVELS = 62  # of nesting: Arrow's 64, less the innermost values and one for a mixture


class NoPythonValue(RayReduceError):
    """An Arrow value that Python cannot hold, such as a date after the year 9999."""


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
    return pa.types.is_struct(kind) and len(kind) > 0 and kind.names == _names(len(kind))


def is_mixture(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and len(kind) > 0 and kind.field(0).name == "mixed 0"


def holds_dictionary(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return True
    return any(holds_dictionary(kind.field(n).type) for n in range(kind.num_fields))


def _levels(kind: pa.DataType) -> int:
    return max((1 + _levels(kind.field(n).type) for n in range(kind.num_fields)), default=0)


def storable(column: pa.Array) -> pa.Array:
    """`column`, pickled if it nests too deep for an Arrow stream, as maps within maps may."""
    return pickled_column(to_python(column)) if _levels(column.type) > _MAX_LEVELS else column


def holds_objects(kind: pa.DataType) -> bool:
    """Whether the rows of such a column can have any Python type."""
    return kind == PICKLED or is_mixture(kind)


def tuple_column(fields: Sequence[pa.Array], nulls_of: pa.Array | None = None) -> pa.Array:
    mask = nulls_of.is_null() if nulls_of is not None and nulls_of.null_count else None
    return pa.StructArray.from_arrays(fields, _names(len(fields)), mask=mask)


def _names(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def to_column(values: Sequence[Any], depth: int = 0) -> pa.Array:
    kinds = set(map(type, values))
    if depth >= MAX_TUPLE_DEPTH and tuple in kinds:
        return pickled_column(values)
    column = native_column(values, kinds, lambda field: to_column(field, depth + 1))
    return pickled_column(values) if column is None else column


def native_column(
    values: Sequence[Any], kinds: set[type], field: Callable[[Sequence[Any]], pa.Array]
) -> pa.Array | None:
    """`values` in an Arrow type that gives them back exactly, if there is one."""
    kind, *others = kinds - {NoneType} or {NoneType}
    if kind is NoneType:
        return pa.nulls(len(values))
    if not others and kind in SCALAR_TYPES:
        try:
            if NoneType not in kinds:
                return _scalar_column(values, kind)
            present = bytes(map(is_not, values, repeat(None)))
            return spread(_scalar_column(list(compress(values, present)), kind), present)
        except (OverflowError, struct.error, UnicodeEncodeError):  # past 64 bits; a lone surrogate
            return None
    if kinds == {datetime} and set(map(attrgetter("tzinfo", "fold"), values)) == {(None, 0)}:
        return pa.array(values, pa.timestamp("us"))
    if kinds == {tuple}:
        width, *other_widths = set(map(len, values))
        if not other_widths and 0 < width <= MAX_TUPLE_FIELDS:
            return tuple_column([field(list(map(itemgetter(i), values))) for i in range(width)])
    return None


def _scalar_column(values: Sequence[Any], kind: type) -> pa.Array:
    """Values that are all of one of the `SCALAR_TYPES`, and not None."""
    if kind is int:
        return _int_column(values)
    if kind is float:
        return from_numpy(np.frombuffer(struct.pack(f"{len(values)}d", *values)))
    if kind is str:
        column = short_text_column(values)
        return column or bytes_column(list(map(str.encode, values))).view(pa.large_string())
    if kind is bool:
        # Without `iter`, `bytes` would copy the pointers of a NumPy array of objects.
        return from_numpy(np.frombuffer(bytes(iter(values)), np.bool_))
    if kind is date:
        days = np.fromiter(map(date.toordinal, values), np.int32, len(values))
        return from_numpy(days - date(1970, 1, 1).toordinal()).view(pa.date32())
    return bytes_column(values)


def short_text_column(values: Sequence[Any]) -> pa.Array | None:
    """Short `str` as Arrow, or None if the values are anything else.

    Joining them takes half the time of checking and converting each.
    """
    if not len(values) or type(values[0]) is not str or len(values[0]) > 32:
        return None
    try:
        text = "".join(values)
        if len(text) > 256 * len(values):  # long after all, and joining would copy them too often
            return None
        marked, data = "\0".join(values).encode(), text.encode()
    except (TypeError, UnicodeEncodeError):
        return None
    marks = np.flatnonzero(np.frombuffer(marked, np.uint8) == 0)
    if len(marks) >= len(values):  # some hold a NUL themselves
        return None
    offsets = np.concatenate([[0], marks - np.arange(len(marks)), [len(data)]])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(values), buffers)


def _int_column(values: Sequence[int]) -> pa.Array:
    count = len(values)
    if values[0] is values[-1] and values.count(values[0]) == count:  # all equal, as in a count
        return from_numpy(np.full(count, values[0], np.int64))
    return from_numpy(np.frombuffer(struct.pack(f"{count}q", *values), np.int64))


def pickled_column(values: Sequence[Any]) -> pa.Array:
    return from_pickles([v if v is None or type(v) is Pickled else dumps(v) for v in values])


def from_pickles(pickles: Sequence[bytes | None]) -> pa.Array:
    column = bytes_column(pickles)
    mask = column.is_null() if column.null_count else None
    return pa.StructArray.from_arrays([column], type=PICKLED, mask=mask)


@guarded
def to_python(column: pa.Array) -> list[Any]:
    kind = column.type
    if kind == PICKLED:
        return next(python_slices(column, [0, len(column)]))
    if is_mixture(kind):
        commonest, *others = sorted(column.flatten(), key=attrgetter("null_count"))
        objects = to_python(commonest)
        for member in others:
            places = np.flatnonzero(is_valid(member)).tolist()
            for place, each in zip(places, to_python(member.drop_null()), strict=True):
                objects[place] = each
        return objects
    if is_tuple(kind):
        rows: list[Any] = list(zip(*map(to_python, column.flatten()), strict=True))
        if column.null_count:
            for row in np.flatnonzero(~is_valid(column)).tolist():
                rows[row] = None
        return rows
    return arrow_values(column)


def python_slices(column: pa.Array, bounds: Sequence[int]) -> Iterator[list[Any]]:
    """`to_python` of the rows between each bound and the next.

    A slice is unpickled only when it is asked for, so that its objects can be used and freed while
    they are in the cache.
    """
    objects = _float_lists(column) if column.type == PICKLED else to_python(column)
    if objects is not None:
        for start, stop in pairwise(bounds):
            yield objects[start:stop]
        return
    pickles = to_python(column.flatten()[0])
    for start, stop in pairwise(bounds):
        yield [each and pickle.loads(each) for each in pickles[start:stop]]


def _float_lists(column: pa.Array) -> list[Any] | None:
    [blobs] = column.flatten()
    return float_lists(*byte_ranges(blobs)) if len(blobs) and not blobs.null_count else None


def arrow_values(column: pa.Array) -> list[Any]:
    """`to_pylist`, but it raises where that would drop the nanoseconds of a time of day."""
    try:
        for leaf in leaves(column) if "time64[ns]" in str(column.type) else ():
            if leaf.type == pa.time64("ns"):
                leaf.cast(pa.time64("us"))
        return column.to_pylist()  # type: ignore[no-any-return]
    except (OverflowError, ValueError, KeyError) as error:  # KeyError: an unknown time zone
        raise NoPythonValue(
            f"A value has no Python form: {error}. An @rr.batch function can take it as Arrow."
        ) from None


def byte_ranges(column: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The n + 1 offsets and the bytes of a large_string or large_binary column, uncopied."""
    _, offsets, data = column.buffers()
    return (
        np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset),
        np.frombuffer(data or b"", np.uint8),
    )


def is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_large_string(kind) or pa.types.is_large_binary(kind))


def adopt(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A user's column in a layout that can be sliced, reordered and joined at any size."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return adopt(column.cast(kind.value_type))
    if kind in (pa.string(), pa.string_view()):
        column = column.cast(pa.large_string())
    elif kind in (pa.binary(), pa.binary_view()):
        column = column.cast(pa.large_binary())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def null_width(kind: pa.DataType) -> int:
    """About how many bytes a null of this type takes, with a word at least for each field."""
    if pa.types.is_struct(kind):
        return sum(null_width(field.type) for field in kind)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * null_width(kind.value_type)
    return max(int(kind.byte_width), 8) if pa.types.is_fixed_size_binary(kind) else 8


def row_sizes(column: pa.Array) -> NDArray[np.int64] | int:
    """About how many bytes each row takes. It is one number if all rows take the same."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return row_sizes(column.storage)
    if pa.types.is_dictionary(kind):
        entries = row_sizes(column.dictionary) if len(column.dictionary) else 8
        if isinstance(entries, int):
            return entries
        return entries.take(to_numpy(zero_filled(column.indices.cast(pa.int64())), np.int64))
    if kind in (pa.string(), pa.binary(), pa.string_view(), pa.binary_view()):
        return row_sizes(adopt(column))
    if is_bytes(kind):
        return np.diff(byte_ranges(column)[0]) + 8
    if pa.types.is_struct(kind):
        total: NDArray[np.int64] | int = 0
        for position in range(len(kind)):
            total = total + row_sizes(column.field(position))
        return total
    if pa.types.is_map(kind):
        return row_sizes(view(column, pa.list_(kind.field(0))))
    if hasattr(column, "value_lengths"):
        lengths = to_numpy(zero_filled(column.value_lengths().cast(pa.int64())), np.int64)
        items = row_sizes(column.flatten())
        if isinstance(items, int):
            sizes = lengths * max(items, 1)
        else:
            sizes = np.diff(np.append(0, np.cumsum(items))[np.cumsum(lengths)], prepend=0)
        return np.asarray(sizes + 8)
    if pa.types.is_nested(kind) or kind == pa.null():
        return int(column.nbytes) // max(len(column), 1)
    return int(kind.bit_width) // 8
