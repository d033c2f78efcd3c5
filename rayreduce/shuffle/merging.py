"""Merges a node's thin segments, so that a reduce opens a few and not one for each spill.

Records are only put in partition order. They are not sorted by key or combined, and each keeps the
position of the segment that it came from, since which maps share a node is chance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from rayreduce.records.arrays import from_numpy
from rayreduce.shuffle.blocks import Packed, contents_of, unpack
from rayreduce.shuffle.cutting import cut_segments
from rayreduce.shuffle.partitions import Span
from rayreduce.shuffle.segment import Inputs, Segment
from rayreduce.sizes import MiB

_WINDOW = 48 * MiB  # of records in memory, before their copies
_MOST_PINNED = 160 * MiB  # of the blocks that they are slices of


class _Slice(NamedTuple):
    columns: list[pa.Array]
    partitions: np.ndarray
    label: Any
    pinned: int


def merge(inputs: Inputs, compress: bool) -> Iterator[Segment]:
    """Go through the partitions a window at a time, so that memory stays small."""
    by_total = defaultdict(list)
    for segment in sorted(inputs.segments(), key=lambda segment: segment.position):
        by_total[segment.span.total].append(segment)
    for total, segments in by_total.items():
        windows = min(sum(segment.raw_size for segment in segments) // (_WINDOW // 2) + 1, total)
        for start, stop in pairwise(total * n // windows for n in range(windows + 1)):
            chosen = [s for s in segments if s.span.start < stop and s.span.stop > start]
            slices = inputs.fetch(chosen, partial(_slices, range(start, stop)))
            for alike in _alike(chosen, slices):
                yield from _cut(alike, Span(start, stop, total), compress)


def _slices(partitions: range, data: Packed) -> list[_Slice]:
    contents, slices = contents_of(data), []
    for block in unpack(data, contents, partitions):
        rows, bounds = block.rows(partitions), np.clip(block.bounds, 0, len(block.columns[0]))
        numbers = np.repeat(np.arange(block.start, block.start + len(bounds) - 1), np.diff(bounds))
        columns = [column[rows] for column in block.columns]
        slices.append(_Slice(columns, numbers[rows], contents.label, block.size))
    return slices


def _alike(
    segments: Sequence[Segment], fetched: Iterator[list[_Slice]]
) -> Iterator[list[tuple[int, _Slice]]]:
    """Slices with their positions, by label and column types: to join others would change types."""
    groups: dict[object, list[tuple[int, _Slice]]] = defaultdict(list)
    size = pinned = 0
    for segment, slices in zip(segments, fetched, strict=True):
        for each in slices:
            kind = msgspec.msgpack.encode(each.label), *(column.type for column in each.columns)
            groups[kind].append((segment.position, each))
            size += sum(column.nbytes for column in each.columns) + 16 * len(each.partitions)
            pinned += each.pinned
        if size >= _WINDOW or pinned >= _MOST_PINNED:
            yield from groups.values()
            groups, size, pinned = defaultdict(list), 0, 0
    yield from groups.values()


def _cut(alike: list[tuple[int, _Slice]], span: Span, compress: bool) -> Iterator[Segment]:
    positions, slices = zip(*alike, strict=True)
    columns = list(map(pa.concat_arrays, zip(*(each.columns for each in slices), strict=True)))
    columns.append(from_numpy(np.repeat(positions, [len(each.partitions) for each in slices])))
    partitions = np.concatenate([each.partitions for each in slices])
    for segment in cut_segments(
        columns, partitions, span, memory=2 * _WINDOW, label=slices[0].label, compress=compress
    ):
        yield segment._replace(is_thin=True)
