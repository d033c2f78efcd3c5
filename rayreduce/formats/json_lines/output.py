"""Writing JSON lines."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.formats.buffers import adjacent, concatenate, content
from rayreduce.formats.json_lines.objects import JsonLinesInput
from rayreduce.formats.json_lines.partitions import check_one_type, tagged_name
from rayreduce.formats.json_lines.printing import object_pieces, print_json_lines
from rayreduce.formats.json_lines.tables import as_unsigned
from rayreduce.formats.lines import LF
from rayreduce.formats.partitions.output import PartitionedOutputFormat, Separated
from rayreduce.formats.partitions.values import Texts
from rayreduce.formats.rows import Column, Row, arrow_columns, pieces_for, rows_of, transpose
from rayreduce.formats.schemas import to_arrow, unfit
from rayreduce.formats.streams import create_file
from rayreduce.records.batch import Batch
from rayreduce.records.columns import PICKLED, to_python


class JsonLinesOutput(PartitionedOutputFormat):
    """Writes JSON lines in UTF-8, with one object for each record."""

    _extension = ".jsonl"

    def write(self, file: BinaryIO, batch: Batch) -> None:
        for some in pieces_for(batch, self.columns):
            if (columns := arrow_columns(some, self.columns)) is None:
                file.write(print_json_lines(rows_of(some, self.columns)))
            else:
                file.write(content(_lines_of_columns(columns)).data)

    def separate(self, batch: Batch) -> Iterator[Separated]:
        names = self.partition_by
        for some in pieces_for(batch, self.columns):
            if (columns := arrow_columns(some, self.columns)) is None:
                self.check_rows(rows := rows_of(some, self.columns))
                chosen = transpose(rows, names)
                lines = _lines_of_rows([{n: row[n] for n in row if n not in names} for row in rows])
            else:
                self.check_columns(columns)
                taken = {name: columns.pop(name) for name in names}
                chosen = {n: to_python(c) if c.type == PICKLED else c for n, c in taken.items()}
                lines = _lines_of_columns(columns)
            yield chosen, pa.record_batch([lines], ["line"])

    def partition_column(self, name: str, column: Column) -> pa.Array:
        typed = to_arrow(name, column)
        if not (pa.types.is_decimal(typed.type) and isinstance(column, list)):
            return typed
        try:  # store long integers as integers: decimals would read back as text
            return typed if Decimal in map(type, column) else as_unsigned(typed)
        except ValueError as error:
            raise unfit(name, error) from None

    def part_name(self, name: str, types: pa.Schema, texts: Texts) -> str:
        return tagged_name(name, types, texts)

    def write_partition(
        self, location: str, types: pa.Schema, rows: Iterator[pa.RecordBatch]
    ) -> None:
        with create_file(location, self.compression) as file:
            for some in rows:
                file.write(content(some["line"]).data)

    def check_parts(self, files: Sequence[str]) -> None:
        super().check_parts(files)
        if self.partition_by:
            check_one_type(files, len(self.partition_by))

    def empty_schema(self) -> pa.Schema:
        names = [*(self.file_columns or ()), *self.partition_by]
        return pa.schema([(name, pa.null()) for name in names])

    def input_format(self) -> JsonLinesInput:
        return JsonLinesInput(partitioning=bool(self.partition_by))


def _lines_of_columns(columns: Mapping[str, pa.Array]) -> pa.Array:
    *pieces, last = object_pieces(columns)
    return concatenate([*pieces, last + b"\n"])


def _lines_of_rows(rows: Sequence[Row]) -> pa.Array:
    data = print_json_lines(rows)
    ends = (np.frombuffer(data, np.uint8) == LF).nonzero()[0] + 1
    return adjacent(data, np.append(0, ends))
