"""The block store on Ray: a NameNode on the head, and a BlockStore on each node with blocks.

Ray's memory monitor kills restartable actors first, so these actors are not restartable. Instead
the NameNode restarts the BlockStores, and a BlockStore or any client restarts the NameNode.

All are detached. While the NameNode is down, a node with blocks thus still looks busy to Ray, and a
draining node, where Ray starts nothing new, keeps its BlockStore. A BlockStore accepts edits only
from the NameNode that surveyed it last, so two NameNodes can never write to one disk.
"""

import os
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

import ray
from ray.exceptions import (
    ActorDiedError,
    GetTimeoutError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)

from rayreduce.blockstore.claims import claim
from rayreduce.blockstore.disk import Disk
from rayreduce.blockstore.members import STORAGE_LABEL, StoreLink, StoreNode
from rayreduce.blockstore.namenode import PATIENCE, NameNode
from rayreduce.blockstore.service import Service, Site
from rayreduce.errors import RayReduceError
from rayreduce.home import home
from rayreduce.ray_internals import draining_nodes
from rayreduce.ray_internals.removable import removable_workers
from rayreduce.session import NAMESPACE, ON_HEAD, Session, actor_names, rack_of, shared_actor
from rayreduce.sizes import KiB

_INLINE = 64 * KiB  # a smaller block travels inside the call
_TICK = 0.5
_OWNER_CHECK = 2.0  # how often to ask whether the writers of open files are alive
_QUIET = 2.0  # seconds without a heartbeat before a store checks that the NameNode is alive
_SHORT_TIMEOUT = 2.0  # the timeout of `ask_if_running`

# These run one at a time and in order, so a late one can never undo what came after it.
_ORDERED = frozenset(
    {"survey", "heartbeat", "append_log", "install_log", "discard_log", "set_decommissioned"}
)
_MARKS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class BlockStore:
    """Serves one of the stores under this node's home."""

    def __init__(self) -> None:
        self._disk: Disk | None = None
        self._lock: IO[bytes] | None = None
        self._name_node: Any = None
        self._term: str | None = None
        self._heard = time.monotonic()
        threading.Thread(target=_run_then_exit, args=[self._watch_name_node], daemon=True).start()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._disk, method)(*args)

    def obey(self, term: str, method: str, *args: Any) -> Any:
        """Run a call from the NameNode whose actor id is `term`, unless it has been replaced."""
        if method == "survey":
            self._term, self._name_node = term, ray.get_actor("NameNode", NAMESPACE)
            if self._disk is None:
                context = ray.get_runtime_context()
                node, address = context.get_node_id(), context.gcs_address
                self._disk, self._lock = claim(home() / "blocks", node, address, _is_alive)
        elif term != self._term:
            raise ConnectionError("The store has another NameNode.")
        self._heard = time.monotonic()
        return self.call(method, *args)

    def _watch_name_node(self) -> None:
        """Restart the NameNode if it dies. Returns if it was stopped on purpose, or none calls."""
        while True:
            time.sleep(_QUIET / 2)
            quiet, name_node = time.monotonic() - self._heard, self._name_node
            if name_node is None and quiet > PATIENCE:
                return
            if name_node is None or quiet < _QUIET:
                continue
            try:
                ray.get(name_node.__ray_ready__.remote())
            except RayError as error:
                if name_node is not self._name_node or not _is_death(error):
                    continue
                if "ray.kill" in str(error):
                    return
                self._name_node = _name_node()


