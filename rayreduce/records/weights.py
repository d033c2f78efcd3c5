"""Estimates how much memory records take, from each record's own values."""

import marshal
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from rayreduce.records.batch import Batch
from rayreduce.records.columns import holds_dictionary, null_width, row_sizes
from rayreduce.records.keys import MAX_NESTING
from rayreduce.sizes import MiB

LEAST_MEMORY = 16 * MiB  # readers and writers may use this much, however small task_memory is
_CELL = 16  # bytes: even a null takes room as text or as a Python object


def weight(values: list[Any] | tuple[Any, ...], depth: int = 0) -> int:
    """About how many bytes some values hold. Unlike `getsizeof`, it is the same in any process."""
    try:
        return len(marshal.dumps(values, 2))  # later versions depend on which objects are shared
    except ValueError:  # a date, say
        pass
    total = 8 * len(values)
    for value in values:
        if isinstance(value, str | bytes):
            total += len(value)
        elif isinstance(value, int):
            total += value.bit_length() // 8
        elif isinstance(value, Decimal):
            total += len(str(value))
        elif isinstance(value, tuple) and depth <= MAX_NESTING:
            total += weight(tuple(value), depth + 1)
        elif isinstance(value, list | dict):
            with suppress(ValueError):
                total += len(marshal.dumps(value, 2))
    return total


def _piece_bytes(memory: int) -> int:
    return max(memory, LEAST_MEMORY) // 16


def max_cells(memory: int) -> int:
    """How many cells of a table a task with this much memory converts at a time."""
    return _piece_bytes(memory) // _CELL


def bounded(batch: Batch, memory: int) -> Iterator[Batch]:
    """A batch in pieces that are small enough to become Python objects or text."""
    if batch.is_objects or len(batch) < 2:
        yield batch
        return
    size, columns = _piece_bytes(memory), (batch.keys, batch.values)
    overhead = sum(null_width(column.type) for column in columns) * _CELL // 8
    may_expand = any(holds_dictionary(column.type) for column in columns)
    if not may_expand and batch.nbytes + overhead * len(batch) <= size:
        yield batch
        return
    sizes = np.broadcast_to(sum(map(row_sizes, columns)) + overhead, len(batch))
    starts = (np.cumsum(sizes) - sizes) // size
    yield from batch.cut([0, *(1 + np.flatnonzero(np.diff(starts))).tolist()])
