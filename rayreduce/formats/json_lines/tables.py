"""JSON lines straight to Arrow, with none of the coercions that Arrow's inference would make."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief, in_full
from rayreduce.formats.buffers import is_utf8
from rayreduce.formats.casting import cast
from rayreduce.formats.decoding import UTF8, text_or_bytes, undecodable
from rayreduce.formats.lines import Lines
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import MAX_COLUMNS
from rayreduce.formats.schemas import conform, inferred_column, merge_types
from rayreduce.records.arrays import leaves
from rayreduce.records.batch import Batch

_MAX_CELLS = 4_000_000  # in a batch, where each row has a cell for every field of the others
_FEW = 512  # lines
_EXACT = 2**53  # past this, a float may not hold an int
_LONG_INT = re.compile(rb"[:,\[]\s*(-?\d{16,300})\s*(?=[,\]}])")


def parse_slowly(lines: Lines, errors: str) -> Iterator[Batch | BadRecord]:
    """Batches of dicts, by the standard library's parser, which reads `NaN` too."""
    offsets = lines.offsets.tolist()
    parsed = zip(offsets, map(_parse_line, lines, offsets, repeat(errors)), strict=True)
    present = (each for each in parsed if each[1] is not None)
    for are_good, run in groupby(present, lambda each: isinstance(each[1], dict)):
        places, rows = zip(*run, strict=True)
        yield from [Batch.of([None] * len(rows), rows, places)] if are_good else rows


def _parse_line(line: bytes, offset: int, errors: str) -> dict[str, Any] | BadRecord | None:
    """A line's object, or None if it is blank."""
    try:
        text = line.decode(UTF8, errors)
        if not text.strip():
            return None
        if isinstance(row := json.loads(text), dict):
            return row
        problem = "is JSON, but not an object"
    except UnicodeError as error:
        return BadRecord(offset, undecodable(UTF8, error), line)
    except ValueError as error:
        problem = f"is not JSON ({error})".replace("line 1 column", "column")
    return BadRecord(
        offset,
        f"The line {in_full(text)} {problem}. Each line must hold one whole object; "
        "for a file that is one document, use WholeFileInput.",
        text_or_bytes(line),
    )


