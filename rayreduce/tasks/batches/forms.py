"""The forms of a batch function's input and output: Arrow or pandas, and pairs or table rows."""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.rows import first_repeated
from rayreduce.records.arrays import is_valid
from rayreduce.records.batch import Batch
from rayreduce.records.coercion import coerced
from rayreduce.records.columns import (
    arrow_values,
    holds_objects,
    is_mixture,
    is_tuple,
    to_column,
    to_python,
)
from rayreduce.records.tables import from_user, inferred, unpickled
from rayreduce.tasks.calls import refuse_coroutine

_PAIR = ["key", "value"]
_ROW_NUMBERS = "integer", "empty"  # what pandas infers of an index that only numbers the rows


def to_format(rows: pa.RecordBatch | pa.Table, format: str) -> Any:
    if format == "arrow":
        return rows
    import pandas

    exact = {
        place: _exact(each) for place, each in enumerate(rows.columns) if _outgrows_numpy(each)
    }
    others = [pa.nulls(len(rows)) if n in exact else each for n, each in enumerate(rows.columns)]
    frame = (rows.from_arrays(others, rows.schema.names) if exact else rows).to_pandas()
    for place, column in exact.items():
        frame.isetitem(place, column)
    for name in _PAIR if rows.schema.names == _PAIR else ():
        if is_tuple(rows[name].type):
            frame[name] = pandas.Series(to_python(rows[name]), frame.index, object)
    return frame


def _exact(column: pa.Array | pa.ChunkedArray) -> Any:
    """Integers take pandas' own nullable type, which has all of arithmetic. Arrow's lacks `%`."""
    import pandas

    if not pa.types.is_integer(column.type):
        return pandas.arrays.ArrowExtensionArray(column)
    return pandas.arrays.IntegerArray(np.array(column.fill_null(0)), ~is_valid(column))


