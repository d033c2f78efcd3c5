"""Inputs of rows, to which folders such as `day=2024-03-13/` add their columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.files import FileInputFormat, FileSplit
from rayreduce.formats.partitions.finding import TURN_OFF, Found, folder_texts, texts_by_column
from rayreduce.formats.partitions.folders import FolderColumn
from rayreduce.formats.partitions.types import GUESSES, inferred_type, partition_types
from rayreduce.formats.partitions.values import are_spelled_as, parse
from rayreduce.formats.rows import Names, check_columns, checked_names
from rayreduce.formats.schemas import SchemaLike, checked_schema, plain
from rayreduce.fs.uris import name_of
from rayreduce.records.arrays import take
from rayreduce.records.batch import Batch
from rayreduce.records.columns import arrow_values

Partitioning: TypeAlias = bool | SchemaLike
Types = Mapping[str, pa.DataType]


class PartitionedInputFormat(FileInputFormat):
    """The base of input formats whose files get extra columns from their folders.

    Those columns are decided when the files are found, and travel with each split. If a file has
    such a column itself, its own values win.
    """

    columns: Names = None
    """If set, the only columns to give, in this order."""
    schema: pa.Schema | None = None
    partitioning: bool | pa.Schema = True

    _guesses = GUESSES
    _fills_nulls = False
    """Whether a folder's value replaces nulls, for a format where null may mean absent."""

    def __init__(
        self, columns: Iterable[str] | None = None, *, partitioning: Partitioning = True
    ) -> None:
        super().__init__()
        self.columns = checked_names(columns, "columns")
        if not isinstance(partitioning, bool | Mapping | pa.Schema):
            raise RayReduceError(
                'partitioning must be True, False, or types such as {"day": str}, not '
                f"{partitioning!r}."
            )
        is_flag = isinstance(partitioning, bool)
        self.partitioning = partitioning if is_flag else checked_schema(partitioning) or True

    def file_types(self, whole: FileSplit) -> pa.Schema | None:
        """The types of the columns in a file, where they are known before its rows are read."""
        return self.schema

    def column_types(self, whole: FileSplit) -> pa.Schema | None:
        stored = self.file_types(whole)
        if not whole.folder_columns:
            return stored
        fields = {each.name: pa.field(each.name, each.kind) for each in whole.folder_columns}
        return pa.schema((fields | {field.name: field for field in stored or ()}).values())

    def find(self, source: str) -> Sequence[FileSplit]:
        wholes = super().find(source)
        if self.partitioning is False or not wholes:
            return wholes
        given = () if self.partitioning is True else self.partitioning
        declared = {field.name: plain(field.type) for field in (*(self.schema or ()), *given)}
        found = folder_texts(source, wholes, {*declared, *(self.columns or ())})
        texts = texts_by_column(found, source)
        if unknown := [field.name for field in given if field.name not in texts]:
            raise RayReduceError(
                f"partitioning names {unknown[0]!r}, but no folder of {source} does. Correct it."
            )
        if not texts:
            return wholes
        wholes = _with_columns(wholes, found, dict.fromkeys(texts, pa.string()))
        types = {
            name: declared[name] if name in declared else self._type(name, some, wholes, found)
            for name, some in texts.items()
        }
        return _with_columns(wholes, found, types)

    def _type(
        self, name: str, texts: list[str], wholes: Sequence[FileSplit], found: Sequence[Found]
    ) -> pa.DataType:
        parts = [
            whole
            for whole, each in zip(wholes, found, strict=True)
            if name in each and (each[name] is not None or not texts)
            if whole.length and name_of(whole.source).startswith("part-")
        ]
        kind = self.recorded_type(name, parts) if parts else None
        # Another run, or another program, may have added folders of another type.
        if kind is not None and kind != pa.null() and are_spelled_as(texts, kind):
            return kind
        return inferred_type(texts, self._guesses)

    def recorded_type(self, name: str, parts: Sequence[FileSplit]) -> pa.DataType | None:
        """The type that a folder's column had when `partition_by` wrote these files, if it did."""
        types = partition_types(self.file_types(parts[0]))
        return types.field(name).type if name in types.names else None

    def compare_inputs(self, inputs: list[list[FileSplit]]) -> list[list[FileSplit]]:
        """Give all of a job's inputs in this format the same folder columns, in the same types."""
        kinds: dict[str, set[pa.DataType]] = {}
        found = [[{e.name: e.text for e in w.folder_columns} for w in wholes] for wholes in inputs]
        texts = texts_by_column([each for some in found for each in some], "the inputs")
        if len(inputs) < 2 or not texts:
            return inputs
        for column in {e for wholes in inputs for whole in wholes for e in whole.folder_columns}:
            if column.text is not None or not texts[column.name]:
                kinds.setdefault(column.name, set()).add(column.kind)
        types = {name: self._common_type(kinds[name], some) for name, some in texts.items()}
        return [_with_columns(*each, types) for each in zip(inputs, found, strict=True)]

    def _common_type(self, kinds: set[pa.DataType], texts: list[str]) -> pa.DataType:
        if len(kinds) == 1:
            return next(iter(kinds))
        return pa.string() if pa.string() in kinds else inferred_type(texts, self._guesses)

    def columns_in(
        self, split: FileSplit, names: list[str], types: Sequence[pa.DataType] = ()
    ) -> Names:
        """Which of a file's columns to read, or None for all.

        If only folder columns are wanted, one column is read just to count the rows. It is an
        integer column if `types` shows one.
        """
        elsewhere = {each.name for each in split.folder_columns}.difference(names)
        wanted = self.columns and tuple(e for e in self.columns if e not in elsewhere)
        check_columns(wanted, names, split.source)
        if wanted == () and names:
            narrow = (n for n, t in zip(names, types, strict=False) if pa.types.is_integer(t))
            return (next(narrow, names[0]),)
        return wanted

    def _read_each(
        self, split: FileSplit, read: Callable[[BinaryIO, FileSplit], Iterable[Any]]
    ) -> Iterator[Any]:
        items = super()._read_each(split, read)
        if not split.folder_columns:
            return items
        add = _FolderColumnAdder(split, self.columns, self._fills_nulls)
        return (add(item) if isinstance(item, Batch) and len(item) else item for item in items)


