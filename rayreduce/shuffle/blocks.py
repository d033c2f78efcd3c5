"""A segment's bytes: a checksum, a table of contents, and blocks.

A block is an Arrow batch of keys and values for some partitions. Each is checksummed and
compressed by itself, so a reduce pays only for the blocks that hold its partition. The table and
the checksums describe the blocks before compression, which therefore changes neither.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest as checksum_of

from rayreduce.records.ipc import deserialise, serialise
from rayreduce.shuffle.segment import DamagedSegment
from rayreduce.sizes import KiB

_CODEC = pa.Codec("zstd", 1)
_LEAST_RATIO = 2  # below which a fast link or disk is done sooner than zstd
_SAMPLE, _ONE_IN = 4 * KiB, 32


class Entry(msgspec.Struct, array_like=True):
    start: int
    stop: int
    """With `start`, the block's partitions."""
    size: int
    checksum: int


class Contents(msgspec.Struct, array_like=True):
    partitions: int
    """How many the spill was cut into."""
    label: Any
    """Plain data that every reduce should see."""
    weight: int | None
    """The memory that it takes to merge the spill, if it is sorted."""
    entries: list[Entry] = []


class Packed(NamedTuple):
    checksum: int
    """Of the contents, and through them of all the rest."""
    contents: bytes
    blocks: list[pa.Buffer]
    raw_size: int

    @property
    def size(self) -> int:
        return len(self.contents) + sum(map(len, self.blocks))


class Block(NamedTuple):
    start: int
    bounds: np.ndarray
    """The row at which each partition from `start` begins, and the last ends. A partition that
    fills several segments has rows outside the block."""
    columns: Sequence[pa.Array]
    """Keys and values. A merge adds each record's position."""

    @property
    def size(self) -> int:
        """What any slice of it keeps alive."""
        return sum(column.get_total_buffer_size() for column in self.columns)

    def rows(self, partitions: range) -> slice:
        last = len(self.bounds) - 1
        first, stop = max(partitions.start - self.start, 0), min(partitions.stop - self.start, last)
        return slice(max(int(self.bounds[first]), 0), max(int(self.bounds[stop]), 0))


_READ_CONTENTS = msgspec.msgpack.Decoder(Contents).decode


def pack(about: Contents, blocks: Iterable[Block], compress: bool) -> Packed:
    entries, stored = [], []
    for start, bounds, columns in blocks:
        raw = serialise(columns, bounds.astype("<i8").tobytes())
        entries.append(Entry(start, start + len(bounds) - 1, raw.size, checksum_of(raw)))
        stored.append(_compressed(raw) if compress else raw)
    contents = msgspec.msgpack.encode(msgspec.structs.replace(about, entries=entries))
    raw_size = len(contents) + sum(entry.size for entry in entries)
    return Packed(checksum_of(contents), contents, stored, raw_size)


def contents_of(data: Packed) -> Contents:
    if checksum_of(data.contents) != data.checksum:
        raise DamagedSegment
    return _READ_CONTENTS(data.contents)


def unpack(data: Packed, contents: Contents, partitions: range) -> Iterator[Block]:
    """The blocks that hold any of these partitions. Their columns may point into `data`."""
    if len(data.blocks) != len(contents.entries):
        raise DamagedSegment
    for entry, stored in zip(contents.entries, data.blocks, strict=True):
        if entry.start < partitions.stop and entry.stop > partitions.start:
            try:
                raw = stored if stored.size == entry.size else _CODEC.decompress(stored, entry.size)
            except OSError:
                raise DamagedSegment from None
            if checksum_of(raw) != entry.checksum:
                raise DamagedSegment
            columns, bounds = deserialise(raw)
            yield Block(entry.start, np.frombuffer(bounds, "<i8"), columns)


def _compressed(raw: pa.Buffer) -> pa.Buffer:
    """Or `raw` itself, if that would not pay. A large block is judged by a sample."""
    if raw.size >= _ONE_IN * _SAMPLE:
        pages = np.frombuffer(raw, np.uint8, raw.size // _SAMPLE * _SAMPLE).reshape(-1, _SAMPLE)
        sample = pages[_ONE_IN // 2 :: _ONE_IN].tobytes()
        if _LEAST_RATIO * _CODEC.compress(sample).size > len(sample):
            return raw
    small = _CODEC.compress(raw)
    return small if small.size < raw.size else raw
