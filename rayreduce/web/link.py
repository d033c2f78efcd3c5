"""The server's link to its cluster, which may stop, come back, or start later than the server."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from rayreduce import session
from rayreduce.api.client import Client
from rayreduce.blockstore.claims import serving_cluster
from rayreduce.errors import RayReduceError
from rayreduce.history import wording
from rayreduce.home import home
from rayreduce.web.reader import ClusterLost, NoAnswer, Reader

Args = TypeVarTuple("Args")
T = TypeVar("T")

_POLL_SECONDS = 1
_SILENT_SECONDS = 20  # after which a cluster counts as lost
_ANSWER_SECONDS = 90  # longer than the Client's own waits of 60 s, whose errors say more
_JOIN_SECONDS = 120
_LONGEST_PAUSE = 16  # between tries to join, each of which imports Ray


class Link:
    """Sends calls to the cluster. Until one is connected, they go to this machine's `client`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._reader: Reader | None = None
        self._named: str | None = None
        self._address: str | None = None
        self._closed = threading.Event()
        self.trouble: str | None = None
        """Why the pages cannot show the cluster, or None if nothing is wrong."""

    def follow(self, address: str | None) -> None:
        """Stay connected to the cluster at `address`, or else to the one this machine belongs to.

        Raises if that cluster cannot be joined now, so that a mistyped address is reported.
        """
        self._named = address
        if address := address or self._find():
            self._join(address)
        threading.Thread(target=self._watch, name="link", daemon=True).start()

    def ask(
        self, function: Callable[[Client, *Args], T], *args: *Args, timeout: float | None = None
    ) -> T:
        """Call `function(client, *args)`, on the cluster if one is connected.

        A call to the cluster raises NoAnswer after `timeout` seconds, but is not stopped.
        """
        if reader := self._reader:
            timeout = timeout or _ANSWER_SECONDS
            try:
                answer: T = reader.submit(function, *args).result(timeout)
                return answer
            except TimeoutError:
                raise NoAnswer(
                    f"The cluster at {self._address} took over {wording.duration(timeout)} to "
                    "answer. Try again, or use `rayreduce job` or `rayreduce fs` in a terminal."
                ) from None
            except ClusterLost:
                self._drop(reader)
                raise
        return function(self._client, *args)

    def need_cluster(self) -> None:
        """Raise if the named cluster is down, so that the local store is not shown in its place."""
        if self._named and (trouble := self.trouble):
            raise ClusterLost(trouble)

    def close(self) -> None:
        self._closed.set()
        if reader := self._reader:
            self._drop(reader)

    def _join(self, address: str) -> None:
        reader = Reader(address)
        try:
            self._address = reader.submit(_address_in_use).result(_JOIN_SECONDS)
        except BaseException as error:
            reader.close()
            if isinstance(error, TimeoutError):
                raise RayReduceError(f"The cluster at {address} does not answer.") from None
            raise
        self._reader, self.trouble = reader, None

    def _drop(self, reader: Reader) -> None:
        if self._reader is reader:
            since = wording.clock(time.time())
            self.trouble = f"The cluster at {self._address} has not answered since {since}."
            self._reader = None
        reader.close()

    def _watch(self) -> None:
        pause = _POLL_SECONDS
        while not self._closed.wait(pause):
            if reader := self._reader:
                if not self._answers(reader):
                    self._drop(reader)
            elif address := self._find():
                try:
                    self._join(address)
                    pause = _POLL_SECONDS
                except RayReduceError as error:
                    self.trouble = str(error)
                    pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _POLL_SECONDS
        self.close()

    def _find(self) -> str | None:
        if self._named and self._named != "auto":
            addresses = [self._named]
        else:
            addresses = [each for each in (_cluster_here(), self._address) if each]
        return next(filter(session.head_answers, addresses), None)

    def _answers(self, reader: Reader) -> bool:
        """Ray is slow to give up on a dead head, so this also polls the head's port."""
        answer: Future[str] = reader.submit(_address_in_use)
        for _ in range(_SILENT_SECONDS // _POLL_SECONDS):
            try:
                return bool(answer.result(_POLL_SECONDS))
            except RayReduceError:
                break
            except TimeoutError:
                if not session.head_answers(self._address or ""):
                    break
        return False


def _cluster_here() -> str | None:
    if address := session.cluster_of_this_machine():
        return address
    with suppress(OSError):
        return serving_cluster(home() / "blocks")
    return None


def _address_in_use(_: Client) -> str:
    """Runs in the reader. Raises if its node has left the cluster, which makes it useless."""
    import ray

    context = ray.get_runtime_context()
    if not any(node["Alive"] and node["NodeID"] == context.get_node_id() for node in ray.nodes()):
        raise RayReduceError(f"This machine has left the cluster at {context.gcs_address}.")
    return str(context.gcs_address)
