"""Reading Parquet files, cut at their row groups."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.files import BATCH_BYTES, FileSplit, arrow_errors
from rayreduce.formats.parquet.batches import Decoder, stored_columns
from rayreduce.formats.parquet.pages import bytes_of
from rayreduce.formats.partitions.input import PartitionedInputFormat
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import Names, as_records
from rayreduce.formats.rulers import count_rows
from rayreduce.formats.steps import MAX_ROWS
from rayreduce.formats.streams import BUFFER, fetch_budget, open_raw, piece_size
from rayreduce.fs.ranges import RangeFile, pieces
from rayreduce.records.arrays import leaves, to_numpy
from rayreduce.records.batch import Batch
from rayreduce.sizes import KiB, MiB

_COLUMN_BUFFER = 128 * KiB
_USUAL_FOOTER = 256 * KiB
_PAGE = MiB  # the page size of most writers
_GAP = 256 * KiB  # fetching a gap this small between two columns is faster than a second request


def _parquet_file(
    file: BinaryIO, metadata: Any = None, int96: str = "us", in_pages: bool = True, **options: Any
) -> Any:
    """A ParquetFile. With `in_pages` it reads a little at a time, and otherwise whole chunks."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(
        pa.PythonFile(file.raw, "r"),  # type: ignore[attr-defined]
        metadata=metadata,
        buffer_size=_COLUMN_BUFFER if in_pages else 0,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96,
        page_checksum_verification=True,
        **options,
    )


@contextmanager
def opened(file: BinaryIO, source: str) -> Iterator[Any]:
    """Open a ParquetFile, and name `source` in any error."""
    with arrow_errors(source, "Parquet"):
        yield _parquet_file(file)


def _first_rows(metadata: Any) -> list[int]:
    """The number of each row group's first row, and then the number of rows."""
    counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return list(accumulate(counts, initial=0))


