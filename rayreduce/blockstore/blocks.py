"""A block's file: a header, the data, and a checksum for each 64 KiB of it.

The checksums are seeded with the block's name and the chunk's number, so intact bytes in the wrong
place fail the check too.
"""

import math
import os
import struct
from typing import IO, Any

import pyarrow as pa
import xxhash

from rayreduce.sizes import KiB

VERSION = 1
CHUNK = 64 * KiB
_MAGIC = b"RRFSBLK"
_HEADER = _MAGIC + bytes([VERSION])
_SUM = struct.Struct("<Q")


class BadReplica(OSError):
    """One store's copy of a block is missing or is not what was written."""


def block_name(file: str, index: int) -> str:
    return f"{file}-{index}"


class Encoder:
    """Writes a block as its data arrives."""

    def __init__(self, block: str, sink: IO[bytes]) -> None:
        self.size = 0
        self._sink = sink
        self._seed = _seed(block)
        self._chunk = xxhash.xxh3_64(seed=self._seed)
        self._sums = bytearray()
        sink.write(_HEADER)

    def write(self, data: memoryview) -> None:
        self._sink.write(data)
        while data:
            piece = data[: CHUNK - self.size % CHUNK]
            self._chunk.update(piece)
            self.size += len(piece)
            data = data[len(piece) :]
            if self.size % CHUNK == 0:
                self._end_chunk()

    def finish(self) -> None:
        if self.size % CHUNK:
            self._end_chunk()
        self._sink.write(self._sums)

    def _end_chunk(self) -> None:
        self._sums += _SUM.pack(self._chunk.intdigest())
        self._chunk = xxhash.xxh3_64(seed=self._seed + self.size // CHUNK)


def read_range(descriptor: int, block: str, size: int, start: int, stop: int) -> Any:
    """Read and verify bytes `start` to `stop` of a block of `size`, as a `pyarrow.Buffer`."""
    first, last = start // CHUNK, _chunks(stop)
    data = pa.allocate_buffer(min(last * CHUNK, size) - first * CHUNK)
    count = os.preadv(descriptor, [data], len(_HEADER) + first * CHUNK)
    sums = os.pread(descriptor, (last - first) * _SUM.size, len(_HEADER) + size + first * _SUM.size)
    _verify(block, os.pread(descriptor, len(_HEADER), 0), memoryview(data)[:count], sums, first)
    if count < data.size:
        raise BadReplica("A replica is cut short.")
    return data[start - first * CHUNK : stop - first * CHUNK]


def verify_whole(block: str, size: int, content: Any) -> None:
    """Check the content of a block's file."""
    view, start = memoryview(content), len(_HEADER)
    if len(view) < start + size:
        raise BadReplica("A replica is cut short.")
    sums = view[start + size :][: _chunks(size) * _SUM.size]
    _verify(block, bytes(view[:start]), view[start : start + size], bytes(sums), 0)


def data_size(file_size: int) -> int:
    """The bytes that a block holds, from the size of its file."""
    rest = file_size - len(_HEADER)
    chunks = math.ceil(rest / (CHUNK + _SUM.size))
    return rest - chunks * _SUM.size


def _verify(block: str, header: bytes, data: memoryview, sums: bytes, first: int) -> None:
    if header.startswith(_MAGIC) and header > _HEADER:
        raise BadReplica(f"A replica has a newer format than {VERSION}. Upgrade rayreduce.")
    seed = _seed(block) + first
    found = b"".join(
        _SUM.pack(xxhash.xxh3_64_intdigest(data[i * CHUNK : (i + 1) * CHUNK], seed + i))
        for i in range(_chunks(len(data)))
    )
    if header != _HEADER or found != sums:
        raise BadReplica("A replica does not match its checksums.")


def _seed(block: str) -> int:
    return xxhash.xxh3_64_intdigest(block.encode()) >> 1


def _chunks(size: int) -> int:
    return -(-size // CHUNK)
