"""Columns whose rows have different types, as the two sides of a join do.

A mixture is a struct with a member for each type, of which at most one is set in a row. So a few
lists among many floats do not send the floats through pickle. Only the shuffle knows this form:
`unmixed` turns it into PICKLED for everyone else.
"""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import is_
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.records.arrays import from_numpy, spread
from rayreduce.records.columns import (
    PICKLED,
    is_mixture,
    is_tuple,
    native_column,
    null_width,
    pickled_column,
    to_python,
    tuple_column,
)

_Convert = Callable[[Sequence[Any]], pa.Array]

_MAX_MEMBERS = 6  # each takes 8 bytes or more in every row, even where it is null
MAX_PADDING = 64  # bytes of nulls in a row, on average. A member that needs more is pickled.


def mixed_column(
    values: Sequence[Any], kinds: set[type], field: _Convert, other: _Convert = pickled_column
) -> pa.Array:
    """`values` as a column, which is a mixture if need be. `kinds` are their exact types.

    `field` converts one field of some tuples, and `other` what Arrow has no type for.
    """
    if (column := native_column(values, kinds, field)) is not None:
        return column
    if not 1 < len(kinds) <= _MAX_MEMBERS:
        return other(values)
    members: dict[pa.DataType, pa.Array] = {}
    types = list(map(type, values))
    for kind in sorted(kinds - {NoneType}, key=types.index):
        chosen = bytes(map(is_, types, repeat(kind)))
        alike = list(compress(values, chosen))
        some = mixed_column(alike, {kind}, field, other)
        padding = (len(values) - len(some)) * null_width(some.type)
        if len(kinds - {NoneType}) > 1 and padding > some.nbytes + MAX_PADDING * len(values):
            some = other(alike)
        members[some.type] = _coalesce([members.get(some.type), spread(some, chosen)])
    return _mixture(list(members.values()))


def value_column(values: Sequence[Any], kinds: set[type] | None = None) -> pa.Array:
    return mixed_column(values, kinds or set(map(type, values)), value_column)


def with_pickles(others: pa.Array, pickles: Sequence[bytes], rows: Sequence[int]) -> pa.Array:
    """`others`, with `pickles` in these rows, which ascend and are null."""
    places = np.array(rows)
    sizes, absent = np.zeros(len(others) + 1, np.int64), np.ones(len(others), np.bool_)
    sizes[places + 1], absent[places] = list(map(len, pickles)), False
    buffers = [None, pa.py_buffer(sizes.cumsum()), pa.py_buffer(b"".join(pickles))]
    blobs = pa.Array.from_buffers(pa.large_binary(), len(others), buffers)
    added = pa.StructArray.from_arrays([blobs], type=PICKLED, mask=from_numpy(absent))
    members = {member.type: member for member in _members(others) if member.type != pa.null()}
    members[PICKLED] = _coalesce([members.get(PICKLED), added])
    return _mixture(list(members.values()))


def concat(columns: Sequence[pa.Array]) -> pa.Array:
    """One new column with every value of `columns`, whose types may differ."""
    try:
        return _concat(columns)
    except pa.ArrowInvalid as error:
        if "dictionar" not in str(error):  # dictionaries hold a null, or outgrow their index type
            raise
        return pa.concat_arrays(list(map(pickled, columns)))


def _concat(columns: Sequence[pa.Array]) -> pa.Array:
    first = columns[0].type
    if all(column.type.equals(first) for column in columns):
        return pa.concat_arrays(columns)
    kinds = {column.type for column in columns}
    same_width = all(map(is_tuple, kinds)) and len(set(map(len, kinds))) == 1
    if same_width and not any(column.null_count for column in columns):
        fields = zip(*(column.flatten() for column in columns), strict=True)
        return tuple_column(list(map(concat, fields)))

    parts = [{member.type: member for member in _members(column)} for column in columns]
    order = dict.fromkeys(kind for part in parts for kind in part if kind != pa.null())
    if len(order) > _MAX_MEMBERS:
        return pa.concat_arrays(list(map(pickled, columns)))
    pieces = list(zip(parts, map(len, columns), strict=True))
    padding = {
        kind: null_width(kind) * sum(count for part, count in pieces if kind not in part)
        for kind in order
    }
    allowed = sum(column.nbytes + MAX_PADDING * len(column) for column in columns)
    if len(order) > 1 and sum(padding.values()) > allowed:
        widest = max(padding, key=padding.__getitem__)
        return concat(
            [pickled(c) if widest in part else c for c, part in zip(columns, parts, strict=True)]
        )
    return _mixture(
        [
            pa.concat_arrays([part.get(kind) or pa.nulls(count, kind) for part, count in pieces])
            for kind in order
        ]
    )


def holds_mixture(kind: pa.DataType) -> bool:
    return is_mixture(kind) or (is_tuple(kind) and any(holds_mixture(f.type) for f in kind))


def unmixed(column: pa.Array) -> pa.Array:
    if is_mixture(column.type):
        return pickled(column)
    if holds_mixture(column.type):
        return tuple_column(list(map(unmixed, column.flatten())), nulls_of=column)
    return column


def pickled(column: pa.Array) -> pa.Array:
    members = _members(column)
    return _coalesce([m if m.type == PICKLED else pickled_column(to_python(m)) for m in members])


def _members(column: pa.Array) -> list[pa.Array]:
    return list(column.flatten()) if is_mixture(column.type) else [column]


def _coalesce(columns: Sequence[pa.Array | None]) -> pa.Array:
    present = [column for column in columns if column is not None]
    return pc.coalesce(*present) if len(present) > 1 else present[0]


def _mixture(members: Sequence[pa.Array]) -> pa.Array:
    if len(members) == 1:
        return members[0]
    absent = members[0].is_null()
    for member in members[1:]:
        absent = pc.and_(absent, member.is_null())
    names = [f"mixed {number}" for number in range(len(members))]
    return pa.StructArray.from_arrays(members, names, mask=absent)
