"""Between plain bytes and Arrow's columns of bytes, without a Python object per row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rayreduce.records.columns import byte_ranges

Offsets = NDArray[np.int64]


def int_column(numbers: Offsets) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, data])


def adjacent(data: Any, bounds: Offsets) -> pa.Array:
    """The bytes between each bound and the next, as large_binary, uncopied."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def gather(data: Any, starts: Offsets, ends: Offsets) -> pa.Array:
    """Ranges of `data`, which ascend and do not overlap, as large_binary."""
    bounds = np.zeros(2 * len(starts) + 1, np.int64)
    bounds[1::2], bounds[2::2] = starts, ends
    return pc.take(
        adjacent(data, bounds), int_column(np.arange(1, len(bounds), 2)), boundscheck=False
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


def is_utf8(data: bytes) -> bool:
    if not data.isascii():
        try:
            adjacent(data, np.array([0, len(data)], np.int64)).cast(pa.large_string())
        except pa.ArrowInvalid:
            return False
    return True
