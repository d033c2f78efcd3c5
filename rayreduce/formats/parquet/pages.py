"""The headers of a Parquet column's pages, which Arrow reads but does not show.

They are structs in Thrift's compact protocol, whose fields have numbers for names. They serve only
to plan memory, so the list ends at one that is damaged, and Arrow reports it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rayreduce.sizes import KiB, MiB

_PAGE_SIZE, _STORED_SIZE = 2, 3
_DATA, _DICTIONARY, _DATA_V2 = 5, 7, 8  # a header has one of these structs
_COUNT, _ENCODING, _ENCODING_V2 = 1, 2, 4
_BY_DICTIONARY = 2, 8  # of the encodings
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_HEADER_SIZES = KiB, 16 * KiB, 16 * MiB  # statistics hold whole values


class Page(NamedTuple):
    values: int
    size: int
    """Uncompressed."""
    is_dictionary: bool
    uses_dictionary: bool


def bytes_of(chunk: Any) -> range:
    """Where one column of one row group is stored."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return range(start, start + chunk.total_compressed_size)


def pages_of(file: Any, chunk: Any) -> Iterator[Page]:
    place = bytes_of(chunk)
    position = place.start
    while 0 <= position < place.stop and (found := _page_at(file, position, place.stop)):
        page, position = found
        yield page


def _page_at(file: Any, position: int, stop: int) -> tuple[Page, int] | None:
    """The page, and where the next one starts."""
    for size in _HEADER_SIZES:
        file.seek(position)
        data = file.read(min(size, stop - position))
        try:
            header, length = _struct(data, 0)
            inner = header.get(_DATA) or header.get(_DATA_V2) or header[_DICTIONARY]
            encoding = inner[_ENCODING_V2 if _DATA_V2 in header else _ENCODING]
            count, size = int(inner[_COUNT]), int(header[_PAGE_SIZE])
            page = Page(count, size, _DICTIONARY in header, encoding in _BY_DICTIONARY)
            return page, position + length + header[_STORED_SIZE]
        except IndexError:  # the header is longer
            continue
        except (KeyError, TypeError, ValueError, RecursionError):
            break
    return None


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Its numbers, none of which is negative, and its structs. And where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while mark := data[at]:
        field, kind, at = field + (mark >> 4), mark & 15, at + 1
        if kind == _STRUCT:
            fields[field], at = _struct(data, at)
        elif kind in (_I32, _I64):
            zigzag, at = _varint(data, at)
            fields[field] = zigzag >> 1
        elif kind == _BINARY:
            length, at = _varint(data, at)
            at += length
        elif kind not in (_TRUE, _FALSE):
            raise ValueError
    return fields, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place in range(10):
        number |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return number, at + place + 1
    raise ValueError
