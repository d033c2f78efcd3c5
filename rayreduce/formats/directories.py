"""`directory=`: one part in each of the subfolders that the records choose."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import date
from itertools import groupby
from numbers import Number
from typing import IO, Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from rayreduce.errors import RayReduceError, brief
from rayreduce.formats.buffers import Offsets
from rayreduce.formats.ipc import decode_batch, encode_batch
from rayreduce.formats.protocols import RecordWriter
from rayreduce.formats.streams import task_memory, tick
from rayreduce.fs.uris import is_local, join
from rayreduce.guard import guarded
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

MAX_NAME, MAX_PATH = 255, 700  # bytes: what file systems allow, and what S3 leaves us of 1,024

Directory = Callable[[Any, Any], Any]

_BUFFER = 16 * MiB

# What would hide a folder from the next job, pass for a part, or be unsafe to show or to store.
_UNSAFE = re.compile(r"^[_.]|^p(?=art-)|[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]")


def subfolder(name: str) -> str:
    """The relative path that stands for a name. It is visible, and inside the output."""
    steps = [step for step in name.split("/") if step not in ("", ".")]
    if name.startswith("/") or ".." in steps:
        raise RayReduceError(
            f"directory= returned {brief(name)}, which leads outside the output folder. "
            'Return a relative name; urllib.parse.quote(name, safe="") escapes its slashes.'
        )
    path = "/".join(_UNSAFE.sub(_percent_encoded, step) for step in steps)
    if len(stored := path.encode()) > MAX_PATH or max(map(len, stored.split(b"/"))) > MAX_NAME:
        raise RayReduceError(
            f"directory= returned {brief(name)}, which is too long. Keep a folder's name within "
            f"{MAX_NAME} bytes, and the whole path within {MAX_PATH}."
        )
    return path


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))


@guarded
def _as_text(name: Any) -> str:
    if name is None:
        return ""
    if isinstance(name, str | bytes | os.PathLike):
        return os.fsdecode(name)
    if isinstance(name, Number | date | UUID):
        return str(name)
    if isinstance(name, tuple):
        return "/".join(str(step) if step in (None, "") else _as_text(step) for step in name)
    raise RayReduceError(f"directory= must return a folder's name, not {brief(name)}.")


class DirectoryWriter:
    """Sorts records by folder, through a local spool if they are many, and writes each in turn.

    So one part is open at a time, however many folders there are and in whatever order they come.
    """

    def __init__(
        self, choose: Directory, open: Callable[[str], RecordWriter], folder: str, name: str
    ) -> None:
        self._choose, self._open, self._folder, self._name = guarded(choose), open, folder, name
        self._paths: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._buffer: list[tuple[Batch, Offsets]] = []
        self._buffered, self._room = 0, min(_BUFFER, task_memory() // 16)
        self._spool: IO[bytes] = tempfile.SpooledTemporaryFile(self._room)  # noqa: SIM115
        self._spooled: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def write(self, batch: Batch) -> None:
        columns = Batch(batch.keys, batch.values)  # before the function can change a value
        names = [self._choose(key, value) for key, value in batch]
        if set(map(type, names)) != {str}:
            names = list(map(_as_text, names))
        for name in dict.fromkeys(names):
            if name not in self._numbers:
                self._numbers[name] = self._paths.setdefault(subfolder(name), len(self._paths))
        self._buffer.append((columns, np.fromiter(map(self._numbers.get, names), np.int64)))
        self._buffered += columns.nbytes + 8 * len(names)
        if self._buffered >= self._room:
            self._spill()

    def _spill(self) -> None:
        buffer, self._buffer, self._buffered = self._buffer, [], 0
        for _, alike in groupby(buffer, lambda each: (each[0].keys.type, each[0].values.type)):
            batches, chosen = zip(*alike, strict=True)
            folders = np.concatenate(chosen)
            order = folders.argsort(kind="stable")
            records = Batch(
                pa.concat_arrays([batch.keys for batch in batches]),
                pa.concat_arrays([batch.values for batch in batches]),
            ).take(order)
            found = np.unique(folders[order], return_index=True, return_counts=True)
            for number, start, count in zip(*(each.tolist() for each in found), strict=True):
                payload = encode_batch(records.slice(start, start + count))
                self._spooled[number].append((self._spool.tell(), len(payload)))
                self._spool.write(payload)

    def _records(self, number: int) -> Iterator[Batch]:
        for position, size in self._spooled[number]:
            self._spool.seek(position)
            yield decode_batch(self._spool.read(size))

    def close(self) -> None:
        with self._spool:
            self._spill()
            for path, number in self._paths.items():
                location = join(self._folder, *filter(None, (path, self._name)))
                if is_local(location) and os.path.exists(location):
                    raise RayReduceError(
                        f"directory= returned {brief(path)} and another name that this disk takes "
                        "for the same. Make the names differ by more than case or accents."
                    )
                with closing(self._open(location)) as writer:
                    for batch in self._records(number):
                        writer.write(batch)
                        tick()
