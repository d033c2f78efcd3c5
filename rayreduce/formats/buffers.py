"""Between plain bytes and Arrow's columns of bytes, without a Python object per row."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rayreduce.records.arrays import from_numpy
from rayreduce.records.columns import byte_ranges

Offsets = NDArray[np.int64]

BYTES = pa.large_binary()


def adjacent(data: Any, bounds: Offsets) -> pa.Array:
    """The bytes between each bound and the next, as large_binary, uncopied."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(BYTES, len(bounds) - 1, buffers)


def fixed_width(values: NDArray[Any]) -> pa.Array:
    """The bytes of each item of a contiguous NumPy array, as large_binary, uncopied."""
    bounds = np.arange(len(values) + 1, dtype=np.int64) * values.itemsize
    return adjacent(values.view(np.uint8), bounds)


def empty_bytes(count: int) -> pa.Array:
    """A large_binary column of `count` empty values."""
    return adjacent(b"", np.zeros(count + 1, np.int64))


def gather(data: Any, starts: Offsets, ends: Offsets) -> pa.Array:
    """Ranges of `data`, which ascend and do not overlap, as large_binary."""
    bounds = np.zeros(2 * len(starts) + 1, np.int64)
    bounds[1::2], bounds[2::2] = starts, ends
    return pc.take(
        adjacent(data, bounds), from_numpy(np.arange(1, len(bounds), 2)), boundscheck=False
    )


def constant(data: bytes) -> pa.Scalar:
    return adjacent(data, np.array([0, len(data)], np.int64))[0]


def content(column: pa.Array) -> NDArray[np.uint8]:
    """All the bytes of a large_string or large_binary column, end to end, uncopied."""
    offsets, data = byte_ranges(column)
    return data[offsets[0] : offsets[-1]]


def concatenate(pieces: Sequence[pa.Array | bytes], separator: bytes = b"") -> pa.Array:
    """Row by row, large_binary columns and constants joined. A null makes its row null."""
    arguments = [constant(each) if isinstance(each, bytes) else each for each in pieces]
    return pc.binary_join_element_wise(*arguments, constant(separator))


def rows_holding(column: pa.Array, marks: bytes, below: int = 0) -> NDArray[np.bool_] | None:
    """Which rows contain a byte from `marks`, or a byte less than `below`. None if no row does."""
    data = content(column)
    if not len(data) or data.min() > max(below, *marks):
        return None
    copy = data.tobytes()  # searching `bytes` for one byte is several times faster than NumPy
    tests = [data == mark for mark in marks if mark in copy]
    if below and data.min() < below:
        tests.append(data < below)
    if not tests:
        return None
    found = reduce(np.logical_or, tests)
    offsets = byte_ranges(column)[0]
    rows = np.zeros(len(column), bool)
    rows[offsets.searchsorted(found.nonzero()[0] + offsets[0], "right") - 1] = True
    return rows


def rewrite_rows(
    column: pa.Array, rows: NDArray[np.bool_], rewrite: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Apply the costly `rewrite` to only the marked `rows` of `column`."""
    if rows.all():
        return rewrite(column)
    chosen, order = rows.nonzero()[0], np.arange(len(column))
    order[chosen] = np.arange(len(column), len(column) + len(chosen))
    both = pa.concat_arrays([column, rewrite(column.take(from_numpy(chosen)))])
    return pc.take(both, from_numpy(order), boundscheck=False)


def or_else(column: pa.Array, default: bytes) -> pa.Array:
    """A large_binary column with `default` for its nulls."""
    return pc.coalesce(column, constant(default)) if column.null_count else column


def is_utf8(data: bytes) -> bool:
    if not data.isascii():
        try:
            adjacent(data, np.array([0, len(data)], np.int64)).cast(pa.large_string())
        except pa.ArrowInvalid:
            return False
    return True
