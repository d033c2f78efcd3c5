"""Reading ORC files, cut at their stripes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import BATCH_BYTES, FileSplit, arrow_errors
from rayreduce.formats.orc.footer import (
    Stripe,
    attributes,
    decoded_size,
    is_julian,
    stripes_of,
    uneven_columns,
)
from rayreduce.formats.orc.index import group_sizes
from rayreduce.formats.orc.java_times import as_meant, meant_field
from rayreduce.formats.partitions.input import PartitionedInputFormat
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import Names, as_records
from rayreduce.formats.rulers import count_rows
from rayreduce.formats.steps import joined
from rayreduce.formats.streams import (
    BUFFER,
    fetch_budget,
    open_raw,
    piece_size,
    task_memory,
    unweighed_rows,
)
from rayreduce.fs.ranges import RangeFile, pieces
from rayreduce.records.batch import Batch

_FEW_ROWS = 2
_TRANSACTIONAL = [
    "operation",
    "originalTransaction",
    "bucket",
    "rowId",
    "currentTransaction",
    "row",
]


@contextmanager
def opened(file: BinaryIO, source: str) -> Iterator[Any]:
    """Open an ORCFile, and name `source` in any error."""
    import pyarrow.orc

    if not hasattr(pyarrow.orc.ORCFile, "iter_batches"):
        raise RayReduceError(
            f"PyArrow {pa.__version__} cannot read ORC in batches, as {source} needs. Install "
            "PyArrow 27 or later."
        )
    with arrow_errors(source, "ORC"):
        try:
            yield pyarrow.orc.ORCFile(pa.PythonFile(file.raw, "r"))  # type: ignore[attr-defined]
        except pa.ArrowInvalid as error:
            if "out of range for nanosecond" not in str(error):
                raise
            raise RayReduceError(
                f"{source} has a time outside the years 1677 to 2262, which Arrow cannot read "
                "from ORC. Leave its column out with columns=."
            ) from None


class OrcInput(PartitionedInputFormat):
    """Reads ORC files. The key is `None` and the value is a dict for each row.

    `columns` selects the columns to read. Folders such as `day=2024-03-13/` add columns, unless
    `partitioning` is false.
    """

    splittable = True
    _content = "ORC"
    _seeks = True

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        with open_raw(whole.file or whole.source) as file, opened(file, whole.source) as orc:
            starts = [0, *(stripe.place.start for stripe in stripes_of(orc)[1:])]
        return sorted({(start + size // 10) // size: start for start in reversed(starts)}.values())

    def file_types(self, whole: FileSplit) -> pa.Schema | None:
        for file, split in self._opened(whole) if whole.length else ():
            with opened(file, split.source) as orc:
                return pa.schema(map(meant_field, orc.schema), attributes(orc))
        return None

    def _fetched(self, split: FileSplit) -> Iterable[range]:
        size = split.file.size if split.file else split.end
        if split.is_whole and size <= piece_size():
            return [range(size)]
        return [range(max(size - BUFFER, 0), size)]

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self.batch_reader(split))

    def batch_reader(self, split: FileSplit) -> Iterator[Batch]:
        return self._read_each(split, self.read)

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        if not file.seek(0, 2):
            return
        with opened(file, split.source) as orc:
            if (names := orc.schema.names) == _TRANSACTIONAL:
                raise RayReduceError(
                    f"{split.source} is part of a transactional Hive table, and lists changes and "
                    "not rows. Have Hive copy the table to a plain one."
                )
            columns = self.columns_in(split, names, orc.schema.types)
            span = range(split.start, split.end)
            stripes = [e for e in stripes_of(orc) if split.is_whole or e.place.start in span]
            if isinstance(stream := file.raw, RangeFile):  # type: ignore[attr-defined]
                _announce(stream, stripes)
            if stripes:
                count_rows(split, range(stripes[0].rows.start, stripes[-1].rows.stop))
            yield from self._batches(file.raw, orc, stripes, columns)  # type: ignore[attr-defined]

    def _batches(
        self, file: BinaryIO, orc: Any, stripes: list[Stripe], columns: Names
    ) -> Iterator[Batch]:
        fields = map(orc.schema.field, columns or orc.schema.names)
        schema = pa.schema(map(meant_field, fields))
        has_julian_dates = is_julian(orc) and any("date32" in str(each) for each in schema.types)
        # Arrow would take a dot in a name for a path into a struct.
        wanted = None if "." in "".join(columns or ()) else columns
        size, uneven = decoded_size(orc), uneven_columns(orc.schema, wanted)
        for stripe in stripes:
            row, count = stripe.rows.start, _batch_rows(file, orc, stripe, size, uneven)
            steps = orc.iter_batches(count, [stripe.number], wanted)
            for rows in joined(steps, 2 * BATCH_BYTES) if count == _FEW_ROWS else steps:
                rows = rows.select(schema.names) if columns else rows
                _validate(rows)
                if has_julian_dates or rows.schema != schema:
                    rows = as_meant(rows, schema, has_julian_dates)
                yield Batch.of_table(rows, range(row, row + len(rows)))
                row += len(rows)
            if row != stripe.rows.stop:
                raise pa.ArrowInvalid("a stripe lacks some of its rows")


def _validate(rows: pa.RecordBatch) -> None:
    """Validate decoded rows, since ORC has no checksums. ASCII text skips Arrow's slow check."""
    for column in rows.columns:
        is_ascii = (
            pa.types.is_string(column.type)
            and np.frombuffer(column.buffers()[2] or b"", np.uint8).max(initial=0) < 0x80
        )
        if not is_ascii:
            column.validate(full=True)


def _batch_rows(file: BinaryIO, orc: Any, stripe: Stripe, size: int, uneven: list[int]) -> int:
    """How many rows to decode at a time. Arrow takes one number for a whole stripe.

    `size` is the whole file's size in memory. Only totals are known, and a few rows may hold nearly
    all the bytes of their row group.
    """
    mean = max(size // max(orc.nrows, 1), len(stripe.place) // max(len(stripe.rows), 1), 1)
    count, room = max(2 * BATCH_BYTES // mean, 1), task_memory() // 4
    unweighed = max(min(count, unweighed_rows()), 1)
    if size <= room or not uneven or unweighed <= _FEW_ROWS:
        return unweighed
    if not (sizes := group_sizes(file, orc, stripe, uneven)):
        return unweighed
    if max(map(sum, pairwise([0, *sizes]))) > room:
        return _FEW_ROWS
    # Less one, since a batch may reach into one more group.
    groups = max(min(room, 4 * BATCH_BYTES) // max(*sizes, 1) - 1, 1)
    return min(count, room // mean, groups * (orc.row_index_stride or unweighed)) or 1


def _announce(stream: RangeFile, stripes: list[Stripe]) -> None:
    """Announce the ranges to prefetch.

    A stripe is read in many places at once, so one that is too large for memory is spooled to disk.
    """
    plan = (p for each in stripes for p in pieces(each.place.start, each.place.stop, piece_size()))
    is_large = any(len(each.place) > fetch_budget() // 2 for each in stripes)
    stream.expect(plan, fetch_budget(), spool=is_large)
