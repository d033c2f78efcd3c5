"""JSON lines straight to Arrow, with none of the coercions that Arrow's inference would make."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import is_utf8
from rayreduce.formats.decoding import UTF8, undecodable
from rayreduce.formats.lines import Lines
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import MAX_COLUMNS
from rayreduce.formats.schemas import merge_schemas
from rayreduce.records.batch import Batch

_MAX_CELLS = 4_000_000  # in a batch, where each row has a cell for every field of the others
_INFERRED_ROWS = 1024
_EXACT = 2**53  # past this, a float may not hold an int
_LONG_INT = re.compile(rb"[:,\[]\s*(-?\d{16,300})\s*(?=[,\]}])")


def parse_line(line: bytes, offset: int, errors: str) -> dict[str, Any] | BadRecord | None:
    """A line's object, or None if it is blank. This parser is slow, but reads `NaN` too."""
    try:
        text = line.decode(UTF8, errors)
        if not text.strip():
            return None
        if isinstance(row := json.loads(text), dict):
            return row
        problem = "is JSON, but not an object"
    except UnicodeError as error:
        return BadRecord(offset, undecodable(UTF8, error))
    except ValueError as error:
        problem = f"is not JSON ({error})".replace("line 1 column", "column")
    return BadRecord(
        offset,
        f"The line {brief(text)} {problem}. Each line must hold one whole object; "
        "for a file that is one document, use WholeFileInput.",
    )


class TableParser:
    """Parses with the schema so far, and widens it when a line has a new field or type."""

    def __init__(self, schema: pa.Schema | None, errors: str) -> None:
        self._fixed, self._errors = schema is not None, errors
        self._schema = schema or pa.schema([])

    def learn(self, lines: Lines) -> None:
        for _ in self.batches(lines):
            pass

    def batches(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        """The lines in as few batches as will parse, found by halving."""
        if not lines:
            return
        if len(lines) * _width(self._schema) <= _MAX_CELLS or len(lines) == 1:
            try:
                rows = self._parse(lines)
            except (pa.ArrowException, ValueError) as error:
                if len(lines) == 1:
                    yield from self._alone(lines, error)
                    return
            else:
                yield Batch.of_table(rows, lines.offsets)
                return
        middle = min(len(lines) // 2, _INFERRED_ROWS) if not self._schema else len(lines) // 2
        yield from self.batches(lines[:middle])
        yield from self.batches(lines[middle:])

    def _parse(self, lines: Lines) -> pa.RecordBatch:
        if not _look_like_objects(lines):  # Arrow takes null, or an object over several lines
            raise ValueError("the lines are not one object each")
        data = lines.data[lines.starts[0] : lines.ends[-1]]
        if not is_utf8(data):
            data = data.decode(UTF8, self._errors).encode()
        schema = self._schema
        try:
            table = _read(data, schema, "ignore" if self._fixed else "error")
        except pa.ArrowInvalid:
            if self._fixed or len(lines) > _INFERRED_ROWS:
                raise
            schema = self._widened(_read(data, None, "infer").schema)
            table = _read(data, schema, "error")
        if len(table) != len(lines):  # Arrow takes several objects on a line
            raise ValueError("the lines are not one object each")
        rows = table.combine_chunks().to_batches()[0]
        if not self._fixed and _rounds_an_int(rows.columns, data):
            raise ValueError("an integer is too large for its column")
        self._schema = schema
        return rows

    def _widened(self, inferred: pa.Schema) -> pa.Schema:
        found = {field.name: field.with_type(_as_written(field.type)) for field in inferred}
        fields = {field.name: field for field in self._schema}
        for name, field in found.items():
            try:
                fields[name] = merge_schemas(
                    pa.schema([f]) for f in (fields.get(name, field), field)
                )[0]
            except RayReduceError:  # the field has changed its type for good, or for a while
                fields[name] = field
        schema = pa.schema(fields.values())
        if _width(schema) > MAX_COLUMNS:
            raise RayReduceError(
                f"The JSON lines have more than {MAX_COLUMNS:,} different fields, too many for a "
                "table. Choose some with JsonLinesInput(schema=), or use a mapper of records."
            )
        return schema

    def _alone(self, line: Lines, error: Exception) -> Iterator[Batch | BadRecord]:
        """A line that did not parse. Whether it is bad must not depend on those before it."""
        row = parse_line(next(iter(line)), offset := int(line.offsets[0]), self._errors)
        if isinstance(row, BadRecord):
            yield row
        elif row is not None and self._schema and not self._fixed:
            yield from TableParser(None, self._errors).batches(line)
        elif row is not None:
            cause = str(error).removeprefix("JSON parse error: ").removesuffix(" in row 0")
            yield BadRecord(
                offset,
                f"The object {brief(row)} does not fit a table's columns ({brief(cause)}). Give "
                "JsonLinesInput a schema= that it fits, or read it as records without one.",
            )


def _look_like_objects(lines: Lines) -> bool:
    view = np.frombuffer(lines.data, np.uint8)
    unusual = (view[lines.starts] != ord("{")) | (view[lines.ends - 1] != ord("}"))
    return all(line[:1] + line[-1:] == b"{}" for line in map(bytes.strip, lines[unusual]))


def _read(data: bytes, schema: pa.Schema | None, unexpected: str) -> pa.Table:
    from pyarrow import json as arrow_json

    return arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior=unexpected),
    )


def _as_written(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text that looks like a date for one."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_written(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _width(kind: pa.Schema | pa.DataType) -> int:
    if isinstance(kind, pa.Schema) or pa.types.is_struct(kind):
        return sum(_width(field.type) for field in kind)
    return _width(kind.value_type) if pa.types.is_list(kind) else 1


def _floats(columns: list[pa.Array]) -> Iterator[pa.Array]:
    for column in columns:
        if pa.types.is_struct(column.type):
            yield from _floats(column.flatten())
        elif pa.types.is_list(column.type):
            yield from _floats([column.flatten()])
        elif pa.types.is_float64(column.type):
            yield column


def _rounds_an_int(columns: list[pa.Array], data: bytes) -> bool:
    """Whether an integer in `data` has become a float that is not equal to it."""
    large = [c for c in _floats(columns) if (pc.max(pc.abs(c)).as_py() or 0) >= _EXACT]
    if not large:
        return False
    held = {number for column in large for number in column.to_pylist()}
    return any(float(n) != n and float(n) in held for n in map(int, _LONG_INT.findall(data)))
