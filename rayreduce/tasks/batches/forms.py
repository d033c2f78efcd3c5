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
from rayreduce.records.columns import (
    arrow_values,
    holds_objects,
    is_mixture,
    is_tuple,
    to_column,
    to_python,
)
from rayreduce.records.tables import from_user, inferred
from rayreduce.tasks.batches.frames import PAIR, from_pandas, to_pandas
from rayreduce.tasks.calls import refuse_coroutine


def to_format(rows: pa.RecordBatch | pa.Table, format: str) -> Any:
    return rows if format == "arrow" else to_pandas(rows)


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
        if sorted(names) == PAIR:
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
