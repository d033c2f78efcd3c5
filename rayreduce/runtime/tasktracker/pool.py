"""The slots of every node: started when needed, kept warm, and shared by jobs whose
`runtime_env` is the same."""

import asyncio
import json
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from rayreduce.local_ray import SLOT_ENVIRON
from rayreduce.runtime.actors import actor_class, kill, on_node
from rayreduce.runtime.clock import now
from rayreduce.runtime.slot.actor import MapSlot, ReduceSlot
from rayreduce.runtime.slot.capture import LastWords, clear_away
from rayreduce.runtime.tasktracker.agent import Agents

Role = type

_DYING = 0.1  # seconds from ray.kill until the process can write no more


@dataclass(eq=False)
class Member:
    """The tracker's side of one slot."""

    name: str
    role: Role
    actor: Any
    crew: "Crew"
    attempts: int = 0
    idle_since: float = 0
    kits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the slot holds for each job."""

    def fresh(self, job: str, **parts: Any) -> dict[str, Any]:
        """Those of `parts` that the slot does not hold yet, as it will from now on."""
        kit = self.kits.setdefault(job, {})
        fresh = {name: part for name, part in parts.items() if kit.get(name, kit) is not part}
        kit.update(fresh)
        return fresh

    def forget(self, job: str, *parts: str) -> None:
        """Have the slot let go of some parts of a job's kit, or else of all."""
        kit = self.kits.get(job, {})
        if held := [part for part in parts if kit.get(part)] if parts else list(kit):
            self.actor.forget.remote(job, held)
            self.kits[job] = {name: part for name, part in kit.items() if name not in held}
        if not self.kits.get(job):
            self.kits.pop(job, None)


class Crew:
    """The slots of one node with one `runtime_env`."""

    def __init__(self, node: str, agents: Agents, start: Callable[[Role, str], Any]) -> None:
        self.members: set[Member] = set()
        self.shuffles = False
        """Whether it has had a job with reduces."""
        self._node, self._agents, self._start_actor = node, agents, start
        self._idle: list[Member] = []
        self._starting = 0
        self._waiters: deque[asyncio.Future[Member]] = deque()

    async def acquire(self, role: Role) -> Member:
        """A slot of that role if one is idle, or else any: no core waits for a process to start."""
        if self._idle:
            member = next((m for m in reversed(self._idle) if m.role is role), self._idle[-1])
            self._idle.remove(member)
            return member
        waiter: asyncio.Future[Member] = asyncio.Future()
        self._waiters.append(waiter)
        try:
            if self._starting < len(self._waiters):
                self._start(role)
            return await asyncio.shield(waiter)
        except BaseException:
            if not waiter.done():
                self._waiters.remove(waiter)
            elif not waiter.exception():
                self.release(waiter.result())
            raise

    def release(self, member: Member) -> None:
        if self._waiters:
            self._waiters.popleft().set_result(member)
        else:
            member.idle_since = now()
            self._idle.append(member)

    def discard(self, member: Member) -> asyncio.Task[LastWords | None]:
        """End a slot, and remove its files. It has no last words if its node does not answer."""
        self.members.discard(member)
        kill(member.actor)

        async def bury() -> LastWords | None:
            await asyncio.sleep(_DYING)
            with suppress(ray.exceptions.RayError, TimeoutError):
                return await self._agents.call(self._node, clear_away, member.name)
            return None

        return asyncio.create_task(bury())

    def count(self, role: Role) -> int:
        return sum(member.role is role for member in self.members)

    def warm(self, role: Role, count: int) -> None:
        for _ in range(count - self.count(role)):
            self._start(role)

    def retire(self, idle_since: float) -> None:
        """End the slots that have been idle for that long. Their roles may be wanted no more."""
        for member in [member for member in self._idle if member.idle_since < idle_since]:
            self._idle.remove(member)
            self.discard(member)
            self.shuffles = False

    def _start(self, role: Role) -> None:
        name = f"{role.__name__}-{secrets.token_hex(4)}"
        member = Member(name, role, self._start_actor(role, name), self)
        self.members.add(member)
        self._starting += 1

        def started(ready: asyncio.Future[object]) -> None:
            self._starting -= 1
            if (error := ready.exception()) is None:
                self.release(member)
                return
            self.discard(member)
            self.shuffles = False
            if self._starting < len(self._waiters):
                self._waiters.popleft().set_exception(error)

        asyncio.wrap_future(member.actor.__ray_ready__.remote().future()).add_done_callback(started)


class Pool:
    def __init__(self, tracker: Any, agents: Agents, local: bool) -> None:
        self._tracker, self._agents, self._local = tracker, agents, local
        self._crews: dict[tuple[str, str], Crew] = {}

    def crew(self, node: str, runtime_env: Mapping[str, Any]) -> Crew:
        key = node, json.dumps(runtime_env, sort_keys=True) if runtime_env else ""
        if key not in self._crews:
            options = on_node(node) | {"runtime_env": _for_slots(runtime_env)}

            def start(role: Role, name: str) -> Any:
                return actor_class(role).options(**options).remote(name, self._tracker, self._local)

            self._crews[key] = Crew(node, self._agents, start)
        return self._crews[key]

    def members(self) -> Iterator[Member]:
        return (member for crew in self._crews.values() for member in crew.members)

    def nodes(self) -> set[str]:
        return {node for (node, _), crew in self._crews.items() if crew.members}

    def warm_reduce_slots(self, cores: Mapping[str, int]) -> None:
        for (node, _), crew in self._crews.items():
            if crew.shuffles:
                crew.warm(ReduceSlot, min(crew.count(MapSlot), cores.get(node, 0)))

    def retire(self, idle_for: float) -> None:
        """A local Ray's plain slots stay for good, since nothing else has a use for its node."""
        for key, crew in list(self._crews.items()):
            if key[1] or not self._local:
                crew.retire(now() - idle_for)
            if not crew.members:
                del self._crews[key]

    def node_left(self, node: str) -> None:
        self._crews = {key: crew for key, crew in self._crews.items() if key[0] != node}


def _for_slots(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Nodes that `local_ray` starts have the variables already, which halves a slot's start."""
    if SLOT_ENVIRON.items() <= os.environ.items():
        return dict(runtime_env)
    return {**runtime_env, "env_vars": SLOT_ENVIRON | runtime_env.get("env_vars", {})}
