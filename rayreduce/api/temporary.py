"""The output of a job that was run without one. It lasts while anything refers to it.

Each process keeps these in one folder, on this machine or in a cluster's block store, and deletes
the folder at exit. If the process is killed, the next process that makes such a folder deletes it.
A local output is copied to a cluster when a job there reads it.
"""

import atexit
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from rayreduce import ray_internals, session
from rayreduce.errors import RayReduceError
from rayreduce.fs.listing import children
from rayreduce.fs.stores import store_of
from rayreduce.fs.uris import absolute, is_local, join
from rayreduce.spec.program import Source

# Named for the host, because another machine's locks may not be visible here.
_PREFIX = f"rayreduce-results-{os.uname().nodename}@"
_IN_BLOCK_STORE = "rrfs:///.results"

_copies: weakref.WeakKeyDictionary["TemporaryOutput", dict[session.Session, "TemporaryOutput"]]
_copies = weakref.WeakKeyDictionary()
"""Cluster copies of local outputs. They are kept outside the object so that it still pickles."""
_copying = threading.Lock()


class TemporaryOutput:
    def __init__(self, job: str, cluster: session.Session | None) -> None:
        folder = (
            _cluster_folder(cluster)
            if cluster
            else _local_folder(os.getpid(), tempfile.gettempdir())
        )
        self.job, self.location = job, join(folder.location, job)
        weakref.finalize(self, folder.remove, self.location).atexit = False

    def location_on(self, cluster: session.Session) -> str:
        """A location that every node can read. A local output is copied to the cluster, once."""
        from rayreduce.blockstore.commands import put

        if not is_local(self.location):
            return self.location
        with _copying:
            copies = _copies.setdefault(self, {})
            if cluster not in copies:
                copy = TemporaryOutput(f"{self.job}-{secrets.token_hex(3)}", cluster)
                put(self.location, copy.location)
                copies[cluster] = copy
            return copies[cluster].location


def for_cluster(sources: Iterable[Source], held: Iterable[TemporaryOutput]) -> tuple[Source, ...]:
    """The sources, with each temporary output among them where the cluster can read it."""
    outputs = {each.job: each for each in held}
    moved = []
    for source in sources:
        if output := outputs.get(source.written_by or ""):
            inside = source.location.removeprefix(output.location)
            source = replace(source, location=output.location_on(session.connect()) + inside)
        moved.append(source)
    return tuple(moved)


class _LocalFolder:
    """The folder on this machine. Its process holds a lock on it, to show that it is in use."""

    def __init__(self, process: int, parent: str) -> None:
        self._process = process
        for other in Path(parent).glob(_PREFIX + "*"):
            with suppress(OSError):
                if other.lstat().st_uid == os.getuid():
                    _remove_if_unlocked(other)
        while True:
            self.location = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
            with suppress(FileNotFoundError):
                fcntl.flock(os.open(self.location, os.O_RDONLY), fcntl.LOCK_SH)
            # Another process may have deleted it before it was locked.
            if os.path.isdir(self.location):
                break
        atexit.register(self.remove, self.location)

    def remove(self, location: str) -> None:
        if os.getpid() == self._process:
            shutil.rmtree(location, ignore_errors=True)


def _remove_if_unlocked(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(handle)


class _ClusterFolder:
    """The folder in the block store, named for the Ray session and for this driver."""

    def __init__(self, cluster: session.Session) -> None:
        self._cluster = cluster
        start = os.path.basename(ray_internals.session_folder())
        for name, entry in children(absolute(_IN_BLOCK_STORE)).items():
            its_start, _, driver = name.rpartition("-")
            if its_start != start or ray_internals.has_left(driver):
                self._remove_now(entry.location)
        driver = sys.modules["ray"].get_runtime_context().get_job_id()
        self.location = join(absolute(_IN_BLOCK_STORE), f"{start}-{driver}")
        self._unwanted: SimpleQueue[str] = SimpleQueue()
        threading.Thread(target=self._remove_unwanted, name="results", daemon=True).start()
        cluster.on_leaving.append(lambda: self._remove_now(self.location))

    def remove(self, location: str) -> None:
        """Queue the removal: the garbage collector may call this while a store lock is held."""
        self._unwanted.put(location)

    def _remove_unwanted(self) -> None:
        while True:
            self._remove_now(self._unwanted.get())

    def _remove_now(self, location: str) -> None:
        if self._cluster.is_open():
            with suppress(OSError, RayReduceError):  # a later driver will remove it
                store_of(location).delete_tree(location)


@cache
def _local_folder(process: int, parent: str) -> _LocalFolder:
    return _LocalFolder(process, parent)


@cache
def _cluster_folder(cluster: session.Session) -> _ClusterFolder:
    return _ClusterFolder(cluster)
