"""Slots of one kind: started when needed, and kept warm."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

import psutil

from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Sent
from rayreduce.runtime.slot.capture import UnreadOutput

Role = type
"""MapSlot or ReduceSlot."""


@dataclass(eq=False)
class SlotHandle:
    name: str
    role: Role
    actor: Any
    attempts: int = 0
    idle_since: float = 0
    process: psutil.Process | None = None
    """Set once the slot has started. Unlike a pid, it never refers to a later process."""
    size_when_killed: int = 0
    """Its memory in bytes, if the watchdog killed it for using too much."""
    gave_way: bool = False
    """Whether the watchdog killed it because others had taken the node's memory."""
    is_cleaning_up: bool = False
    """Whether it is running an abort, which must end even on a full node."""
    sent: Sent = field(default_factory=Sent)


class Starter(Protocol):
    """Makes and ends the processes."""

    patience: float
    """The seconds that a slot may take to start."""

    def start(self, role: Role) -> SlotHandle: ...
    async def ready(self, slot: SlotHandle) -> None: ...
    async def stop(self, slot: SlotHandle) -> UnreadOutput: ...


class SlotPool:
    def __init__(self, starter: Starter) -> None:
        self.slots: set[SlotHandle] = set()
        self.shuffles = False
        """Whether its slots have made map output since one was last retired."""
        self._starter = starter
        self.idle: list[SlotHandle] = []
        self.starting, self._is_failing = 0, False
        self._waiters: deque[asyncio.Future[SlotHandle]] = deque()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def acquire(self, role: Role) -> SlotHandle:
        """A slot of that role if one is idle, or else any: no core waits for a process to start.

        Raises what kept a slot from starting, or TimeoutError.
        """
        if self.idle:
            slot = next((s for s in reversed(self.idle) if s.role is role), self.idle[-1])
            self.idle.remove(slot)
            return slot
        waiter: asyncio.Future[SlotHandle] = asyncio.Future()
        self._waiters.append(waiter)
        try:
            if self.starting < len(self._waiters):
                self._start(role)
            return await asyncio.shield(waiter)
        except BaseException:
            if not waiter.done():
                self._waiters.remove(waiter)
            elif not waiter.exception():
                self.release(waiter.result())
            raise

    def release(self, slot: SlotHandle) -> None:
        slot.is_cleaning_up = False
        if self._waiters:
            self._waiters.popleft().set_result(slot)
        else:
            slot.idle_since = now()
            self.idle.append(slot)

    def discard(self, slot: SlotHandle) -> asyncio.Future[UnreadOutput]:
        """End a slot and remove its files, whether or not the caller waits for that."""
        self.slots.discard(slot)
        return asyncio.shield(self._in_background(asyncio.create_task(self._starter.stop(slot))))

    def count(self, role: Role) -> int:
        return sum(slot.role is role for slot in self.slots)

    def warm(self, role: Role, count: int) -> None:
        """Start slots ahead of need, unless the last one failed to start."""
        if not self._is_failing:
            for _ in range(count - self.count(role)):
                self._start(role)

    def retire(self, slot: SlotHandle) -> None:
        """End an idle slot."""
        self.shuffles = False
        self.idle.remove(slot)
        self.discard(slot)

    def _start(self, role: Role) -> None:
        slot = self._starter.start(role)
        self.slots.add(slot)
        self.starting += 1
        self._in_background(asyncio.create_task(self._await_start(slot)))

    async def _await_start(self, slot: SlotHandle) -> None:
        try:
            await asyncio.wait_for(self._starter.ready(slot), self._starter.patience)
        except Exception as error:
            self.starting, self._is_failing = self.starting - 1, True
            self.discard(slot)
            if self.starting < len(self._waiters):
                self._waiters.popleft().set_exception(error)
        else:
            self.starting, self._is_failing = self.starting - 1, False
            self.release(slot)

    def _in_background(self, task: asyncio.Task[Any]) -> asyncio.Task[Any]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
