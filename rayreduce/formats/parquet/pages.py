"""A Parquet column's pages, which Arrow reads but does not show.

Their headers are structs in Thrift's compact protocol, whose fields have numbers for names. They
serve only to plan memory, so the list ends at one that is damaged, and Arrow reports it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayreduce.sizes import KiB, MiB

_PAGE_SIZE, _STORED_SIZE = 2, 3
_DATA, _DICTIONARY, _DATA_V2 = 5, 7, 8  # a header has one of these structs
_COUNT, _ENCODING, _ENCODING_V2, _LEVELS_SIZE_V2 = 1, 2, 4, 6
_BY_DICTIONARY = 2, 8  # the encodings that use the dictionary
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_BLOCK_CODECS = {"LZ4": "lz4_raw", "LZ4_RAW": "lz4_raw"}
_HEADER_SIZES = KiB, 16 * KiB, 16 * MiB  # statistics hold whole values


class Page(NamedTuple):
    values: int
    size: int
    """The uncompressed size."""
    is_dictionary: bool
    uses_dictionary: bool
    place: range
    """Its bytes in the file, after the header."""
    levels_size: int | None
    """In a version 2 page, the size of the repetition levels, which come first, uncompressed."""


def bytes_of(chunk: Any) -> range:
    """Where one column of one row group is stored."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return range(start, start + chunk.total_compressed_size)


def pages_of(file: Any, chunk: Any) -> Iterator[Page]:
    place = bytes_of(chunk)
    position = place.start
    while 0 <= position < place.stop and (page := _page_at(file, position, place.stop)):
        position = page.place.stop
        yield page


def levels_of(file: Any, chunk: Any, page: Page) -> bytes:
    """A data page's repetition levels, as they are encoded."""
    if page.levels_size is not None:
        file.seek(page.place.start)
        return bytes(file.read(min(page.levels_size, len(page.place))))
    stream = _content(file, chunk, page)
    return bytes(stream.read(min(int.from_bytes(stream.read(4), "little"), page.size)))


def longest_entry(file: Any, chunk: Any, page: Page) -> int | None:
    """The longest entry in a dictionary of short strings, found much faster than Arrow can.

    Each entry follows its four-byte length, which is recognised by its two high bytes being zero.
    Returns None for any other dictionary.
    """
    try:
        data = np.frombuffer(_content(file, chunk, page).read_buffer(page.size), np.uint8)
    except (ValueError, OSError, pa.ArrowException):
        return None
    is_zero = np.append(data == 0, False)
    starts = np.flatnonzero(is_zero[2:-2] & is_zero[3:-1] & ~is_zero[4:])
    if len(starts) != page.values or starts[0]:
        return None
    lengths = data[starts] + 256 * data[starts + 1].astype(np.int64)
    are_right = np.array_equal(np.diff(starts, append=len(data)), 4 + lengths)
    return int(lengths.max()) if are_right else None


def _content(file: Any, chunk: Any, page: Page) -> pa.NativeFile:
    file.seek(page.place.start)
    data = file.read(len(page.place))
    if (codec := chunk.compression) in ("GZIP", "ZSTD", "BROTLI"):  # these codecs can stop early
        return pa.CompressedInputStream(pa.BufferReader(data), codec)
    if codec != "UNCOMPRESSED":
        data = pa.decompress(data, page.size, _BLOCK_CODECS.get(codec, codec))
    return pa.BufferReader(data)


def _page_at(file: Any, position: int, stop: int) -> Page | None:
    for size in _HEADER_SIZES:
        file.seek(position)
        data = file.read(min(size, stop - position))
        try:
            header, length = _struct(data, 0)
            inner = header.get(_DATA) or header.get(_DATA_V2) or header[_DICTIONARY]
            encoding = inner[_ENCODING_V2 if _DATA_V2 in header else _ENCODING]
            count, size = int(inner[_COUNT]), int(header[_PAGE_SIZE])
            place = range(position + length, position + length + header[_STORED_SIZE])
            is_coded, levels = encoding in _BY_DICTIONARY, inner.get(_LEVELS_SIZE_V2)
            return Page(count, size, _DICTIONARY in header, is_coded, place, levels)
        except IndexError:  # the header is longer
            continue
        except (KeyError, TypeError, ValueError, RecursionError):
            break
    return None


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Parse a struct. Return its nested structs and non-negative integers, and where it ends."""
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
