"""The nodes whose memory is used up. An attempt there would be killed, so they are given none."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from ray.exceptions import RayError

from rayreduce.ray_internals import memory
from rayreduce.runtime.jobtracker.link import Call


class FullNodes:
    """A node is full once its TaskTracker says so or is killed for memory, and stays so until a
    TaskTracker there says that it has room."""

    def __init__(self, on_full: Callable[[str], None]) -> None:
        self._on_full = on_full
        self._nodes: set[str] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}

    def __contains__(self, node: str) -> bool:
        return node in self._nodes

    def follow(self, node: str, tasktracker: Call) -> None:
        self._followers[node] = asyncio.create_task(self._follow(node, tasktracker))

    def stop_following(self, node: str) -> None:
        if follower := self._followers.pop(node, None):
            follower.cancel()

    def note_death(self, node: str, why: str) -> None:
        if memory.is_monitors_kill(why):
            self._nodes.add(node)

    def keep_only(self, alive: Collection[str]) -> None:
        self._nodes.intersection_update(alive)

    async def _follow(self, node: str, tasktracker: Call) -> None:
        with suppress(RayError):  # its link finds out too
            while True:
                is_full = node not in self._nodes
                await tasktracker("wait_for_memory", is_full)
                if is_full:
                    self._nodes.add(node)
                    self._on_full(node)
                else:
                    self._nodes.discard(node)