def _outgrows_numpy(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether NumPy's types would change a column's values.

    NumPy has no map type and no null integer, and a float would round a large integer.
    """
    kind = column.type
    if pa.types.is_map(kind):
        return True
    if isinstance(column, pa.ChunkedArray):
        return any(map(_outgrows_numpy, column.chunks))
    if pa.types.is_struct(kind):
        return any(map(_outgrows_numpy, column.flatten()))
    if hasattr(column, "values") and kind.num_fields:  # any kind of list
        return _outgrows_numpy(column.values)
    return bool(column.null_count and pa.types.is_integer(kind))


def from_result(result: object, role: str, *, needs_keys: bool = False) -> Iterator[Batch]:
    """Convert a batch function's result: None, a batch, a table, a DataFrame, or several.

    `needs_keys` means that a reducer will group the records, so they must have keys.
    """
    refuse_coroutine(role, result)
    if result is None:
        return
    for each in result if isinstance(result, Iterator | list | tuple) else [result]:
        table = _as_arrow(each, role)
        names = table.schema.names
        if sorted(names) == _PAIR:
            yield from from_user(table, role)
        elif not table.num_rows:
            continue
        elif role == "combiner" or needs_keys:
            raise RayReduceError(
                f"This @rr.batch {role} must give the two columns key and value, not {names}. "
                "Put several values in a struct column."
            )
        else:
            yield from _table_rows(table, role)


def _as_arrow(result: Any, role: str) -> pa.RecordBatch | pa.Table:
    if isinstance(result, pa.RecordBatch | pa.Table):
        return result
    if not ((pandas := sys.modules.get("pandas")) and isinstance(result, pandas.DataFrame)):
        raise RayReduceError(
            f"An @rr.batch {role} must return or yield a pyarrow.RecordBatch, a pyarrow.Table or "
            f"a pandas.DataFrame, not {brief(result)}."
        )
    return from_pandas(result)


def from_pandas(frame: Any) -> pa.Table:
    try:
        return _frame_table(frame)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise RayReduceError(
            f"The DataFrame cannot be an Arrow table: {error}. Give each column one type and a "
            "name of its own, or pass an input as rr.Pairs."
        ) from error


def _frame_table(frame: Any) -> pa.Table:
    import pandas

    frame = _with_index_as_columns(frame)
    is_pairs, tuples = sorted(map(str, frame.columns)) == _PAIR, {}
    frame = frame.copy(deep=False)
    for place, kind in enumerate(frame.dtypes):
        # As `pandas.cut` makes.
        if isinstance(getattr(kind, "categories", None), pandas.IntervalIndex):
            frame.isetitem(place, frame.iloc[:, place].cat.rename_categories(str))
        elif is_pairs and kind == np.dtype(object):
            column = frame.iloc[:, place]
            has_tuples = type(next((each for each in column if each is not None), None)) is tuple
            if has_tuples and is_tuple((made := to_column(column.tolist())).type):
                tuples[place] = unpickled(made)  # Arrow would make lists of them
                frame.isetitem(place, None)
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    for (name, values), kind in zip(frame.items(), table.schema.types, strict=True):
        if values.dtype == object and (mix := coerced(values.to_numpy(), kind, pandas.isna)):
            raise ValueError(f"the column {name!r} holds {mix}")
    for place, column in tuples.items():
        table = table.set_column(place, table.schema.names[place], column)
    return table


def _with_index_as_columns(frame: Any) -> Any:
    """An index is data if it has a name, as after `groupby`, or labels, such as dates."""
    import pandas

    index = frame.index
    for name in filter(frame.__contains__, set(index.names) - {None}):
        if not index.get_level_values(name).equals(pandas.Index(frame[name])):
            raise RayReduceError(
                f"The DataFrame's index and one of its columns are both named {name!r}, and their "
                "values differ. Rename one, or drop the index."
            )
    is_pairs = sorted(map(str, {*frame.columns, *index.names} - {None})) == _PAIR

    def is_data(level: int, name: Any) -> bool:
        if name is not None:
            return name not in frame
        return not is_pairs and index.get_level_values(level).inferred_type not in _ROW_NUMBERS

    levels = [
        level if name is None else name
        for level, name in enumerate(index.names)
        if is_data(level, name)
    ]
    return frame.reset_index(levels) if levels else frame


def _table_rows(table: pa.RecordBatch | pa.Table, role: str) -> Iterator[Batch]:
    if (name := first_repeated(table.schema.names)) is not None:
        raise RayReduceError(f"The {role} gave two columns named {name!r}. Rename one.")
    for rows in table.to_batches() if isinstance(table, pa.Table) else [table]:
        pairs = pa.record_batch({"key": pa.nulls(len(rows)), "value": rows.to_struct_array()})
        for batch in from_user(pairs, role):
            if is_tuple(batch.values.type):  # the names "0", "1", ... would make each row a tuple
                batch.values = to_column(arrow_values(batch.values))
            yield batch


def holds_table_rows(batch: Batch) -> bool:
    """Whether a batch from an earlier job holds rows that the job produced as a table."""
    return _are_rows(batch.values) and not batch.values.null_count and batch.keys.type == pa.null()


def as_table_if_rows(batch: Batch) -> Batch:
    """A batch as a table, if each of its records is `None` and a dict."""
    if holds_table_rows(batch):
        batch.is_table = True
        return batch
    if batch.keys.type == pa.null() and holds_objects(batch.values.type):
        values = to_python(batch.values)
        if all(issubclass(kind, dict) for kind in set(map(type, values))):
            return Batch.of_table(pa.RecordBatch.from_struct_array(inferred(values)), batch.offsets)
    return batch


def _are_rows(values: pa.Array) -> bool:
    kind = values.type
    return pa.types.is_struct(kind) and not (is_tuple(kind) or holds_objects(kind))


def cut_by_schema(batch: Batch) -> Iterator[Batch]:
    """Cut a batch that mixes rows of several schemas into tables. Yield any other batch whole."""
    is_mixed = batch.keys.type == pa.null() and is_mixture(batch.values.type)
    tables = batch.values.flatten() if is_mixed and not batch.values.null_count else []
    if not (tables and all(map(_are_rows, tables))):
        yield batch
        return
    table_of_row = np.argmax(list(map(is_valid, tables)), axis=0)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(table_of_row)) + 1, len(batch)]):
        yield Batch(batch.keys[start:stop], tables[table_of_row[start]][start:stop])
