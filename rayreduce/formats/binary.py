"""Files with no structure to parse: read whole, or as records of one length."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief, shown
from rayreduce.formats.buffers import concatenate, content, empty_bytes, fixed_width
from rayreduce.formats.compression import codec_of
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import (
    BATCH_BYTES,
    FileInputFormat,
    FileOutputFormat,
    FileSplit,
    too_large,
)
from rayreduce.formats.printing import or_empty, print_column
from rayreduce.formats.protocols import BadRecord, RecordWriter
from rayreduce.formats.streams import create_file
from rayreduce.records.batch import Batch
from rayreduce.records.columns import adopt, byte_ranges, is_bytes, to_python
from rayreduce.sizes import GiB, parse_size


class WholeFileInput(FileInputFormat):
    """Reads each file as one record: the key is its location and the value is all of its bytes.

    A file is decompressed if its extension says so. A tar or .zip file gives a record for each
    member. If `unpack` is false, an archive or a .snappy file arrives intact.
    """

    def __init__(self, *, max_record_size: int | str = GiB, unpack: bool = True) -> None:
        super().__init__(max_record_size=max_record_size)
        self.unpack = bool(unpack)

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch]:
        pieces: list[bytes] = []
        size = 0
        if split.length > self.max_record_size and not codec_of(split.source):
            raise too_large(split.source, 0, self.max_record_size)
        while piece := file.read(max(split.length - size, min(size, 64 * BATCH_BYTES), 4096)):
            pieces.append(piece)
            if (size := size + len(piece)) > self.max_record_size:
                raise too_large(split.source, 0, self.max_record_size)
        yield Batch.of([shown(split.source)], [b"".join(pieces)], [0])


def _checked_sizes(size: int | str, key_size: int) -> int:
    size = parse_size(size, "A record's size")
    if type(key_size) is not int or not 0 <= key_size <= size:
        raise RayReduceError(f"key_size must be from 0 to the size, {size}, not {key_size!r}.")
    return size


class FixedLengthInput(FileInputFormat):
    """Reads records of `size` bytes. The first `key_size` bytes are the key, the rest the value."""

    splittable = True

    def __init__(self, size: int | str, key_size: int = 0) -> None:
        super().__init__()
        self.size, self.key_size = _checked_sizes(size, key_size), key_size

    def _cut_points(self, whole: FileSplit, size: int) -> Sequence[int]:
        return range(0, whole.length, -(-size // self.size) * self.size)

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        size, step = self.size, max(1, BATCH_BYTES // max(self.size, 8))
        position = file.seek(-(-split.start // size) * size) if split.start else 0
        while split.is_whole or position < split.end:
            count = step if split.is_whole else min(step, -((position - split.end) // size))
            data = file.read(count * size)
            whole, extra = divmod(len(data), size)
            if whole:
                keys = _column(data, whole, size, 0, self.key_size)
                values = _column(data, whole, size, self.key_size, size - self.key_size)
                yield Batch(keys, values, range(position, position + whole * size, size))
            position += whole * size
            if extra:
                yield BadRecord(
                    position,
                    f"The file ends {extra} bytes into a record of {size}. "
                    "It is cut short, or FixedLengthInput was given the wrong size.",
                    data[-extra:],
                )
            if whole < count:
                return


def _column(data: bytes, count: int, size: int, start: int, width: int) -> pa.Array:
    """The same `width` bytes of each record."""
    if not width:
        return empty_bytes(count)
    fields = np.ndarray(count, f"V{width}", data, start, (size,)).ravel()
    return fixed_width(fields)


class FixedLengthOutput(FileOutputFormat):
    """Writes each key's bytes and then its value's, with no separator. Text becomes UTF-8.

    If you give `size`, and optionally `key_size`, every record is checked against them and the
    output can be read back.
    """

    def __init__(
        self,
        size: int | str | None = None,
        key_size: int | None = None,
        *,
        compression: str | None = None,
        directory: Directory | None = None,
    ) -> None:
        super().__init__(compression=compression, directory=directory)
        if size is None and key_size is not None:
            raise RayReduceError("FixedLengthOutput needs the record's size beside its key_size.")
        self.size = None if size is None else _checked_sizes(size, key_size or 0)
        self.key_size = key_size

    def open(self, location: str) -> RecordWriter:
        return _Writer(create_file(location, self.compression), self.size, self.key_size)

    def input_format(self) -> FixedLengthInput | None:
        return None if self.size is None else FixedLengthInput(self.size, self.key_size or 0)


class _Writer:
    def __init__(self, file: BinaryIO, size: int | None, key_size: int | None) -> None:
        self._file, self._size, self._key_size = file, size, key_size

    def write(self, batch: Batch) -> None:
        if not len(batch):
            return
        keys, values = _bytes_of(batch.keys), _bytes_of(batch.values)
        key_sizes = np.diff(byte_ranges(keys)[0])
        sizes = key_sizes + np.diff(byte_ranges(values)[0])
        self._size = self._size or int(sizes[0])
        for what, found, wanted in (
            ("record", sizes, self._size),
            ("key", key_sizes, self._key_size),
        ):
            if wanted is not None and (wrong := found != wanted).any():
                row = int(wrong.argmax())
                raise RayReduceError(
                    f"FixedLengthOutput writes each {what} as {wanted} bytes, but that of "
                    f"{brief(next(iter(batch.slice(row, row + 1))))} has {found[row]}. "
                    "Pad or cut it."
                )
        self._file.write(content(concatenate([keys, values])).data)

    def close(self) -> None:
        self._file.close()


def _bytes_of(column: pa.Array) -> pa.Array:
    kind = adopt(column).type
    if not (is_bytes(kind) or pa.types.is_fixed_size_binary(kind) or pa.types.is_null(kind)):
        for value in to_python(column):
            if not isinstance(value, str | bytes | bytearray | None):
                raise RayReduceError(
                    f"FixedLengthOutput writes bytes or text, not {brief(value)}. "
                    "Encode it first, with struct.pack perhaps."
                )
    return or_empty(print_column(column))