def _places(firsts: list[int], size: int) -> list[int]:
    """Estimate where each row group starts. Some writers record wrong offsets."""
    return [size * first // (firsts[-1] + 1) for first in firsts[:-1]]


def batches(
    file: BinaryIO, parquet: Any, groups: Iterable[int], columns: Names = None, per_column: int = 0
) -> Iterator[pa.RecordBatch]:
    """Batches of 2 MiB, or of `per_column` bytes a column if that is more and memory allows."""
    width = len(columns or parquet.schema_arrow)
    size = max(2 * BATCH_BYTES, min(per_column * width, piece_size()))
    decoder = Decoder(file, parquet, columns, partial(_parquet_file, file, parquet.metadata))
    return decoder.batches(groups, size)


class ParquetInput(PartitionedInputFormat):
    """Reads Parquet files. The key is `None` and the value is a dict for each row.

    `columns` selects the columns to read. Folders such as `day=2024-03-13/` add columns, unless
    `partitioning` is false.
    """

    splittable = True
    _content = "Parquet"
    _seeks = True

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        with open_raw(whole.file or whole.source) as file, opened(file, whole.source) as parquet:
            places = _places(_first_rows(parquet.metadata), whole.length)
        return sorted({(place + size // 10) // size: place for place in reversed(places)}.values())

    def file_types(self, whole: FileSplit) -> pa.Schema | None:
        for file, split in self._opened(whole) if whole.length else ():
            with opened(file, split.source) as parquet:
                return parquet.schema_arrow
        return None

    def _fetched(self, split: FileSplit) -> Iterable[range]:
        size = split.file.size if split.file else split.end
        if split.is_whole and size <= (MiB if self.columns else piece_size()):
            return [range(size)]
        head = BUFFER if split.is_whole else 0
        footer = range(max(size - _USUAL_FOOTER, head), size)
        # Where every column is wanted, the split's first bytes need not wait for the footer.
        ahead = head if self.columns else fetch_budget() // 8
        return [
            footer,
            *pieces(
                split.start, min(split.start + ahead, split.end, footer.start), piece_size() // 2
            ),
        ]

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self._read_each(split, self.read))

    def batch_reader(self, split: FileSplit) -> Iterator[Batch]:
        """Each call costs something for each column, so a wide table has larger batches."""
        return self._read_each(split, partial(self.read, per_column=_COLUMN_BUFFER))

    def read(self, file: BinaryIO, split: FileSplit, per_column: int = 0) -> Iterator[Batch]:
        if not (size := file.seek(0, 2)):
            return
        with opened(file, split.source) as parquet:
            schema = parquet.schema_arrow
            columns = self.columns_in(split, schema.names, schema.types)
            firsts = _first_rows(parquet.metadata)
            groups = [
                group
                for group, place in enumerate(_places(firsts, size))
                if split.is_whole or split.start <= place < split.end
            ]
            if isinstance(stream := file.raw, RangeFile):  # type: ignore[attr-defined]
                stored = stored_columns(parquet, columns)
                is_large = _announce(stream, parquet.metadata, groups, stored)
                parquet = _parquet_file(file, parquet.metadata, in_pages=is_large)
            row = firsts[groups[0]] if groups else 0
            count_rows(split, range(row, firsts[groups[-1] + 1] if groups else 0))
            for reader, some in self._readers(file, parquet, groups, columns, split.source):
                for rows in batches(file, reader, some, columns, per_column):
                    rows = rows.select(list(columns)) if columns else rows
                    yield Batch.of_table(rows, range(row, row + len(rows)))
                    row += len(rows)

    def _readers(
        self, file: BinaryIO, parquet: Any, groups: list[int], columns: Names, source: str
    ) -> Iterator[tuple[Any, list[int]]]:
        """Yield a reader for each set of row groups, with the time unit that suits them.

        No Arrow unit has both the range and the precision of INT96 times.
        """
        stored = map(parquet.schema.column, stored_columns(parquet, columns))
        times = [column.path for column in stored if column.physical_type == "INT96"]
        if not times or b"org.apache.spark.version" in (parquet.metadata.metadata or {}):
            yield parquet, groups
            return
        finer = _parquet_file(file, parquet.metadata, "ns")
        for group in groups:
            is_fine = _needs_nanoseconds(parquet, finer, group, times, source)
            yield finer if is_fine else parquet, [group]


def _needs_nanoseconds(coarse: Any, fine: Any, group: int, paths: list[str], source: str) -> bool:
    """Whether a row group's times have digits below the microsecond."""

    def times(parquet: Any) -> Iterator[np.ndarray]:
        for rows in parquet.iter_batches(MAX_ROWS, [group], paths, use_threads=False):
            found = (leaf for column in rows.columns for leaf in leaves(column))
            yield from (
                to_numpy(e.drop_null(), np.int64) for e in found if pa.types.is_timestamp(e.type)
            )

    has_digits = is_far = False
    for micros, nanos in zip(times(coarse), times(fine), strict=True):
        has_digits |= bool((micros * 1000 != nanos).any())  # both sides overflow in the same way
        is_far |= bool((np.abs(micros) > np.iinfo(np.int64).max // 1000).any())
    if has_digits and is_far:
        raise RayReduceError(
            f"{source} has times with nanoseconds, and times outside the years 1677 to 2262, in "
            f"{paths}. No Arrow type holds both. Leave some out with columns=."
        )
    return has_digits


def _announce(stream: RangeFile, metadata: Any, groups: list[int], columns: list[int]) -> bool:
    """Announce the ranges to prefetch.

    Return whether a row group is so large that it is spooled.
    """
    chunks = [
        sorted((bytes_of(group.column(n)) for n in columns), key=lambda each: each.start)
        for group in map(metadata.row_group, groups)
    ]
    is_large = any(sum(map(len, each)) > fetch_budget() // 2 for each in chunks)
    wanted = (piece for each in chunks for piece in _in_reading_order(each, is_large))
    stream.expect(_joined(wanted), fetch_budget(), spool=is_large)
    return is_large


def _in_reading_order(chunks: list[range], is_large: bool) -> list[range]:
    """Order the pieces to fetch. In a large group, the columns advance together."""
    cuts = (pieces(each.start, each.stop, min(piece_size(), 2 * _PAGE)) for each in chunks)
    placed = ((n / len(cut), piece) for cut in cuts for n, piece in enumerate(cut))
    return [piece for _, piece in sorted(placed, key=lambda each: each[0] if is_large else 0)]


def _joined(wanted: Iterator[range]) -> Iterator[range]:
    size, joined = max(piece_size() // 2, 2 * _GAP), range(0)
    for piece in wanted:
        if joined and 0 <= piece.start - joined.stop <= _GAP and piece.stop - joined.start <= size:
            joined = range(joined.start, piece.stop)
        else:
            yield joined
            joined = piece
    yield joined
