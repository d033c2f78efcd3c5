"""Batches to and from the `pyarrow.RecordBatch` that users see."""

from collections.abc import Iterator, Sequence
from numbers import Real
from types import NoneType
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.records.batch import Batch
from rayreduce.records.coercion import coerced
from rayreduce.records.columns import (
    adopt,
    holds_objects,
    is_bytes,
    is_tuple,
    to_python,
    tuple_column,
)
from rayreduce.records.keys import adopt_keys


def to_record_batch(batch: Batch) -> pa.RecordBatch:
    if batch.is_table:
        return pa.RecordBatch.from_struct_array(batch.values)
    return pa.RecordBatch.from_arrays(
        [unpickled(batch.keys), unpickled(batch.values)], ["key", "value"]
    )


def unpickled(column: pa.Array) -> pa.Array:
    """`column` in Arrow's own types: dicts as structs, and ints among floats as floats."""
    if is_tuple(column.type):
        return tuple_column(list(map(unpickled, column.flatten())), nulls_of=column)
    if not holds_objects(column.type):
        return column
    return inferred(to_python(column))


def inferred(objects: Sequence[Any]) -> pa.Array:
    """Python objects in the type that Arrow infers for them. Raises if they are of several."""
    kinds = set(map(type, objects)) - {NoneType}
    why = "they mix " + " and ".join(sorted(kind.__name__ for kind in kinds))
    if len(kinds) <= 1 or (bool not in kinds and all(issubclass(k, Real) for k in kinds)):
        try:
            column = pa.array(objects, from_pandas=False)
        except (pa.ArrowException, OverflowError, ValueError) as error:
            why = str(error)
        else:
            if not (mix := coerced(objects, column.type)):
                return column
            why = f"they hold {mix}"
    raise RayReduceError(
        f"{brief(objects)} cannot be one Arrow column: {why}. "
        "Give them one type, or take them as records instead of batches."
    )


def from_user(result: object, role: str) -> Iterator[Batch]:
    """What a batch function gave: nothing, a batch, a table, or an iterable of these."""
    if result is None:
        return
    for each in result if isinstance(result, Iterator | list | tuple) else [result]:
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
        if any(map(_poses_as_objects, each.schema.types)):
            raise RayReduceError(
                f"The {role} gave a struct whose fields are named as the engine names its pickles: "
                f"{each.schema.types}. Rename them."
            )
        for piece in each.to_batches() if isinstance(each, pa.Table) else [each]:
            if piece.num_rows:
                yield Batch(_own(adopt_keys(piece["key"])), _own(adopt(piece["value"])))


def _poses_as_objects(kind: pa.DataType) -> bool:
    """Such a column could come from a data file, and must never be unpickled."""
    if pa.types.is_dictionary(kind):
        return _poses_as_objects(kind.value_type)
    inner = (field.type for field in kind) if pa.types.is_struct(kind) else ()
    return holds_objects(kind) or any(map(_poses_as_objects, inner))


def _own(column: pa.Array) -> pa.Array:
    """A copy, if the column may be a view of a NumPy array that changes, or of a larger buffer."""
    is_own = is_bytes(column.type) and column.get_total_buffer_size() <= 2 * column.nbytes
    return column if is_own else pa.concat_arrays([column])
