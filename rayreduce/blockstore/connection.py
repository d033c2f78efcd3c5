"""Which block store this process uses: its cluster's if it has one, or else this machine's."""

import os
import sys
import threading
import time
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from rayreduce import session
from rayreduce.blockstore.claims import serving_cluster
from rayreduce.blockstore.service import Service, Site
from rayreduce.blockstore.standalone import Standalone
from rayreduce.errors import RayReduceError
from rayreduce.home import home


class Connection(Protocol):
    @property
    def service(self) -> Service: ...

    @property
    def node(self) -> str:
        """This process's node id. Stores on this node are accessed directly on disk."""

    @property
    def is_worker(self) -> bool:
        """A worker keeps a replica of what it writes. A driver spreads its files evenly."""

    @property
    def owner(self) -> Any:
        """A token by which the service can tell whether this process is still alive."""

    def call(self, site: Site, method: str, *args: Any) -> Future[Any]:
        """Call a method of the `Disk` at a site on another node."""

    def share(self, content: Any) -> Any:
        """Prepare `content` to be passed to several `call`s without a copy for each."""


class Local:
    """The `Connection` of a machine with no cluster.

    Every store is local, and the node id is "".
    """

    node = ""
    is_worker = True
    owner = None

    def __init__(self, root: Path) -> None:
        self.service = Standalone(root)

    def call(self, site: Site, method: str, *args: Any) -> Future[Any]:
        raise ConnectionError(f"There is no way to {site.folder} without a cluster.")

    def share(self, content: Any) -> Any:
        return content


_LINGER = 5  # seconds for which the actors of a Ray that has stopped may still hold their stores

_lock = threading.Lock()


def connection() -> Connection:
    with _lock:
        root = home() / "blocks"
        if session.current() is None:
            _join(root)
        if (current := session.current()) and not session.is_embedded():
            return _remote(current)
        return _local(root, os.getpid())


def host(site: Site) -> str:
    """The Ray node that a site is on, if there is a Ray."""
    if site.node or session.current() is None:
        return site.node
    return str(sys.modules["ray"].get_runtime_context().get_node_id())


def _join(root: Path) -> None:
    """Join the cluster that RAY_ADDRESS names, or else one that serves this machine's stores."""
    if named := os.environ.get("RAY_ADDRESS"):
        if named != "local":
            session.connect(named)
    elif root.is_dir() and (address := serving_cluster(root)):
        try:
            session.connect(address)
        except RayReduceError:
            deadline = time.monotonic() + _LINGER
            while serving_cluster(root):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)


@cache
def _remote(current: session.Session) -> Connection:
    from rayreduce.blockstore.actors import Remote

    return Remote(current)


@cache
def _local(root: Path, process: int) -> Connection:
    return Local(root)
