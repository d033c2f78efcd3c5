"""The copying that `put` and `get` share: many files at once, with progress."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from threading import Event, Lock, Semaphore
from typing import Any

from rayreduce.fs.ranges import LARGEST_PIECE, RangeFile, pieces
from rayreduce.fs.stores import Entry, store_of
from rayreduce.sizes import MiB

Create = Callable[[str], AbstractContextManager[Any]]
"""Opens a target for writing."""
Progress = Callable[[int, int], None]
"""Called with the bytes copied so far and the bytes in all."""

PIECE = 1 * MiB  # stays in the cache between being read, checksummed and written
_LARGE = 16 * MiB  # only two such files go at a time, as each may hold two blocks in memory
_THREADS = 8  # small files mostly wait for fsync, and disks batch concurrent ones


class _Stopped(Exception):
    """Another file has failed, or the user has pressed Ctrl-C."""


def copy_files(files: Mapping[str, Entry], create: Create, progress: Progress | None) -> None:
    """Copy all of `files`, which maps each target to its source, or else raise."""
    total, copied = sum(source.size for source in files.values()), 0
    pending, lock, stopped, large = iter(files.items()), Lock(), Event(), Semaphore(2)

    def copy_some() -> None:
        nonlocal copied
        try:
            for target, source in pending:
                with large if source.size > _LARGE else nullcontext(), create(target) as file:
                    for piece in read(source, min(PIECE, source.size + 1)):
                        if stopped.is_set():
                            raise _Stopped
                        file.write(piece)
                        with lock:
                            copied += len(piece)
                            if progress:
                                progress(copied, total)
                if stopped.is_set():
                    return
        except _Stopped:
            pass
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(_THREADS) as threads:
        try:
            for worker in [threads.submit(copy_some) for _ in range(min(len(files), _THREADS))]:
                worker.result()
        finally:
            stopped.set()


def read(file: Entry, piece_size: int) -> Iterator[memoryview]:
    """Yield a file's content from any store, all of it from one version of the file."""
    store = store_of(file.location)
    with store.open(*store.for_reading([file])) as stream:
        if isinstance(stream, RangeFile):
            stream.expect(pieces(0, file.size, LARGEST_PIECE // 2), 2 * LARGEST_PIECE)
        while piece := getattr(stream, "read_buffer", stream.read)(max(piece_size, 4096)):
            yield memoryview(piece)
