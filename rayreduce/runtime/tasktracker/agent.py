"""The tracker's hands on another node. A cluster of one node has no agent."""

import asyncio
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError

from rayreduce.runtime.actors import actor_class, kill, on_node

T = TypeVar("T")

_PULL_SECONDS = 5  # for one map's segments, after which the reduces fetch what is missing
_ANSWER_SECONDS = 30


class NodeAgent:
    def __init__(self) -> None:
        self._wanted: SimpleQueue[list[Any]] = SimpleQueue()
        threading.Thread(target=self._pull, daemon=True).start()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def prefetch(self, objects: list[Any]) -> None:
        """Copy segments into this node's object store, which may evict them again."""
        self._wanted.put(objects)

    def _pull(self) -> None:
        while True:
            objects = self._wanted.get()
            while not self._wanted.empty():
                objects += self._wanted.get()
            ray.wait(objects, num_returns=len(objects), timeout=_PULL_SECONDS, fetch_local=True)
            del objects


class Agents:
    def __init__(self) -> None:
        self._here = ray.get_runtime_context().get_node_id()
        self._actors: dict[str, Any] = {}
        self._calls = 0

    async def call(self, node: str, function: Callable[..., T], *args: Any) -> T:
        """Raises a RayError, or TimeoutError, if the node is dying."""
        if node == self._here:
            return await asyncio.to_thread(function, *args)
        with suppress(RayActorError):  # the agent may have died alone
            return await self._call(node, function, *args)
        return await self._call(node, function, *args)

    def prefetch(self, node: str, objects: list[Any]) -> None:
        self._on(node).prefetch.remote(objects)

    def keep_only(self, nodes: Container[str]) -> None:
        for node in [node for node in self._actors if node not in nodes and not self._calls]:
            kill(self._actors.pop(node))

    async def _call(self, node: str, function: Callable[..., T], *args: Any) -> T:
        actor = self._on(node)
        self._calls += 1
        try:
            answer: T = await asyncio.wait_for(actor.call.remote(function, *args), _ANSWER_SECONDS)
            return answer
        except (RayActorError, TimeoutError):
            if self._actors.get(node) is actor:
                kill(self._actors.pop(node))
            raise
        finally:
            self._calls -= 1

    def _on(self, node: str) -> Any:
        if node not in self._actors:
            self._actors[node] = actor_class(NodeAgent).options(**on_node(node)).remote()
        return self._actors[node]
