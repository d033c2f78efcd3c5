"""Starts and ends slots, as Ray actors of this node."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any

from rayreduce.local_ray import SLOT_ENVIRON
from rayreduce.runtime.actors import actor_class, kill, on_node
from rayreduce.runtime.slot.capture import UnreadOutput, clear_away, slot_name
from rayreduce.runtime.tasktracker.pool import Role, SlotHandle
from rayreduce.scheduler.policy import Policy

_DYING = 0.1  # seconds from ray.kill until the process can write no more


class ActorStarter:
    def __init__(
        self,
        node: str,
        tasktracker: Any,
        runtime_env: Mapping[str, Any],
        local: bool,
        policy: Policy,
    ) -> None:
        self.patience = policy.install_patience if runtime_env else policy.patience
        self._node, self._tasktracker, self._local = node, tasktracker, local
        self._options = on_node(node) | {"runtime_env": _for_slots(runtime_env)}

    def start(self, role: Role) -> SlotHandle:
        name = slot_name(role.__name__, self._node)
        actor = actor_class(role).options(**self._options)
        return SlotHandle(name, role, actor.remote(name, self._tasktracker, self._local))

    async def ready(self, slot: SlotHandle) -> None:
        await slot.actor.__ray_ready__.remote()

    async def stop(self, slot: SlotHandle) -> UnreadOutput:
        kill(slot.actor)
        await asyncio.sleep(_DYING)
        return await asyncio.to_thread(clear_away, slot.name)


def _for_slots(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Nodes that `local_ray` starts have the variables already, which halves a slot's start."""
    if SLOT_ENVIRON.items() <= os.environ.items():
        return dict(runtime_env)
    return {**runtime_env, "env_vars": SLOT_ENVIRON | runtime_env.get("env_vars", {})}
