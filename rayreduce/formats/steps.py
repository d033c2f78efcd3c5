"""Joins the small batches in which a table with large rows is decoded."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

MAX_ROWS = 128 * 1024  # in a batch
_COLUMN_COST = 512  # bytes: the objects around a column of a batch, however few its rows


def joined(steps: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Batches of about `size` bytes."""
    held: list[pa.RecordBatch] = []
    filled = count = 0
    for rows in steps:
        added = rows.get_total_buffer_size() + _COLUMN_COST * rows.num_columns
        if held and (filled + added > size or 4 * added >= size or count + len(rows) > MAX_ROWS):
            yield _drained(held)
            filled = count = 0
        held.append(rows)
        filled, count = filled + added, count + len(rows)
        if 4 * added >= size:  # large enough to pass on without a copy
            yield _drained(held)
            filled = count = 0
    if held:
        yield _drained(held)


def _drained(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    rows = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return rows
