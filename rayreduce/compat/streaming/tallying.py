"""Shuffles a key's lines in bundles, so that a reducer has little to do but pipe them.

Each map prints its records as the reducer's script will read them. A value in the shuffle is one
such line, or several of one key, in their order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.compat.framing import LineWriter
from rayreduce.compat.process import Chunk
from rayreduce.context import counter
from rayreduce.formats.buffers import Offsets, adjacent, content
from rayreduce.formats.lines import LF
from rayreduce.records.arrays import from_numpy, take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import byte_ranges
from rayreduce.records.grouping import Groups
from rayreduce.records.mixtures import concat
from rayreduce.records.numbering import number_keys
from rayreduce.sizes import MiB
from rayreduce.spec.roles import Transform

_TALLY_BYTES = 48 * MiB


@dataclass
class BundlingMapper(Transform):
    """Makes each value a whole line.

    A script that counts gives all its records one value. For as long as it does, and its keys
    repeat, a tally of the keys gives their bundles, with nothing sorted or moved.
    """

    script: Transform
    writer: LineWriter

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        records = self.script.transform(batches)
        yield from self._tallied(records)
        yield from map(self._printed, records)

    def _tallied(self, records: Iterator[Batch]) -> Iterator[Batch]:
        held: list[pa.Array] = []
        size, value = 0, None
        for batch in records:
            value = batch.values[0] if value is None else value
            if value.is_valid and not pc.all(pc.equal(batch.values, value)).as_py():
                yield from [self._tally(held, value)] if held else ()
                yield self._printed(batch)
                return
            held.append(batch.keys)
            if (size := size + batch.nbytes) > _TALLY_BYTES:
                yield (bundles := self._tally(held, value))
                if 2 * len(bundles) > sum(map(len, held)):
                    return
                held, size = [], 0
        yield from [self._tally(held, value)] if held else ()

    def _tally(self, held: list[pa.Array], value: pa.Scalar) -> Batch:
        numbers, examples = number_keys(keys := concat(held))
        counter("task", "map_output_records").add(len(keys) - len(examples))
        keys = take(keys, examples)
        lines = self.writer.rows(Batch(keys, pa.repeat(value, len(keys))))
        return Batch(keys, pc.binary_repeat(lines, from_numpy(np.bincount(numbers))))

    def _printed(self, batch: Batch) -> Batch:
        return Batch(batch.keys, self.writer.rows(batch))


class BundlingCombiner(Transform):
    """For a job of one reducer: has the maps, which have every core, sort for it."""

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in cast(Iterator[Groups], batches):
            counter("task", "combine_input_records").add(-len(batch))
            counter("task", "combine_output_records").add(-len(batch.starts))
            yield Batch(batch.group_keys(), _join(batch.values, batch.starts))


@dataclass
class BundleReducer(Transform):
    script: Transform

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return self.script.transform(batches)

    def group_sizes(self, batch: Groups) -> Offsets:
        line_ends = content(batch.values) == LF
        if np.count_nonzero(line_ends) == len(batch):
            return batch.sizes
        bounds, _ = byte_ranges(_join(batch.values, batch.starts))
        lines_before: Offsets = line_ends.nonzero()[0].searchsorted(bounds - bounds[0])
        return np.diff(lines_before)


class BundleWriter(LineWriter):
    def write(self, batch: Batch) -> Chunk:
        return content(batch.values).data


def _join(lines: pa.Array, starts: Offsets) -> pa.Array:
    """The lines from each of `starts` to the next as one value, uncopied."""
    bounds, data = byte_ranges(lines)
    return adjacent(data, bounds[np.append(starts, len(lines))])
