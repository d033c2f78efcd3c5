"""The shuffle's objects: a spill's records, in partition order, cut into ranges of partitions.

Ranges are cut by size, so the number of objects grows with the maps and the bytes, and not with
maps times reducers. Each spill's ranges cover every partition.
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
from rayreduce.records.ipc import deserialise, serialise
from rayreduce.records.merging import cut_points
from rayreduce.sizes import MiB
from rayreduce.spec.work import Segment

_MIN_BYTES = 2 * MiB  # the object store's cost per object is then lost in the cost per byte
_MAX_BYTES = 16 * MiB


def cut_segments(
    spill: Batch, partitions: np.ndarray, reducers: int, memory: int, label: Any
) -> Iterator[Segment]:
    """`label` is any plain data that every reducer should see."""
    partitions = partitions.astype(np.min_scalar_type(reducers))  # narrow types sort by radix
    rows = np.argsort(partitions, kind="stable")
    edges = np.append(0, np.cumsum(np.bincount(partitions, minlength=reducers)))
    largest = min(memory // 8, _MAX_BYTES)
    smallest_rows = max(min(_MIN_BYTES, largest) * len(spill) // (spill.nbytes + 1), 1)
    columns = [spill.keys, spill.values]
    limits = np.array(cut_points(columns, rows, largest, len(rows)))
    for covered in _ranges(edges, smallest_rows):
        start, stop = edges[covered.start], edges[covered.stop]
        inner = limits[(limits > start + smallest_rows) & (limits < stop - smallest_rows // 2)]
        for begin, end in pairwise([start, *inner, stop]):
            index = np.clip(edges[covered.start : covered.stop + 1], begin, end) - begin
            note = msgpack.packb([covered.start, index.astype("<i8").tobytes(), label])
            chosen = [take(c, rows[begin:end]) if reducers > 1 else c[begin:end] for c in columns]
            yield Segment(covered, serialise(chosen, note))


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


def open_segment(data: pa.Buffer, partition: int) -> Share:
    (keys, values), note = deserialise(data)
    first, index, label = msgpack.unpackb(note)
    start, stop = struct.unpack_from("<2q", index, 8 * (partition - first))
    count = stop - start
    records = Batch(keys.slice(start, count), values.slice(start, count))
    return Share(records, count / max(len(keys), 1), label)
