"""One store's folder. Only ids that the store made become file names here, never users' paths.

RAYREDUCE_HOME/blocks/
    turn                 locked by whoever reads or edits the catalog without a cluster
    writers/             a locked file for each such process that writes
    store-0/             and store-1, ... where several Ray nodes share the home
        id               the store's id, which stays the same when its node's changes
        holder           locked by the BlockStore actor that serves it
        node             the Ray node that it belongs to, and that node's raylet
        decommissioned   if it is there, the store takes no blocks and gives up its own
        catalog          the log, if this store keeps or once kept a copy of it
        mark             the latest clock of the catalog that this store has heard of
        ballast          deleted on a full disk, so that a deletion can still be logged
        data/3f/3f...-0  blocks
"""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from rayreduce.blockstore import blocks, log
from rayreduce.blockstore.blocks import BadReplica
from rayreduce.blockstore.catalog import Clock
from rayreduce.errors import NO_SPACE
from rayreduce.sizes import KiB, MiB

_BLOCK = re.compile(r"[0-9a-f]{32}-[0-9]+(\.\w+\.partial)?")
_STORE = re.compile(r"store-(0|[1-9][0-9]*)")
_BALLAST = 256 * KiB
_WRITE_BEHIND = 4 * MiB
_VERIFY_STEP = 8 * MiB


class Survey(NamedTuple):
    """A store's report of its contents, made when it joins."""

    store: str
    folder: str
    log: bytes
    mark: Clock
    blocks: list[str]
    free: int
    is_decommissioned: bool


