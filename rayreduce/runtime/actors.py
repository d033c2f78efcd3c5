"""How the JobTracker makes and ends its actors."""

import asyncio
from functools import cache
from typing import Any

import ray


@cache
def actor_class(cls: Any) -> Any:
    options: dict[str, Any] = {"enable_task_events": False}  # the history has them
    return ray.remote(**options)(cls)


def on_node(node: str) -> dict[str, Any]:
    """Options for an actor there. It takes no CPU: `nodes.Leases` does, while attempts run."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}


def kill(actor: Any) -> None:
    asyncio.get_running_loop().run_in_executor(None, ray.kill, actor)
