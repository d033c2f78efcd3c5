"""Reads what Arrow does not expose from an ORC file's footer: stripes, counts and calendar.

Arrow has already read and checked the footer, and gives it as a Protocol Buffers message.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rayreduce.formats.varints import read_varint

# The numbers of fields, from ORC's specification
_FOOTER = 2
_STRIPES, _STATISTICS, _WRITER, _CALENDAR = 3, 7, 9, 11
_OFFSET, _LENGTHS, _ROWS = 1, (2, 3, 4), 5
_VALUES = 1
_TOTAL_LENGTHS = {4: 3, 8: 1}  # in the statistics of text, and of bytes

_JAVA, _JULIAN_GREGORIAN = 0, 1  # a writer, and a calendar
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class Stripe(NamedTuple):
    number: int
    place: range
    """Its bytes in the file."""
    rows: range
    footer: int
    """Where its own footer starts."""


class Message:
    """A Protocol Buffers message. A field of an unexpected wire type is skipped, as usual."""

    def __init__(self, message: bytes) -> None:
        self.numbers = defaultdict[int, int](int)
        self._parts = defaultdict[int, list[bytes]](list)
        data = io.BytesIO(message)
        try:
            while data.tell() < len(message):
                field, wire = divmod(read_varint(data), 8)
                if wire == _VARINT:
                    self.numbers[field] = read_varint(data)
                elif wire == _BYTES:
                    self._parts[field].append(data.read(min(read_varint(data), len(message))))
                else:
                    data.read(_FIXED_SIZES.get(wire, 0))
        except ValueError as error:
            raise pa.ArrowInvalid(f"in its footer, {error}") from None

    def each(self, field: int) -> list["Message"]:
        return list(map(Message, self._parts[field]))

    def one(self, field: int) -> "Message":
        return Message(b"".join(self._parts[field]))


def _footer(orc: Any) -> Message:
    return Message(orc.reader.serialized_file_tail()).one(_FOOTER)


def stripes_of(orc: Any) -> list[Stripe]:
    stripes, row = [], 0
    for number, fields in enumerate(each.numbers for each in _footer(orc).each(_STRIPES)):
        start, count = fields[_OFFSET], fields[_ROWS]
        size = sum(fields[each] for each in _LENGTHS)
        place, footer = range(start, start + size), start + size - fields[_LENGTHS[-1]]
        stripes.append(Stripe(number, place, range(row, row + count), footer))
        row += count
    return stripes


def is_julian(orc: Any) -> bool:
    """Whether its dates before October 1582 are Julian, as Java's are unless the file says no."""
    footer = _footer(orc).numbers
    calendar = footer[_CALENDAR]
    return calendar == _JULIAN_GREGORIAN if calendar else footer[_WRITER] == _JAVA


def attributes(orc: Any) -> dict[bytes, bytes] | None:
    """The first column's attributes.

    They hold the schema's metadata, which Arrow does not write.
    """
    return next((field.metadata for field in orc.schema), None)


def value_counts(orc: Any) -> list[int]:
    """The number of values that are not null in each column, in pre-order from the root."""
    return [each.numbers[_VALUES] for each in _footer(orc).each(_STATISTICS)]


def decoded_size(orc: Any) -> int:
    """About how many bytes all its rows take in memory."""
    return sum(map(column_size, _footer(orc).each(_STATISTICS)[1:]))


def column_size(statistics: Message) -> int:
    """The size in memory of the values that `statistics` describes."""
    lengths = (statistics.one(kind).numbers[total] for kind, total in _TOTAL_LENGTHS.items())
    # halved, since the lengths are zigzag-encoded.
    return 8 * statistics.numbers[_VALUES] + sum(lengths) // 2


def uneven_columns(schema: pa.Schema, names: Sequence[str] | None) -> list[int]:
    """The numbers of the stored columns in which one row may take more than another."""

    def are_uneven(kind: pa.DataType, is_repeated: bool) -> Iterator[bool]:
        yield is_repeated or kind in (pa.string(), pa.binary())
        is_map = pa.types.is_map(kind)
        inner = kind.field(0).type if is_map else kind
        for number in range(inner.num_fields):
            repeats = is_repeated or is_map or pa.types.is_list(kind)
            yield from are_uneven(inner.field(number).type, repeats)

    marks = (
        mark and (not names or field.name in names)
        for field in schema
        for mark in are_uneven(field.type, False)
    )
    return [number for number, mark in enumerate(marks, 1) if mark]
