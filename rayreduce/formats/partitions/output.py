"""`partition_by=`: a part in a folder for each value of some columns, which the part leaves out."""

import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import repeat
from operator import contains

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import FileOutputFormat
from rayreduce.formats.partitions.folders import check_name, note_for, path_for
from rayreduce.formats.partitions.values import Texts, spell
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.rows import Column, Names, Row, checked_names
from rayreduce.formats.schemas import merge_schemas, to_arrow
from rayreduce.formats.spool import Spool, check_unused, same_folder
from rayreduce.fs.uris import is_local, join
from rayreduce.records.arrays import from_numpy, take, to_numpy
from rayreduce.records.batch import Batch

Separated = tuple[Mapping[str, Column], pa.RecordBatch]
"""Some rows' partition columns, and the rest of them in the form that the format stores."""


class PartitionedOutputFormat(FileOutputFormat, ABC):
    """An output of rows, which may be partitioned."""

    columns: Names = None
    partition_by: tuple[str, ...] = ()
    record_notes: tuple[str, ...] = ()

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        compression: str | None = None,
        directory: Directory | None = None,
        partition_by: Iterable[str] | None = None,
    ) -> None:
        super().__init__(compression=compression, directory=directory)
        self.columns = checked_names(columns, "columns")
        if isinstance(partition_by, str):
            partition_by = [partition_by]
        if partition_by not in (None, [], ()):
            self.partition_by = checked_names(partition_by, "partition_by") or ()
            self.record_notes = (note_for(self.partition_by),)
            self._check_arguments()

    def _check_arguments(self) -> None:
        if self.directory is not None:
            raise RayReduceError("partition_by and directory both choose the folders. Give one.")
        for name in self.partition_by:
            check_name(name)
        if self.columns:
            self.check_columns(self.columns, "The output")

    @property
    def file_columns(self) -> Names:
        return self.columns and tuple(e for e in self.columns if e not in self.partition_by)

    def check_columns(self, names: Iterable[str], owner: str = "A batch") -> None:
        names = list(names)
        if missing := [name for name in self.partition_by if name not in names]:
            raise RayReduceError(
                f"{owner} has no column {missing[0]!r} for partition_by, only {brief(names)}. "
                "Correct the name, or add the column, with None where there is no value."
            )
        if len(names) == len(self.partition_by):
            raise RayReduceError(
                f"{owner} has no columns but those of partition_by, {brief(names)}, which leaves "
                "nothing for the files. Add a column, or partition by fewer."
            )

    def check_rows(self, rows: Sequence[Row]) -> None:
        """Check each row separately, so that the outcome does not depend on the batching."""
        have_all = all(all(map(contains, rows, repeat(name))) for name in self.partition_by)
        if not have_all or min(map(len, rows)) == len(self.partition_by):
            for row in rows:
                self.check_columns(row, f"The row {brief(row)}")

    @abstractmethod
    def separate(self, batch: Batch) -> Iterator[Separated]: ...

    def partition_column(self, name: str, column: Column) -> pa.Array:
        return to_arrow(name, column)

    def part_name(self, name: str, types: pa.Schema, texts: Texts) -> str:
        """The part's name in one folder, without extension. `types` has the partition columns."""
        return name

    @abstractmethod
    def write_partition(
        self, location: str, types: pa.Schema, rows: Iterator[pa.RecordBatch]
    ) -> None:
        """Write a file from what `separate` gave."""

    def writer(self, folder: str, name: str) -> RecordWriter:
        return _Writer(self, folder, name) if self.partition_by else super().writer(folder, name)

    def check_parts(self, files: Sequence[str]) -> None:
        """Refuse, by their names alone, parts that cannot be published together."""
        if self.partition_by and files and is_local(files[0]):
            _check_spellings(files, len(self.partition_by))


def _check_spellings(files: Sequence[str], depth: int) -> None:
    """Some disks would take `k=a` and `k=A` for one folder, and so change one of the values."""
    spellings: dict[str, str] = {}
    for file in files:
        root, *steps, _ = file.rsplit("/", depth + 1)
        for path in ("/".join(steps[: n + 1]) for n in range(depth)):
            first = spellings.setdefault(unicodedata.normalize("NFD", path).casefold(), path)
            other = join(root, first)
            if (
                first != path
                and os.path.exists(other)
                and os.path.samefile(other, join(root, path))
            ):
                raise same_folder(path, "partition_by")


class _Writer:
    def __init__(self, format: PartitionedOutputFormat, folder: str, name: str) -> None:
        self._format, self._folder, self._name = format, folder, name
        self._types = pa.schema([])
        self._numbers: dict[Texts, int] = {}
        self._spool = Spool()

    def write(self, batch: Batch) -> None:
        format = self._format
        for columns, rows in format.separate(batch) if len(batch) else ():
            typed = {n: format.partition_column(n, columns[n]) for n in format.partition_by}
            types = pa.schema((name, column.type) for name, column in typed.items())
            if types != self._types:
                _check_types(types)
                self._types = merge_schemas([self._types, types])
            groups, examples = _groups(typed.values())
            texts = (_spelled(name, take(column, examples)) for name, column in typed.items())
            numbers = np.fromiter(map(self._number, zip(*texts, strict=True)), np.int64)
            self._spool.add(rows, numbers[groups])

    def _number(self, texts: Texts) -> int:
        if (number := self._numbers.get(texts)) is None:
            path_for(self._format.partition_by, texts)  # fail early on a bad folder name
            number = self._numbers[texts] = len(self._numbers)
        return number

    def close(self) -> None:
        format, files = self._format, []
        with closing(self._spool):
            for texts, number in self._numbers.items():
                path = path_for(format.partition_by, texts)
                name = format.file_name(format.part_name(self._name, self._types, texts))
                files.append(location := join(self._folder, path, name))
                check_unused(location, path, "partition_by")
                format.write_partition(location, self._types, self._spool.rows_for(number))
        format.check_parts(files)


def _check_types(types: pa.Schema) -> None:
    for field in types:
        _spelled(field.name, pa.nulls(0, field.type))


def _spelled(name: str, column: pa.Array) -> Texts:
    try:
        return spell(column)
    except ValueError as error:
        raise RayReduceError(
            f"partition_by cannot use the column {name!r}: {error}. Convert it to text, a number "
            "or a date."
        ) from None


def _groups(columns: Iterable[pa.Array]) -> tuple[Offsets, Offsets]:
    """Group equal rows. Return each row's group number, and an example row for each group."""
    first, *others = columns
    groups, count = _numbered(first)
    for column in others:
        numbers, size = _numbered(column)
        groups, count = _numbered(from_numpy(groups * size + numbers))
    examples = np.empty(count, np.int64)
    examples[groups] = np.arange(len(groups))
    return groups, examples


def _numbered(column: pa.Array) -> tuple[Offsets, int]:
    if column.null_count == len(column):
        return np.zeros(len(column), np.int64), 1
    column = getattr(column, "storage", column)
    # Arrow cannot hash some of these types.
    if pa.types.is_decimal(column.type) or column.type == pa.float16():
        column = column.cast(pa.string())
    encoded = column.dictionary_encode(null_encoding="encode")
    return to_numpy(encoded.indices, np.int32).astype(np.int64), len(encoded.dictionary)