def _with_columns(
    wholes: Sequence[FileSplit], found: Sequence[Found], types: Types
) -> list[FileSplit]:
    """Give each split its folder columns. A file with no folder for a column gets null."""

    @cache
    def columns(*texts: str | None) -> tuple[FolderColumn, ...]:
        return tuple(map(FolderColumn, types, texts, types.values()))

    return [
        replace(whole, folder_columns=columns(*map(each.get, types)))
        for whole, each in zip(wholes, found, strict=True)
    ]


class _FolderColumnAdder:
    """Adds the folders' columns to the batches of one file."""

    def __init__(self, split: FileSplit, wanted: Names, fills_nulls: bool) -> None:
        self._source, self._wanted, self._fills_nulls = split.source, wanted, fills_nulls
        self._columns = [e for e in split.folder_columns if not wanted or e.name in wanted]
        self._value = cache(self._parsed)

    def _parsed(self, column: FolderColumn) -> pa.Array:
        try:
            return parse([column.text], column.kind)
        except ValueError:
            raise RayReduceError(
                f"A folder of {self._source} gives the column {column.name!r} the value "
                f"{brief(column.text)}, which is not {column.kind}. Change the type. {TURN_OFF}"
            ) from None

    def __call__(self, batch: Batch) -> Batch:
        if batch.is_objects:
            return self._objects(batch)
        return self._table(batch) if batch.is_table else batch

    def _table(self, batch: Batch) -> Batch:
        columns = dict(zip(batch.values.type.names, batch.values.flatten(), strict=True))
        for each in self._columns:
            own = columns.get(each.name)
            if own is None or (self._fills_nulls and own.type == pa.null()):
                columns[each.name] = take(self._value(each), np.zeros(len(batch), np.int64))
            elif self._fills_nulls and own.null_count and own.type == each.kind:
                columns[each.name] = own.fill_null(self._value(each)[0])
        names = list(self._wanted or columns)
        rows = pa.RecordBatch.from_arrays([columns[name] for name in names], names)
        return Batch.of_table(rows, batch.offsets)

    def _objects(self, batch: Batch) -> Batch:
        keys, rows = batch.objects()
        dicts = [row for row in rows if type(row) is dict]
        for each in self._columns:
            if lacking := [row for row in dicts if each.name not in row]:
                name, (value,) = each.name, arrow_values(self._value(each))
                for row in lacking:
                    row[name] = value
        if self._wanted:
            rows = [{name: row[name] for name in self._wanted} for row in rows]
        return Batch.of(keys, rows, batch.offsets)
