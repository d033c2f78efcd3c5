"""Java's hash codes, a column at a time."""

import re
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rayreduce.formats.buffers import Offsets, content
from rayreduce.formats.printing import or_empty, print_column, print_each
from rayreduce.records.arrays import to_numpy
from rayreduce.records.columns import byte_ranges

Hashes = NDArray[np.uint32]

_WINDOW = 1 << 16  # units hashed at once: the tables of powers stay in the cache
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]?")  # one error to Java, three to Python


def hash_writables(keys: pa.Array) -> Hashes:
    """`hashCode()` of the Writable that each key stands for."""
    if pa.types.is_null(keys.type):
        return np.zeros(len(keys), np.uint32)
    if pa.types.is_integer(keys.type):
        return to_numpy(keys.cast(pa.int64()), np.int64).astype(np.uint32)
    return hash_bytes(or_empty(print_column(keys)), seed=1)


def hash_bytes(column: pa.Array, seed: int) -> Hashes:
    bounds, data = byte_ranges(column)
    return _polynomial(data.view(np.int8), bounds, seed)


def hash_strings(column: pa.Array) -> Hashes:
    """`String.hashCode()`, which is over UTF-16."""
    if _is_ascii(column):
        return hash_bytes(column, seed=0)
    wide = print_each(column.to_pylist(), lambda key: _decode(key).encode("utf-16-le"))
    bounds, data = byte_ranges(wide)
    return _polynomial(data[: bounds[-1]].view("<u2"), bounds // 2, seed=0)


def through_strings(column: pa.Array) -> pa.Array:
    """The bytes after a round trip through a Java String, which replaces invalid UTF-8."""
    try:
        column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return print_each(column.to_pylist(), lambda key: _decode(key).encode())
    return column


def _is_ascii(column: pa.Array) -> bool:
    return bool(content(column).max(initial=0) < 0x80)


def _decode(key: bytes) -> str:
    return _SURROGATE.sub(b"\xff", key).decode(errors="replace")


def _polynomial(units: NDArray[np.integer], bounds: Offsets, seed: int) -> Hashes:
    """`h = 31 * h + unit` over each range, in wrapping arithmetic.

    31 has an inverse modulo 2**32. With unit j weighted by 31**-j, the hash of a range is the
    difference of two running sums, times 31 to the power of its last position.
    """
    powers, inverses = _powers(31), _powers(pow(31, -1, 2**32))
    hashes = np.empty(len(bounds) - 1, np.uint32)
    row = 0
    while row < len(hashes):
        start = int(bounds[row])
        stop = int(bounds.searchsorted(start + _WINDOW, "right")) - 1
        if stop == row:
            hashes[row] = _long_polynomial(units[start : bounds[row + 1]], seed)
            row += 1
            continue
        edges = bounds[row : stop + 1] - start
        size = int(edges[-1])
        sums = np.zeros(size + 1, np.uint32)
        weighted = units[start : start + size].astype(np.uint32) * inverses[1 : size + 1]
        np.cumsum(weighted, out=sums[1:])
        hashes[row:stop] = np.diff(sums[edges]) * powers[edges[1:]]
        if seed:
            hashes[row:stop] += powers[np.diff(edges)] * np.uint32(seed)
        row = stop
    return hashes


def _long_polynomial(units: NDArray[np.integer], seed: int) -> int:
    bounds = np.append(np.arange(0, len(units), _WINDOW), len(units))
    for size, piece in zip(np.diff(bounds), _polynomial(units, bounds, 0), strict=True):
        seed = (seed * pow(31, int(size), 2**32) + int(piece)) % 2**32
    return seed


@cache
def _powers(base: int) -> Hashes:
    factors = np.full(_WINDOW + 1, base, np.uint32)
    factors[0] = 1
    return factors.cumprod(dtype=np.uint32)
