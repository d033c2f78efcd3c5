"""Writes a file: sync its blocks on their stores, then commit it to the catalog."""

import io
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any

import pyarrow as pa

from rayreduce.blockstore.blocks import Encoder, block_name
from rayreduce.blockstore.catalog import Entry, parent
from rayreduce.blockstore.connection import Connection
from rayreduce.blockstore.copying import Create
from rayreduce.blockstore.disk import Disk, Draft
from rayreduce.blockstore.members import SILENCE
from rayreduce.blockstore.service import Site, Upload
from rayreduce.errors import NO_SPACE, RayReduceError
from rayreduce.sizes import GiB, KiB, MiB, format_size, parse_size

REPLICATION = 3
BLOCK_SIZE = 32 * MiB
"""The default for a stream, whose size is not known in advance."""
MAX_BLOCK_SIZE = 1 * GiB  # a block travels between nodes in one piece
MAX_BLOCKS = 1_000_000
MAX_REPLICATION = 512
_SLOWEST = 2 * MiB  # bytes a second; a slower store is skipped


def block_size_for(size: int) -> int:
    """A size that gives about 16 blocks, so that a modest input has enough maps for a
    workstation."""
    return min(max(-(-size // (16 * 64 * KiB)) * 64 * KiB, 2 * MiB), 128 * MiB)


def checked(replication: int | str, block_size: int | str) -> tuple[int, int]:
    if not (str(replication).isdecimal() and 0 < int(replication) <= MAX_REPLICATION):
        raise RayReduceError(
            f"replication is a whole number from 1 to {MAX_REPLICATION}, not {replication!r}."
        )
    if (size := parse_size(block_size, "block_size")) > MAX_BLOCK_SIZE:
        raise RayReduceError(f"block_size is at most {format_size(MAX_BLOCK_SIZE)}.")
    return int(replication), size


class _Block:
    """A block being written: straight to disk if it has a replica here, or else to memory."""

    def __init__(self, connection: Connection, name: str, sites: list[Site]) -> None:
        self.name, self.sites = name, sites
        self.local = next((site for site in sites if site.node == connection.node), None)
        self.draft: Draft | None = None
        try:
            self.draft = Disk(self.local.folder).draft(name) if self.local else None
        except PermissionError:  # the node runs as another user
            if not sites[0].actor:
                raise
            self.local = None
        self.sink: IO[bytes] = self.draft.file if self.draft else io.BytesIO()
        self.encoder = Encoder(name, self.sink)

    def content(self) -> Any:
        if isinstance(self.sink, io.BytesIO):
            return pa.py_buffer(self.sink.getbuffer())
        assert self.local
        return Disk(self.local.folder).export(self.name)


class FileWriter:
    """The file appears on `close`. If a write fails, or on `abort`, it never does."""

    closed = True

    def __init__(
        self,
        connection: Connection,
        path: str,
        *,
        replication: int | str = REPLICATION,
        block_size: int | str = BLOCK_SIZE,
        parents: bool = True,
        replace: bool = True,
        is_staged: bool = False,
        file: str | None = None,
    ) -> None:
        """`is_staged` says that a job's commit publishes the file, so `close` may always commit it.

        `file` is the file's id, if the caller has already called `Service.begin`.
        """
        self._connection, self._path, self._replace = connection, path, replace
        self._replication, self._block_size = checked(replication, block_size)
        self._size = 0
        self._block: _Block | None = None
        self._holders: list[list[str]] = []
        self._avoid: dict[str, OSError] = {}
        """The stores that failed to take a block of this file, with their errors."""
        self._background: ThreadPoolExecutor | None = None
        self._storing: Future[list[str]] | None = None
        self._is_staged, self._earlier_error = is_staged, sys.exception()
        if file is None:
            if parents:
                connection.service.make_folder(parent(path), True)
            [file] = connection.service.begin([path], [], replace, connection.owner)
        self._file = file
        self.closed = False

    def __enter__(self) -> "FileWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if not self.closed:
            # On another thread, since this one may hold the catalog's lock.
            with suppress(RuntimeError):
                threading.Thread(target=self.abort, daemon=True).start()

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Nothing can be read before `close`, so there is nothing to do."""

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError(f"rrfs://{self._path} is closed.")
        rest = memoryview(data).cast("B")
        count = len(rest)
        with self._or_abort():
            while rest:
                block = self._block = self._block or self._next_block()
                piece = rest[: self._block_size - block.encoder.size]
                block.encoder.write(piece)
                if block.draft:
                    block.draft.start_writeback()
                self._size += len(piece)
                rest = rest[len(piece) :]
                if block.encoder.size == self._block_size:  # sync it while the next one fills
                    self._await_stored()
                    self._background = self._background or ThreadPoolExecutor(1)
                    self._storing, self._block = self._background.submit(self._store, block), None
        return count

    def close(self) -> None:
        """Commit the file, unless an exception has interrupted the writing.

        Arrow's streams, text wrappers and pandas all close a file while an exception propagates,
        and do not say so. The exception is raised again, so that no caller thinks the file was
        written.
        """
        if self.closed:
            return
        error = sys.exception()
        if error is not None and error is not self._earlier_error and not self._is_staged:
            self.abort()
            error.add_note(f"rrfs://{self._path} was not written, as this error came first.")
            raise error
        upload = self.seal()
        with _or_abandon(self._connection, [self._file], self._path):
            self._connection.service.commit([upload], [], self._replace)

    def seal(self) -> Upload:
        """Sync the last block and close. The caller must commit the file, or abandon it."""
        with self._or_abort():
            last = [self._store(self._block)] if self._block else []
            self._await_stored()
        self._block = None
        self._end()
        entry = Entry(self._file, self._size, self._block_size, self._replication, time.time_ns())
        return Upload(self._path, entry, self._holders + last)

    def abort(self) -> None:
        if self.closed:
            return
        self._end()
        if self._block and self._block.draft:
            self._block.draft.discard()
        _abandon(self._connection, [self._file])

    def _end(self) -> None:
        self.closed = True
        if self._background:
            self._background.shutdown()

    @contextmanager
    def _or_abort(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort()
            _explain_full_disk(error, self._path)
            raise

    def _next_block(self) -> _Block:
        if (index := self._size // self._block_size) >= MAX_BLOCKS:
            raise RayReduceError(f"A file has at most {MAX_BLOCKS:,} blocks. Raise block_size.")
        name = block_name(self._file, index)
        return _Block(self._connection, name, self._place(name, []))

    def _place(self, block: str, have: list[str]) -> list[Site]:
        near = self._connection.node if self._connection.is_worker else None
        return self._connection.service.place_block(
            block, self._block_size, self._replication, near, have, list(self._avoid)
        )

    def _await_stored(self) -> None:
        if self._storing:
            self._holders.append(self._storing.result())
            self._storing = None

    def _store(self, block: _Block) -> list[str]:
        """Sync a block on as many stores as it should have, and return their ids."""
        holders = []
        try:
            block.encoder.finish()
            if block.draft and block.local:
                block.draft.publish()
                holders.append(block.local.store)
        except BaseException:
            if block.draft:
                block.draft.discard()
            raise
        sites, size = [site for site in block.sites if site is not block.local], block.encoder.size
        content = self._connection.share(block.content()) if sites else None
        while sites:
            calls = [self._connection.call(s, "receive", block.name, size, content) for s in sites]
            deadline = time.monotonic() + SILENCE + size / _SLOWEST
            for site, call in zip(sites, calls, strict=True):
                try:
                    call.result(max(0, deadline - time.monotonic()))
                    holders.append(site.store)
                except OSError as error:
                    # Its traceback would keep `content` alive.
                    self._avoid[site.store] = error.with_traceback(None)
            has_failed = any(site.store in self._avoid for site in sites)
            sites = self._place(block.name, holders) if has_failed else []
        if len(holders) < self._replication:
            # Fewer replicas are accepted if a node is gone, but not if its disk is full.
            for failure in self._avoid.values():
                if failure.errno in NO_SPACE:
                    raise failure
        if not holders:
            raise ConnectionError(f"No node of the block store could take rrfs://{self._path}.")
        return holders


@contextmanager
def write_together(
    connection: Connection,
    paths: Sequence[str],
    folders: Sequence[str],
    replace: bool,
    **settings: Any,
) -> Iterator[Create]:
    """Write files and folders that all appear in one catalog edit, or not at all.

    The `with` block must write each of `paths`. `settings` are those of `FileWriter`.
    """
    service = connection.service
    top = os.path.commonpath([*folders, *paths] or ["/"])
    folders = [*folders, *set(map(parent, paths))]
    files = dict(zip(paths, service.begin(paths, folders, replace, connection.owner), strict=True))
    uploads: list[Upload] = []

    @contextmanager
    def create(path: str) -> Iterator[FileWriter]:
        writer = FileWriter(connection, path, file=files[path], **settings)
        try:
            yield writer
            uploads.append(writer.seal())
        finally:
            writer.abort()  # unless it is sealed

    with _or_abandon(connection, list(files.values()), top):
        yield create
        service.commit(uploads, folders, replace)


@contextmanager
def _or_abandon(connection: Connection, files: list[str], path: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _abandon(connection, files)
        _explain_full_disk(error, path)
        raise


def _abandon(connection: Connection, files: list[str]) -> None:
    with suppress(OSError, RayReduceError):  # then their blocks are collected later
        connection.service.abandon(files)


def _explain_full_disk(error: BaseException, path: str) -> None:
    if isinstance(error, OSError) and error.errno in NO_SPACE and not error.__cause__:
        raise OSError(
            error.errno,
            f"A disk of the block store is full, so rrfs://{path} was not written. "
            "Delete files, add a node, or move RAYREDUCE_HOME to a larger disk.",
        ) from error
