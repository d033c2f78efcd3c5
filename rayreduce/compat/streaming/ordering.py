"""KeyFieldBasedComparator, as a key that the shuffle can sort as plain bytes.

Between the mapper and the reducer a key is the tuple `(sort key, key)`. Keys that the comparator
ties are thus in byte order, and equal keys stay together.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rayreduce.compat.framing import following
from rayreduce.compat.streaming.keyfields import KeyFields, Parts
from rayreduce.formats.buffers import Offsets, adjacent, concatenate, fixed_width, gather
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.records.batch import Batch
from rayreduce.records.columns import byte_ranges, is_tuple, tuple_column
from rayreduce.spec.roles import Transform

_MINUS, _POINT, _ZERO, _NINE = b"-.09"
_MISSING, _NEGATIVE, _PRESENT = 0, 1, 2


@dataclass
class WithSortKeys(Transform):
    """A mapper or a combiner, whose records go into the shuffle."""

    role: Transform | None
    fields: KeyFields

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in filter(len, self.role.transform(batches) if self.role else batches):
            order = sort_keys(or_empty(print_column(batch.keys)), self.fields)
            yield Batch(tuple_column([order, batch.keys]), batch.values)


@dataclass
class WithPlainKeys(Transform):
    """A combiner or a reducer, whose records come out of the shuffle."""

    role: Transform | None

    def transform(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        plain = (Batch(plain_keys(batch.keys), batch.values) for batch in batches)
        return self.role.transform(plain) if self.role else plain


def plain_keys(keys: pa.Array) -> pa.Array:
    return keys.flatten()[1] if is_tuple(keys.type) else keys


def sort_keys(keys: pa.Array, fields: KeyFields) -> pa.Array:
    """Encode keys so that their byte order is the comparator's order.

    No part's encoding is a prefix of another's, so parts can be joined, or reversed bitwise.
    """
    encoded = []
    for spec, parts in fields.locate(keys):
        part = _number(parts) if spec.numeric else _text(parts)
        encoded.append(_inverted(part) if spec.reverse else part)
    return concatenate(encoded) if len(encoded) > 1 else encoded[0]


def _text(parts: Parts) -> pa.Array:
    text = gather(parts.data, parts.starts, parts.ends)
    if not parts.data.all():
        text = pc.replace_substring(text, b"\0", b"\0\1")
    return concatenate([fixed_width(parts.is_present.view(np.uint8)), text, b"\0\0"])


def _number(parts: Parts) -> pa.Array:
    """The sign, the count of whole digits, the significant digits and the byte that ends them.

    Hadoop orders "12" before "12kg" and "12lb" by that last byte, and so "0" before "abc".
    """
    starts, ends = parts.starts, parts.ends
    data = np.append(parts.data[: ends[-1]], np.zeros(1, np.uint8))

    def is_at(byte: int, places: Offsets) -> NDArray[np.bool_]:
        return (places < ends) & (data[places] == byte)  # type: ignore[no-any-return]

    def run_end(members: NDArray[np.bool_], places: Offsets) -> Offsets:
        """Where the run of `members` that is at each place ends."""
        run_ends = (members[:-1] & ~members[1:]).nonzero()[0] + 1
        return np.where(members[places], np.minimum(following(run_ends, places + 1), ends), places)

    zeros, digits = data == _ZERO, (data >= _ZERO) & (data <= _NINE)
    has_minus = is_at(_MINUS, starts)
    whole = run_end(zeros, starts + has_minus)
    point = run_end(digits, whole)
    has_point = is_at(_POINT, point)
    pieces = [gather(data, whole, point)]
    is_zero = whole == point
    if has_point.any():
        fraction = gather(data, point + has_point, run_end(digits, point + has_point))
        fraction = pc.ascii_rtrim(fraction.view(pa.large_string()), "0").view(pa.large_binary())
        is_zero &= np.diff(byte_ranges(fraction)[0]) == 0
        pieces.append(fraction)

    is_negative = has_minus & ~is_zero
    ending = np.where((point == ends) | has_point | (has_minus & is_zero), _ZERO, data[point])
    ending = np.where(starts == ends, 0, ending).astype(np.uint8) ^ 0x80  # Java's bytes are signed
    size = fixed_width((point - whole).astype(">u4"))
    magnitude = concatenate([size, *pieces, b"\0", fixed_width(ending)])
    sign = np.where(is_negative, _NEGATIVE, np.where(parts.is_present, _PRESENT, _MISSING))
    return concatenate([fixed_width(sign.astype(np.uint8)), _inverted(magnitude, is_negative)])


def _inverted(column: pa.Array, rows: NDArray[np.bool_] | None = None) -> pa.Array:
    """A fresh column with every bit flipped, in all rows or in those given."""
    bounds, data = byte_ranges(column)
    data = data[: bounds[-1]]
    if rows is None:
        return adjacent(~data, bounds)
    if not rows.any():
        return column
    return adjacent(data ^ np.repeat(rows * np.uint8(0xFF), np.diff(bounds)), bounds)
