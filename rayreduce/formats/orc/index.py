"""Reads the size of each row group, usually 10,000 rows, from a stripe's index."""

import zlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import zip_longest
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.formats.hadoop_codecs import decompress
from rayreduce.formats.orc.footer import Message, Stripe, column_size
from rayreduce.formats.varints import read_varint

# The numbers of fields, from ORC's specification
_STREAMS, _KIND, _COLUMN, _LENGTH = 1, 1, 2, 3
_ENTRIES, _STATISTICS = 1, 2

_ROW_INDEX = 6  # a kind of stream


def group_sizes(file: BinaryIO, orc: Any, stripe: Stripe, columns: Sequence[int]) -> list[int]:
    """The bytes that `columns` take in memory, for each row group. Empty if there is no index."""
    try:
        indexes = list(_indexes(file, orc, stripe, set(columns)))
    except (ValueError, RuntimeError, OSError, zlib.error):  # Arrow reports damage that matters
        return []
    return list(map(sum, zip_longest(*indexes, fillvalue=0)))


def _indexes(file: BinaryIO, orc: Any, stripe: Stripe, columns: set[int]) -> Iterator[list[int]]:
    start = stripe.place.start
    for stream in _message(file, orc, range(stripe.footer, stripe.place.stop)).each(_STREAMS):
        place = range(start, min(start + stream.numbers[_LENGTH], stripe.footer))
        start = place.stop
        if stream.numbers[_KIND] == _ROW_INDEX and stream.numbers[_COLUMN] in columns:
            entries = _message(file, orc, place).each(_ENTRIES)
            yield [column_size(entry.one(_STATISTICS)) for entry in entries]


def _message(file: BinaryIO, orc: Any, place: range) -> Message:
    """Read a message. Each of its chunks follows its length and an is-uncompressed bit."""
    file.seek(place.start)
    data = BytesIO(file.read(len(place)) or b"")
    if orc.compression == "UNCOMPRESSED":
        return Message(data.read())
    chunks = []
    while header := data.read(3):
        length, is_plain = divmod(int.from_bytes(header, "little"), 2)
        chunk = data.read(length)
        chunks.append(
            chunk if is_plain else _inflated(chunk, orc.compression, orc.compression_size)
        )
    return Message(b"".join(chunks))


def _inflated(chunk: bytes, codec: str, most: int) -> bytes:
    if codec == "ZLIB":
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(chunk, most)
    if codec == "ZSTD":
        return decompress("zstd", chunk, most)
    if codec == "SNAPPY":
        return bytes(pa.decompress(chunk, min(read_varint(BytesIO(chunk)), most), "snappy"))
    import lz4.block

    try:
        return bytes(lz4.block.decompress(chunk, most))
    except lz4.block.LZ4BlockError as error:
        raise ValueError(str(error)) from None
