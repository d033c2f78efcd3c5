"""The block store as a `pyarrow.fs` file system. It behaves as a local disk does."""

import errno
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSystemHandler, FileType, PyFileSystem

from rayreduce.blockstore.catalog import Entry, normalize
from rayreduce.blockstore.connection import connection, host
from rayreduce.blockstore.reader import FileReader
from rayreduce.blockstore.service import Site
from rayreduce.blockstore.writer import FileWriter
from rayreduce.context import context
from rayreduce.errors import RayReduceError
from rayreduce.fs.stores.base import BlockLocation
from rayreduce.sizes import MiB

_FILES_A_CALL = 1000


@cache
def arrow_filesystem() -> Any:
    """The block store as a `pyarrow.fs.FileSystem`. Its paths are `/a/b` or `rrfs:///a/b`.

    `open_output_stream` takes `metadata={"replication": "2", "block_size": "64MiB"}`.
    """
    return PyFileSystem(Handler())


class Handler(FileSystemHandler):  # type: ignore[misc]
    """It has no state, so it can be pickled, and always uses the process's current connection."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handler)

    def __hash__(self) -> int:
        return hash(Handler)

    def get_type_name(self) -> str:
        return "rrfs"

    def normalize_path(self, path: str) -> str:
        return normalize(path)

    def block_locations(self, paths: Sequence[str]) -> list[Sequence[BlockLocation]]:
        service, clean = connection().service, list(map(normalize, paths))
        return [
            _locations(entry, sites)
            for start in range(0, len(clean), _FILES_A_CALL)
            for entry, sites in service.open_all(clean[start : start + _FILES_A_CALL])
        ]

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return list(map(_info, paths, connection().service.stat(list(map(normalize, paths)))))

    def get_file_info_selector(self, selector: Any) -> list[Any]:
        folder = normalize(selector.base_dir)
        try:
            found = connection().service.listing(folder, selector.recursive)
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        # Arrow expects the folder to be spelled as the caller spelled it.
        spelled, cut = selector.base_dir.removesuffix("/"), len(folder.removesuffix("/"))
        return [_info(spelled + path[cut:], entry) for path, entry in found]

    def create_dir(self, path: str, recursive: bool) -> None:
        connection().service.make_folder(normalize(path), recursive)

    def delete_dir(self, path: str) -> None:
        connection().service.delete(normalize(path), True)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        if normalize(path) == "/":
            raise RayReduceError("To empty the whole block store, pass accept_root_dir=True.")
        try:
            connection().service.delete(normalize(path), True, True)
        except FileNotFoundError:
            if not missing_dir_ok:
                raise

    def delete_root_dir_contents(self) -> None:
        connection().service.delete("/", True, True)

    def delete_file(self, path: str) -> None:
        connection().service.delete(normalize(path), False)

    def move(self, src: str, dest: str) -> None:
        connection().service.move(normalize(src), normalize(dest), True)

    def copy_file(self, src: str, dest: str) -> None:
        entry, _ = connection().service.open(normalize(src), 0)
        settings = {"replication": entry.replication, "block_size": entry.block_size}
        with self.open_input_file(src) as source, create(dest, **settings) as target:
            shutil.copyfileobj(source, target, 4 * MiB)

    def open_input_file(self, path: str) -> Any:
        return pa.PythonFile(FileReader(connection(), normalize(path)), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        given = {key.decode(): value.decode() for key, value in (metadata or {}).items()}
        settings = {key: given[key] for key in ("replication", "block_size") if key in given}
        return pa.PythonFile(create(path, **settings), "w")

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        raise OSError(errno.ENOTSUP, "Files in the block store never change. Write a new one", path)


def create(path: str, **settings: Any) -> FileWriter:
    """Open a new file for writing, and create its missing folders.

    In a task, folders are not created: the task may have outlived its job's clean-up.
    """
    path = normalize(path)
    with suppress(RayReduceError):  # outside a task
        settings |= {"parents": False, "is_staged": f"/_temporary/{context().job_id}/" in path}
    return FileWriter(connection(), path, **settings)


def _locations(entry: Entry, sites: list[list[Site]]) -> list[BlockLocation]:
    return [
        BlockLocation(
            index * entry.block_size,
            entry.block_length(index),
            tuple(sorted({host(site) for site in found} - {""})),
        )
        for index, found in enumerate(sites)
    ]


def _info(path: str, entry: Entry | None) -> Any:
    if entry is None:
        return FileInfo(path, FileType.NotFound)
    if entry.is_folder:
        return FileInfo(path, FileType.Directory, mtime_ns=entry.modified)
    return FileInfo(path, FileType.File, mtime_ns=entry.modified, size=entry.size)
