"""Any store that `pyarrow.fs` has a file system for."""

import errno
import io
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, cast

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType

from rayreduce.errors import RayReduceError
from rayreduce.fs.ranges import RangeFile
from rayreduce.fs.stores.base import Entry, NotRanged, Store, changed, local_copy
from rayreduce.fs.uris import Address, join, path_of
from rayreduce.sizes import MiB

_ADVICE = {
    "hdfs": "hdfs:// needs Java and Hadoop's libhdfs on every node. webhdfs://NAMENODE:9870/PATH "
    "reaches the same files without them."
}


class ArrowStore(Store):
    keeps_version = False
    """Whether an open file keeps giving the version that it had when it was opened."""

    def __init__(self, address: Address) -> None:
        login = address.login and f"{address.login}@"
        uri = f"{address.scheme}://{login}{address.host}/{address.query and '?'}{address.query}"
        try:
            self.filesystem, self._root = FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError, ValueError) as error:
            message = str(error).replace(uri, f"{address.scheme}://{address.host}")
            advice = _ADVICE.get(address.scheme, "If it is a database, use rr.SqlInput.")
            raise RayReduceError(
                f"Cannot open {address.scheme}:// locations: {message}. {advice}"
            ) from None

    def path(self, location: str) -> str:
        return (self._root.rstrip("/") + path_of(location)).rstrip("/") or "/"

    def stat(self, location: str) -> Entry | None:
        entry = entry_of(location, self.filesystem.get_file_info(self.path(location)))
        return None if entry and location.endswith("/") and not entry.is_folder else entry

    def listing(self, folder: str, recursive: bool) -> Iterable[tuple[str, Entry]]:
        return self._selected(folder, recursive)

    def _selected(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        path = self.path(folder)
        with suppress(NotADirectoryError):
            for info in self.filesystem.get_file_info(FileSelector(path, True, recursive)):
                name = info.path.removeprefix(path).removeprefix("/").rstrip("/")
                if name and (entry := entry_of(join(folder, name), info)):
                    yield name, entry

    def open(self, file: Entry) -> RangeFile:
        reader = _Reader(self, file)
        return RangeFile(reader.fetch, file.size, on_close=reader.close)

    def create(self, location: str) -> BinaryIO:
        stream = self.filesystem.open_output_stream(self.path(location), compression=None)
        return cast(BinaryIO, stream)

    def move(self, source: str, target: str) -> None:
        try:
            self.filesystem.move(self.path(source), self.path(target))
        except OSError as error:
            if error.errno == errno.EIO:  # libhdfs reports every refusal as EIO
                raise self._not_moved(source, target) from error
            raise

    def delete(self, location: str) -> None:
        self._delete(self.filesystem.delete_file, location)

    def _delete(self, method: Callable[[str], None], location: str) -> None:
        try:
            with suppress(FileNotFoundError):
                method(self.path(location))
        except OSError:
            if self.stat(location):
                raise

    def make_folder(self, location: str, *, parents: bool) -> None:
        self.filesystem.create_dir(self.path(location), recursive=parents)

    def delete_tree(self, folder: str) -> None:
        self._delete(self.filesystem.delete_dir, folder)


def entry_of(location: str, info: Any) -> Entry | None:
    if info.type == FileType.File:
        return Entry(location, info.size, version=str(info.mtime_ns))
    return Entry(location, 0, is_folder=True) if info.type == FileType.Directory else None


class _Reader:
    """Opens its file at the first fetch, which may be on another thread."""

    def __init__(self, store: ArrowStore, file: Entry) -> None:
        self._store, self._file = store, file
        self._opened: Any = None
        self._lock = threading.Lock()

    def fetch(self, start: int, stop: int) -> Any:
        store = self._store
        try:
            with self._lock:
                if self._opened is None:
                    opened = store.filesystem.open_input_file(store.path(self._file.location))
                    self._check()
                    # GCS decompresses such an object as it sends it, and ignores any range.
                    if opened.metadata().get("Content-Encoding") == b"gzip":
                        raise NotRanged(self._file.location, self._download)
                    self._opened = opened
            data = self._opened.read_at(stop - start, start)
        except OSError:
            self._check()
            raise
        if not store.keeps_version:
            self._check()
        return data

    def _download(self) -> io.RawIOBase:
        path = self._store.path(self._file.location)
        with self._store.filesystem.open_input_stream(path, compression=None) as stream:
            copy = local_copy(iter(partial(stream.read, MiB), b""))
        self._check()
        return copy

    def _check(self) -> None:
        now = self._store.file(self._file.location)
        if now is None or (now.size, now.version) != (self._file.size, self._file.version):
            raise changed(self._file.location) from None

    def close(self) -> None:
        self._opened = None  # a running fetch keeps its own reference
