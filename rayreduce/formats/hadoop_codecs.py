"""Hadoop's codecs: inside a SequenceFile, and for whole .snappy and .lz4 files."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.sizes import KiB, MiB

PACKAGE = "org.apache.hadoop.io.compress."
CLASSES = {
    "deflate": "DefaultCodec",
    "gzip": "GzipCodec",
    "bzip2": "BZip2Codec",
    "zstd": "ZStandardCodec",
    "snappy": "SnappyCodec",
    "lz4": "Lz4Codec",
}
CODECS = {PACKAGE + name: codec for codec, name in CLASSES.items()} | {
    PACKAGE + "DeflateCodec": "deflate"
}

_INT = struct.Struct(">I")
_CHUNK = 128 * KiB  # Hadoop decompresses Snappy and LZ4 into a buffer of twice this
_LARGEST_CHUNK = 256 * MiB  # a larger size means that the file is damaged


def zstd_compressor() -> Any:
    from backports import zstd

    options = zstd.CompressionParameter
    return zstd.ZstdCompressor(options={options.compression_level: 1, options.checksum_flag: 1})


def compress(codec: str, data: bytes | memoryview) -> bytes:
    if codec in ("deflate", "gzip"):
        return zlib.compress(data, wbits=31 if codec == "gzip" else 15)
    if codec == "bzip2":
        import bz2

        return bz2.compress(data)
    if codec == "zstd":
        compressor = zstd_compressor()
        return bytes(compressor.compress(data, compressor.FLUSH_FRAME))
    pieces = []
    for start in range(0, len(data), _CHUNK):
        chunk = data[start : start + _CHUNK]
        packed = bytes(pa.compress(chunk, "lz4_raw" if codec == "lz4" else codec))
        pieces += [_INT.pack(len(chunk)), _INT.pack(len(packed)), packed]
    return b"".join(pieces) or _INT.pack(0)


def decompress(codec: str, data: bytes, limit: int) -> bytes:
    """Decompress, stopping a little past `limit` bytes. Raises ValueError on damage."""
    try:
        if codec in ("deflate", "gzip"):
            inflater = zlib.decompressobj(47)
            content = inflater.decompress(data, limit + 1)
            if data and not inflater.eof and len(content) <= limit:
                raise ValueError("compressed data is cut short")
            return content
        if codec in ("snappy", "lz4"):
            return up_to(limit, blocks(codec, io.BytesIO(data)))
        stream = pa.CompressedInputStream(
            pa.BufferReader(data), "bz2" if codec == "bzip2" else codec
        )
        return up_to(limit, iter(partial(stream.read, min(MiB, 64 * len(data))), b""))
    except (zlib.error, OSError) as error:
        raise ValueError(str(error)) from None


def up_to(limit: int, pieces: Iterable[bytes]) -> bytes:
    content = bytearray()
    for piece in pieces:
        content += piece
        if len(content) > limit:
            break
    return bytes(content)


def blocks(codec: str, file: BinaryIO) -> Iterator[bytes]:
    """Hadoop's own framing: a block's plain size, then chunks, each after its compressed size.

    Raises ValueError on damage.
    """
    promised = 0
    while header := file.read(_INT.size):
        size = int.from_bytes(header)
        if len(header) < _INT.size or (promised and size > _LARGEST_CHUNK):
            raise ValueError("a block's header is damaged")
        if not promised:
            promised = size
            continue
        content = _decompress_chunk(codec, file.read(size), min(promised, _LARGEST_CHUNK))
        promised -= len(content)
        yield content
    if promised:
        raise ValueError("compressed data is cut short")


def starts_as_snappy(head: bytes) -> bool:
    """Whether a file's first bytes are Snappy in Hadoop's framing, which has no signature.

    The sizes must agree: the block's, its first chunk's, and the one that Snappy puts in the chunk.
    """
    while head.startswith(_INT.pack(0)):  # an empty block
        head = head[_INT.size :]
    if len(head) <= 2 * _INT.size:
        return not head
    promised, packed = struct.unpack_from(">II", head)
    plain = _snappy_size(head[2 * _INT.size :], promised + 1)
    # Snappy shrinks data to a 22nd at best, and grows it by a sixth and 32 bytes at worst.
    return 0 < plain <= promised and plain // 22 < packed <= plain + plain // 6 + 32


def _decompress_chunk(codec: str, chunk: bytes, most: int) -> bytes:
    import lz4.block

    try:
        if codec == "lz4":
            return bytes(lz4.block.decompress(chunk, min(most, 256 * len(chunk))))
        return bytes(pa.decompress(chunk, _snappy_size(chunk, most), codec, asbytes=True))
    except (OSError, lz4.block.LZ4BlockError) as error:
        raise ValueError(str(error)) from None


def _snappy_size(chunk: bytes, most: int) -> int:
    size = 0
    for position, byte in enumerate(chunk[:5]):
        size |= (byte & 127) << 7 * position
        if byte < 128:
            break
    return min(size, most)
