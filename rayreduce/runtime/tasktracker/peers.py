"""The other nodes' TaskTrackers, and copies of their segments."""

import asyncio
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import ray

from rayreduce.runtime.actors import ask
from rayreduce.session import NAMESPACE

_PULL_SECONDS = 5  # the wait for one batch of copies; reduces fetch whatever is missing


class Peers:
    def __init__(self, own_name: str) -> None:
        self.own_name = own_name
        self._found: dict[str, asyncio.Future[Any]] = {}
        self._wanted: SimpleQueue[list[Any]] = SimpleQueue()
        self._puller = threading.Thread(target=self._pull, daemon=True)

    def find(self, name: str) -> asyncio.Future[Any]:
        """The actor of that name, or None if it has died."""
        found = self._found.get(name)
        if found is None or (found.done() and found.result() is None):
            found = self._found[name] = asyncio.ensure_future(asyncio.to_thread(_named, name))
        return found

    def send(self, name: str, objects: list[Any]) -> None:
        """Have another node copy some objects. It is a hint, and may come to nothing."""

        def tell(found: asyncio.Future[Any]) -> None:
            if actor := found.result():
                ask(actor, "copy", objects)

        if name != self.own_name:
            self.find(name).add_done_callback(tell)

    def copy(self, objects: list[Any]) -> None:
        """Pull objects into this node's object store in the background.

        They may be evicted again.
        """
        if not self._puller.ident:
            self._puller.start()
        self._wanted.put(objects)

    def _pull(self) -> None:
        while True:
            objects = self._wanted.get()
            while not self._wanted.empty():
                objects += self._wanted.get()
            with suppress(ray.exceptions.RayError):
                unique = list(set(objects))
                ray.wait(unique, num_returns=len(unique), timeout=_PULL_SECONDS, fetch_local=True)
            objects = unique = []  # drop the references while waiting for more


def _named(name: str) -> Any:
    with suppress(ValueError, ray.exceptions.RayError):
        return ray.get_actor(name, NAMESPACE)
    return None