class Draft:
    """A file that is written under a temporary name, and renamed once it is complete and synced."""

    def __init__(self, path: str) -> None:
        self._path, self._temporary = path, f"{path}.{secrets.token_hex(4)}.partial"
        self.file: IO[bytes] = open(self._temporary, "xb", opener=_private)  # noqa: SIM115
        self._written_back = 0

    def start_writeback(self) -> None:
        """Have Linux start writing back dirty pages, so that the fsync in `publish` is short."""
        if (size := self.file.tell()) >= self._written_back + _WRITE_BEHIND:
            if hasattr(os, "posix_fadvise"):  # pages that are not yet on disk stay in the cache
                length = size - self._written_back
                os.posix_fadvise(
                    self.file.fileno(), self._written_back, length, os.POSIX_FADV_DONTNEED
                )
            self._written_back = size

    def publish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        os.replace(self._temporary, self._path)
        _sync_folder(os.path.dirname(self._path))

    def discard(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self.file.close()
        with suppress(FileNotFoundError):
            os.unlink(self._temporary)

    def fill(self, content: Any) -> None:
        try:
            self.file.write(content)
            self.publish()
        except BaseException:
            self.discard()
            raise


class Disk:
    """Reads and writes one store's folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = str(folder)

    @classmethod
    def open(cls, folder: Path) -> "Disk":
        """Open the store in `folder`, creating it if needed. The caller must hold `locks.turn`."""
        disk = cls(folder)
        if not disk.exists():
            (folder / "data").mkdir(parents=True, exist_ok=True)
            Draft(f"{folder}/id").fill(secrets.token_hex(8).encode())
            for above in folder.parents[:2]:
                _sync_folder(above)
        for unfinished in folder.glob("*.partial"):
            unfinished.unlink()
        disk._take_ballast()
        return disk

    @cached_property
    def id(self) -> str:
        return Path(self.folder, "id").read_bytes().decode(errors="replace")

    def exists(self) -> bool:
        return os.path.exists(f"{self.folder}/id")

    def survey(self, most_blocks: int | None = None) -> Survey:
        found = self.inventory(most_blocks)
        is_out = os.path.exists(f"{self.folder}/decommissioned")
        return Survey(
            self.id, self.folder, self.read_log(), self.read_mark(), found, self.free(), is_out
        )

    def set_decommissioned(self, is_decommissioned: bool) -> None:
        path = Path(self.folder, "decommissioned")
        if is_decommissioned:
            path.touch(0o600)  # with no content, it fits on a full disk
        else:
            path.unlink(missing_ok=True)
        _sync_folder(self.folder)

    def free(self) -> int:
        return shutil.disk_usage(self.folder).free

    # Blocks

    def inventory(self, most: int | None = None) -> list[str]:
        """The name of every block, and of every draft of one."""
        found = (name for _, _, names in os.walk(f"{self.folder}/data") for name in names)
        return list(islice(filter(_BLOCK.fullmatch, found), most))

    def has(self, block: str) -> bool:
        return os.path.exists(self._path(block))

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The data size of each of these blocks. Those not yet completely written are left out."""
        found = {}
        for block in names:
            with suppress(FileNotFoundError):
                found[block] = blocks.data_size(os.path.getsize(self._path(block)))
        return found

    def draft(self, block: str) -> Draft:
        try:
            return Draft(self._path(block))
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self._path(block)), exist_ok=True)
            _sync_folder(f"{self.folder}/data")
            return Draft(self._path(block))

    def read(self, block: str, size: int, start: int, stop: int) -> Any:
        with self._replica(block) as file:
            return blocks.read_range(file.fileno(), block, size, start, stop)

    def verify(self, sizes: Iterable[tuple[str, int]]) -> list[str]:
        """Those of these blocks that are missing or damaged."""
        bad = []
        for block, size in sizes:
            try:
                for start in range(0, size, _VERIFY_STEP):
                    self.read(block, size, start, min(size, start + _VERIFY_STEP))
            except BadReplica:
                bad.append(block)
        return bad

    def export(self, block: str) -> Any:
        """A block's file, for another store's `receive`."""
        with self._replica(block) as file:
            return pa.py_buffer(file.read())

    def receive(self, block: str, size: int, content: Any) -> None:
        blocks.verify_whole(block, size, content)
        self.draft(block).fill(content)

    def delete(self, names: Iterable[str]) -> None:
        """Delete blocks and drafts by name. A file id deletes all of that file's."""
        files = set()
        for name in names:
            if "-" in name:
                Path(self._path(name)).unlink(missing_ok=True)
            else:
                files.add(name)
        for folder in {os.path.dirname(self._path(file)) for file in files}:
            with suppress(FileNotFoundError):
                self.delete(n for n in os.listdir(folder) if n.rpartition("-")[0] in files)

    def _path(self, block: str) -> str:
        return f"{self.folder}/data/{block[:2]}/{block}"

    @contextmanager
    def _replica(self, block: str) -> Iterator[IO[bytes]]:
        try:
            with open(self._path(block), "rb", buffering=0) as file:
                yield file
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                raise BadReplica(f"A replica cannot be read: {error.strerror}.") from None
            raise

    # The catalog

    def read_log(self, start: int = 0, length: int = -1) -> bytes:
        try:
            with open(f"{self.folder}/catalog", "rb") as file:
                file.seek(start)
                return file.read(length)
        except FileNotFoundError:
            return b""

    def install_log(self, content: bytes, clock: Clock) -> None:
        Draft(f"{self.folder}/catalog").fill(content)
        self.write_mark(clock)

    def append_log(self, offset: int, record: bytes, clock: Clock) -> None:
        """Put a record at `offset`, over whatever a crash left there, and sync it."""
        try:
            self._append(offset, record)
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise
            Path(self.folder, "ballast").unlink(missing_ok=True)
            self._append(offset, record)
        with suppress(OSError):  # the record is durable, and the mark is allowed to lag
            self.write_mark(clock, sync=False)

    def discard_log(self) -> None:
        """Delete the log and the mark, before an empty store stops receiving edits."""
        for name in "catalog", "mark":
            Path(self.folder, name).unlink(missing_ok=True)

    def read_mark(self) -> Clock:
        with suppress(FileNotFoundError), open(f"{self.folder}/mark", "rb", buffering=0) as file:
            return next((dict(clock) for clock, _ in log.frames(file.read())), {})
        return {}

    def write_mark(self, clock: Clock, sync: bool = True) -> None:
        """Overwrite the mark in place, which works on a full disk."""
        with _descriptor(f"{self.folder}/mark", os.O_WRONLY | os.O_CREAT) as descriptor:
            os.write(descriptor, log.frame(clock))
            if sync:
                os.fsync(descriptor)

    def heartbeat(self, mark: Clock | None, to_delete: list[str]) -> int:
        """The NameNode's regular call: delete blocks and update the mark.

        Returns the free bytes.
        """
        self.delete(to_delete)
        if mark is not None:
            with suppress(OSError):  # a store that cannot write can still be read
                self.write_mark(mark)
        self._take_ballast()
        return self.free()

    def _append(self, offset: int, record: bytes) -> None:
        with _descriptor(f"{self.folder}/catalog", os.O_WRONLY | os.O_APPEND) as descriptor:
            if (size := os.fstat(descriptor).st_size) < offset:
                raise OSError(errno.EIO, "The catalog's log was cut short", self.folder)
            if size > offset:
                os.ftruncate(descriptor, offset)
            try:
                while record:
                    record = record[os.write(descriptor, record) :]
                os.fsync(descriptor)
            except OSError:
                os.ftruncate(descriptor, offset)
                raise

    def _take_ballast(self) -> None:
        if not os.path.exists(path := f"{self.folder}/ballast") and self.free() > 2 * _BALLAST:
            with suppress(OSError):
                Draft(path).fill(os.urandom(_BALLAST))  # random, or it might be compressed away


def store_folders(root: Path) -> list[str]:
    """The stores under `root`, in order. Of folders with one id, all but the first are backups."""
    numbers = sorted(int(match[1]) for match in map(_STORE.fullmatch, os.listdir(root)) if match)
    if numbers == [0]:  # a fast path for the usual case, since every catalog call comes here
        return [f"{root}/store-0"]
    stores: dict[str | None, str] = {}
    for number in numbers:
        disk = Disk(f"{root}/store-{number}")
        try:
            stores.setdefault(disk.id, disk.folder)
        except OSError:
            if number == 0:  # store-0 is new or damaged, and no other may silently replace it
                stores[None] = disk.folder
    return list(stores.values())


def claimable_folders(root: Path) -> Iterator[Path]:
    """Where a node may keep its store, in order: the stores that exist, and room for new ones."""
    stores = store_folders(root)
    for number in count():
        folder = root / f"store-{number}"
        if str(folder) in stores or not (folder.is_file() or Disk(folder).exists()):
            yield folder


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def _descriptor(path: str | Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_folder(path: str | Path) -> None:
    with _descriptor(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
