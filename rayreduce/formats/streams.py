"""Opening a location as a stream of bytes."""

import io
import os
import shutil
from collections.abc import Iterable
from typing import BinaryIO

from rayreduce.commit.areas import draft_at
from rayreduce.context import running_task
from rayreduce.errors import RayReduceError
from rayreduce.formats.compression import codec_of, compressing, decompressing
from rayreduce.fs.ranges import LARGEST_PIECE, RangeFile
from rayreduce.fs.stores import Entry, store_of
from rayreduce.fs.stores.base import NotRanged, changed
from rayreduce.fs.uris import join
from rayreduce.records.weights import LEAST_MEMORY
from rayreduce.sizes import KiB, MiB

BUFFER = 64 * KiB
_LARGE_ROW = 64 * KiB


def task_memory() -> int:
    """The memory from which readers and writers size their buffers. Outside a task, the default."""
    return max(task.memory, LEAST_MEMORY) if (task := running_task()) else 512 * MiB


def tick() -> None:
    """Report progress to the running task, if there is one, during work that yields no records."""
    if task := running_task():
        task.tick()


def unweighed_rows() -> int:
    """How many rows to ask of a library that cannot tell their size beforehand."""
    return task_memory() // _LARGE_ROW


def fetch_budget() -> int:
    """How many bytes of a remote file may be in memory."""
    task, most = running_task(), 16 * LARGEST_PIECE
    return min(max(task.memory // 4, MiB), most) if task else most


def piece_size() -> int:
    """How many bytes of a remote file to ask for in one request."""
    return fetch_budget() // 16


def open_stored(file: Entry | str, plan: Iterable[range] = ()) -> io.RawIOBase:
    """A file's bytes as they are stored: at the version of an entry, or else at the latest.

    `plan` is the pieces that will be read, which a remote store fetches ahead.
    """
    location = file if isinstance(file, str) else file.location
    store = store_of(location)
    try:
        if (entry := store.file(file) if isinstance(file, str) else file) is None:
            raise FileNotFoundError
        stream = store.open(entry)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise changed(location) from None
    except PermissionError:
        raise RayReduceError(
            f"Cannot open {location}: it may not be read. Every node that runs the job must be "
            "able to."
        ) from None
    if isinstance(stream, RangeFile):
        stream.expect(plan, fetch_budget())
    return stream


def open_raw(file: Entry | str) -> BinaryIO:
    """`open_stored` with a buffer, and with nothing fetched ahead."""
    return io.BufferedReader(open_stored(file), BUFFER)


class _Peekable(io.BytesIO):
    def peek(self, size: int) -> bytes:
        data = self.read(size)
        self.seek(-len(data), os.SEEK_CUR)
        return data


def buffered_whole(stream: io.RawIOBase, is_small: bool) -> BinaryIO:
    """Buffer a file that will be read to its end. A small one is read at once, which is faster."""
    try:
        if is_small:
            with stream:
                return _Peekable(stream.readall())
        (file := io.BufferedReader(stream, BUFFER)).peek(1)
    except NotRanged as refusal:
        stream.close()
        return io.BufferedReader(refusal.download(), BUFFER)
    return file


def open_file(location: str) -> BinaryIO:
    """A file's content, decompressed if its extension says so."""
    file, codec = open_raw(location), codec_of(location)
    return decompressing(file, codec, location) if codec else file


def create_file(location: str, codec: str | None = None) -> BinaryIO:
    """A new file, in a folder that is made if need be."""
    if draft := draft_at(location):
        file = draft.create(location)
    else:
        store = store_of(location)
        store.make_folder(location.rpartition("/")[0] or "/", parents=True)
        file = store.create(location)
    return compressing(file, codec) if codec else file


def copy_files(local_folder: str, folder: str) -> None:
    for name, file in sorted(store_of(local_folder).files(local_folder).items()):
        with open(file.location, "rb") as source, create_file(join(folder, name)) as target:
            shutil.copyfileobj(source, target, MiB)


def scratch_beside(location: str) -> str:
    """A hidden, unused name in the same folder, with the same extension."""
    folder, _, name = location.rpartition("/")
    return f"{folder}/.{os.urandom(8).hex()}-{name}"


def move_file(source: str, target: str) -> None:
    (draft_at(target) or store_of(target)).move(source, target)


def delete_file(location: str) -> None:
    store_of(location).delete(location)


def read_exactly(file: BinaryIO, size: int) -> bytes | None:
    """`size` bytes, or None if the file ends first. A damaged `size` does not exhaust memory."""
    pieces = []
    while size > 0:
        if not (piece := file.read(min(size, 64 * MiB))):
            return None
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
