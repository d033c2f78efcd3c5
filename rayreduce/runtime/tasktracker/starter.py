"""Starts and ends slots, as Ray actors of this node."""

import asyncio
import json
import os
from contextlib import suppress
from typing import Any

import psutil

from rayreduce.local_ray import SLOT_ENVIRON
from rayreduce.runtime.actors import actor_class, kill, on_node
from rayreduce.runtime.messages import TaskTrackerConfig
from rayreduce.runtime.slot.capture import UnreadOutput, remove_slot_folder, slot_name
from rayreduce.runtime.tasktracker.pool import Role, SlotHandle
from rayreduce.runtime.tasktracker.slots import SlotKind
from rayreduce.spec.resources import GPU

_DYING = 0.1  # seconds from ray.kill until the process can write no more


class ActorStarter:
    def __init__(self, config: TaskTrackerConfig, tasktracker: Any, kind: SlotKind) -> None:
        runtime_env, devices = json.loads(kind.runtime_env), dict(kind.devices)
        self.patience = config.policy.install_patience if runtime_env else config.policy.patience
        self._node, self._arguments = config.node, (tasktracker, config.local, kind.cores)
        if variables := _variables(kind, config):
            runtime_env["env_vars"] = variables | runtime_env.get("env_vars", {})
        held = {"num_gpus": devices.pop(GPU, 0), "resources": devices}
        # Ray's memory monitor kills restartable actors first, newest first, so slots are marked as
        # restartable. None really restarts: a second process of its name finds its folder taken.
        options = {"runtime_env": runtime_env, "max_restarts": 1}
        self._options = on_node(config.node) | held | options

    def start(self, role: Role) -> SlotHandle:
        name = slot_name(role.__name__, self._node)
        actor = actor_class(role).options(**self._options)
        return SlotHandle(name, role, actor.remote(name, *self._arguments))

    async def ready(self, slot: SlotHandle) -> None:
        pid = await slot.actor.pid.remote()
        with suppress(psutil.Error):  # its first attempt finds out that it has died
            slot.process = psutil.Process(pid)

    async def stop(self, slot: SlotHandle) -> UnreadOutput:
        kill(slot.actor)
        await asyncio.sleep(_DYING)
        return await asyncio.to_thread(remove_slot_folder, slot.name)


def _variables(kind: SlotKind, config: TaskTrackerConfig) -> dict[str, str]:
    """The environment variables that a slot needs and would not inherit.

    Nodes started by `local_ray` have the usual ones. With none to set, a slot starts twice as fast.
    """
    variables = {} if SLOT_ENVIRON.items() <= os.environ.items() else dict(SLOT_ENVIRON)
    if kind.cores > 1:
        variables["OMP_NUM_THREADS"] = str(kind.cores)
    if config.has_gpus and GPU not in dict(kind.devices):  # Ray sets it for those that have any
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables
