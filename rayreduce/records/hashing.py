"""A hash of keys that is the same on every machine, and for keys that are equal in Python."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from rayreduce.records.arrays import is_valid
from rayreduce.records.columns import (
    PICKLED,
    byte_ranges,
    is_bytes,
    is_mixture,
    to_column,
    to_python,
)
from rayreduce.records.keys import EPOCH, encode, is_nan, microseconds, nearest_float
from rayreduce.records.words import ODD, Words, blocks, numbers, read_words

_LONG = 128  # bytes: past this, one xxHash call is cheaper than a NumPy pass per word


def hash_keys(keys: pa.Array, fields: int | None = None) -> Words:
    """With `fields`, a tuple counts up to that field, and any other key as a tuple of one."""
    kind = keys.type
    if kind == PICKLED or (fields and (keys.null_count or is_mixture(kind))):
        return _hash_objects(to_python(keys), fields)
    if is_mixture(kind):  # a null's hash is zero
        hashes: Words = np.bitwise_or.reduce(list(map(hash_keys, keys.flatten())))
    elif pa.types.is_struct(kind):
        hashes = _hash_tuples(len(keys), map(hash_keys, keys.flatten()[:fields]))
    elif fields:
        hashes = _hash_tuples(len(keys), [hash_keys(keys)])
    else:
        hashes = _hash_bytes(keys) if is_bytes(kind) else _hash_numbers(keys)
    if keys.null_count:
        hashes[~is_valid(keys)] = 0
    return hashes


def _mix(words: Words) -> Words:
    """In place, make every bit depend on every other."""
    for _ in range(2):
        words ^= words >> 32
        words *= ODD
    words ^= words >> 29
    return words


def _hash_tuples(count: int, fields: Iterable[Words]) -> Words:
    hashes = np.ones(count, np.uint64)
    for field in fields:
        hashes = _mix(hashes * ODD + field)
    return hashes


def _hash_numbers(keys: pa.Array) -> Words:
    values: Any = numbers(keys)
    if pa.types.is_timestamp(keys.type):
        values = values.view(f"M8[{keys.type.unit}]").astype("M8[us]")
    elif values.dtype == np.float64:
        whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**63)
        values = np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))
    return _mix(values.view(np.uint64).copy())


def _hash_bytes(keys: pa.Array) -> Words:
    offsets, data = byte_ranges(keys)
    lengths = np.diff(offsets)
    hashes = lengths.astype(np.uint64)
    for block in blocks(len(keys)):
        rows = block.start + np.flatnonzero(lengths[block] <= _LONG)
        starts, left, state = offsets[rows], lengths[rows], hashes[rows]
        while len(rows):
            state = _mix(state ^ read_words(data, starts, np.minimum(left, 8)))
            starts, left = starts + 8, left - 8
            if not (more := left > 0).all():
                hashes[rows] = state
                rows, starts, left, state = rows[more], starts[more], left[more], state[more]
    if len(long := np.flatnonzero(lengths > _LONG)):
        view = data.data
        ranges = zip(offsets[long].tolist(), offsets[long + 1].tolist(), strict=True)
        hashes[long] = [xxhash.xxh3_64_intdigest(view[start:stop]) for start, stop in ranges]
    return hashes


def _hash_objects(keys: Sequence[Any], fields: int | None = None) -> Words:
    """Sort a mixture into columns of one type each, and hash those."""
    if fields:
        keys = [key[:fields] if isinstance(key, tuple) else (key,) for key in keys]
    stand_ins = list(map(_stand_in, keys))
    rows_by_shape: dict[type | int, list[int]] = defaultdict(list)
    for row, key in enumerate(stand_ins):
        rows_by_shape[len(key) if isinstance(key, tuple) else type(key)].append(row)
    hashes = np.empty(len(keys), np.uint64)
    for shape, rows in rows_by_shape.items():
        alike = [stand_ins[row] for row in rows]
        if isinstance(shape, int):
            hashes[rows] = _hash_tuples(len(rows), map(_hash_objects, zip(*alike, strict=True)))
        else:
            hashes[rows] = hash_keys(to_column(alike))
    return hashes


def _stand_in(key: Any) -> Any:
    """An int64, a float, bytes, None or a tuple with the hash that `key` should have."""
    match key:
        case None | tuple():
            return key
        case str():
            return key.encode("utf-8", "surrogatepass")
        case bytes():
            return bytes(key)
        case int() | float() | Decimal():
            if is_nan(key):
                return float("nan")
            if -(1 << 63) <= key < 1 << 63 and key == int(key):
                return int(key)
            if key == (nearest := nearest_float(key)):
                return nearest
        case datetime():
            return microseconds(key)
        case date():
            return (key - EPOCH.date()).days
    return encode(key)
