"""This machine's disks, and whatever is mounted on them."""

import heapq
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR, S_ISREG, S_ISVTX
from typing import Any, BinaryIO, NamedTuple

import xxhash

from rayreduce.errors import RayReduceError
from rayreduce.fs.stores.base import Entry, Store, changed
from rayreduce.fs.uris import join
from rayreduce.sizes import KiB

MAY_GROW = 1000
"""This many of an input's most recently written files may grow while the job reads them."""

_SAMPLES, _SAMPLE_BYTES = 16, 4 * KiB
# How far to search for the end of a line that was half written at listing time.
_LONGEST_ENDING = 16 * 1024 * KiB
_NODE = xxhash.xxh32_intdigest(os.fsencode(os.uname().nodename))


class _Version(NamedTuple):
    modified: int
    inode: int
    touched: int
    """The file's ctime. Unlike `modified`, no program can set it."""
    node: int
    digest: int = 0
    """A digest of samples of the content, which tells a grown file from a rewritten one."""

    @staticmethod
    def parse(text: str) -> "_Version":
        return _Version(*map(int, text.split()))


def _stamp(status: os.stat_result) -> str:
    """A file's version, without the digest."""
    return f"{status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns} {_NODE} "


def _digest(descriptor: int, size: int) -> int:
    if size <= _SAMPLES * _SAMPLE_BYTES:
        return xxhash.xxh3_64_intdigest(os.pread(descriptor, size, 0))
    starts = (n * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for n in range(_SAMPLES))
    samples = (os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts)
    return xxhash.xxh3_64_intdigest(b"".join(samples))


def _entry(path: str, status: os.stat_result, is_link: bool = False) -> Entry:
    if S_ISDIR(status.st_mode):
        return Entry(path, 0, True, "", is_link)
    return Entry(path, status.st_size, False, _stamp(status), is_link)


class LocalFile(io.FileIO):
    """Checks the version after each read. A file that has only grown is read up to its old end."""

    def __init__(self, file: Entry) -> None:
        super().__init__(file.location)
        self._size, self._version = self._accepted = file.size, file.version
        self._has_grown = False
        self._end: int | None = None
        self.ending: Callable[[], bytes] = bytes
        """Gives the record delimiter. If it is set, a grown file's last record is read in full."""

    def check(self) -> None:
        status = os.fstat(self.fileno())
        size, version = self._accepted
        if status.st_size == size and version.startswith(_stamp(status)):
            return
        then = _Version.parse(self._version)
        if status.st_size > self._size:
            self._has_grown = is_plausible = bool(then.digest) and status.st_ino == then.inode
        elif (status.st_size, status.st_mtime_ns) != (self._size, then.modified):
            is_plausible = False
        elif then.node != _NODE or status.st_ctime_ns == then.touched:
            is_plausible = True  # a node may have its own copy, and a mount its own inode numbers
        else:  # perhaps only its name, its permissions or its links have changed
            is_plausible = bool(then.digest) and status.st_ino == then.inode
        if not is_plausible or (then.digest and then.digest != _digest(self.fileno(), self._size)):
            raise changed(os.fsdecode(self.name))
        self._accepted = status.st_size, _stamp(status)

    def _find_end(self) -> int:
        if self._end is None:
            self._end, reach = self._size, len(ending := self.ending())
            if ending and self._size:
                start = max(self._size - reach, 0)
                found = os.pread(self.fileno(), _LONGEST_ENDING, start).find(ending)
                self._end = start + found + reach if found >= 0 else self._accepted[0]
        return self._end

    def _excess(self, count: int) -> int:
        """How many of the `count` bytes just read lie past the end. Also seeks back over them."""
        self.check()
        if not self._has_grown or (excess := min(self.tell() - self._find_end(), count)) <= 0:
            return 0
        super().seek(-excess, os.SEEK_CUR)
        return excess

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        return count - self._excess(count)

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        return data[: len(data) - self._excess(len(data))]

    def readall(self) -> bytes:
        return self.read()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return super().seek(self._size + offset)
        return super().seek(offset, whence)


