"""What a client asks of the catalog. Data never passes through here."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from rayreduce.blockstore.blocks import block_name
from rayreduce.blockstore.catalog import Catalog, Changes, Entry
from rayreduce.errors import RayReduceError


class BlockLost(RayReduceError, OSError):
    """No store has a good replica of a block."""


def broken_write(location: str | None = None) -> OSError:
    message = "The block store lost a node or restarted during the write. Write it again"
    return OSError(errno.EIO, message, location)


class Site(NamedTuple):
    """How to reach a store."""

    store: str
    node: str
    folder: str
    actor: str = ""


class Upload(NamedTuple):
    """A file whose blocks are all written, and which is ready to commit."""

    path: str
    entry: Entry
    holders: list[list[str]]
    """The stores that have synced each block."""


class Damage(NamedTuple):
    location: str
    block: int
    good_replicas: int
    bad_replicas: int


@dataclass(frozen=True)
class Health:
    """What `fsck` found."""

    files: int
    blocks: int
    size: int
    stores: int
    under_replicated: int
    """Blocks that can be read, and wait for more replicas."""
    damage: tuple[Damage, ...]
    """Blocks with a damaged replica, or with no good one."""
    warnings: tuple[str, ...]

    @property
    def healthy(self) -> bool:
        return not self.damage


class Scrub(NamedTuple):
    """The count of good and of bad replicas of each block that is still in a file."""

    replicas: Mapping[str, tuple[int, int]]
    stores: int
    takers: int
    """The stores that take new blocks."""
    warnings: tuple[str, ...] = ()


class Service(ABC):
    """Paths are normalized. Files are written by `begin`, each `place_block`, and `commit`."""

    def stat(self, paths: Sequence[str]) -> list[Entry | None]:
        with self._locked_catalog() as catalog:
            return [catalog.entries.get(path) for path in paths]

    def listing(self, folder: str, recursive: bool) -> list[tuple[str, Entry]]:
        with self._locked_catalog() as catalog:
            children = catalog.children(folder)
            return list(catalog.walk(folder))[1:] if recursive else children

    def make_folder(self, path: str, parents: bool) -> None:
        with self._locked_catalog() as catalog:
            self._edit(catalog.plan_folder(path, parents))

    def move(self, source: str, target: str, replace: bool) -> None:
        with self._locked_catalog() as catalog:
            self._edit(catalog.plan_move(source, target, replace))

    def delete(self, path: str, folder: bool, keep_folder: bool = False) -> None:
        with self._locked_catalog() as catalog:
            self._edit(catalog.plan_delete(path, folder, keep_folder))

    def delete_if_empty(self, path: str) -> None:
        """Delete `path` if it is an empty folder other than the root. If not, do nothing."""
        with self._locked_catalog() as catalog:
            if path != "/" and catalog.is_empty_folder(path):
                self._edit(catalog.plan_delete(path, folder=True))

    def open(self, path: str, blocks: int | None) -> tuple[Entry, list[list[Site]]]:
        """A file's entry, and the sites of its first `blocks` blocks."""
        with self._locked_catalog() as catalog:
            entry = catalog.file(path)
            return entry, self._sites(entry.file, entry.blocks[:blocks])

    def open_all(self, paths: Sequence[str]) -> list[tuple[Entry, list[list[Site]]]]:
        """Each file's entry, and the sites of all its blocks."""
        with self._locked_catalog() as catalog:
            return [(e, self._sites(e.file, e.blocks)) for e in map(catalog.file, paths)]

    def locate(self, file: str, blocks: range) -> list[list[Site]] | None:
        """Where blocks are now, or None if their file has been deleted."""
        with self._locked_catalog() as catalog:
            return self._sites(file, blocks) if file in catalog.files else None

    def begin(
        self, paths: Sequence[str], folders: Sequence[str], replace: bool, owner: Any
    ) -> list[str]:
        """Ids for new files, whose blocks are safe from collection while `owner` lives.

        It changes no path, and raises what `commit` would, before any data is written.
        """
        with self._locked_catalog() as catalog:
            catalog.plan_together(((path, Entry()) for path in paths), folders, replace)
            return [self._lease(owner) for _ in paths]

    def commit(self, uploads: Sequence[Upload], folders: Sequence[str], replace: bool) -> None:
        """Make files and missing folders appear, all in one edit."""
        with self._locked_catalog() as catalog:
            if uploads and uploads[0].entry.file in catalog.files:  # the first answer was lost
                return
            if broken := self._first_broken(uploads):
                raise broken_write(f"rrfs://{broken.path}")
            files = ((upload.path, upload.entry) for upload in uploads)
            self._edit(catalog.plan_together(files, folders, replace))
            for upload in uploads:
                self._committed(upload)

    def check(self, path: str) -> Health:
        """Read every replica of every block under `path`, and collect orphans."""
        with self._locked_catalog() as catalog:
            files = [(name, entry) for name, entry in catalog.walk(path) if entry.file]
        blocks = [(name, entry, index) for name, entry in files for index in entry.blocks]
        scrub = self._scrub({block_name(e.file, i): e.block_length(i) for _, e, i in blocks})
        damage, short = [], 0
        for name, entry, index in blocks:
            if found := scrub.replicas.get(block_name(entry.file, index)):
                good, bad = found
                if 0 < good < min(entry.replication, scrub.takers):
                    short += 1
                if bad or not good:
                    damage.append(Damage(f"rrfs://{name}", index, good, bad))
        size = sum(entry.size for _, entry in files)
        return Health(
            len(files), len(blocks), size, scrub.stores, short, tuple(damage), scrub.warnings
        )

    @abstractmethod
    def place_block(
        self,
        block: str,
        size: int,
        replication: int,
        near: str | None,
        have: Collection[str],
        avoid: Collection[str],
    ) -> list[Site]:
        """The sites for a block's further replicas, with the node `near` first.

        `have` are the stores that hold it already, and `avoid` those that must not be chosen.
        """

    @abstractmethod
    def abandon(self, files: Collection[str]) -> None:
        """Delete the blocks of files that were begun, except those that were committed."""

    @abstractmethod
    def report_bad(self, block: str, store: str) -> None: ...

    @abstractmethod
    def accept_loss(self) -> None:
        """Accept the catalog that can be read as the latest, even if it may be stale."""

    @abstractmethod
    def _locked_catalog(self) -> AbstractContextManager[Catalog]:
        """Lock the catalog, and give its latest state."""

    @abstractmethod
    def _edit(self, changes: Changes) -> None:
        """Log durably, apply, and free the blocks of the files that are gone."""

    @abstractmethod
    def _sites(self, file: str, blocks: range) -> list[list[Site]]: ...

    @abstractmethod
    def _lease(self, owner: Any) -> str: ...

    @abstractmethod
    def _first_broken(self, uploads: Sequence[Upload]) -> Upload | None:
        """The first upload with a block that is not safely on a store, if any."""

    @abstractmethod
    def _committed(self, upload: Upload) -> None: ...

    @abstractmethod
    def _scrub(self, sizes: Mapping[str, int]) -> Scrub: ...
