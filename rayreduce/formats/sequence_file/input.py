"""Reading Hadoop's SequenceFiles, version 6.

    file   = header (sync? record)*  or  header (sync block)*
    record = size:i32 key_size:i32 key value            the value may be compressed
    block  = count:vint 4 * (size:vint compressed)      key sizes, keys, value sizes, values
    sync   = -1:i32 and the header's 16-byte marker

A split owns what follows each sync that starts in it, up to the next sync.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats import hadoop_codecs
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.decoding import UTF8, checked_encoding, text_or_bytes
from rayreduce.formats.files import (
    BATCH_BYTES,
    MAX_RECORD_SIZE,
    FileInputFormat,
    FileSplit,
    too_large,
)
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.sequence_file import writables
from rayreduce.formats.sequence_file.writables import Fields, read_vint, read_vints
from rayreduce.formats.streams import read_exactly
from rayreduce.records.batch import Batch
from rayreduce.sizes import KiB, MiB

MAGIC, VERSION = b"SEQ", 6
ESCAPE = b"\xff\xff\xff\xff"
SYNC_SIZE = 20

_INT = struct.Struct(">i")
_BLOCK_SLACK = 64 * MiB  # the rest of a block that holds the largest record


@dataclass(frozen=True)
class Header:
    key_class: str
    value_class: str
    codec: str | None
    in_blocks: bool
    sync: bytes


class _Cursor:
    """A stream that knows its position, and raises ValueError if it ends early."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.position = file, 0

    def take(self, size: int) -> bytes:
        if size < 0 or (data := read_exactly(self.file, size)) is None:
            raise ValueError("it ends early")
        self.position += size
        return data

    def vint(self) -> int:
        first = self.take(1)
        return read_vint(first + self.take(8 - first[0] % 8 if 128 <= first[0] < 144 else 0), 0)[0]

    def text(self) -> str:
        return self.take(self.vint()).decode(UTF8, "replace")


def read_header(file: BinaryIO, source: str) -> tuple[Header, int] | None:
    """A file's header and its length, or None if the file is empty."""
    if not (magic := file.read(4)):
        return None
    if magic[:3] != MAGIC or len(magic) < 4:
        raise RayReduceError(f"{source} is not a SequenceFile. Choose the format that suits it.")
    if magic[3] != VERSION:
        raise RayReduceError(
            f"{source} is a SequenceFile of version {magic[3]}, and rayreduce reads version "
            f"{VERSION}. Have a Hadoop job copy it."
        )
    cursor, codec = _Cursor(file), None
    try:
        key_class, value_class = (cursor.text().removeprefix(writables.PACKAGE) for _ in range(2))
        compressed, in_blocks = cursor.take(2)
        if compressed and not (codec := hadoop_codecs.CODECS.get(name := cursor.text())):
            raise RayReduceError(
                f"{source} is compressed with {brief(name)}. Have Hadoop write it with one of "
                f"{', '.join(hadoop_codecs.CLASSES.values())}."
            )
        for _ in range(2 * _INT.unpack(cursor.take(4))[0]):  # metadata
            cursor.text()
        sync = ESCAPE + cursor.take(16)
    except ValueError as error:
        raise _damaged(source, 0, error) from None
    return Header(key_class, value_class, codec, bool(in_blocks), sync), 4 + cursor.position


def _damaged(source: str, offset: int, error: Exception) -> RayReduceError:
    return RayReduceError(
        f"The SequenceFile {source} is cut short or damaged after offset {offset} ({error}). "
        "Fetch it again."
    )


