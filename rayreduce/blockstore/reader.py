"""Reads a file. Each block comes from one replica, or from the next if that one fails."""

import errno
import os
import random
import time
from typing import Any

import pyarrow as pa

from rayreduce.blockstore.blocks import CHUNK, BadReplica, block_name
from rayreduce.blockstore.connection import Connection
from rayreduce.blockstore.disk import Disk
from rayreduce.blockstore.members import SILENCE
from rayreduce.blockstore.service import BlockLost, Site
from rayreduce.sizes import MiB

_LOCATED = 16  # blocks whose sites are asked for at a time
_REMOTE_LEAST, _REMOTE_MOST = 1 * MiB, 16 * MiB  # the bytes read in one remote call
_ROUNDS = 3  # times to ask where a block is now, after all its known replicas have failed


class FileReader:
    """What `pyarrow.PythonFile` needs of a file."""

    def __init__(self, connection: Connection, path: str) -> None:
        self.closed = False
        self._connection, self._path = connection, path
        self._entry, sites = connection.service.open(path, _LOCATED)
        self._sites = dict(enumerate(map(self._ranked, sites)))
        self._position = 0
        self._window, self._window_start = pa.py_buffer(b""), 0

    @property
    def modified(self) -> int:
        return self._entry.modified

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._entry.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", f"rrfs://{self._path}")
        self._position = position
        return position

    def close(self) -> None:
        self.closed, self._window = True, pa.py_buffer(b"")

    def read_buffer(self, count: int = -1) -> Any:
        size = self._entry.size
        stop = size if count < 0 else min(size, self._position + count)
        pieces = []
        while self._position < stop:
            index = self._position // self._entry.block_size
            end = min(stop, (index + 1) * self._entry.block_size)
            if not self._window_start <= self._position < end <= self._window_end():
                self._fill(index, end)
            end = min(end, self._window_end())
            pieces.append(
                self._window.slice(self._position - self._window_start, end - self._position)
            )
            self._position = end
        return pieces[0] if len(pieces) == 1 else pa.py_buffer(b"".join(pieces))

    read = read_buffer

    def _window_end(self) -> int:
        return self._window_start + len(self._window)

    def _fill(self, index: int, end: int) -> None:
        """Read whole chunks of a block, from the position towards `end`."""
        block, base = block_name(self._entry.file, index), index * self._entry.block_size
        start = (self._position - base) // CHUNK * CHUNK
        stop = (end - base + CHUNK - 1) // CHUNK * CHUNK
        failure: OSError | None = None
        damage = "No node that is up holds it."
        silent: set[Site] = set()
        for attempt in range(_ROUNDS):
            if not self._sites.get(index):
                self._locate(index)
                # Only the replicas that failed are known, so wait and ask again.
                if failure and silent.issuperset(self._sites[index]):
                    time.sleep(attempt)  # the NameNode learns of a dead store within a second
                    del self._sites[index]
                    self._locate(index)
                failure = None
            sites = self._sites[index]
            while sites:
                try:
                    self._window = self._fetch(sites[0], index, start, stop, SILENCE * 2**attempt)
                    self._window_start = base + start
                    return
                except BadReplica as error:
                    damage = str(error)
                    self._connection.service.report_bad(block, sites.pop(0).store)
                except OSError as error:
                    silent.add(sites.pop(0))
                    failure = error
        if failure:
            raise OSError(
                f"No node that holds block {index} of rrfs://{self._path} could read it: "
                f"{str(failure) or 'it did not answer'}"
            )
        raise BlockLost(
            f"Block {index} of rrfs://{self._path} has no good replica. {damage} Start the nodes "
            "that held it, or write the file again. `rayreduce fs fsck` lists all damage."
        )

    def _fetch(self, site: Site, index: int, start: int, stop: int, seconds: float) -> Any:
        block, size = block_name(self._entry.file, index), self._entry.block_length(index)
        if site.node == self._connection.node:
            try:
                return Disk(site.folder).read(block, size, start, min(stop, size))
            except PermissionError:  # the node runs as another user
                if not site.actor:
                    raise
        stop = min(max(stop, start + _REMOTE_LEAST), start + _REMOTE_MOST, size)
        return self._connection.call(site, "read", block, size, start, stop).result(seconds)

    def _locate(self, index: int) -> None:
        blocks = self._entry.blocks[index : index + _LOCATED]
        if (sites := self._connection.service.locate(self._entry.file, blocks)) is None:
            raise FileNotFoundError(
                errno.ENOENT, "Deleted or replaced while it was being read", f"rrfs://{self._path}"
            )
        for each, found in zip(blocks, sites, strict=True):
            self._sites[each] = self._sites.get(each) or self._ranked(found)

    def _ranked(self, sites: list[Site]) -> list[Site]:
        """This node first, and the others shuffled without touching the user's random state."""
        shuffled = random.SystemRandom().sample(sites, len(sites))
        return sorted(shuffled, key=lambda site: site.node != self._connection.node)
