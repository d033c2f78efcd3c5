"""Cuts a spill, in partition order, into segments.

Segments are cut by size, so their number grows with the maps and the bytes, and not with maps
times reducers. Together they cover every partition.

A spill that is in key order too gives each partition a run, which its reduce merges straight from
the segments.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import take
from rayreduce.records.columns import row_sizes
from rayreduce.records.merging import BLOCKS_HELD, Columns, cut_points
from rayreduce.records.sorting import sort
from rayreduce.records.words import Rows
from rayreduce.shuffle.blocks import Block, Contents, pack
from rayreduce.shuffle.partitions import Span
from rayreduce.shuffle.segment import BLOCK_SIZE, THIN, Segment
from rayreduce.sizes import MiB

_MIN_SEGMENT = 2 * MiB  # the object store's cost per object is then lost in the cost per byte
_MAX_SEGMENT = 16 * MiB


def cut_segments(
    columns: Columns,
    partitions: np.ndarray,
    span: Span,
    *,
    memory: int,
    label: Any = None,
    compress: bool = False,
    sorted_size: int | None = None,
) -> Iterator[Segment]:
    """`partitions` has one for each record, within `span`.

    With `sorted_size`, the records are sorted by key and the segments keep to that many bytes,
    since a reduce will hold one of each run.
    """
    partitions = partitions.astype(np.min_scalar_type(span.stop))  # narrow types sort by radix
    size, count = sum(column.nbytes for column in columns), len(partitions)
    largest = min(sorted_size or memory // 8, _MAX_SEGMENT)
    segment_rows = max(min(_MIN_SEGMENT, largest) * count // (size + 1), 1)
    block_rows = max(BLOCK_SIZE * count // (size + 1), 1)
    is_divided = span.stop - span.start > 1
    rows: Rows | None
    if sorted_size:
        by_key = sort(columns[0]).rows
        rows = by_key[np.argsort(partitions[by_key], kind="stable")] if is_divided else by_key
        limits, margin = np.array(cut_points(columns, rows, largest, count, slack=1.1)), 0
        largest_row = int(np.max(sum(map(row_sizes, columns))))
        weight = max(2 * min(largest, size), BLOCKS_HELD * largest_row)
    else:
        order, weight = np.argsort(partitions, kind="stable"), None
        limits = np.array(cut_points(columns, order, largest, count) if count else [0])
        rows = order if is_divided else None
        margin = int(np.diff(limits)[:-1].min(initial=segment_rows))  # less, where rows are large
    can_merge = not sorted_size and all(_joins_cleanly(column.type) for column in columns)
    about = Contents(span.total, label, weight)
    edges = np.append(0, np.cumsum(np.bincount(partitions, minlength=span.stop)))

    def blocks(covered: range, begin: int, end: int) -> Iterator[Block]:
        for some in _ranges(
            np.clip(edges[covered.start : covered.stop + 1], begin, end), block_rows
        ):
            bounds = edges[covered.start + some.start : covered.start + some.stop + 1]
            first, stop = max(bounds[0], begin), min(bounds[-1], end)
            chosen = [c[first:stop] if rows is None else take(c, rows[first:stop]) for c in columns]
            yield Block(covered.start + some.start, bounds - first, chosen)

    for some in _ranges(edges[span.start :], segment_rows):
        covered = range(span.start + some.start, span.start + some.stop)
        start, stop = edges[covered.start], edges[covered.stop]
        inner = limits[(limits > start + margin) & (limits < stop - margin // 2)]
        for begin, end in pairwise([start, *inner, stop]):
            data = pack(about, blocks(covered, begin, end), compress)
            yield Segment(
                Span(covered.start, covered.stop, span.total),
                data,
                data.size,
                data.raw_size,
                is_thin=can_merge and len(covered) >= THIN,
                continues=bool(sorted_size and begin > start),
            )


def _joins_cleanly(kind: pa.DataType) -> bool:
    """Whether rows of this type keep no trace of their neighbours, as a dictionary's do."""
    types = pa.types
    if types.is_struct(kind) or isinstance(
        kind, pa.ListType | pa.MapType | pa.LargeListType | pa.FixedSizeListType
    ):
        return all(_joins_cleanly(kind.field(n).type) for n in range(kind.num_fields))
    return not (
        kind.num_fields
        or types.is_dictionary(kind)
        or types.is_string_view(kind)
        or types.is_binary_view(kind)
        or isinstance(kind, pa.BaseExtensionType)
    )


def _ranges(edges: np.ndarray, least_rows: int) -> Iterator[range]:
    """Neighbouring partitions in groups of at least so many rows. Partition i has the rows from
    `edges[i]` up to `edges[i + 1]`."""
    first, count = 0, len(edges) - 1
    while first < count:
        stop = int(np.searchsorted(edges, edges[first] + least_rows))
        if stop >= count or edges[stop] == edges[-1]:
            stop = count
        yield range(first, stop)
        first = stop
