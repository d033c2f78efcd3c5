"""Batches to and from the `pyarrow.RecordBatch` that users see."""

from collections.abc import Iterable, Iterator, Mapping
from types import NoneType

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.records.batch import Batch
from rayreduce.records.columns import PICKLED, adopt, is_tuple, to_python, tuple_column
from rayreduce.records.keys import adopt_keys


def to_record_batch(batch: Batch) -> pa.RecordBatch:
    if batch.is_table:
        return pa.RecordBatch.from_struct_array(batch.values)
    return pa.RecordBatch.from_arrays(
        [unpickled(batch.keys), unpickled(batch.values)], ["key", "value"]
    )


def unpickled(column: pa.Array) -> pa.Array:
    """`column` in Arrow's own types: dicts as structs, and ints among floats as floats."""
    if is_tuple(column.type) and not column.null_count:
        return tuple_column(list(map(unpickled, column.flatten())))
    if column.type != PICKLED:
        return column
    objects = to_python(column)
    kinds = set(map(type, objects)) - {NoneType}
    why = "they mix " + " and ".join(sorted(kind.__name__ for kind in kinds))
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            return pa.array(objects, from_pandas=False)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            why = str(error)
    raise RayReduceError(
        f"{brief(objects)} cannot be one Arrow column: {why}. "
        "Give them one type, or take them as records instead of batches."
    )


def from_user(result: object, role: str) -> Iterator[Batch]:
    """What a batch function gave: nothing, a batch, a table, or an iterable of these."""
    if result is None:
        return
    several = isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes)
    for each in result if several and not hasattr(result, "columns") else [result]:  # type: ignore[attr-defined]
        if not isinstance(each, pa.RecordBatch | pa.Table):
            raise RayReduceError(
                f"An @rr.batch {role} must return or yield a pyarrow.RecordBatch or Table with "
                f"the columns key and value, not {brief(each)}."
            )
        if sorted(each.schema.names) != ["key", "value"]:
            raise RayReduceError(
                f"An @rr.batch {role} must give the two columns key and value, not "
                f"{each.schema.names}. Put several values in a struct column."
            )
        for piece in each.to_batches() if isinstance(each, pa.Table) else [each]:
            if piece.num_rows:
                yield Batch(adopt_keys(piece["key"]), adopt(piece["value"]))
