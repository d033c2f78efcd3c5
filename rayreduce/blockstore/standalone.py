"""The block store of a machine with no cluster, which needs no Ray.

Every process keeps the catalog in memory. It takes a file lock for each call, and first reads
what the others have added to the log.
"""

import atexit
import os
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rayreduce.blockstore import log
from rayreduce.blockstore.blocks import block_name
from rayreduce.blockstore.catalog import Catalog, Changes, covers
from rayreduce.blockstore.claims import serving_cluster
from rayreduce.blockstore.disk import Disk, store_folders
from rayreduce.blockstore.locks import hold, holder, turn
from rayreduce.blockstore.recovery import CatalogReport, unsafe_reason
from rayreduce.blockstore.service import Health, Scrub, Service, Site, Upload
from rayreduce.errors import RayReduceError

_WRITER = slice(-12, None)  # the end of a file's id names the process that wrote it


class Standalone(Service):
    """Writes to the first store under `root`, and reads from any that Ray nodes left beside it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._disks: list[Disk] = []
        self._read = log.Replay()
        self._head: bytes | None = None
        """The log's first bytes when it was read.

        None if the catalog in memory must be reloaded.
        """
        self._is_logged = False
        self._writer = secrets.token_hex(6)
        self._writer_lock: IO[bytes] | None = None
        self._writing: set[str] = set()

    def place_block(
        self,
        block: str,
        size: int,
        replication: int,
        near: str | None,
        have: Collection[str],
        avoid: Collection[str],
    ) -> list[Site]:
        return [] if have or avoid else [self._site(self._disks[0])]

    def abandon(self, files: Collection[str]) -> None:
        with self._locked_catalog() as catalog:
            self._disks[0].delete(file for file in files if file not in catalog.files)
            self._writing.difference_update(files)

    def report_bad(self, block: str, store: str) -> None:
        """There is nothing to repair it from."""

    def accept_loss(self) -> None:
        with turn(self._root):
            self._refuse_beside_cluster()
            self._load(trust=True)
            self._append([])
            for disk in self._disks:
                disk.write_mark(self._read.catalog.clock)

    def check(self, path: str) -> Health:
        """Reload the catalog first, since the one in memory would hide damage to its log."""
        with turn(self._root):
            self._head = None
        return super().check(path)

    def close(self) -> None:
        """Release this process's file in `writers/`.

        If a write is unfinished the file stays, which tells the next process to delete orphans.
        """
        if self._writer_lock:
            if not self._writing and self._head is not None:
                Path(self._writer_lock.name).unlink(missing_ok=True)
            self._writer_lock.close()
            self._writer_lock = None

    @contextmanager
    def _locked_catalog(self) -> Iterator[Catalog]:
        with turn(self._root):
            self._refuse_beside_cluster()
            if not self._catch_up():
                self._load()
            yield self._read.catalog

    def _refuse_beside_cluster(self) -> None:
        if (address := serving_cluster(self._root)) is not None:
            raise RayReduceError(
                f"The block store in {self._root} is in use by the Ray cluster at {address}. "
                "Name that cluster with --address or RAY_ADDRESS, or set another RAYREDUCE_HOME."
            )

    def _catch_up(self) -> bool:
        """Apply what other processes have logged. Returns False if a full reload is needed."""
        head, self._head = self._head, None
        if head is None or (disk := self._disks[0]).read_log(0, log.HEAD_SIZE) != head:
            return False
        if tail := disk.read_log(self._read.size):
            if not self._is_logged:
                return False
            self._read.extend(tail)
            if self._read.catalog.keepers != (disk.id,):  # a cluster has come and gone
                return False
        if len(store_folders(self._root)) != len(self._disks):
            return False
        if not covers(self._read.catalog.clock, disk.read_mark()):
            return False
        self._head = head
        return True

    def _load(self, trust: bool = False) -> None:
        self._head = None
        folders = store_folders(self._root) or [f"{self._root}/store-0"]
        self._disks = [Disk.open(Path(folder)) for folder in folders]
        surveys = [disk.survey(most_blocks=1) for disk in self._disks]
        reads = [log.replay(survey.log) for survey in surveys]
        self._read, catalog = reads[0], reads[0].catalog
        logged = dict(catalog.clock)
        for other in reads[1:]:
            catalog.merge(other.catalog, self._disks[0].id)
        if not trust and (
            reason := unsafe_reason(catalog, list(map(CatalogReport.of, surveys, reads)))
        ):
            raise RayReduceError(reason)
        self._is_logged = self._read.size > 0 and catalog.clock == logged
        self._head = surveys[0].log[: log.HEAD_SIZE]
        if not trust and any(holder(writer) is None for writer in self._writers()):
            self._sweep()

    def _edit(self, changes: Changes) -> None:
        if changes:
            self._append(changes)

    def _append(self, changes: Changes) -> None:
        disk, catalog = self._disks[0], self._read.catalog
        self._register_writer()
        if not self._is_logged:
            self._rewrite()
        elif log.is_bloated(self._read.changes, catalog):
            with suppress(OSError):  # with no room for a new log, the old one will do
                self._rewrite()
        head, self._head = self._head, None
        # The store's id serves as the term, since the lock allows it one writer at a time.
        record = catalog.record(disk.id, changes, (disk.id,))
        frame = log.frame(record)
        disk.append_log(self._read.size, frame, {**catalog.clock, disk.id: record.sequence})
        self._read.size += len(frame)
        self._read.changes += len(changes)
        gone = [block_name(e.file, index) for e in catalog.apply(record) for index in e.blocks]
        for each in self._disks:
            each.delete(gone)
        self._head = head

    def _rewrite(self) -> None:
        catalog = self._read.catalog
        self._disks[0].install_log(content := log.snapshot(catalog), catalog.clock)
        self._read.size, self._read.changes = len(content), len(catalog.entries)
        self._head, self._is_logged = content[: log.HEAD_SIZE], True

    def _site(self, disk: Disk) -> Site:
        return Site(disk.id, "", disk.folder)

    def _sites(self, file: str, blocks: range) -> list[list[Site]]:
        sites = [(disk, self._site(disk)) for disk in self._disks]
        return [[site for disk, site in sites if disk.has(block_name(file, i))] for i in blocks]

    def _lease(self, owner: Any) -> str:
        if not self._read.catalog.clock:  # blocks with no catalog would look like a lost one
            self._append([])
        self._register_writer()
        self._writing.add(file := secrets.token_hex(10) + self._writer)
        return file

    def _first_broken(self, uploads: Sequence[Upload]) -> Upload | None:
        def is_broken(upload: Upload) -> bool:
            entry = upload.entry
            return not all(self._disks[0].has(block_name(entry.file, i)) for i in entry.blocks)

        return next(filter(is_broken, uploads), None)

    def _committed(self, upload: Upload) -> None:
        self._writing.discard(upload.entry.file)

    def _scrub(self, sizes: Mapping[str, int]) -> Scrub:
        replicas = {}
        for block, size in sizes.items():
            bad = [bool(disk.verify([(block, size)])) for disk in self._disks if disk.has(block)]
            replicas[block] = bad.count(False), bad.count(True)
        with self._locked_catalog() as catalog:
            self._sweep()
            kept = {b: n for b, n in replicas.items() if b.split("-")[0] in catalog.files}
            return Scrub(kept, 1, 1)

    def _register_writer(self) -> None:
        """Lock a file in `writers/`, so that other processes leave this one's new blocks alone."""
        if not (self._writer_lock and os.path.exists(self._writer_lock.name)):
            self.close()
            (self._root / "writers").mkdir(exist_ok=True)
            self._writer_lock = hold(self._root / "writers" / self._writer)
            atexit.register(self.close)

    def _writers(self) -> list[Path]:
        return list(self._root.glob("writers/*"))

    def _sweep(self) -> None:
        """Delete the blocks that are in no file, and that no living process is writing."""
        living = {writer.name for writer in self._writers() if holder(writer) is not None}
        for disk in self._disks:
            files = ((name, name.split("-")[0]) for name in disk.inventory())
            disk.delete(
                name
                for name, file in files
                if file not in self._read.catalog.files and file[_WRITER] not in living
            )
        for writer in self._writers():
            if writer.name not in living:
                writer.unlink(missing_ok=True)
