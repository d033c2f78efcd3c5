"""Reading CSV, in parallel and the same at every split size."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.containers import TEXT
from rayreduce.formats.csv.formulas import ESCAPED, unescape_table
from rayreduce.formats.csv.layout import Layout, LayoutOptions, check_same_order, check_same_table
from rayreduce.formats.csv.parser import Cells, Parser, loosely
from rayreduce.formats.decoding import UTF8, can_scan, checked_encoding, scannable, undecodable
from rayreduce.formats.files import FileSplit
from rayreduce.formats.partitions.input import PartitionedInputFormat, Partitioning
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import as_records, checked_names
from rayreduce.formats.schemas import SchemaLike, checked_schema
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB, parse_size

# Less than other formats allow: a split of a file without quotes looks back this far for one.
MAX_ROW_SIZE = 16 * MiB


def checked_mark(mark: str, option: str) -> bytes:
    if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii()) or mark in "\r\n\0":
        raise RayReduceError(f"{option} must be one ASCII character but a newline, not {mark!r}.")
    return mark.encode()


@dataclass(frozen=True)
class _Following(FileSplit):
    first: tuple[str, Layout] | None = None
    """The location and layout of the first file that this format reads in the job."""
    is_beside: bool = True
    """Whether this file and the first one came from the same folder or glob."""


class CsvInput(PartitionedInputFormat):
    """Reads CSV files. The key is `None` and the value is a dict for each row.

    Fields are `str`, unless `schema` gives their column a type. In a typed column, the texts in
    `nulls` read as None. `decimal` and `day_first` say how numbers and dates are written.

    By default, `delimiter` is whichever of comma, semicolon and tab the header uses. `names`
    replaces the header's names, or supplies them if `header` is false. `skip_rows` skips lines at
    the top of each file. Rows of nothing but delimiters are skipped.
    """

    _content = TEXT
    _guesses = ()  # a folder's value is text, like any other cell
    schema: pa.Schema
    unescapes = False
    """Whether to unescape formulas in every file, whatever its job's record says."""

    def __init__(
        self,
        schema: SchemaLike | None = None,
        delimiter: str | None = None,
        *,
        header: bool = True,
        names: Iterable[str] | None = None,
        skip_rows: int | None = None,
        quote: str | None = '"',
        nulls: Iterable[str] = ("",),
        decimal: str = ".",
        day_first: bool | None = None,
        encoding: str = UTF8,
        errors: str = "strict",
        partitioning: Partitioning = True,
        max_record_size: int | str = MAX_ROW_SIZE,
    ) -> None:
        super().__init__(partitioning=partitioning)
        self.max_record_size = parse_size(max_record_size, "max_record_size")
        self.schema = checked_schema(schema) or pa.schema([])
        for field in self.schema:
            if pa.types.is_nested(field.type):
                raise RayReduceError(f"CSV cannot hold {field.type}. Read {field.name!r} as str.")
        if skip_rows is not None and (type(skip_rows) is not int or skip_rows < 0):
            raise RayReduceError(f"skip_rows must be a number of lines, not {skip_rows!r}.")
        if quote is not None and quote == delimiter:
            raise RayReduceError(f"delimiter and quote are both {quote!r}. Change one.")
        if names is None and not header:
            names = self.schema.names or None
        self.layout = LayoutOptions(
            None if delimiter is None else checked_mark(delimiter, "delimiter"),
            b"" if quote is None else checked_mark(quote, "quote"),
            bool(header),
            checked_names(names, "names"),
            skip_rows or 0,
            # With a schema, a title would fail to match its names anyway.
            doubts_header=skip_rows is None and not self.schema,
        )
        if decimal not in (".", ","):
            raise RayReduceError(f'decimal must be "." or ",", not {decimal!r}.')
        self.encoding, self.errors = checked_encoding(encoding, errors), errors
        self.splittable = can_scan(self.encoding, ',"')
        self._ending = b"\n" if self.splittable else b""
        self._lead_in = self.max_record_size + 2 * MiB  # as far as `seek_before` looks for a quote
        self._cells = Cells(
            self.schema,
            [nulls] if isinstance(nulls, str) else list(map(str, nulls)),
            decimal,
            None if day_first is None else bool(day_first),
            self.encoding if self.splittable else UTF8,
            errors,
        )

    def compare_inputs(self, inputs: list[list[FileSplit]]) -> list[list[FileSplit]]:
        """Attach the first file's header to each split, to detect files that lack a header."""
        inputs = super().compare_inputs(inputs)
        wholes = [whole for found in inputs for whole in found if whole.length]
        if len(wholes) < 2 or not self.layout.header:
            return inputs
        first = next((e for whole in wholes for e in self._headers(whole)), None)
        return [
            [_Following(**vars(whole), first=first, is_beside=is_beside) for whole in found]
            for found, is_beside in ((found, wholes[0] in found) for found in inputs)
        ]

    def _headers(self, whole: FileSplit) -> Iterator[tuple[str, Layout]]:
        for file, split in self._opened(whole):
            if layout := self._start(file, split)[1]:
                yield split.source, layout

    def _start(self, file: BinaryIO, split: FileSplit) -> tuple[BinaryIO, Layout | None, bytes]:
        file = scannable(file, split, self.encoding, self.errors, self._cells.encoding)
        decode = partial(self._decode_name, split.source)
        return file, *self.layout.read(file, split.source, decode, self.max_record_size)

    def reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return as_records(self.batch_reader(split))

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        first, is_beside = getattr(split, "first", None), getattr(split, "is_beside", True)

        def read(file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
            nonlocal first
            file, layout, head = self._start(file, split)
            if not layout:
                return
            first = first or (split.source, layout)  # for the other members of an archive
            must_agree = is_beside and not self.layout.names
            check_same_table(first[0], first[1], split.source, layout, must_agree)
            if self.layout.names:
                check_same_order(first[0], first[1], split.source, layout)
            parser = Parser(self._cells_in(split, layout), layout, split.source)
            for offset, data in self._blocks(file, split, layout, head):
                for item in parser.block(data, offset):
                    if (self.unescapes or ESCAPED in split.notes) and isinstance(item, Batch):
                        item = unescape_table(item)
                    yield item

        return self._read_each(split, read)

    def _cells_in(self, split: FileSplit, layout: Layout) -> Cells:
        """The cell options for a file, without the `schema` columns that only its folders have."""
        if not split.folder_columns:
            return self._cells
        header = set(map(loosely, layout.names))
        elsewhere = {e.name for e in split.folder_columns if loosely(e.name) not in header}
        schema = pa.schema(field for field in self.schema if field.name not in elsewhere)
        return replace(self._cells, schema=schema)

    def _blocks(
        self, file: BinaryIO, split: FileSplit, layout: Layout, head: bytes
    ) -> Iterator[tuple[int, bytes]]:
        dialect, limit = layout.dialect, self.max_record_size
        position, before = layout.start, head[layout.start :]
        if split.start > layout.start:
            position, quoted = dialect.seek_before(file, split.start, layout.start, limit)
            # The row before the split is dropped, so a made-up quote can put the scan in quotes.
            position, before = (position - 1, dialect.quote) if quoted else (position, b"")
        start, end = max(split.start, layout.start), None if split.is_whole else split.end
        read = _prefixed(before, file)
        return dialect.blocks(
            read, split.source, position=position, start=start, end=end, limit=limit
        )

    def _decode_name(self, source: str, name: bytes) -> str:
        try:
            return self._cells.to_utf8(name).decode()
        except UnicodeError as error:
            raise RayReduceError(
                f"Cannot read the header of {source}. {undecodable(self.encoding, error)}"
            ) from None


def _prefixed(prefix: bytes, file: BinaryIO) -> Callable[[int], bytes]:
    first = io.BytesIO(prefix)
    return lambda size: first.read(size) or file.read(size)
