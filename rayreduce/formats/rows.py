"""From keys and values to a table's named columns, and from a table's rows to records.

A dict is its own columns, and a tuple is a column for each field. Other keys and values are the
columns `key` and `value`. With `names`, the key's fields take the first and the value's the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief, in_full
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.streams import task_memory
from rayreduce.records.batch import Batch
from rayreduce.records.columns import (
    PICKLED,
    NoPythonValue,
    arrow_values,
    holds_objects,
    is_tuple,
    native_column,
    to_column,
    to_python,
)
from rayreduce.records.weights import bounded, max_cells

MAX_COLUMNS = 10_000  # more means that data, such as ids, has become the names
MAX_DEPTH = 32  # Parquet's readers stop at 100 levels, and a list takes three

Names = tuple[str, ...] | None
Column: TypeAlias = pa.Array | list[Any]
Row = Mapping[str, Any]


def checked_names(names: Iterable[str] | None, option: str) -> Names:
    if names is None:
        return None
    found = () if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not found or not all(isinstance(name, str) for name in found):
        raise RayReduceError(f"{option} must be a list of columns' names, not {names!r}.")
    if (name := first_repeated(found)) is not None:
        raise RayReduceError(f"{option} names {name!r} twice. Give each column its own name.")
    return found


def check_columns(columns: Names, names: list[str], source: str) -> None:
    """Check that a file with these `names` has each wanted column once. `None` wants them all."""
    if missing := [name for name in columns or () if name not in names]:
        raise RayReduceError(
            f"{source} has no column {missing[0]!r}. Choose columns= from {names}."
        )
    name = first_repeated(name for name in names if name in (columns or (name,)))
    if name is not None:
        raise RayReduceError(
            f"{source} has two columns named {name!r}. Choose the others with columns=."
        )


def first_repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def as_records(items: Iterable[Batch | BadRecord]) -> Iterator[Batch | BadRecord]:
    """Adapt a table's batches for a mapper of records, so that every row is a dict.

    Otherwise columns named "0", "1", ..., as pandas names them by default, would read as tuples,
    and a column with the name that the engine gives its pickles would be unpickled.
    """
    for item in items:
        if isinstance(item, Batch) and (is_tuple(kind := item.values.type) or holds_objects(kind)):
            for piece in bounded(item, task_memory()):
                yield from with_objects(piece, lambda b: ([None] * len(b), arrow_values(b.values)))
        else:
            yield item


def with_objects(
    batch: Batch, convert: Callable[[Batch], tuple[Sequence[Any], Sequence[Any]]]
) -> Iterator[Batch | BadRecord]:
    """A batch as Python objects. One that will not convert is halved, to find its bad records."""
    try:
        converted = Batch.of(*convert(batch), batch.offsets)
    except NoPythonValue as error:
        if len(batch) == 1:
            offset = 0 if batch.offsets is None else int(batch.offsets[0])
            key, value = _nearest_value(batch.keys), _nearest_value(batch.values, batch.is_table)
            yield BadRecord(offset, str(error), value if batch.is_table else (key, value))
            return
        for half in np.array_split(np.arange(len(batch)), 2):
            yield from with_objects(batch.take(half), convert)
    else:
        yield converted


def _nearest_value(cell: pa.Array, is_row: bool = False) -> Any:
    """A column's only value, with Arrow's text for whatever in it Python cannot hold."""
    if not is_row:
        with suppress(NoPythonValue):
            return to_python(cell)[0]
    if pa.types.is_struct(cell.type):
        return dict(zip(cell.type.names, map(_nearest_value, cell.flatten()), strict=True))
    if pa.types.is_nested(cell.type):
        items = cell[0].values
        return [_nearest_value(items[n : n + 1]) for n in range(len(items))]
    try:
        return cell.cast(pa.string())[0].as_py()
    except pa.ArrowException:  # an unknown time zone, for example
        return cell[0].value


def rows_at_a_time(width: int) -> int:
    """How many rows of a table with `width` columns fit in the task's memory at a time."""
    return max(max_cells(task_memory()) // max(width, 1), 1)


def pieces_for(batch: Batch, names: Names) -> Iterator[Batch]:
    """A batch in pieces that stay small when every record has a cell for each name."""
    return batch.cut(range(0, max(len(batch), 1), rows_at_a_time(len(names or ()))))


def tables_of(
    batch: Batch, names: Names, check: Callable[[Sequence[Row]], None] | None = None
) -> Iterator[dict[str, Column]]:
    """Convert a batch to named columns. A column that is already in Arrow stays so.

    Every row of a table has a cell for every column. So a record with many fields goes in a
    separate table from neighbours with few. `check` is called on rows that are Python objects,
    while a missing field can still be told from None.
    """
    for piece in pieces_for(batch, names):
        if (arrow := arrow_columns(piece, names)) is not None:
            columns = {name: to_python(c) if c.type == PICKLED else c for name, c in arrow.items()}
            yield from _with_few_inner_cells(columns)
        else:
            rows = rows_of(piece, names)
            if check:
                check(rows)
            for columns in _transposed(rows, names):
                yield from _with_few_inner_cells(columns)


def _transposed(rows: Sequence[Row], names: Names) -> Iterator[dict[str, Column]]:
    found = names or tuple(dict.fromkeys(chain.from_iterable(rows)))
    if len(found) <= MAX_COLUMNS and len(rows) > rows_at_a_time(len(found)):
        yield from _transposed(rows[: len(rows) // 2], names)
        yield from _transposed(rows[len(rows) // 2 :], names)
    else:
        yield transpose(rows, found) or ({"value": [None] * len(rows)} if rows else {})


def _with_few_inner_cells(columns: dict[str, Column]) -> Iterator[dict[str, Column]]:
    count, most = len(next(iter(columns.values()), ())), max_cells(task_memory())
    objects = (column for column in columns.values() if isinstance(column, list))
    if count > 1 and sum(_inner_cells(column, most) for column in objects) > most:
        for half in slice(count // 2), slice(count // 2, None):
            yield from _with_few_inner_cells({name: c[half] for name, c in columns.items()})
    else:
        yield columns


def _inner_cells(values: Iterable[Any], most: int, depth: int = 0) -> int:
    """How many cells the dicts in a column take as structs. It stops counting past `most`."""
    values, count = iter(values), 0
    for first in values:
        count += 1
        if first is not None:
            break
    else:
        return 0
    if depth > MAX_DEPTH or not isinstance(first, dict | list | tuple):
        return 0
    rest = [first, *values]
    if not isinstance(first, dict):
        lists = (each for each in rest if isinstance(each, list | tuple))
        return _inner_cells(chain.from_iterable(lists), most, depth + 1)
    dicts = [each for each in rest if isinstance(each, dict)]
    names = dict.fromkeys(chain.from_iterable(dicts))
    cells = (count + len(rest) - 1) * len(names)
    for name in names:
        if cells > most:
            break
        cells += _inner_cells(map(dict.get, dicts, repeat(name)), most, depth + 1)
    return cells


def transpose(rows: Sequence[Row], names: Names = None) -> dict[str, Column]:
    """The rows' fields as columns, in the order of their first appearance."""
    found = names or dict.fromkeys(chain.from_iterable(rows))
    if len(found) > MAX_COLUMNS:
        raise too_many_columns()
    for name in found:
        if not isinstance(name, str):
            raise RayReduceError(
                f"A dict's keys name a table's columns, so they must be text, not {brief(name)}. "
                'To keep a dict in one cell, yield {"column": the_dict}.'
            )
    return {name: [row.get(name) for row in rows] for name in found}


def too_many_columns() -> RayReduceError:
    return RayReduceError(
        f"The records have more than {MAX_COLUMNS:,} different fields. If a dict's keys are data, "
        "yield a record for each of its items, or a list of them."
    )


def as_scalars(values: list[Any]) -> pa.Array | None:
    """Python values as an Arrow column, if they are all of one plain type."""
    kinds = set(map(type, values))
    return None if tuple in kinds else native_column(values, kinds, to_column)


def arrow_columns(batch: Batch, names: Names) -> dict[str, pa.Array] | None:
    """The batch's named columns, without making Python objects.

    None if rows may differ in shape.
    """
    if batch.is_objects:  # converting Python objects to Arrow might pickle them
        return None
    key, value = _shape(batch.keys, whole=True), _shape(batch.values, whole=True)
    if key is _RAGGED or value is _RAGGED:
        return None
    try:
        row = _row(key, value, names)
    except RayReduceError:
        return None  # the row-by-row path will fail too, and can show the record
    row = row or {"value": None}
    return {name: pa.nulls(len(batch)) if row[name] is None else row[name] for name in row}


_RAGGED = object()


def _shape(column: pa.Array, *, whole: bool = False) -> Any:
    """The tuple or dict shape that all the rows share, with columns as its fields, or `_RAGGED`."""
    kind = column.type
    if whole and (kind == pa.null() or 0 < len(column) == column.null_count):
        return None
    if kind == PICKLED:
        return _RAGGED
    if not pa.types.is_struct(kind) or not (whole or is_tuple(kind)):
        return _RAGGED if whole and column.null_count else column
    if column.null_count:
        return _RAGGED
    if not is_tuple(kind):
        if (name := first_repeated(kind.names)) is not None:
            raise RayReduceError(f"A batch has two columns named {name!r}. Rename one.")
        return dict(zip(kind.names, column.flatten(), strict=True))
    fields = tuple(map(_shape, column.flatten()))
    return _RAGGED if any(field is _RAGGED for field in fields) else fields


def rows_of(batch: Batch, names: Names) -> Sequence[Row]:
    keys, values = batch.objects()
    are_rows = set(map(type, keys)) == {type(None)} and set(map(type, values)) == {dict}
    if are_rows and (names is None or set(map(tuple, values)) == {names}):
        return values
    return [_row(key, value, names) for key, value in zip(keys, values, strict=True)]


def _row(key: Any, value: Any, names: Names) -> Row:
    if names is None:
        return _merged(_self_named(key, "key"), _self_named(value, "value"))
    row = dict.fromkeys(names)
    if isinstance(key, Mapping) or isinstance(value, Mapping):
        row.update(_merged(_named(key, names, front=True), _named(value, names, front=False)))
        if len(row) > len(names):
            raise RayReduceError(
                f"The record {in_full((key, value))} has the field {list(row)[len(names)]!r}, "
                f"which is not among columns={list(names)}. Add it there, or leave it out of the "
                "record."
            )
        return row
    fields = _fields(value)
    if key is not None or len(fields) != len(names):
        fields = _fields(key) + fields
    if value is None and len(fields) <= len(names) + 1:
        return row | dict(zip(names, fields, strict=False))
    if len(fields) != len(names):
        count = len(fields) - sum(side is None for side in (key, value))
        raise RayReduceError(
            f"The record {in_full((key, value))} has {count} fields, but "
            f"columns={list(names)} names {len(names)}. Name the key's and then the value's."
        )
    return dict(zip(names, fields, strict=True))


def _fields(side: Any) -> list[Any]:
    if not isinstance(side, tuple):
        return [side]
    return [field for each in side for field in _fields(each)]


def _named(side: Any, names: tuple[str, ...], *, front: bool) -> Row:
    if side is None or isinstance(side, Mapping):
        return side or {}
    if len(fields := _fields(side)) > len(names):
        raise RayReduceError(f"{brief(side)} has more fields than columns={list(names)} names.")
    return dict(zip(names if front else names[-len(fields) :], fields, strict=False))


def _self_named(side: Any, name: str) -> Row:
    if side is None or isinstance(side, Mapping):
        return side or {}
    if not isinstance(side, tuple):
        return {name: side}
    if hasattr(side, "_fields"):
        return dict(zip(side._fields, side, strict=True))
    return {f"{name}_{position}": field for position, field in enumerate(_fields(side))}


def _merged(key: Row, value: Row) -> Row:
    for name, field in key.items():
        if name in value and value[name] != field:
            raise RayReduceError(
                f"The key and the value both fill the column {name!r}, with {brief(field)} and "
                f"{brief(value[name])}. Yield None as the key, or name the key's in columns=."
            )
    return {**key, **value}
