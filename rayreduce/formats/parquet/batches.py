"""Decodes a Parquet file's row groups within a task's memory.

Arrow decodes a given number of rows, whatever their size. So each number is chosen beforehand,
from the footer, the dictionaries and the sizes of the pages to come.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.formats.parquet.pages import Page, pages_of
from rayreduce.formats.streams import task_memory, unweighed_rows
from rayreduce.records.arrays import leaves
from rayreduce.records.columns import holds_dictionary, row_sizes
from rayreduce.sizes import KiB

MAX_ROWS = 128 * 1024  # in a batch
_FEW_ENTRIES = 1024
_SMALL_DICTIONARY = 4 * KiB
_COLUMN_COST = 512  # bytes: the objects around a column of a batch, however few its rows
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def stored_columns(parquet: Any, names: Sequence[str] | None) -> list[int]:
    """The numbers of the stored columns that make up the named ones."""
    return [
        n for n, path in enumerate(parquet.reader.column_paths) if not names or path[0] in names
    ]


class _Chunk:
    """What one column of one row group takes when it is decoded, in bytes."""

    def __init__(
        self, column: Any, stored: Any, file: Any, longest: Callable[[], int] | None
    ) -> None:
        """`longest` finds the size of the largest entry in the chunk's dictionary.

        There is none if the column stays a dictionary when it is decoded.
        """
        kind, count = column.physical_type, stored.num_values
        self.is_list = column.max_repetition_level > 0
        width = column.length if kind == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(kind, 8)
        self.likely = count * width
        self.uneven = self.likely if self.is_list else 0
        """The most that may be spread unevenly over the rows."""
        self.is_sure = True
        """Whether that is certain."""
        self._unsure_rows = 0
        self._pages: Iterator[Page] = iter(())
        self._rows, self._sizes, self._entry = [0], [0], 0  # before each page that has been seen
        if kind != "BYTE_ARRAY":
            return
        self.uneven = self.likely = self.likely + stored.total_uncompressed_size
        if "DELTA_BYTE_ARRAY" in stored.encodings:  # whose values share their starts
            self.is_sure, self._unsure_rows = False, count
        self._pages = pages_of(file, stored)
        if (first := next(self._pages, None)) and not first.is_dictionary:
            self._pages = chain([first], self._pages)
        elif first and first.values and longest:
            mean, self._entry = first.size // first.values, first.size - 4 * first.values
            if self._entry > _SMALL_DICTIONARY and self._entry * count > _room():
                if first.values <= max(_FEW_ENTRIES, count // 64):
                    self._entry = longest()
                else:  # it would take too long to decode twice
                    self._entry, self.is_sure = mean, False
            self.likely = max(self.likely, count * mean)
            self.uneven += count * self._entry

    def most(self, start: int, stop: int) -> int:
        """For these rows of a column that is no list. It may err by the page at each end."""
        self._read_pages(stop)
        return self._before(stop) - self._before(start)

    def is_sure_from(self, row: int) -> bool:
        """The pages that use a dictionary come first."""
        self._read_pages(row + 1)
        return row >= self._unsure_rows

    def _read_pages(self, stop: int) -> None:
        while self._rows[-1] < stop and (page := next(self._pages, None)):
            size = page.values * self._entry if page.uses_dictionary else page.size
            self._rows.append(self._rows[-1] + page.values)
            self._sizes.append(self._sizes[-1] + size)
            if page.uses_dictionary and not self.is_sure:
                self._unsure_rows = max(self._unsure_rows, self._rows[-1])

    def _before(self, row: int) -> int:
        rows, sizes = self._rows, self._sizes
        if (after := bisect_right(rows, row)) == len(rows):
            return sizes[-1]
        share = (row - rows[after - 1]) / (rows[after] - rows[after - 1])
        return int(sizes[after - 1] + share * (sizes[after] - sizes[after - 1]))


def _room() -> int:
    return task_memory() // 8


class _Steps:
    """How many rows of a row group to decode at a time, for batches of `size` bytes."""

    def __init__(self, chunks: list[_Chunk], rows: int, size: int) -> None:
        mean = sum(chunk.likely for chunk in chunks) // max(rows, 1) + 1
        self._usual = max(min(size // mean, MAX_ROWS), 1)
        may_overflow = sum(chunk.uneven for chunk in chunks) > _room()
        uneven = [chunk for chunk in chunks if chunk.uneven and may_overflow]
        self._paged = [chunk for chunk in uneven if not chunk.is_list]
        self._unsure = [chunk for chunk in chunks if not chunk.is_sure]
        if any(chunk.is_list for chunk in uneven + self._unsure):  # whose pages count no rows
            self._usual = min(self._usual, unweighed_rows())

    def at(self, row: int) -> int:
        count, room = self._usual, _room()
        if count > unweighed_rows() and not all(each.is_sure_from(row) for each in self._unsure):
            count = unweighed_rows()
        while count > 1 and sum(chunk.most(row, row + count) for chunk in self._paged) > room:
            count //= 2
        return count


class Decoder:
    def __init__(
        self, file: BinaryIO, parquet: Any, names: Sequence[str] | None, reopen: Callable[..., Any]
    ) -> None:
        """`reopen` gives another ParquetFile on `file`, with the options that it is passed."""
        self._file = file.raw  # type: ignore[attr-defined]
        self._parquet, self._names, self._reopen = parquet, names, reopen
        self._columns = {n: parquet.schema.column(n) for n in stored_columns(parquet, names)}
        fields = (field for field in parquet.schema_arrow if not names or field.name in names)
        self._coded = {field.name: field.type for field in fields if holds_dictionary(field.type)}

    def batches(self, groups: Iterable[int], size: int) -> Iterator[pa.RecordBatch]:
        """Of about `size` bytes. Smaller steps are joined."""
        held: list[pa.RecordBatch] = []
        filled = count = 0
        for rows in (rows for group in groups for rows in self._decoded(group, size)):
            added = rows.get_total_buffer_size() + _COLUMN_COST * rows.num_columns
            is_full = filled + added > size or 4 * added >= size or count + len(rows) > MAX_ROWS
            if held and (is_full or self._coded):  # joined dictionaries may outgrow their indices
                yield _drained(held)
                filled = count = 0
            held.append(rows)
            filled, count = filled + added, count + len(rows)
            if 4 * added >= size:  # and so not worth a copy
                yield _drained(held)
                filled = count = 0
        if held:
            yield _drained(held)

    def _decoded(self, group: int, size: int) -> Iterator[pa.RecordBatch]:
        stored, reader = self._parquet.metadata.row_group(group), self._parquet.reader
        chunks = [self._chunk(group, number, stored.column(number)) for number in self._columns]
        steps, row = _Steps(chunks, stored.num_rows, size), 0
        chosen = list(self._columns) if self._names else None
        for rows in reader.iter_batches(steps.at(0), [group], chosen, use_threads=False):
            yield rows
            row += len(rows)
            reader.set_batch_size(steps.at(row))

    def _chunk(self, group: int, number: int, stored: Any) -> _Chunk:
        column = self._columns[number]
        is_category = pa.types.is_dictionary(self._coded.get(column.path, pa.null()))
        longest = None if is_category else partial(self._longest_entry, group, number)
        return _Chunk(column, stored, self._file, longest)

    def _longest_entry(self, group: int, number: int) -> int:
        """Arrow gives a whole dictionary with the first row."""
        reader = self._reopen(read_dictionary=[number]).reader
        first = next(reader.iter_batches(1, [group], [number], use_threads=False))
        found = (leaf for leaf in leaves(first.column(0)) if pa.types.is_dictionary(leaf.type))
        sizes = (row_sizes(leaf.dictionary) for leaf in found if len(leaf.dictionary))
        return max((int(np.max(each)) for each in sizes), default=0)


def _drained(held: list[pa.RecordBatch]) -> pa.RecordBatch:
    rows = held[0] if len(held) == 1 else pa.concat_batches(held)
    held.clear()
    return rows
