"""What every store can do."""

import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from rayreduce.errors import RayReduceError
from rayreduce.fs.threads import REQUESTS, concurrently
from rayreduce.fs.uris import join

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Entry(NamedTuple):
    location: str
    size: int
    is_folder: bool = False
    version: str = ""
    """Changes whenever the file does. Only the file's store may interpret it."""
    is_link: bool = False

    @property
    def is_dead_link(self) -> bool:
        return self.is_link and self.size < 0


class BlockLocation(NamedTuple):
    start: int
    length: int
    hosts: tuple[str, ...]
    """The ids of the Ray nodes that hold a replica."""


class FileChanged(RayReduceError):
    """A file is no longer at the version that was listed."""


class NotRanged(RayReduceError):
    """A file turned out not to support range requests. `download` fetches all of it."""

    def __init__(self, location: str, download: Callable[[], io.RawIOBase]) -> None:
        super().__init__(f"{location} has a Content-Encoding. Store it without one.")
        self.download = download

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return RayReduceError, self.args


def reason(error: BaseException) -> str:
    """The root cause of an HTTP library's error, whose own message would show the URL's query."""
    while error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or type(error).__name__


def local_copy(chunks: Iterable[bytes]) -> io.RawIOBase:
    """Write `chunks` to a temporary local file, which is deleted when it is closed."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    copy.writelines(chunks)
    copy.seek(0)
    return copy.detach()


def changed(location: str) -> FileChanged:
    return FileChanged(
        f"{location} was changed, replaced or deleted after the job had found it. A job reads one "
        "version of its input: run it again, and leave the file alone until it ends."
    )


class Store(ABC):
    """A file system or object store. Its methods take and return absolute locations.

    A failure that may be temporary is an OSError.
    """

    threads = REQUESTS
    """How many requests are worth making at once."""
    has_folders = True
    """Whether a folder exists by itself, and a file can be renamed in one step."""
    can_list = True
    is_amazon = False

    @abstractmethod
    def stat(self, location: str) -> Entry | None:
        """The entry at `location`, or None. With a trailing slash, only a folder matches."""

    def probe(self, location: str) -> None:
        """Raise any error that `stat` would, but without long retries."""
        self.stat(location)

    def stat_all(self, locations: Sequence[str]) -> list[Entry | None]:
        return list(self.each(self.stat, locations))

    def file(self, location: str) -> Entry | None:
        """Like `stat`, but None for a folder."""
        entry = self.stat(location)
        return None if entry is None or entry.is_folder else entry

    @abstractmethod
    def listing(self, folder: str, recursive: bool) -> Iterable[tuple[str, Entry]]:
        """A folder's entries with their relative paths, in any order. Empty if it is missing."""

    @abstractmethod
    def open(self, file: Entry) -> io.RawIOBase:
        """Open exactly this version of the file. Raises `FileChanged` if it has changed."""

    def for_reading(self, files: list[Entry]) -> list[Entry]:
        """The same files, with any extra version information that `open` needs."""
        return files

    def known_version(self, file: Entry) -> str:
        """The file's version, or an empty string if the store cannot tell when it changes."""
        return file.version

    def can_cut(self, file: Entry) -> bool:
        """Whether several readers can each read a part of the file."""
        return True

    def block_locations(self, files: Sequence[str]) -> list[Sequence[BlockLocation]]:
        """Each file's blocks in order, or none where the store does not tell."""
        return [()] * len(files)

    def create(self, location: str) -> BinaryIO:
        """Open a new file for writing. Its folder must exist."""
        raise self._read_only(location)

    def move(self, source: str, target: str) -> None:
        """Move a file.

        A file at `target` is replaced atomically, or else FileExistsError is raised.

        FileNotFoundError means that `source`, or the folder of `target`, is missing.
        """
        raise self._read_only(target)

    def _not_moved(self, source: str, target: str) -> OSError:
        """Work out why a move was refused, since HDFS does not say."""
        is_taken = self.file(source) and self.file(target)
        return (FileExistsError if is_taken else FileNotFoundError)(f"{source} to {target}")

    def delete(self, location: str) -> None:
        """Delete a file, if it exists."""
        raise self._read_only(location)

    def make_folder(self, location: str, *, parents: bool) -> None:
        """Make a folder, unless it exists. Without `parents`, its parent should exist."""
        raise self._read_only(location)

    def delete_tree(self, folder: str) -> None:
        self.delete_all([entry.location for entry in self.files(folder).values()])

    def delete_if_empty(self, folder: str) -> None:  # noqa: B027
        """Delete an empty folder, but only atomically: another process may be about to use it."""

    def undeletable(self, files: Iterable[Entry]) -> Entry | None:
        """A file that this user may not delete, where the store can tell without trying."""
        return None

    def share(self, folder: str) -> None:  # noqa: B027
        """Give a folder its parent's permissions, so that the same users can write in it."""

    def delete_all(self, locations: Sequence[str]) -> None:
        list(self.each(self.delete, locations))

    def delete_unchanged(self, file: Entry) -> None:
        """Delete a file, unless its version has changed."""
        if (now := self.file(file.location)) and now.version == file.version:
            self.delete(file.location)

    def files(self, folder: str) -> dict[str, Entry]:
        """All the files under a folder, by relative path."""
        return {name: entry for name, entry in self.listing(folder, True) if not entry.is_folder}

    def read(self, file: Entry) -> bytes:
        with self.open(file) as stream:
            return stream.readall()

    def write(self, location: str, data: bytes) -> None:
        with self.create(location) as file:
            file.write(data)

    def each(self, action: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Map `action`, which calls this store, over `items` with a suitable number of threads."""
        return concurrently(action, items, self.threads)

    def _read_only(self, location: str) -> RayReduceError:
        return RayReduceError(f"{location} is in a store that can only be read. Write elsewhere.")


def with_folders(
    folder: str, files: Iterable[tuple[str, Entry]], recursive: bool
) -> Iterator[tuple[str, Entry]]:
    """Turn the keys under a prefix into a listing with folders, as a disk would give."""
    folders = set()
    for name, entry in files:
        if not entry.is_folder and (recursive or "/" not in name):
            yield name, entry
        while name and name not in folders:
            if entry.is_folder and (recursive or "/" not in name):
                folders.add(name)
                yield name, Entry(join(folder, name), 0, is_folder=True)
            name, entry = name.rpartition("/")[0], entry._replace(is_folder=True)


def file_or_prefix(location: str, file: Entry | None, is_prefix: bool) -> Entry | None:
    """Resolve a name that may be both an object and a prefix. An empty object marks a folder."""
    if is_prefix and file and file.size:
        raise RayReduceError(
            f"{location} is both a file and a folder. For the folder, end its name with a slash; "
            f"for the file, put its last character in brackets: {location[:-1]}[{location[-1]}]"
        )
    return Entry(location, 0, is_folder=True) if is_prefix else file
