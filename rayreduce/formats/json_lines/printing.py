"""Values as JSON: the same bytes from Python objects and from Arrow columns."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import (
    BYTES,
    concatenate,
    constant,
    or_else,
    rewrite_rows,
    rows_holding,
)
from rayreduce.formats.printing import print_each, print_floats, print_scalars
from rayreduce.records.arrays import from_numpy, to_numpy
from rayreduce.records.columns import PICKLED, adopt, is_tuple, to_python


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype == "M8[ns]":  # which `tolist` would give as integers
            return np.ma.array(value.astype(str), mask=np.isnat(value)).tolist()
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    for kind in (str, int, float):  # subclasses
        if isinstance(value, kind):
            return kind(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it has no form for {type(value).__name__}")


@cache
def _encoder() -> Any:
    import msgspec

    return msgspec.json.Encoder(enc_hook=_plain)


def print_json(value: Any) -> bytes:
    try:
        return _encoder().encode(value)  # type: ignore[no-any-return]
    except (TypeError, ValueError, RecursionError) as error:
        raise RayReduceError(
            f"{brief(value)} cannot be written as JSON: {error}. Convert it, or use RecordOutput."
        ) from None


def print_json_lines(values: Sequence[Any]) -> bytes:
    try:
        return _encoder().encode_lines(values)  # type: ignore[no-any-return]
    except (TypeError, ValueError, RecursionError):
        # One by one, so that the error names the value.
        return b"".join(print_json(value) + b"\n" for value in values)


def object_pieces(columns: Mapping[str, pa.Array]) -> list[pa.Array | bytes]:
    """What to concatenate for a JSON object in each row."""
    pieces: list[pa.Array | bytes] = []
    text = b"{"
    for name, column in columns.items():
        text += print_json(name) + b":"
        column = adopt(column)
        if column.type == pa.large_string() and not column.null_count:  # saves a copy
            pieces += [text + b'"', _escaped(column)]
            text = b'",'
        else:
            pieces += [text, or_else(_print_column(column), b"null")]
            text = b","
    return [*pieces, text.removesuffix(b",") + b"}"]


def _print_column(column: pa.Array) -> pa.Array:
    """`print_json` of each row, as large_binary. Nulls stay null."""
    column = adopt(column)
    kind, types = column.type, pa.types
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return column.cast(pa.large_string()).view(BYTES)
    if types.is_floating(kind):
        return print_floats(column, print_json)
    if types.is_large_string(kind):
        return concatenate([b'"', _escaped(column), b'"'])
    if types.is_date32(kind):
        return concatenate([b'"', column.cast(pa.large_string()).view(BYTES), b'"'])
    if types.is_timestamp(kind) and kind.tz is None and kind.unit != "ns":
        printed = pc.binary_replace_slice(print_scalars(column), 10, 11, "T")
        return concatenate([b'"', printed, b'"'])
    if types.is_list(kind) or types.is_large_list(kind):
        sizes = pc.list_value_length(column).cast(pa.int64())
        valid = to_numpy(column.is_valid().cast(pa.int8()), np.int8)
        bounds = np.append(0, np.cumsum(to_numpy(sizes, np.int64) * valid))
        items = or_else(_print_column(column.flatten()), b"null")
        lists = pa.LargeListArray.from_arrays(from_numpy(bounds), items, mask=column.is_null())
        return concatenate([b"[", pc.binary_join(lists, constant(b",")), b"]"])
    if types.is_struct(kind) and len(kind) and kind != PICKLED and not is_tuple(kind):
        objects = concatenate(object_pieces(dict(zip(kind.names, column.flatten(), strict=True))))
        return pc.if_else(column.is_valid(), objects, None) if column.null_count else objects
    return print_each(to_python(column), print_json)


def _escaped(strings: pa.Array) -> pa.Array:
    """A large_string column, escaped for use between JSON's quotes."""
    column = strings.view(BYTES)
    if (rows := rows_holding(column, b'"\\', below=0x20)) is None:
        return column

    def escape(some: pa.Array) -> pa.Array:
        return print_each(some.view(strings.type).to_pylist(), lambda text: print_json(text)[1:-1])

    return rewrite_rows(column, rows, escape)