class ActorLink:
    """A link to a BlockStore actor. Without a `name`, the first call starts a new actor."""

    def __init__(self, node: str, name: str | None = None) -> None:
        """Raises ValueError if no actor has that name."""
        self.name = name or f"BlockStore-{node}-{secrets.token_hex(4)}"
        self.is_dead = False
        self._node = node
        self._actor: Any = ray.get_actor(name, NAMESPACE) if name else None

    @property
    def is_running(self) -> bool:
        return self._actor is not None and not self.is_dead

    def call(self, method: str, *args: Any) -> Future[Any]:
        self._actor = self._actor or self._start()
        if method in _ORDERED:
            term = ray.get_runtime_context().get_actor_id()
            answer = self._actor.obey.options(concurrency_group="ordered").remote(
                term, method, *args
            )
        else:
            answer = self._actor.call.remote(method, *args)
        result: Future[Any] = Future()
        answer.future().add_done_callback(partial(self._settle, result))
        return result

    def export(self, block: str) -> Any:
        return self._actor.call.remote("export", block)

    def stop(self) -> None:
        if self.is_running:
            ray.kill(self._actor)
        self.is_dead = True

    def _start(self) -> Any:
        remote = cast(Any, ray.remote)(num_cpus=0, concurrency_groups={"ordered": 1})(BlockStore)
        return remote.options(
            name=self.name,
            namespace=NAMESPACE,
            lifetime="detached",
            max_restarts=0,
            max_concurrency=8,
            label_selector={"ray.io/node-id": self._node},
        ).remote()

    def _settle(self, result: Future[Any], done: Future[Any]) -> None:
        if (error := done.exception()) is None:
            result.set_result(done.result())
        else:
            self.is_dead |= _is_death(error)
            result.set_exception(_unwrapped(error))


class NameNodeActor:
    def __init__(self) -> None:
        self._service = NameNode()
        self._nodes: dict[str, StoreNode] = {}
        self._links: dict[str, ActorLink] = {}
        for loop in (self._keep_ticking, self._keep_checking_writers):
            threading.Thread(target=_run_then_exit, args=[loop], daemon=True).start()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._service, method)(*args)

    def _keep_ticking(self) -> None:
        self._links = _running_stores()
        refreshed = -_TICK
        while True:
            self._service.woken.clear()
            if time.monotonic() >= refreshed + _TICK:
                refreshed = time.monotonic()
                self._refresh_nodes()
            for name, node in self._nodes.items():
                if self._links[name].is_dead:
                    self._links[name] = ActorLink(name)
                    self._nodes[name] = node._replace(link=self._links[name])
            self._service.tick(dict(self._nodes))
            time.sleep(0.005)  # lets a burst of edits share one tick
            self._service.woken.wait(_TICK)

    def _refresh_nodes(self) -> None:
        """Update the nodes and their links from Ray's list of nodes."""
        live, draining = _live_nodes(), draining_nodes()
        for name in self._links.keys() - live.keys():
            # An actor that has not started would wait for its node for ever.
            self._links.pop(name).stop()
            self._nodes.pop(name, None)
        if new := live.keys() - self._nodes.keys():
            removable = removable_workers()
            for name in new:
                link = self._links.setdefault(name, ActorLink(name))
                self._nodes[name] = _describe(live[name], link, name in removable)
        for name in draining & self._nodes.keys():
            self._nodes[name] = self._nodes[name]._replace(is_draining=True)

    def _keep_checking_writers(self) -> None:
        while True:
            time.sleep(_OWNER_CHECK)
            self._check_writers()

    def _check_writers(self) -> None:
        """Abandon the open files of writers that have died.

        This is a separate method so that its ObjectRefs are dropped between rounds. Holding one
        keeps the writer's node busy.
        """
        for [owned], files in self._service.writers(_OWNER_CHECK):
            try:
                ray.get(owned, timeout=_OWNER_CHECK)
            except GetTimeoutError:
                pass
            except RayError:
                self._service.abandon(files)


