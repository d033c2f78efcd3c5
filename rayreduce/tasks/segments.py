"""The shuffle's objects: a spill's records, in partition order, cut into ranges of partitions.

Ranges are cut by size, so the number of objects grows with the maps and the bytes, and not with
maps times reducers. Each spill's ranges cover every partition.

A spill that is in key order too gives each partition a run, which its reduce merges straight from
the segments.
"""

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import row_sizes
from rayreduce.records.ipc import deserialise, serialise
from rayreduce.records.merging import BLOCKS_HELD, cut_points
from rayreduce.records.sorting import sort
from rayreduce.sizes import MiB
from rayreduce.spec.work import Segment

_MIN_BYTES = 2 * MiB  # the object store's cost per object is then lost in the cost per byte
_MAX_BYTES = 16 * MiB


def cut_segments(
    spill: Batch,
    partitions: np.ndarray,
    reducers: int,
    memory: int,
    label: Any,
    sorted_size: int | None = None,
) -> Iterator[Segment]:
    """`label` is any plain data that every reducer should see.

    With `sorted_size`, the spill is sorted and its segments keep to that many bytes, since a reduce
    will hold one of each run.
    """
    partitions = partitions.astype(np.min_scalar_type(reducers))  # narrow types sort by radix
    columns, largest = [spill.keys, spill.values], min(sorted_size or memory // 8, _MAX_BYTES)
    smallest_rows = max(min(_MIN_BYTES, largest) * len(spill) // (spill.nbytes + 1), 1)
    if sorted_size:
        by_key = sort(spill.keys).rows
        rows = by_key[np.argsort(partitions[by_key], kind="stable")] if reducers > 1 else by_key
        limits, margin = np.array(cut_points(columns, rows, largest, len(rows), slack=1.1)), 0
        largest_row = int(np.max(sum(map(row_sizes, columns))))
        weight = max(2 * min(largest, spill.nbytes), BLOCKS_HELD * largest_row)
    else:
        rows, weight = np.argsort(partitions, kind="stable"), None
        limits, margin = np.array(cut_points(columns, rows, largest, len(rows))), smallest_rows
    is_moved = sorted_size or reducers > 1
    edges = np.append(0, np.cumsum(np.bincount(partitions, minlength=reducers)))
    for covered in _ranges(edges, smallest_rows):
        bounds = edges[covered.start : covered.stop + 1]
        start, stop = bounds[0], bounds[-1]
        inner = limits[(limits > start + margin) & (limits < stop - margin // 2)]
        for begin, end in pairwise([start, *inner, stop]):
            index = (bounds - begin).astype("<i8").tobytes()
            note = msgpack.packb([covered.start, index, label, weight])
            chosen = [take(c, rows[begin:end]) if is_moved else c[begin:end] for c in columns]
            yield Segment(covered, serialise(chosen, note), bool(sorted_size and begin > start))


def _ranges(edges: np.ndarray, smallest_rows: int) -> Iterator[range]:
    first, reducers = 0, len(edges) - 1
    while first < reducers:
        stop = int(np.searchsorted(edges, edges[first] + smallest_rows))
        if stop >= reducers or edges[stop] == edges[-1]:
            stop = reducers
        yield range(first, stop)
        first = stop


class Share(NamedTuple):
    """One partition's part of a segment."""

    records: Batch
    """They still point into the segment."""
    fraction: float
    label: Any
    in_spill: int
    """How many records the partition has in this segment's whole spill."""
    weight: int | None
    """The memory that it takes to merge the spill, if it is sorted."""


def open_segment(data: pa.Buffer, partition: int) -> Share:
    (keys, values), note = deserialise(data)
    first, index, label, weight = msgpack.unpackb(note)
    start, stop = struct.unpack_from("<2q", index, 8 * (partition - first))
    records = Batch(keys, values).slice(max(start, 0), max(stop, 0))
    return Share(records, len(records) / max(len(keys), 1), label, stop - start, weight)
