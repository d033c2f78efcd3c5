"""rayreduce's own files, which keep every key and value as it was.

    file    = "RRRECORD" version:u64 frame* end index
    frame   = length:u64 xxh3:u64 payload     an Arrow IPC stream of one batch, with its own types
    end     = 16 zero bytes
    index   = offset:u64 of each frame, then count:u64

Numbers are little-endian. The index is needed only to cut the file into splits.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from rayreduce.errors import RayReduceError
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import BATCH_BYTES, FileInputFormat, FileOutputFormat, FileSplit
from rayreduce.formats.ipc import decode_batch, encode_batch
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.streams import create_file, open_raw, read_exactly
from rayreduce.records.batch import Batch
from rayreduce.records.merging import cut_points

MAGIC, VERSION = b"RRRECORD", 1

_HEADER = struct.Struct("<8sQ")
_FRAME = struct.Struct("<QQ")
_COUNT = struct.Struct("<Q")


def _damaged(source: str, offset: int) -> RayReduceError:
    return RayReduceError(
        f"{source} is cut short or damaged at offset {offset}. Run the job that wrote it again."
    )


def _check_header(file: BinaryIO, source: str) -> None:
    magic, version = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if magic != MAGIC:
        raise RayReduceError(
            f"{source} was not written by RecordOutput. Choose the input format that suits it."
        )
    if version > VERSION:
        raise RayReduceError(
            f"{source} is a record file of version {version}, and this rayreduce reads up to "
            f"version {VERSION}. Upgrade rayreduce."
        )


class RecordInput(FileInputFormat):
    """The keys and values that `RecordOutput` stored. They may be pickles: trust the file."""

    splittable = True
    _content = "record"

    def __init__(self) -> None:
        super().__init__()

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        with open_raw(whole.file or whole.source) as file:
            _check_header(file, whole.source)
            last = file.seek(whole.length - _COUNT.size)
            (count,) = _COUNT.unpack(file.read(_COUNT.size))
            if (end := last - 8 * count - _FRAME.size) < _HEADER.size:
                raise _damaged(whole.source, last)
            file.seek(end)
            ending, frames = file.read(_FRAME.size), np.frombuffer(file.read(8 * count), "<i8")
        bounds = np.append(frames, end)
        if any(ending) or bounds[0] != _HEADER.size or (np.diff(bounds) <= 0).any():
            raise _damaged(whole.source, end)
        _, firsts = np.unique(frames // size, return_index=True)
        return [0, *frames[firsts[1:]].tolist()]

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        if split.start == 0 and not file.peek(1):  # type: ignore[attr-defined]
            return
        if split.start:
            position = file.seek(split.start)
        else:
            _check_header(file, split.source)
            position = _HEADER.size
        while split.is_whole or position < split.end:
            if len(header := file.read(_FRAME.size)) < _FRAME.size:
                raise _damaged(split.source, position)
            length, checksum = _FRAME.unpack(header)
            if length == checksum == 0:
                return
            payload = read_exactly(file, length)
            if payload is None or xxh3_64_intdigest(payload) != checksum:
                raise _damaged(split.source, position)
            batch = decode_batch(payload)
            batch.offsets = np.broadcast_to(position, len(batch))
            yield batch
            position += _FRAME.size + length


class RecordOutput(FileOutputFormat):
    """Stores records for a later job, losing nothing.

    `"zstd"` and `"lz4"` compress inside the file, which can then still be cut into splits.
    """

    def __init__(
        self, *, compression: str | None = None, directory: Directory | None = None
    ) -> None:
        super().__init__(compression=compression, directory=directory)
        self._inner_codec = None
        if self.compression in ("zstd", "lz4"):
            self._inner_codec, self.compression = self.compression, None

    def open(self, location: str) -> RecordWriter:
        return _Writer(create_file(location, self.compression), self._inner_codec)

    def input_format(self) -> RecordInput:
        return RecordInput()


def _frame_bounds(batch: Batch) -> list[int]:
    if not batch or batch.nbytes < 2 * BATCH_BYTES:
        return [0, len(batch)] if batch else []
    rows = np.arange(len(batch))
    return sorted(set(cut_points([batch.keys, batch.values], rows, BATCH_BYTES, len(batch))))


class _Writer:
    def __init__(self, file: BinaryIO, codec: str | None) -> None:
        self._file, self._codec = file, codec
        self._frames: list[int] = []
        self._position = _HEADER.size
        file.write(_HEADER.pack(MAGIC, VERSION))

    def write(self, batch: Batch) -> None:
        for start, stop in pairwise(_frame_bounds(batch)):
            payload = encode_batch(batch.slice(start, stop), self._codec)
            self._file.write(_FRAME.pack(len(payload), xxh3_64_intdigest(payload)))
            self._file.write(payload)
            self._frames.append(self._position)
            self._position += _FRAME.size + len(payload)

    def close(self) -> None:
        with self._file:
            index = np.array([*self._frames, len(self._frames)], "<u8")
            self._file.write(bytes(_FRAME.size) + index.tobytes())
