"""Converts a pandas DataFrame to an Arrow table without changing what its values mean."""

from typing import Any

import pyarrow as pa

from rayreduce.tasks.batches.forms import from_pandas

_AS_TEXT = ("pandas.period", "pandas.interval")


def frame_as_table(frame: Any) -> pa.Table:
    table = from_pandas(frame)
    for number, column in enumerate(table.columns):
        if _is_pandas_only(column.type):
            text = pa.chunked_array(map(_as_text, column.chunks), pa.string())
            table = table.set_column(number, table.column_names[number], text)
    return table


def _is_pandas_only(kind: pa.DataType) -> bool:
    """Whether only pandas can read this type. Without it, the month 2020-01 reads as 600."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return getattr(kind, "extension_name", None) in _AS_TEXT


def _as_text(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return _as_text(column.dictionary).take(column.indices)
    values = column.to_pandas()
    return pa.array(list(map(str, values)), pa.string(), mask=values.isna().to_numpy())
