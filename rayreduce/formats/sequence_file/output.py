"""Writing Hadoop's SequenceFiles. `sequence_file.input` describes their layout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats import hadoop_codecs
from rayreduce.formats.buffers import concatenate, content
from rayreduce.formats.directories import Directory
from rayreduce.formats.files import BATCH_BYTES, FileOutputFormat
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.sequence_file import writables
from rayreduce.formats.sequence_file.input import (
    ESCAPE,
    MAGIC,
    VERSION,
    SequenceFileInput,
    read_header,
)
from rayreduce.formats.sequence_file.writables import int32s, sizes_of, vints
from rayreduce.formats.streams import create_file, move_file, open_raw, scratch_beside, tick
from rayreduce.records.arrays import bytes_column
from rayreduce.records.batch import Batch
from rayreduce.records.columns import to_python
from rayreduce.sizes import KiB

_SYNC_INTERVAL = 100 * KiB  # as in Hadoop

_OPTIONS = ("key_class", "value_class")


def _checked_class(name: str | None, option: str) -> str | None:
    if (
        name is not None
        and (name := str(name).removeprefix(writables.PACKAGE)) not in writables.CLASSES
    ):
        raise RayReduceError(
            f"{option} must be one of {', '.join(writables.CLASSES)}, not {name!r}."
        )
    return name


class SequenceFileOutput(FileOutputFormat):
    """Writes Hadoop SequenceFiles.

    Keys and values become Writables of `key_class` and `value_class`, or else of classes that suit
    the first record. `compression` applies inside the file: to whole blocks, or to each value if
    `block` is false.
    """

    def __init__(
        self,
        key_class: str | None = None,
        value_class: str | None = None,
        *,
        compression: str | None = None,
        block: bool = True,
        directory: Directory | None = None,
    ) -> None:
        super().__init__(directory=directory)
        self.classes = tuple(map(_checked_class, (key_class, value_class), _OPTIONS))
        if compression not in (None, *hadoop_codecs.CLASSES):
            raise RayReduceError(
                f"A SequenceFile's compression must be one of "
                f"{', '.join(hadoop_codecs.CLASSES)}, not {compression!r}."
            )
        self.codec, self.in_blocks = compression, bool(compression and block)
        self.reconciles = None in self.classes

    def open(self, location: str) -> RecordWriter:
        return _Writer(self, create_file(location), self.classes)

    def reconcile(self, files: Sequence[str]) -> None:
        """Check that the parts hold the same classes, and give those to the empty parts."""
        classes: dict[str, tuple[str, str]] = {}
        empty: dict[str, tuple[str, str]] = {}
        for part in files if self.reconciles else ():
            with open_raw(part) as file:
                if found := read_header(file, part):
                    pair = found[0].key_class, found[0].value_class
                    (classes if file.read(1) else empty)[part] = pair
            tick()
        if len(kinds := sorted(set(classes.values()))) > 1:
            raise RayReduceError(
                f"Some parts hold {' and '.join(kinds[0])}, and others {' and '.join(kinds[1])}. "
                "Yield keys of one type and values of one, or pass key_class= and value_class=."
            )
        for part in (part for part in empty if kinds and empty[part] != kinds[0]):
            _Writer(self, create_file(scratch := scratch_beside(part)), kinds[0]).close()
            move_file(scratch, part)

    def input_format(self) -> SequenceFileInput:
        return SequenceFileInput(errors="surrogateescape")


def _sized(data: bytes) -> bytes:
    return _vint(len(data)) + data


def _vint(number: int) -> bytes:
    return content(vints(np.array([number], np.int64))).tobytes()


class _Writer:
    def __init__(
        self, format: SequenceFileOutput, file: BinaryIO, classes: Sequence[str | None]
    ) -> None:
        self._format, self._file, self._given = format, file, classes
        self._classes: list[str] = []
        self._sync = b""

    def write(self, batch: Batch) -> None:
        if not len(batch):
            return
        sides = batch.keys, batch.values
        found = [
            given or writables.class_for(s) for given, s in zip(self._given, sides, strict=True)
        ]
        self._classes = self._classes or found
        keys, values = map(_encode, _OPTIONS, self._classes, found, sides)
        if not self._sync:
            self._write_header(content(keys).data, content(values).data)
        if self._format.in_blocks:
            self._write_blocks(keys, values)
        else:
            self._write_records(keys, values)

    def _write_header(self, *sample: memoryview) -> None:
        # Hadoop's marker is random. A hash is as unlikely to occur in the data, and is repeatable.
        marker = xxh3_128()
        for data in sample:
            marker.update(data)
        codec, self._sync = self._format.codec, ESCAPE + marker.digest()
        names = b"".join(_sized((writables.PACKAGE + name).encode()) for name in self._classes)
        self._file.write(
            MAGIC + bytes([VERSION]) + names + bytes([bool(codec), self._format.in_blocks])
        )
        if codec:
            self._file.write(
                _sized((hadoop_codecs.PACKAGE + hadoop_codecs.CLASSES[codec]).encode())
            )
        # A metadata count of zero, and then the marker.
        self._file.write(bytes(4) + marker.digest())

    def _write_records(self, keys: pa.Array, values: pa.Array) -> None:
        if codec := self._format.codec:
            values = bytes_column([hadoop_codecs.compress(codec, v) for v in values.to_pylist()])
        key_sizes = sizes_of(keys)
        records = concatenate(
            [int32s(key_sizes + sizes_of(values)), int32s(key_sizes), keys, values]
        )
        for start, stop in _row_ranges(sizes_of(records), _SYNC_INTERVAL):
            self._file.write(self._sync)
            self._file.write(content(records[start:stop]).data)

    def _write_blocks(self, keys: pa.Array, values: pa.Array) -> None:
        assert self._format.codec
        for start, stop in _row_ranges(sizes_of(keys) + sizes_of(values), 2 * BATCH_BYTES):
            self._file.write(self._sync + _vint(stop - start))
            for side in keys[start:stop], values[start:stop]:
                for data in content(vints(sizes_of(side))), content(side):
                    self._file.write(_sized(hadoop_codecs.compress(self._format.codec, data.data)))

    def close(self) -> None:
        with self._file:
            if not self._sync:
                self._classes = [name or "NullWritable" for name in self._given]
                self._write_header()


def _row_ranges(sizes: np.ndarray, size: int) -> "pairwise[tuple[int, int]]":
    """Ranges of rows that take about `size` bytes each."""
    ends = np.cumsum(sizes)
    firsts = ends.searchsorted(np.arange(size, ends[-1], size), "right")
    return pairwise(np.unique([0, *firsts, len(sizes)]).tolist())


def _encode(option: str, name: str, needed: str, column: pa.Array) -> pa.Array:
    try:
        if needed != name:
            raise ValueError(f"it would take a {needed}")
        return writables.encode(name, column)
    except ValueError as error:
        raise RayReduceError(
            f"A SequenceFile whose {option} is {name} cannot hold all of "
            f"{brief(to_python(column[:7]))}: {error}. Yield one type, or pass a {option}= that "
            "holds them all."
        ) from None
