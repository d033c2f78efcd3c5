"""Arrow tables to and from pandas DataFrames, without changing what their values mean."""

from typing import Any

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.records.arrays import is_valid
from rayreduce.records.coercion import coerced
from rayreduce.records.columns import is_tuple, to_column, to_python
from rayreduce.records.tables import unpickled

PAIR = ["key", "value"]

_ROW_NUMBERS = "integer", "empty"  # what pandas infers of an index that only numbers the rows
_MIXED = "mixed", "mixed-integer"  # and of one that no column can hold, as with a row of totals


def to_pandas(rows: pa.RecordBatch | pa.Table) -> Any:
    import pandas

    exact = {
        place: _exact(each) for place, each in enumerate(rows.columns) if _outgrows_numpy(each)
    }
    others = [pa.nulls(len(rows)) if n in exact else each for n, each in enumerate(rows.columns)]
    frame = (rows.from_arrays(others, rows.schema.names) if exact else rows).to_pandas()
    for place, column in exact.items():
        frame.isetitem(place, column)
    for name in PAIR if rows.schema.names == PAIR else ():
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
    is_pairs, tuples = sorted(map(str, frame.columns)) == PAIR, {}
    for place, kind in enumerate(frame.dtypes):
        # Only pandas can read these types. Without it, the month 2020-01 reads as 600.
        labels = getattr(getattr(kind, "categories", None), "dtype", kind)
        if isinstance(labels, pandas.PeriodDtype | pandas.IntervalDtype):
            frame.isetitem(place, _as_text(frame.iloc[:, place]))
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

    names = list(frame.index.names)
    index = frame.index.set_names([None] * len(names))  # or a number could be taken for a name
    is_pairs = sorted(map(str, {*frame.columns, *names} - {None})) == PAIR
    frame = frame.copy(deep=False)
    frame.index = pandas.RangeIndex(len(frame))
    for level, name in reversed(list(enumerate(names))):
        labels = index.get_level_values(level)
        if name is None:
            if is_pairs or labels.inferred_type in _ROW_NUMBERS:
                continue
            name = "index" if len(names) == 1 and "index" not in frame else f"level_{level}"
            if pandas.api.types.infer_dtype(labels, skipna=True) in _MIXED:
                labels = labels.map(str, na_action="ignore")
        if name not in frame:
            frame.insert(0, name, labels)
        elif not labels.equals(pandas.Index(frame[name])):
            raise RayReduceError(
                f"The DataFrame's index and one of its columns are both named {name!r}, and their "
                "values differ. Rename one, or drop the index."
            )
    return frame


def _as_text(column: Any) -> Any:
    """Periods or intervals as they print. Categories keep their order."""
    if hasattr(column, "cat"):
        return column.cat.rename_categories(str)
    return column.astype(object).map(str, na_action="ignore").astype("string")
