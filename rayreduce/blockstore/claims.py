"""Which Ray node owns each of the stores under one RAYREDUCE_HOME.

A node's BlockStore actor locks the store's `holder` file. An empty store's actor is stopped, which
releases that lock. So the owner is also written to the `node` file, which is valid while that
node's raylet runs.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rayreduce.blockstore.disk import Disk, claimable_folders, store_folders
from rayreduce.blockstore.locks import hold, holder, turn


def serving_cluster(root: Path) -> str | None:
    """The address of the Ray cluster whose nodes have the stores under `root`, if one does."""
    notes = map(_claimant, store_folders(root))
    return next((note.partition(" ")[2] for note in notes if note is not None), None)


def claim(
    root: Path, node: str, address: str, is_of_cluster: Callable[[str], bool]
) -> tuple[Disk, IO[bytes]]:
    """Lock the store that `node` owned before, or else the first that no other node owns."""
    note = f"{node} {address}"
    with turn(root):
        own = [Path(folder) for folder in store_folders(root) if _claimant(folder) == note]
        for folder in own or claimable_folders(root):
            if (other := holder(folder / "holder") if own else _claimant(folder)) is None:
                break
            other_node, _, other_address = other.partition(" ")
            if other_node == node or not is_of_cluster(other_node):
                raise BlockingIOError(
                    errno.EAGAIN,
                    f"{folder} is in use by the Ray at {other_address}. Stop that, or give this "
                    "one another RAYREDUCE_HOME.",
                )
        disk = Disk.open(folder)
        with suppress(OSError):  # a full disk must still be read
            (folder / "node").write_text(f"{_raylet()}\n{note}")
        return disk, hold(folder / "holder", note)


def _claimant(folder: str | Path) -> str | None:
    """The store's owner as "<node id> <cluster address>", or None if it has no owner."""
    if (note := holder(f"{folder}/holder")) is not None:
        return note
    with suppress(OSError, ValueError), open(f"{folder}/node") as file:
        raylet, note = file.read().split("\n")
        if raylet == _identity(int(raylet.partition(" ")[0])):
            return note
    return None


def _raylet() -> str:
    import psutil

    parents = psutil.Process().parents()
    return next((_identity(each.pid) for each in parents if each.name() == "raylet"), "")


def _identity(pid: int) -> str:
    """A live process's pid and start time, which stay unique if the pid is reused.

    Raises ProcessLookupError if it is not running.
    """
    os.kill(pid, 0)
    import psutil  # only now, or every command would start more slowly

    try:
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{pid} {process.create_time() - psutil.boot_time():.2f}"
    except psutil.Error:
        pass
    raise ProcessLookupError(pid)
