"""How many rows of a Parquet column of lists are sure to fit in so many bytes.

A page's header counts values, and not rows. Its repetition levels have a zero where a row begins.
They are runs of one level and runs of packed bits, and only the first few need be read.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.formats.parquet.pages import Page, levels_of
from rayreduce.formats.varints import read_varint

_ENOUGH_ROWS = 64  # stop counting a page's rows here: more would allow larger batches than we want


def fitting_rows(
    file: Any, chunk: Any, depth: int, pages: Iterable[tuple[Page, int]], room: int
) -> int | None:
    """How many consecutive rows are sure to fit in `room` bytes, wherever they start.

    Each page comes with its decoded size, and lists nest `depth` deep. Returns None if the levels
    cannot be read.
    """
    stretches = [(0, 0.0)]
    try:
        for page, size in pages:
            if page.values:
                levels, each = levels_of(file, chunk, page), size / page.values
                found = _stretches(levels, depth.bit_length(), page.values, room / 4 / each)
                stretches += ((rows, values * each) for rows, values in found)
    except (ValueError, OSError, pa.ArrowException):
        return None
    rows, sizes = np.cumsum(stretches, axis=0).T
    # Rows that begin in a stretch fit if they end before the first that would overflow.
    ends = sizes.searchsorted(sizes[:-1] + room, "right") - 1
    counts = (rows[ends] - rows[1:])[ends < len(rows) - 1]
    return max(int(counts.min()), 1) if len(counts) else int(chunk.num_values)


def _stretches(levels: bytes, width: int, count: int, most: float) -> Iterator[tuple[int, int]]:
    """Cut a page into stretches of about `most` values. Yield (least rows begun, values)."""
    rows = values = 0
    for begun, length in _runs(levels, width, count, max(int(most) // 32, 1)):
        rows, values, count = rows + begun, values + length, count - length
        if rows >= _ENOUGH_ROWS and values + count <= most:
            break
        if 4 * values >= most:
            yield rows, values
            rows = values = 0
    yield rows, values + count


def _runs(levels: bytes, width: int, count: int, groups: int) -> Iterator[tuple[int, int]]:
    """Decode the levels, at most `8 * groups` at a time. Yield (zeros, levels) counts."""
    data = io.BytesIO(levels)
    while count > 0:
        left, is_packed = divmod(read_varint(data), 2)
        left = min(8 * left if is_packed else left, count)
        is_zero = not is_packed and not any(data.read(1))
        count -= left
        while length := min(left, 8 * groups):
            left -= length
            if is_packed:
                yield _zeros(data.read(-(-length // 8) * width), width, length), length
            else:
                yield length if is_zero else 0, length


def _zeros(packed: bytes, width: int, count: int) -> int:
    bits = any_set = int.from_bytes(packed, "little")
    for shift in range(1, width):
        any_set |= bits >> shift
    lowest_bits = ((1 << width * count) - 1) // ((1 << width) - 1)
    return count - (any_set & lowest_bits).bit_count()
