"""The codecs that compress the inside of a SequenceFile."""

import struct
import zlib

import pyarrow as pa

from rayreduce.formats.files import BATCH_BYTES
from rayreduce.sizes import KiB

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
_LZ4_FRAME = bytes.fromhex("04224d18607073")  # the header of independent blocks of up to 4 MiB


def compress(codec: str, data: bytes | memoryview) -> bytes:
    if codec in ("deflate", "gzip"):
        return zlib.compress(data, wbits=31 if codec == "gzip" else 15)
    if codec == "bzip2":
        import bz2

        return bz2.compress(data)
    if codec == "zstd":
        return bytes(pa.compress(data, codec))
    pieces = []
    for start in range(0, len(data), _CHUNK):
        chunk = data[start : start + _CHUNK]
        packed = bytes(pa.compress(chunk, "lz4_raw" if codec == "lz4" else codec))
        pieces += [_INT.pack(len(chunk)), _INT.pack(len(packed)), packed]
    return b"".join(pieces) or _INT.pack(0)


def decompress(codec: str, data: bytes, limit: int) -> bytes:
    """The content, or a little more than `limit` bytes of it. Raises ValueError on damage."""
    try:
        if codec in ("deflate", "gzip"):
            inflater = zlib.decompressobj(47)
            content = inflater.decompress(data, limit + 1)
            if data and not inflater.eof and len(content) <= limit:
                raise ValueError("compressed data is cut short")
            return content
        if codec in ("snappy", "lz4"):
            return _decompress_chunks(codec, data, limit)
        return _decompress_stream("bz2" if codec == "bzip2" else codec, data, limit)
    except (zlib.error, struct.error, OSError) as error:
        raise ValueError(str(error)) from None


def _decompress_stream(codec: str, data: bytes, limit: int) -> bytes:
    stream, content = pa.CompressedInputStream(pa.BufferReader(data), codec), bytearray()
    while len(content) <= limit and (piece := stream.read(min(BATCH_BYTES, 64 * len(data)))):
        content += piece
    return bytes(content)


def _decompress_chunks(codec: str, data: bytes, limit: int) -> bytes:
    """Hadoop's own framing: a block's plain size, then chunks, each after its compressed size."""
    content, position, promised = bytearray(), 0, 0
    while position < len(data) and len(content) <= limit:
        (size,) = _INT.unpack_from(data, position)
        position += _INT.size
        if len(content) >= promised:
            promised += size
            continue
        chunk, position = data[position : position + size], position + size
        if codec == "lz4":  # a bare block does not say how long its content is, but a frame ends
            frame = _LZ4_FRAME + len(chunk).to_bytes(4, "little") + chunk + bytes(4)
            content += _decompress_stream(codec, frame, limit)
        else:
            content += pa.decompress(chunk, _snappy_size(chunk, promised), codec, asbytes=True)
    if len(content) != promised and len(content) <= limit:
        raise ValueError("compressed data is cut short")
    return bytes(content)


def _snappy_size(chunk: bytes, most: int) -> int:
    size = 0
    for position, byte in enumerate(chunk[:5]):
        size |= (byte & 127) << 7 * position
        if byte < 128:
            break
    return min(size, most)
