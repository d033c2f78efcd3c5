"""The block store, as its pages show it."""

from contextlib import suppress
from typing import NamedTuple

from rayreduce import fs
from rayreduce.blockstore.connection import connection
from rayreduce.fs.listing import Entry

_BLOCKS = 1000  # of a file, whose replicas are looked up


class Stored(NamedTuple):
    path: str
    size: int
    is_folder: bool
    modified: float = 0
    block_size: int = 0
    blocks: int = 0
    replication: int = 0
    """As asked for. A store with fewer nodes keeps one replica on each."""
    holders: tuple[tuple[str, ...], ...] = ()
    """For each of the first blocks, the nodes that have a replica."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def replicas(self) -> int | None:
        """Of the block that has fewest. An empty file has no block."""
        return min(map(len, self.holders), default=None)


def listing(path: str) -> list[Entry]:
    """What a folder holds, folders first, or else the file itself."""
    return sorted(fs.ls(path), key=lambda entry: not entry.is_folder)


def describe(entry: Entry) -> Stored:
    """From the catalog alone. Only `fsck` reads the replicas."""
    stored = Stored(entry.location.removeprefix("rrfs://"), entry.size, entry.is_folder)
    if not entry.is_folder:
        with suppress(FileNotFoundError):  # deleted since it was listed
            file, sites = connection().service.open(stored.path, _BLOCKS)
            return stored._replace(
                modified=file.modified / 1e9,
                block_size=file.block_size,
                blocks=len(file.blocks),
                replication=file.replication,
                holders=tuple(tuple(site.node for site in block) for block in sites),
            )
    return stored
