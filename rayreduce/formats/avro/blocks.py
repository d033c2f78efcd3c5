"""Finding and checking the blocks of an Avro file.

    file  = "Obj" 1 metadata sync block*
    block = count:long size:long data sync

fastavro's own loop cannot start in the middle, passes over Snappy's checksum, and takes a file
that ends inside a count for a whole one.
"""

import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.compression import decompressed_up_to
from rayreduce.formats.files import FileSplit, too_large
from rayreduce.formats.streams import BUFFER, read_exactly
from rayreduce.formats.varints import read_varint, read_zigzag

MAGIC, SYNC_SIZE = b"Obj\x01", 16
_STREAMS = {"deflate": "raw deflate", "bzip2": "bzip2", "xz": "xz", "zstandard": "zstd"}
_CODECS = ("null", "snappy", *_STREAMS)


class Header(NamedTuple):
    metadata: dict[bytes, bytes]
    schema: Any
    codec: str
    sync: bytes


class Block(NamedTuple):
    offset: int
    records: int
    data: bytes


def damaged(source: str, offset: int, error: Exception) -> RayReduceError:
    return RayReduceError(
        f"{source} is cut short, damaged or not Avro at offset {offset} ({error}). "
        "Fetch it again, or choose the input format that suits it."
    )


def _take(file: BinaryIO, size: int) -> bytes:
    if size < 0 or (data := read_exactly(file, size)) is None:
        raise ValueError("a length is negative" if size < 0 else "it ends early")
    return data


def read_header(file: BinaryIO, source: str) -> Header | None:
    """None if the file is empty."""
    if not (magic := file.read(len(MAGIC))):
        return None
    metadata = {}
    try:
        if magic != MAGIC:
            raise ValueError("it has no Avro header")
        while count := read_zigzag(file):
            if count < 0:
                read_zigzag(file)  # the entries' size
            for _ in range(abs(count)):
                key = _take(file, read_zigzag(file))
                metadata[key] = _take(file, read_zigzag(file))
        schema = json.loads(metadata.get(b"avro.schema", b""))
        codec = metadata.get(b"avro.codec", b"null").decode()
        header = Header(metadata, schema, codec, _take(file, SYNC_SIZE))
    except ValueError as error:
        raise damaged(source, 0, error) from None
    if codec not in _CODECS:
        raise RayReduceError(
            f"{source} is compressed with {brief(codec)}, which is not one of Avro's codecs. "
            f"Write it again with one of {', '.join(_CODECS)}."
        )
    return header


def read_blocks(file: BinaryIO, header: Header, split: FileSplit, limit: int) -> Iterator[Block]:
    """Yield the blocks whose preceding sync marker starts in the split.

    `file` must be positioned at the end of the header.
    """
    if split.start > file.tell() - SYNC_SIZE and not _pass_sync(file, header.sync, split):
        return
    while split.is_whole or file.tell() - SYNC_SIZE < split.end:
        if not file.peek(1):  # type: ignore[attr-defined]
            return
        offset = file.tell()
        try:
            count, size = read_zigzag(file), read_zigzag(file)
            if count < 0:
                raise ValueError("a count is negative")
            if size > limit:
                raise too_large(split.source, offset, limit)
            data = _take(file, size)
            if _take(file, SYNC_SIZE) != header.sync:
                raise ValueError("a sync marker is missing")
            data = _decompressed(data, header.codec, limit, split.source, offset)
        except ValueError as error:
            raise damaged(split.source, offset, error) from None
        yield Block(offset, count, data)


def _pass_sync(file: BinaryIO, sync: bytes, split: FileSplit) -> bool:
    for start in range(split.start, split.end, BUFFER):
        file.seek(start)
        if (found := file.read(BUFFER + SYNC_SIZE).find(sync)) >= 0:
            file.seek(start + found + SYNC_SIZE)
            return True
    return False


def _decompressed(data: bytes, codec: str, limit: int, source: str, offset: int) -> bytes:
    if codec == "snappy":
        if (size := read_varint(io.BytesIO(data))) > limit:
            raise too_large(source, offset, limit)
        try:
            content: bytes = pa.decompress(data[:-4], size, "snappy", asbytes=True)
        except OSError as error:
            raise ValueError(error) from None
        if zlib.crc32(content) != int.from_bytes(data[-4:]):
            raise ValueError("a checksum is wrong")
    elif codec in _STREAMS:
        content = decompressed_up_to(limit, data, _STREAMS[codec])
    else:
        content = data
    if len(content) > limit:
        raise too_large(source, offset, limit)
    return content