class TableParser:
    """Arrow parses the lines that fit the schema so far. Python parses a few that do not, and
    the schema widens to suit them."""

    def __init__(self, schema: pa.Schema | None, errors: str) -> None:
        self._fixed, self._errors = schema is not None, errors
        self._schema = self._settled = schema or pa.schema([])

    def settle(self) -> None:
        """Take the schema so far for the one that `restart` goes back to."""
        self._settled = self._schema

    def block(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        """As `batches`, but quicker where the lines have several new fields."""
        if lines and len(lines) * _width(self._schema) <= _MAX_CELLS:
            if (rows := self._parse_fitting(lines)) is not None:
                yield Batch.of_table(rows, lines.offsets)
                return
            if not self._fixed:
                self._learn_fields(lines)
        yield from self.batches(lines)

    def _learn_fields(self, lines: Lines) -> None:
        """From a line of each shape, which spares a search by halving for each new field."""
        import msgspec

        with suppress(msgspec.MsgspecError, ValueError):
            rows = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines(lines.span())
            shapes = dict(zip(map(tuple, rows), range(len(rows)), strict=True))
            if len(rows) == len(lines) and len(shapes) <= _FEW:
                self._parse_any(lines[np.sort(list(shapes.values()))])

    def restart(self) -> None:
        self._schema = self._settled

    def batches(self, lines: Lines) -> Iterator[Batch | BadRecord]:
        """The lines in as few batches as will parse, found by halving."""
        if not lines:
            return
        middle = len(lines) // 2 if self._schema else min(len(lines) // 2, _FEW)
        if len(lines) == 1 or len(lines) * _width(self._schema) <= _MAX_CELLS:
            rows = self._parse_fitting(lines)
            if rows is not None:
                yield Batch.of_table(rows, lines.offsets)
                return
            if len(lines) <= _FEW and (items := self._parse_any(lines)) is not None:
                yield from items
                return
        yield from self.batches(lines[:middle])
        yield from self.batches(lines[middle:])

    def _parse_fitting(self, lines: Lines) -> pa.RecordBatch | None:
        from pyarrow import json as arrow_json

        data = lines.span()
        # Arrow would take any bytes in a string, null for an object, or one over several lines.
        if not (self._schema and is_utf8(data) and look_like_objects(lines)):
            return None
        try:
            table = arrow_json.read_json(
                pa.BufferReader(data),
                arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                arrow_json.ParseOptions(
                    explicit_schema=self._schema,
                    unexpected_field_behavior="ignore" if self._fixed else "error",
                ),
            )
            table.validate()  # Arrow miscounts the items of a list of nothing but nulls
        except pa.ArrowException:
            return None
        if len(table) != len(lines):
            return None
        rows = table.combine_chunks().to_batches()[0]
        return None if not self._fixed and _rounds_an_int(rows.columns, data) else rows

    def _parse_any(self, lines: Lines) -> list[Batch | BadRecord] | None:
        """The lines' records, or None if there are several that do not fit one table."""
        items: list[Batch | BadRecord] = []
        for item in parse_slowly(lines, self._errors):
            if isinstance(item, Batch):
                objects = item.objects()[1]
                try:
                    item = Batch.of_table(self._table(objects), item.offsets)
                except (pa.ArrowException, ValueError, OverflowError, RayReduceError) as error:
                    if len(lines) > 1:
                        return None
                    item = BadRecord(
                        item.offsets[0],
                        f"The object {in_full(objects[0])} does not fit a table's columns: "
                        f"{error}. Pass a schema= that it fits, or use no schema and a mapper of "
                        "records.",
                        text_or_bytes(lines.span()),
                    )
            items.append(item)
        if _width(self._schema) > MAX_COLUMNS:
            raise RayReduceError(
                f"The JSON lines have more than {MAX_COLUMNS:,} different fields, too many for a "
                "table. Choose some with JsonLinesInput(schema=), or use a mapper of records."
            )
        return items

    def _table(self, objects: Sequence[Any]) -> pa.RecordBatch:
        if self._fixed:
            objects = [{name: row.get(name) for name in self._schema.names} for row in objects]
        column = inferred_column(objects)
        rows = pa.RecordBatch.from_struct_array(column if self._fixed else as_unsigned(column))
        types = dict(zip(self._schema.names, self._schema.types, strict=True))
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            known = types.get(name, column.type)
            try:
                column.cast(wider := merge_types(known, column.type))
            except (pa.ArrowException, RayReduceError):  # the field has changed its type
                wider = column.type
            if self._fixed and wider != known and not _converts(column.type, known):
                raise ValueError(f"{brief(name)} is not {known}")
            types[name] = known if self._fixed else wider
        rows = conform(rows, schema := pa.schema(types.items()))
        self._schema = schema
        return rows


def as_unsigned(column: pa.Array) -> pa.Array:
    """Integers past int64 as uint64. As decimals, they and their neighbours would print as text."""

    def retyped(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([(field.name, retyped(field.type)) for field in kind])
        if pa.types.is_list(kind):
            return pa.list_(retyped(kind.value_type))
        return pa.uint64() if pa.types.is_decimal(kind) else kind

    try:
        return cast(column, retyped(column.type))
    except pa.ArrowInvalid:
        raise ValueError("an integer needs more than 64 bits, and so a decimal type") from None


def _converts(found: pa.DataType, wanted: pa.DataType) -> bool:
    """Whether Arrow's parser would have read the one as the other, values permitting."""
    types = pa.types
    if types.is_string(found):
        return bool(types.is_temporal(wanted) or types.is_decimal(wanted))
    if types.is_floating(found):
        return bool(types.is_floating(wanted))
    numeric = types.is_integer(wanted) or types.is_floating(wanted) or types.is_decimal(wanted)
    return bool(numeric and (types.is_integer(found) or types.is_decimal(found)))


def look_like_objects(lines: Lines) -> bool:
    """Whether each line has a brace at both ends, so that no value can span two of them."""
    view = np.frombuffer(lines.data, np.uint8)
    unusual = (view[lines.starts] != ord("{")) | (view[lines.ends - 1] != ord("}"))
    return all(line[:1] + line[-1:] == b"{}" for line in map(bytes.strip, lines[unusual]))


def _width(kind: pa.Schema | pa.DataType) -> int:
    if isinstance(kind, pa.Schema) or pa.types.is_struct(kind):
        return sum(_width(field.type) for field in kind)
    return _width(kind.value_type) if pa.types.is_list(kind) else 1


def _rounds_an_int(columns: list[pa.Array], data: bytes) -> bool:
    """Whether an integer in `data` has become a float that is not equal to it."""
    floats = (leaf for each in columns for leaf in leaves(each) if leaf.type == pa.float64())
    large = [c for c in floats if (pc.max(pc.abs(c)).as_py() or 0) >= _EXACT]
    if not large:
        return False
    held = {number for column in large for number in column.to_pylist()}
    return any(float(n) != n and float(n) in held for n in map(int, _LONG_INT.findall(data)))
