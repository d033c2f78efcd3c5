"""The catalog as bytes: a header, a snapshot, then one record for each edit.

Each is msgpack in a frame with a length and a checksum. Reading stops at the first damaged frame.
`recovery` decides whether an acknowledged edit was lost that way.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgpack
import xxhash

from rayreduce.blockstore.catalog import Catalog, Changes, Entry, Record
from rayreduce.errors import RayReduceError

VERSION = 1
_MAGIC = b"RRFSLOG"
_HEADER = _MAGIC + bytes([VERSION])
_FRAME = struct.Struct("<QQ")

HEAD_SIZE = len(_HEADER) + _FRAME.size
"""These first bytes hold the snapshot's checksum, so they change when a log is rewritten."""


def frame(value: object) -> bytes:
    payload: bytes = msgpack.packb(value)
    return _FRAME.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload


def frames(data: bytes | memoryview) -> Iterator[tuple[Any, int]]:
    """Yield the value and size of each frame, up to the first damaged one."""
    rest = memoryview(data)
    while len(rest) >= _FRAME.size:
        length, checksum = _FRAME.unpack_from(rest)
        payload = rest[_FRAME.size : _FRAME.size + length]
        if len(payload) < length or xxhash.xxh3_64_intdigest(payload) != checksum:
            return
        yield msgpack.unpackb(payload, use_list=False), _FRAME.size + length
        rest = rest[_FRAME.size + length :]


def snapshot(catalog: Catalog) -> bytes:
    """A whole log that holds `catalog`."""
    return _HEADER + frame((catalog.clock, catalog.keepers, list(catalog.walk("/"))[1:]))


def is_bloated(changes: int, catalog: Catalog) -> bool:
    """Whether most of a log's `changes` are obsolete. Rewriting only then keeps the cost linear."""
    return changes > 2 * len(catalog.entries) + 10_000


@dataclass
class Replay:
    """What has been read of one log."""

    catalog: Catalog = field(default_factory=Catalog)
    size: int = 0
    """The length of the log's valid part. The next record is written there."""
    changes: int = 0

    def extend(self, tail: bytes | memoryview) -> None:
        for (term, sequence, changes, keepers), size in frames(tail):
            if sequence != self.catalog.clock.get(term, 0) + 1:
                return
            self.catalog.apply(Record(term, sequence, _changes(changes), keepers))
            self.size += size
            self.changes += len(changes) or 1


def replay(data: bytes) -> Replay:
    read = Replay()
    if not data.startswith(_MAGIC) or len(data) < len(_HEADER):
        return read
    if (version := data[len(_MAGIC)]) > VERSION:
        raise RayReduceError(
            f"The block store's catalog has format {version}, and this release reads up to "
            f"{VERSION}. Upgrade rayreduce."
        )
    if first := next(frames(memoryview(data)[len(_HEADER) :]), None):
        (read.catalog.clock, read.catalog.keepers, entries), size = first
        read.catalog.change(_changes(entries))
        read.size, read.changes = len(_HEADER) + size, len(entries)
        read.extend(memoryview(data)[read.size :])
    return read


def _changes(plain: Any) -> Changes:
    return [(path, fields and Entry(*fields)) for path, fields in plain]
