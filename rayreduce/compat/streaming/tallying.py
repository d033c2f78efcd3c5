"""The shuffle between two scripts, which leaves a reduce little to do but pipe its lines.

Each map prints its records as the reducer's script will read them. A value in the shuffle is such
a line, or None if the key says it all, and how many times it stands there, or None for once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.compat.command import Command
from rayreduce.compat.framing import LineBatch, LineWriter
from rayreduce.compat.process import Chunk
from rayreduce.compat.streaming.ordering import plain_keys
from rayreduce.context import counter
from rayreduce.formats.buffers import Offsets, concatenate, content
from rayreduce.formats.files import BATCH_BYTES
from rayreduce.formats.lines import split_lines
from rayreduce.records.arrays import from_numpy, take, to_numpy
from rayreduce.records.batch import Batch
from rayreduce.records.columns import byte_ranges, tuple_column
from rayreduce.records.grouping import Groups
from rayreduce.records.numbering import number_keys
from rayreduce.sizes import MiB
from rayreduce.spec.roles import Transform

_TALLY_BYTES = 64 * MiB
_PROBE = 1 << 15  # lines: if hardly any of these repeat, a tally is not worth trying
_ONCE = from_numpy(np.ones(1, np.int64))[0]


@dataclass
class TallyingMapper(Transform):
    """A script that counts gives all its records one value, so their order within a key is moot.

    For as long as it does, and its lines repeat, only the distinct ones are cut into fields.
    """

    script: Command
    writer: LineWriter

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        output = cast(Iterator[LineBatch], self.script.transform(batches))
        if first := next(output, None):
            output, probe = chain([first], output), first.as_rows()[:_PROBE]
            if (tally := self._tally(probe)) and len(tally) < 0.98 * len(probe):
                yield from self._tallied(output)
            yield from map(self._printed, output)

    def _tallied(self, output: Iterator[LineBatch]) -> Iterator[Batch]:
        while held := _hold(output):
            lines = pa.concat_arrays(held)
            if not (tally := self._tally(lines)):
                yield from map(self._printed, map(self._records, held))
                return
            counter("task", "map_output_records").add(len(lines) - len(tally))
            yield tally
            if 2 * len(tally) > len(lines):
                return

    def _tally(self, lines: pa.Array) -> Batch | None:
        kinds, examples = number_keys(lines)
        distinct = self._records(take(lines, examples))
        values = distinct.values  # all null or none, by how the script's lines are read
        if values.null_count or pc.all(pc.equal(values, values[0])).as_py():
            return self._printed(distinct, from_numpy(np.bincount(kinds)))
        return None

    def _records(self, lines: pa.Array) -> LineBatch:
        return self.script.stdout.read(split_lines(content(lines).tobytes(), b"\n")[0])

    def _printed(self, batch: LineBatch, times: pa.Array | None = None) -> Batch:
        nulls = pa.nulls(len(batch))
        lines = nulls if batch.is_all_keys() else self.writer.rows(batch)
        return Batch(batch.keys, tuple_column([lines, nulls if times is None else times]))

    def bare_ending(self) -> bytes:
        """What is printed after the key of a line that is all key."""
        return bytes(self.writer.write(self.script.stdout.read(split_lines(b"\n")[0])))


def _hold(output: Iterator[LineBatch]) -> list[pa.Array]:
    held, size = [], 0
    while size < _TALLY_BYTES and (batch := next(output, None)):
        held.append(batch.as_rows())
        size += held[-1].nbytes
    return held


@dataclass
class TallyReducer(Transform):
    """Its script is to read through a `PrintedLines`."""

    script: Command
    bare_ending: bytes

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        pieces = chain.from_iterable(map(self._lines, batches))
        # A piece's row may hold many lines. Its batch has a key for each, to show the progress.
        return self.script.transform(Batch(pa.nulls(lines), piece) for piece, lines in pieces)

    def _lines(self, batch: Batch) -> Iterator[tuple[pa.Array, int]]:
        lines, times = batch.values.flatten()
        if lines.null_count:
            bare = concatenate([plain_keys(batch.keys), self.bare_ending])
            lines = bare if lines.null_count == len(lines) else pc.coalesce(lines, bare)
        return _in_full(lines, times)

    def group_sizes(self, batch: Groups) -> Offsets:
        return np.add.reduceat(_counts(batch.values.field(1)), batch.starts)


class PrintedLines(LineWriter):
    def write(self, batch: Batch) -> Chunk:
        return content(batch.values).data


def _counts(times: pa.Array) -> Offsets:
    if times.null_count == len(times):
        return np.ones(len(times), np.int64)
    return to_numpy(pc.coalesce(times, _ONCE), np.int64)


def _in_full(lines: pa.Array, times: pa.Array) -> Iterator[tuple[pa.Array, int]]:
    """Each line that many times, in pieces of a modest size, each with its number of lines."""
    if times.null_count == len(times):
        yield lines, len(lines)
        return
    counts = _counts(times)
    before = np.append(0, counts.cumsum())
    size = np.append(0, (counts * np.diff(byte_ranges(lines)[0])).cumsum())
    # Within a row, lines are of one length: so a count of bytes gives a count of lines.
    cuts = np.interp(np.arange(0, size[-1], BATCH_BYTES), size, before).astype(np.int64)
    for start, stop in pairwise(np.union1d(cuts, before[-1])):
        first, last = before.searchsorted([start + 1, stop])
        shares = np.diff(before[first - 1 : last + 1].clip(start, stop))
        yield pc.binary_repeat(lines[first - 1 : last], from_numpy(shares)), int(stop - start)
