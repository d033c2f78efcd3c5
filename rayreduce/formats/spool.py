"""Sorting a task's rows by the folder that each is for, so that one part is open at a time."""

import os
import struct
import tempfile
from collections.abc import Iterator
from itertools import groupby
from typing import IO

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.casting import cast_rows
from rayreduce.formats.ipc import decode_rows, encode_rows
from rayreduce.formats.schemas import plain
from rayreduce.formats.streams import task_memory, tick
from rayreduce.fs.uris import is_local
from rayreduce.records.arrays import from_numpy
from rayreduce.sizes import MiB

MAX_NAME, MAX_PATH = 255, 700  # in bytes: what file systems allow, and our share of S3's 1,024

_BUFFER = 16 * MiB
_HEADER = struct.Struct("<qq")  # a piece's size, and the position of its folder's previous piece
_NONE = -1


def check_length(path: str, subject: str) -> None:
    if len(stored := path.encode()) > MAX_PATH or max(map(len, stored.split(b"/"))) > MAX_NAME:
        raise RayReduceError(
            f"{subject}, which is too long. Keep a folder's name within {MAX_NAME} bytes, and the "
            f"whole path within {MAX_PATH}."
        )


def check_unused(location: str, path: str, option: str) -> None:
    if is_local(location) and os.path.exists(location):
        raise same_folder(path, option)


def same_folder(path: str, option: str) -> RayReduceError:
    return RayReduceError(
        f"{option} gave {brief(path)} and another name that this disk takes for the same. "
        "Make the names differ by more than case or accents."
    )


def _reordered(rows: pa.RecordBatch, order: pa.Array) -> pa.RecordBatch:
    try:
        return rows.take(order)
    except pa.ArrowNotImplementedError:  # for string_view and binary_view
        schema = pa.schema(field.with_type(plain(field.type)) for field in rows.schema)
        return cast_rows(cast_rows(rows, schema).take(order), rows.schema)


class Spool:
    """Takes rows with their folder numbers, and gives them back by folder, in the same order.

    Many rows are spilled to a local file. Memory holds only one file position for each folder.
    """

    def __init__(self) -> None:
        self._buffer: list[tuple[pa.RecordBatch, Offsets]] = []
        self._buffered, self._room = 0, min(_BUFFER, task_memory() // 16)
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(self._room)  # noqa: SIM115
        self._last_pieces: dict[int, int] = {}

    def add(self, rows: pa.RecordBatch, folders: Offsets) -> None:
        self._buffer.append((rows, folders))
        self._buffered += rows.nbytes + folders.nbytes
        if self._buffered >= self._room:
            self._spill()

    def _spill(self) -> None:
        buffer, self._buffer, self._buffered = self._buffer, [], 0
        for _, alike in groupby(buffer, lambda each: each[0].schema.serialize()):
            batches, chosen = zip(*alike, strict=True)
            rows, folders = pa.concat_batches(batches), np.concatenate(chosen)
            counts = np.bincount(folders)
            if len(present := counts.nonzero()[0]) > 1:
                narrow = folders.astype(np.min_scalar_type(len(counts)))  # for NumPy's radix sort
                rows = _reordered(rows, from_numpy(narrow.argsort(kind="stable")))
            start = 0
            for folder, count in zip(present.tolist(), counts[present].tolist(), strict=True):
                self._append(folder, encode_rows(rows.slice(start, count)))
                start += count

    def _append(self, folder: int, piece: pa.Buffer) -> None:
        header = _HEADER.pack(len(piece), self._last_pieces.get(folder, _NONE))
        self._last_pieces[folder] = self._file.tell()
        self._file.write(header)
        self._file.write(piece)

    def rows_for(self, folder: int) -> Iterator[pa.RecordBatch]:
        """Yield one folder's rows. Call this only after all rows have been added."""
        self._spill()
        pieces, position = [], self._last_pieces.get(folder, _NONE)
        while position != _NONE:
            self._file.seek(position)
            size, previous = _HEADER.unpack(self._file.read(_HEADER.size))
            pieces.append((position + _HEADER.size, size))
            position = previous
        for start, size in reversed(pieces):
            self._file.seek(start)
            yield decode_rows(self._file.read(size))
            tick()

    def close(self) -> None:
        self._file.close()