class Remote:
    """The `Connection` to the block store of the cluster that this process has joined."""

    def __init__(self, session: Session) -> None:
        context = ray.get_runtime_context()
        self._session = session
        self._name_node = _name_node()
        self._links: dict[str, StoreLink] = {}
        self.service = cast(Service, _Proxy(self._ask))
        self.node: str = context.get_node_id()
        self.is_worker: bool = context.worker.mode == ray.WORKER_MODE

    @property
    def owner(self) -> Any:
        """A new Ray object, by which the NameNode can tell whether this process is alive.

        Ray loses an object when its owner dies. Unlike a heartbeat, this works while the owner
        holds the GIL. Each write gets its own object, since an object keeps its node busy while it
        is held.
        """
        self._check_open()
        return [ray.put(b"")]

    def call(self, site: Site, method: str, *args: Any) -> Future[Any]:
        self._check_open()
        try:
            if site.actor not in self._links:
                self._links[site.actor] = ActorLink(site.node, site.actor)
        except ValueError:
            gone: Future[Any] = Future()
            gone.set_exception(ConnectionError(f"The store on node {site.node[:8]} has stopped."))
            return gone
        return self._links[site.actor].call(method, *args)

    def share(self, content: Any) -> Any:
        self._check_open()
        return ray.put(content) if len(content) > _INLINE else content

    def _ask(self, method: str, *args: Any) -> Any:
        """Call the NameNode. If it dies, retry with a new one."""
        deadline = None
        while True:
            self._check_open()
            try:
                return ray.get(self._name_node.call.remote(method, *args))
            except RayTaskError as error:
                if isinstance(error.cause, TypeError | AttributeError):
                    raise RayReduceError(
                        "The cluster's block store may be of another release of rayreduce "
                        f"({error.cause}). If so, `rayreduce stop` lets this one start its own."
                    ) from error
                del args  # the traceback would hold a writer's `owner`, and keep its node busy
                raise _unwrapped(error) from None
            except (RayActorError, OutOfMemoryError) as error:
                deadline = deadline or time.monotonic() + PATIENCE
                if time.monotonic() > deadline:
                    raise _unwrapped(error) from None
            except RayError as error:
                raise _unwrapped(error) from None
            time.sleep(0.1)  # Ray may not know of the death yet
            self._name_node = _name_node()

    def _check_open(self) -> None:
        if not self._session.is_open():  # or Ray would start itself again, and not on loopback
            raise RayReduceError(
                f"This process has left the Ray at {self._session.address}. Open the file again."
            )


class _Proxy:
    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def __getattr__(self, method: str) -> Any:
        return partial(self._ask, method)


def ask_if_running(method: str, *args: Any) -> Any:
    """The NameNode's answer, or None if there is no NameNode or it gives none soon."""
    try:
        name_node = ray.get_actor("NameNode", NAMESPACE)
        return ray.get(name_node.call.remote(method, *args), timeout=_SHORT_TIMEOUT)
    except (ValueError, RayError):
        return None


def _name_node() -> Any:
    return shared_actor("NameNode", _start_name_node)


def _start_name_node() -> Any:
    remote: Any = ray.remote(num_cpus=0, max_restarts=0)(NameNodeActor)
    return remote.options(
        name="NameNode",
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_concurrency=32,
        resources=ON_HEAD,
    ).remote()


def _running_stores() -> dict[str, ActorLink]:
    """Links to the BlockStores that an earlier NameNode started, by node."""
    links: dict[str, ActorLink] = {}
    for name in actor_names():
        if name.startswith("BlockStore-"):
            node = name.split("-")[1]
            with suppress(ValueError):
                link = ActorLink(node, name)
                if links.setdefault(node, link) is not link:
                    link.stop()
    return links


def _live_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in cast(Any, ray.nodes)() if node["Alive"]}


def _is_alive(node: str) -> bool:
    return node in _live_nodes()


def _describe(node: Mapping[str, Any], link: StoreLink, is_removable: bool) -> StoreNode:
    """Convert an entry of `ray.nodes()`."""
    mark, warning = node["Labels"].get(STORAGE_LABEL, "").lower(), None
    if mark and mark not in _MARKS:
        warning = f"Node {node['NodeID'][:8]} has {STORAGE_LABEL}={mark}. Write true or false."
    is_storage = _MARKS.get(mark, not is_removable)
    is_head = ON_HEAD.keys() <= node["Resources"].keys()
    return StoreNode(rack_of(node["Labels"]), link, is_storage, is_head, warning=warning)


def _is_death(error: BaseException) -> bool:
    """Whether the called actor itself died, rather than a store that was to send it a block."""
    is_fatal = isinstance(error, ActorDiedError | OutOfMemoryError)
    return is_fatal and not isinstance(error, RayTaskError)


def _unwrapped(error: BaseException) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, RayError):
        return ConnectionError(f"A node of the block store is out of reach: {type(error).__name__}")
    return error


def _run_then_exit(loop: Callable[[], None]) -> None:
    """Run an actor's background loop, and end the actor when that returns or raises.

    The next actor rebuilds its state from the disks.
    """
    try:
        loop()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    ray.kill(ray.get_runtime_context().current_actor)
