"""`runner.fs` for every location that a job can name."""

import hashlib
import shutil
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from typing import cast

from mrjob.fs.base import Filesystem
from mrjob.fs.composite import CompositeFilesystem
from mrjob.fs.local import LocalFilesystem

from rayreduce.commit.record import RECORD
from rayreduce.formats.streams import create_file, open_file, open_raw
from rayreduce.fs.listing import Entry, children, glob, stat
from rayreduce.fs.stores import store_of
from rayreduce.fs.uris import absolute, is_local, join
from rayreduce.sizes import MiB


def _matches(pattern: str) -> list[Entry]:
    return glob(absolute(pattern), hidden=(".",))


def _is_record(location: str) -> bool:
    """Whether it is the commit's record of files, which mrjob's callers would take for output."""
    return location.endswith(f"/{RECORD}")


def _files(pattern: str) -> Iterator[Entry]:
    for match in _matches(pattern):
        inside = children(match.location, recursive=True).values() if match.is_folder else [match]
        yield from (each for each in inside if not (each.is_folder or _is_record(each.location)))


def filesystem() -> CompositeFilesystem:
    both = CompositeFilesystem()
    both.add_fs("local", _Local())
    both.add_fs("stores", _Stores())
    return both


class _Local(LocalFilesystem):  # type: ignore[misc]
    def ls(self, path_glob: str) -> Iterator[str]:
        return (path for path in super().ls(path_glob) if not _is_record(path))


class _Stores(Filesystem):  # type: ignore[misc]
    def can_handle_path(self, path: str) -> bool:
        return True

    def du(self, path_glob: str) -> int:
        return sum(file.size for file in _files(path_glob))

    def ls(self, path_glob: str) -> Iterator[str]:
        return (file.location for file in _files(path_glob))

    def _cat_file(self, path: str) -> Iterator[bytes]:
        with open_file(absolute(path)) as content:
            yield from iter(partial(content.read, MiB), b"")

    def exists(self, path_glob: str) -> bool:
        return bool(_matches(path_glob))

    def join(self, path: str, *paths: str) -> str:
        for each in paths:
            path = join(path, each) if is_local(each) and not each.startswith("/") else each
        return path

    def mkdir(self, path: str) -> None:
        store_of(location := absolute(path)).make_folder(location, parents=True)

    def put(self, src: str, path: str) -> None:
        with open(src, "rb") as source, create_file(absolute(path)) as target:
            shutil.copyfileobj(source, target, MiB)

    def rm(self, path_glob: str) -> None:
        for match in _matches(path_glob):
            store = store_of(match.location)
            (store.delete_tree if match.is_folder else store.delete)(match.location)

    def touchz(self, path: str) -> None:
        if (found := stat(location := absolute(path))) and found.size:
            raise OSError(f"{path} exists, and is not empty.")
        create_file(location).close()

    def md5sum(self, path: str) -> str:
        with open_raw(absolute(path)) as file:
            return hashlib.file_digest(cast(BufferedReader, file), "md5").hexdigest()
