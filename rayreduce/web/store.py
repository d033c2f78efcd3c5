"""The block store, as its pages show it."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from rayreduce.api.client import Client
from rayreduce.blockstore import commands, verdict
from rayreduce.blockstore.connection import connection
from rayreduce.blockstore.service import Health
from rayreduce.errors import RayReduceError
from rayreduce.web.paging import Paged

_BLOCKS = 1000  # replicas are looked up for this many of a file's blocks


class Stored(NamedTuple):
    path: str
    size: int
    is_folder: bool
    modified: float = 0
    block_size: int = 0
    blocks: int = 0
    replication: int = 0
    """The number requested. A store with fewer nodes keeps one replica on each."""
    holders: tuple[tuple[str, ...], ...] = ()
    """For each of the first blocks, the nodes that have a replica."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def replicas(self) -> int | None:
        """The fewest replicas that any block has. None for an empty file."""
        return min(map(len, self.holders), default=None)


class Listing(NamedTuple):
    entries: Paged[commands.Listed]
    stored: list[Stored]
    """Details of the entries on that page."""
    addresses: dict[str, str]


class Check(NamedTuple):
    """What one `fsck` found."""

    began: float
    health: Health | None
    """None if it could not be finished, as when the catalog is damaged."""
    complaint: str | None
    damaged: dict[str, dict[int, str]]
    """For the path of each damaged file, the state of each damaged block."""

    def blocks_of(self, file: Stored) -> dict[int, str]:
        """The file's damaged blocks, unless it has been rewritten since the check."""
        return self.damaged.get(file.path, {}) if file.modified <= self.began else {}

    def files_under(self, path: str) -> list[str]:
        """The damaged files at or below `path`."""
        folder = path.rstrip("/") + "/"
        return [file for file in self.damaged if file.startswith(folder) or file == path]


def listing(client: Client, path: str, page: int) -> Listing:
    """What a folder holds, folders first, or else the file itself."""
    entries = Paged(sorted(commands.ls(path), key=lambda entry: not entry.is_folder), page)
    return Listing(entries, [_describe(entry) for entry in entries.rows], client.addresses())


def check(_: Client) -> Check:
    began = time.time()
    try:
        health = commands.fsck()
    except RayReduceError as error:
        return Check(began, None, str(error), {})
    damaged: dict[str, dict[int, str]] = defaultdict(dict)
    for damage in health.damage:
        damaged[damage.location.removeprefix("rrfs://")][damage.block] = verdict.state_of(damage)
    return Check(began, health, verdict.complaint(health), dict(damaged))


def _describe(entry: commands.Listed) -> Stored:
    """An entry's details, from the catalog alone. Only `fsck` reads the replicas."""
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