class LocalStore(Store):
    threads = 1

    def stat(self, location: str) -> Entry | None:
        try:
            status = os.stat(location)
        except PermissionError:
            raise
        except OSError:
            if os.path.lexists(location) and not os.path.islink(location):
                raise
            return None
        if not (S_ISREG(status.st_mode) or S_ISDIR(status.st_mode)):
            raise RayReduceError(
                f"{location} is not a regular file. Save its content to one first."
            )
        return _entry(location, status)

    def listing(self, folder: str, recursive: bool) -> Iterator[tuple[str, Entry]]:
        """Follows links, except those that lead to one of their own parent folders."""
        pending = [""]
        while pending:
            prefix = pending.pop()
            try:
                items = list(os.scandir(join(folder, prefix)))
            except (FileNotFoundError, NotADirectoryError):
                continue
            for item in items:
                name, is_link = prefix + item.name, item.is_symlink()
                try:
                    status = item.stat()
                except OSError as error:
                    if is_link:
                        yield name, Entry(item.path, -1, is_link=True)
                    elif not isinstance(error, FileNotFoundError):
                        raise
                    continue
                if S_ISREG(status.st_mode):
                    yield name, _entry(item.path, status, is_link)
                elif S_ISDIR(status.st_mode) and not (is_link and _is_loop(Path(item.path))):
                    yield name, _entry(item.path, status, is_link)
                    if recursive:
                        pending.append(f"{name}/")

    def open(self, file: Entry) -> LocalFile:
        return LocalFile(file)

    def for_reading(self, files: list[Entry]) -> list[Entry]:
        newest = heapq.nlargest(MAY_GROW, files, lambda file: int(file.version.partition(" ")[0]))
        sampled = {file.location: _sampled(file) for file in newest}
        return [sampled.get(file.location, file) for file in files]

    def create(self, location: str) -> BinaryIO:
        return open(location, "wb")

    def move(self, source: str, target: str) -> None:
        os.replace(source, target)

    def delete(self, location: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(location)

    def make_folder(self, location: str, *, parents: bool) -> None:
        Path(location).mkdir(parents=parents, exist_ok=True)

    def delete_tree(self, folder: str) -> None:
        """Retries, because other processes may be deleting the folder too, or writing in it."""
        for _ in range(10):
            shutil.rmtree(folder, ignore_errors=True)
            if not os.path.lexists(folder):
                return
        shutil.rmtree(folder)

    def undeletable(self, files: Iterable[Entry]) -> Entry | None:
        me, locked = os.geteuid(), dict[str, bool]()
        sticky: set[str] = set()
        for file in files:
            if (folder := os.path.dirname(file.location)) not in locked:
                locked[folder] = not os.access(folder, os.W_OK, effective_ids=True)
                if (status := os.stat(folder)).st_mode & S_ISVTX and me not in (0, status.st_uid):
                    sticky.add(folder)
            if locked[folder] or (folder in sticky and os.lstat(file.location).st_uid != me):
                return file
        return None

    def share(self, folder: str) -> None:
        with suppress(OSError):  # another user owns it, or the file system has no permissions
            shutil.copymode(os.path.dirname(folder), folder)

    def delete_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(folder)


def _is_loop(link: Path) -> bool:
    return any(map(link.samefile, link.parents))


def _sampled(file: Entry) -> Entry:
    """Add a content digest to the file's version. If it will not open, its reader reports that."""
    with suppress(OSError), open(file.location, "rb", buffering=0) as opened:
        status = os.fstat(opened.fileno())
        if status.st_ino == _Version.parse(file.version).inode:
            digest = _digest(opened.fileno(), status.st_size)
            return file._replace(size=status.st_size, version=f"{_stamp(status)}{digest}")
    return file