class SequenceFileInput(FileInputFormat):
    """Reads Hadoop SequenceFiles, giving the stored keys and values.

    Text becomes `str`, BytesWritable `bytes`, NullWritable None, and numbers stay numbers. With
    `raw`, any class is read, as its serialised bytes. With `as_text`, each key and value is the
    bytes of its Java `toString()`, as Hadoop Streaming presents them.
    """

    splittable = True
    _content = "SequenceFile"

    def __init__(
        self,
        *,
        raw: bool = False,
        as_text: bool = False,
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(max_record_size=max_record_size)
        checked_encoding(UTF8, errors)
        if raw and as_text:
            raise RayReduceError("SequenceFileInput takes raw or as_text, not both.")
        self.raw, self.as_text, self.errors = raw, as_text, errors

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        if (found := read_header(file, split.source)) is None:
            return
        header, position = found
        for name in header.key_class, header.value_class:
            if name not in writables.CLASSES and not self.raw:
                raise RayReduceError(
                    f"{split.source} holds the class {brief(name)}, which rayreduce cannot decode. "
                    "Pass raw=True to receive the serialised bytes."
                )
        scan = _Scan(file, header, split, position, self.max_record_size)
        try:
            for keys, values, offsets in scan:
                yield from self._decode(header, keys, values, offsets)
        except (ValueError, IndexError, OverflowError) as error:
            raise _damaged(split.source, scan.position, error) from None

    def _decode(
        self, header: Header, keys: Fields, values: Fields, offsets: Offsets
    ) -> Iterator[Batch | BadRecord]:
        names = ("", "") if self.raw else (header.key_class, header.value_class)
        columns = list(map(writables.decode, names, (keys, values)))
        if self.as_text:
            key, value = map(writables.as_java_text, names, columns)
            yield Batch(key, value, offsets)
            return
        texts = [name == "Text" for name in names]
        try:
            key, value = (
                c.cast(pa.large_string()) if t else c for t, c in zip(texts, columns, strict=True)
            )
        except pa.ArrowInvalid:
            pass
        else:
            yield Batch(key, value, offsets)
            return
        for offset, pair in zip(offsets.tolist(), Batch(*columns), strict=True):
            try:
                key, value = (
                    v.decode(UTF8, self.errors) if t else v
                    for t, v in zip(texts, pair, strict=True)
                )
            except UnicodeDecodeError as error:
                yield BadRecord(
                    offset,
                    f"A Text is not UTF-8 ({error.reason}). Give SequenceFileInput "
                    'errors="replace", or as_text=True for its bytes.',
                    tuple(text_or_bytes(v) if t else v for t, v in zip(texts, pair, strict=True)),
                )
            else:
                yield Batch.of([key], [value], [offset])


class _Scan:
    """A split's serialised keys and values, with their offsets, a batch at a time."""

    def __init__(
        self, file: BinaryIO, header: Header, split: FileSplit, position: int, limit: int
    ) -> None:
        self._file, self._header, self._split, self._limit = file, header, split, limit
        self._end = float("inf") if split.is_whole else split.end
        self.position = position

    def __iter__(self) -> Iterator[tuple[Fields, Fields, Offsets]]:
        if self._split.start and not self._seek_sync():
            return iter(())
        return self._blocks() if self._header.in_blocks else self._records()

    def _seek_sync(self) -> bool:
        self.position = max(self.position, self._split.start)
        while self.position < self._end:
            self._file.seek(self.position)
            window = self._file.read(64 * KiB + SYNC_SIZE)
            if (found := window.find(self._header.sync)) >= 0:
                self.position = self._file.seek(self.position + found)
                return True
            self.position += 64 * KiB
        return False

    def _unpacked(self, data: bytes, limit: int) -> bytes:
        assert self._header.codec
        if len(content := hadoop_codecs.decompress(self._header.codec, data, limit)) > limit:
            raise too_large(self._split.source, self.position, self._limit)
        return content

    def _blocks(self) -> Iterator[tuple[Fields, Fields, Offsets]]:
        cursor, limit = _Cursor(self._file), self._limit + _BLOCK_SLACK
        while self.position < self._end and (sync := self._file.read(SYNC_SIZE)):
            if sync != self._header.sync or not self._header.codec:
                raise ValueError("a sync marker is missing")
            cursor.position = self.position + SYNC_SIZE
            count = cursor.vint()
            buffers = [self._unpacked(cursor.take(cursor.vint()), limit) for _ in range(4)]
            sizes = read_vints(buffers[0], count), read_vints(buffers[2], count)
            if count and (sizes[0] + sizes[1]).max() > self._limit:
                raise too_large(self._split.source, self.position, self._limit)
            if count:
                keys, values = Fields.of(buffers[1], sizes[0]), Fields.of(buffers[3], sizes[1])
                yield keys, values, np.broadcast_to(self.position, count)
            self.position = cursor.position

    def _records(self) -> Iterator[tuple[Fields, Fields, Offsets]]:
        data, done = b"", False
        while not done:
            left = max(self._end - self.position, 0) + 16 * KiB
            missing = _INT.unpack_from(data)[0] + 8 - len(data) if len(data) >= 8 else 0
            more = self._file.read(max(int(min(BATCH_BYTES, left)), missing))
            data += more
            found, used, done = self._walk(data)
            if found:
                records = self._fields(data, np.array(found, np.int64))
                yield from self._inflated(*records) if self._header.codec else [records]
            data, self.position = data[used:], self.position + used
            if not more and not done:
                if data:
                    raise ValueError("it ends inside a record")
                return

    def _walk(self, data: bytes) -> tuple[list[int], int, bool]:
        """Where the whole records start, the bytes that they use, and whether the split ended."""
        found: list[int] = []
        add, size_at, at, last, limit = (
            found.append,
            _INT.unpack_from,
            0,
            len(data) - 8,
            self._limit,
        )
        while at <= last:
            (size,) = size_at(data, at)
            if 0 <= size <= limit:
                if at + size > last:
                    break
                add(at)
                at += size + 8
            elif size > limit:
                raise too_large(self._split.source, self.position + at, limit)
            elif at + SYNC_SIZE > len(data):
                break
            elif not data.startswith(self._header.sync, at):
                raise ValueError("a record's length is negative")
            elif self.position + at >= self._end:
                return found, at, True
            else:
                at += SYNC_SIZE
        return found, at, False

    def _fields(self, data: bytes, found: Offsets) -> tuple[Fields, Fields, Offsets]:
        ints = np.ndarray(len(data) - 3, ">i4", data, strides=(1,))
        starts = found + 8
        middles, ends = starts + ints[found + 4], starts + ints[found]
        if ((middles < starts) | (middles > ends)).any():
            raise ValueError("a key is longer than its record")
        return Fields(data, starts, middles), Fields(data, middles, ends), found + self.position

    def _inflated(
        self, keys: Fields, values: Fields, offsets: Offsets
    ) -> Iterator[tuple[Fields, Fields, Offsets]]:
        """Decompress the values of records that were compressed one by one."""
        plain: list[bytes] = []
        size = 0
        ranges = zip(values.starts.tolist(), values.ends.tolist(), strict=True)
        for row, (start, end) in enumerate(ranges, 1):
            plain.append(self._unpacked(values.data[start:end], self._limit))
            if (size := size + len(plain[-1])) >= BATCH_BYTES or row == len(offsets):
                rows = slice(row - len(plain), row)
                some = Fields(keys.data, keys.starts[rows], keys.ends[rows])
                yield some, Fields.of(b"".join(plain), np.array([*map(len, plain)])), offsets[rows]
                plain, size = [], 0
