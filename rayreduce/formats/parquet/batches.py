"""Decodes a Parquet file's row groups within a task's memory.

Arrow decodes a given number of rows, whatever their size. So each number is chosen beforehand,
from the footer, the dictionaries and the sizes of the pages to come.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, takewhile
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.formats.parquet.lists import fitting_rows
from rayreduce.formats.parquet.pages import Page, longest_entry, pages_of
from rayreduce.formats.steps import MAX_ROWS, joined
from rayreduce.formats.streams import task_memory, unweighed_rows
from rayreduce.records.arrays import leaves
from rayreduce.records.columns import holds_dictionary, row_sizes
from rayreduce.sizes import KiB, MiB

_SMALL_DICTIONARY = 4 * KiB
_LIST_ROOM = 4 * MiB  # the least memory for each column of lists: a few pages
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def stored_columns(parquet: Any, names: Sequence[str] | None) -> list[int]:
    """The numbers of the stored columns that make up the named ones."""
    return [
        n for n, path in enumerate(parquet.reader.column_paths) if not names or path[0] in names
    ]


class _Chunk:
    """Estimates the decoded size, in bytes, of one column of one row group."""

    def __init__(
        self,
        column: Any,
        stored: Any,
        file: Any,
        longest: Callable[[], int] | None,
        is_vector: bool,
    ) -> None:
        """`longest` finds the size of the largest entry in the chunk's dictionary.

        It is None if the column stays a dictionary when decoded. A vector is a list of fixed
        length.
        """
        kind, count = column.physical_type, stored.num_values
        self.is_list = column.max_repetition_level > 0
        width = column.length if kind == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(kind, 8)
        self.likely = count * width
        self.uneven = self.likely if self.is_list and not is_vector else 0
        """An upper bound on the bytes that may be spread unevenly over the rows."""
        # This encoding shares prefixes, so its pages understate the size.
        self.is_sure = "DELTA_BYTE_ARRAY" not in stored.encodings
        """Whether `uneven` is a reliable bound."""
        self._column, self._stored, self._file, self._width = column, stored, file, width
        self._pages: Iterator[Page] = iter(())
        # `_rows` and `_sizes` are running totals over the pages read so far.
        self._rows, self._sizes, self._entry = [0], [0], 0
        if kind != "BYTE_ARRAY":
            return
        self.uneven = self.likely = self.likely + stored.total_uncompressed_size
        self._pages = pages_of(file, stored)
        if (first := next(self._pages, None)) and not first.is_dictionary:
            self._pages = chain([first], self._pages)
        elif first and first.values and longest:
            mean, self._entry = first.size // first.values, first.size - 4 * first.values
            is_loose = self._entry > _SMALL_DICTIONARY or self.is_list
            if is_loose and self._entry * count > _room():
                if _has_repeats(pages_of(file, stored)):
                    self._entry = longest_entry(file, stored, first) or longest()
                else:
                    self._entry = mean
            self.likely = max(self.likely, count * mean)
            self.uneven += count * self._entry

    def most(self, start: int, stop: int) -> int:
        """The most bytes that these rows take, give or take a page at each end. Not for lists."""
        self._read_pages(stop)
        return self._before(stop) - self._before(start)

    def fitting_rows(self, room: int) -> int:
        """How many rows of a column of lists are sure to fit."""
        pages = (page for page in pages_of(self._file, self._stored) if not page.is_dictionary)
        sized = ((page, page.values * self._width + self._size(page)) for page in pages)
        depth = self._column.max_repetition_level
        return fitting_rows(self._file, self._stored, depth, sized, room) or unweighed_rows()

    def _size(self, page: Page) -> int:
        """The page's decoded size beyond the fixed width of each value."""
        if self._column.physical_type != "BYTE_ARRAY":
            return 0
        return page.values * self._entry if page.uses_dictionary else page.size

    def _read_pages(self, stop: int) -> None:
        while self._rows[-1] < stop and (page := next(self._pages, None)):
            self._rows.append(self._rows[-1] + page.values)
            self._sizes.append(self._sizes[-1] + self._size(page))

    def _before(self, row: int) -> int:
        rows, sizes = self._rows, self._sizes
        if (after := bisect_right(rows, row)) == len(rows):
            return sizes[-1]
        share = (row - rows[after - 1]) / (rows[after] - rows[after - 1])
        return int(sizes[after - 1] + share * (sizes[after] - sizes[after - 1]))


def _has_repeats(pages: Iterator[Page]) -> bool:
    """Whether more values use a chunk's dictionary than it has entries."""
    entries = next(pages).values
    coded = takewhile(attrgetter("uses_dictionary"), pages)
    return any(count > entries for count in accumulate(page.values for page in coded))


def _room() -> int:
    return task_memory() // 8


class _Steps:
    """How many rows of a row group to decode at a time, for batches of `size` bytes."""

    def __init__(self, chunks: list[_Chunk], rows: int, size: int) -> None:
        mean = sum(chunk.likely for chunk in chunks) // max(rows, 1) + 1
        self._usual = max(min(size // mean, MAX_ROWS), 1)
        total = sum(chunk.uneven for chunk in chunks)
        uneven = [chunk for chunk in chunks if chunk.uneven and total > _room()]
        self._paged = [chunk for chunk in uneven if not chunk.is_list]
        for chunk in uneven:
            share = max(_room() * chunk.uneven // total, min(_LIST_ROOM, _room()))
            if chunk.is_list and chunk.uneven > share:
                self._usual = min(self._usual, chunk.fitting_rows(share))
        if not all(chunk.is_sure for chunk in chunks):
            self._usual = min(self._usual, unweighed_rows())

    def at(self, row: int) -> int:
        count, room = self._usual, _room()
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
        fields = [field for field in parquet.schema_arrow if not names or field.name in names]
        vectors = {field.name for field in fields if pa.types.is_fixed_size_list(field.type)}
        self._vectors = {
            number
            for number, path in enumerate(parquet.reader.column_paths)
            if path[0] in vectors and parquet.schema.column(number).max_repetition_level == 1
        }
        self._coded = {field.name: field.type for field in fields if holds_dictionary(field.type)}

    def batches(self, groups: Iterable[int], size: int) -> Iterator[pa.RecordBatch]:
        """Yield batches of about `size` bytes, joining smaller ones."""
        steps = (rows for group in groups for rows in self._decoded(group, size))
        # Joined dictionaries may outgrow their indices.
        return steps if self._coded else joined(steps, size)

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
        return _Chunk(column, stored, self._file, longest, number in self._vectors)

    def _longest_entry(self, group: int, number: int) -> int:
        """Arrow gives a whole dictionary with the first row."""
        reader = self._reopen(read_dictionary=[number]).reader
        first = next(reader.iter_batches(1, [group], [number], use_threads=False))
        found = (leaf for leaf in leaves(first.column(0)) if pa.types.is_dictionary(leaf.type))
        sizes = (row_sizes(leaf.dictionary) for leaf in found if len(leaf.dictionary))
        return max((int(np.max(each)) for each in sizes), default=0)
