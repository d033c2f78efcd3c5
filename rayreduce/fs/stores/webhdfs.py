"""HDFS through its REST interface, which needs no JVM."""

import getpass
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, cast

import requests
from fsspec.implementations.webhdfs import WebHDFS

from rayreduce.errors import RayReduceError
from rayreduce.fs.ranges import LARGEST_PIECE, RangeFile
from rayreduce.fs.stores.base import Entry, Store, changed, reason
from rayreduce.fs.uris import Address, join, path_of


class WebHdfsStore(Store):
    threads = 8  # few, since a NameNode is shared and has low latency

    def __init__(self, address: Address) -> None:
        options = address.options("user.name", "delegation", "kerberos")
        host, _, port = address.host.partition(":")
        user, password = address.credentials
        settings: dict[str, Any] = {"kerberos": options.get("kerberos") == "true"}
        if "delegation" in options:
            settings["token"] = options["delegation"]
        elif not settings["kerberos"]:
            named = user or options.get("user.name") or os.environ.get("HADOOP_USER_NAME")
            settings |= {"user": named or getpass.getuser(), "password": password or None}
        is_secure = address.scheme == "swebhdfs"
        self._host = address.host
        try:
            number = int(port or (9871 if is_secure else 9870))
            self._client = WebHDFS(host, number, use_https=is_secure, **settings)
        except (ValueError, ImportError) as error:
            raise RayReduceError(f"Cannot open {address.scheme}://{self._host}: {error}.") from None

    def _ask(self, method: Callable[..., Any], location: str, *args: Any, **options: Any) -> Any:
        try:
            return method(_path(location), *args, **options)
        except requests.RequestException as error:
            raise ConnectionError(
                f"WebHDFS at {self._host} failed on {location}: {reason(error)}."
            ) from None
        except (RuntimeError, ValueError) as error:
            # fsspec reports most of HDFS's refusals as these.
            raise OSError(f"WebHDFS failed on {location}: {error}") from None

    def stat(self, location: str) -> Entry | None:
        with suppress(FileNotFoundError):
            entry = _entry(location, self._ask(self._client.info, location))
            return entry if entry.is_folder or not location.endswith("/") else None
        return None

    def listing(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        def level(prefix: str) -> list[tuple[str, Entry]]:
            with suppress(FileNotFoundError):
                found = self._ask(self._client.ls, join(folder, prefix), detail=True)
                named = ((prefix + info["pathSuffix"], info) for info in found)
                return [(n, _entry(join(folder, n), info)) for n, info in named if n != prefix]
            return []

        prefixes = [""]
        while prefixes:
            found = [item for items in self.each(level, prefixes) for item in items]
            yield from found
            prefixes = [f"{name}/" for name, entry in found if recursive and entry.is_folder]

    def open(self, file: Entry) -> RangeFile:
        return RangeFile(partial(self._fetch, file), file.size)

    def _fetch(self, file: Entry, start: int, stop: int) -> Any:
        try:
            return self._ask(self._client.cat_file, file.location, start, stop, cache_type="none")
        finally:
            if (now := self.file(file.location)) is None or now.version != file.version:
                raise changed(file.location)

    def create(self, location: str) -> BinaryIO:
        return cast(BinaryIO, self._ask(self._client.open, location, "wb", LARGEST_PIECE))

    def move(self, source: str, target: str) -> None:
        if not self.file(source):
            raise FileNotFoundError(source)
        self._ask(self._client.mv, source, _path(target))  # this does not report a refusal
        if self.file(source) or not self.file(target):
            raise self._not_moved(source, target)

    def delete(self, location: str) -> None:
        self._ask(self._client.rm, location)

    def make_folder(self, location: str, *, parents: bool) -> None:
        if not parents and not self.stat(location.rpartition("/")[0]):
            raise FileNotFoundError(location)
        self._ask(self._client.mkdir, location)

    def delete_tree(self, folder: str) -> None:
        self._ask(self._client.rm, folder, recursive=True)

    def delete_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            if self.stat(join(folder, "")):
                self.delete(folder)


def _path(location: str) -> str:
    return path_of(location).rstrip("/") or "/"


def _entry(location: str, info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(location, 0, is_folder=True)
    version = f"{info['size']} {info.get('modificationTime')} {info.get('fileId')}"
    return Entry(location, info["size"], version=version)
