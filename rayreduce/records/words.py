"""Columns as 64-bit words, which is what NumPy sorts and mixes fastest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.records.arrays import to_numpy, zero_filled

Words = NDArray[np.uint64]
Rows = NDArray[np.int64]

ODD = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio: a multiplier that mixes well

_BLOCK = 1 << 14  # rows: a chain of NumPy calls on this many words stays in the cache
_LEADING_BYTES = np.array([~((1 << 64 - 8 * n) - 1) % (1 << 64) for n in range(9)], np.uint64)


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def read_words(data: NDArray[np.uint8], starts: Rows, lengths: Rows) -> Words:
    """The `lengths` bytes (0 to 8) at each of `starts`, as the leading bytes of a word."""
    if len(data) < 8:
        data = np.pad(data, (0, 8))
    last = len(data) - 8
    at_every_byte: Words = np.ndarray((last + 1,), np.uint64, data, strides=(1,))
    if starts.max(initial=0) <= last:
        words = at_every_byte[starts].byteswap(inplace=True)
    else:
        words = at_every_byte[np.minimum(starts, last)].byteswap(inplace=True)
        words <<= (8 * np.maximum(starts - last, 0)).view(np.uint64)
    words &= _LEADING_BYTES[lengths]
    return words


def numbers(column: pa.Array) -> NDArray[np.int64] | NDArray[np.float64]:
    """A column of fixed width as int64 or float64: nulls as zero, one zero, and one NaN."""
    if pa.types.is_date32(column.type):
        column = column.view(pa.int32())
    floating = pa.types.is_floating(column.type)
    column = column if floating else column.cast(pa.int64())
    array = to_numpy(zero_filled(column), np.float64 if floating else np.int64)
    return np.where(np.isnan(array), np.nan, array + 0.0) if floating else array
