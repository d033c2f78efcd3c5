"""Takes a reduce's records out of the segments, and gives them to its sorter in input order.

What the sorter is given, down to the cuts between batches, does not depend on which segments were
merged. So neither do the job's bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayreduce.context import TaskContext
from rayreduce.records.arrays import take, to_numpy
from rayreduce.records.batch import Batch
from rayreduce.records.grouping import concat_batches
from rayreduce.records.merging import Sorter
from rayreduce.shuffle.blocks import Packed, contents_of, unpack
from rayreduce.shuffle.ordering import Positioned, Reorderer
from rayreduce.shuffle.partitions import Span
from rayreduce.shuffle.segment import SOURCE_SHIFT, Inputs, Segment


class Share(NamedTuple):
    """One reduce's part of a segment."""

    records: Batch
    """They may still point into the segment."""
    positions: np.ndarray | None
    """Of each record, if the segment is merged."""
    fraction: float
    """Of the segment's bytes."""
    pinned: int
    """The bytes that the records keep alive."""
    in_spill: int
    """How many records the reduce has in the segment's whole spill."""
    weight: int | None


class Gatherer:
    def __init__(
        self,
        context: TaskContext,
        assign: Callable[[pa.Array, int], np.ndarray],
        see_label: Callable[[Any], None],
    ) -> None:
        """`assign` gives keys their partitions, for spills that were cut into other numbers."""
        self._own = Span(context.partition, context.partition + 1, context.reducers)
        self._context, self._assign, self._see_label = context, assign, see_label

    def fill(self, sorter: Sorter, inputs: Inputs, memory: int) -> None:
        def shares(segments: Sequence[Segment]) -> Iterator[Share]:
            return self._context.timed("shuffle", inputs.fetch(segments, self.share))

        with self._context.phase("shuffle"):
            segments = sorted(inputs.segments(), key=lambda segment: segment.position)
        thin = [segment for segment in segments if segment.is_thin]
        runs = _in_runs([segment for segment in segments if not segment.is_thin])
        with Reorderer(memory) as reorderer:
            for segment, share in zip(thin, shares(thin), strict=True):
                reorderer.add(_positioned(segment, share), share.pinned)
            for run, share in zip(runs, shares([run[0] for run in runs]), strict=True):
                for batch in reorderer.before(run[0].position):
                    sorter.add(batch)
                if share.weight and share.in_spill:
                    rest = (next(inputs.fetch([each], self.share)).records for each in run[1:])
                    first = iter([share.records])  # which lets go of it once it is read
                    sorter.add_run(chain(first, rest), share.in_spill, share.weight)
                elif share.fraction > 0.9:
                    sorter.add(share.records)
                else:  # a copy, so that the segment can go
                    sorter.add(concat_batches([share.records]))
            for batch in reorderer.before(inf):
                self._context.tick()
                sorter.add(batch)

    def share(self, data: Packed) -> Share:
        self._context.tick()
        contents = contents_of(data)
        if contents.label:
            self._see_label(contents.label)
        partitions = self._own.among(contents.partitions)
        blocks = [(block, block.rows(partitions)) for block in unpack(data, contents, partitions)]
        parts = [[column[rows] for column in block.columns] for block, rows in blocks]
        columns = (
            parts[0] if len(parts) == 1 else [*map(pa.concat_arrays, zip(*parts, strict=True))]
        )
        if contents.partitions % self._own.total:
            own = np.flatnonzero(self._assign(columns[0], self._own.total) == self._own.start)
            columns = [take(column, own) for column in columns]
        records, block = Batch(*columns[:2]), blocks[0][0]
        at = partitions.start - block.start
        return Share(
            records,
            to_numpy(columns[2], np.int64) if len(columns) > 2 else None,
            records.nbytes / data.raw_size,
            data.size + sum(block.size for block, _ in blocks),
            int(block.bounds[at + 1] - block.bounds[at]) if contents.weight else 0,
            contents.weight,
        )


def _positioned(segment: Segment, share: Share) -> Positioned:
    records, positions = share.records, share.positions
    if positions is None:
        return Positioned(records, np.full(len(records), segment.position))
    if segment.left_out:
        kept = np.flatnonzero(~np.isin(positions >> SOURCE_SHIFT, segment.left_out))
        return Positioned(records.take(kept), positions[kept])
    return Positioned(records, positions)


def _in_runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Each segment in a list with those that continue it."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if not segment.continues:
            runs.append([])
        runs[-1].append(segment)
    return runs
