"""How the trackers make, call and end actors."""

import asyncio
import gc
import os
import traceback
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import ray


@cache
def actor_class(cls: Any) -> Any:
    options: dict[str, Any] = {"enable_task_events": False}  # the job history records the same
    return ray.remote(**options)(cls)


def prepare_tracker() -> None:
    """Call it first in a tracker's process."""
    gc.freeze()
    gc.set_threshold(50_000)  # collections would take a quarter of a large job's scheduling
    # Otherwise Ray warns every driver about a `ray.get` on any thread of this process, including
    # the one that Ray itself makes after a streaming call.
    os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"


def on_node(node: str) -> dict[str, Any]:
    """Options that place an actor on `node`. It takes no CPU: a `leases.Lease` reserves those."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}


def ask(tasktracker: Any, method: str, *args: Any) -> Any:
    """Call a TaskTracker, given its own actor or that of the JobTracker in which it lives."""
    return tasktracker.for_tasktracker.remote(method, *args)


def kill(actor: Any) -> None:
    asyncio.get_running_loop().run_in_executor(None, ray.kill, actor)


async def repeat(work: Callable[[], Awaitable[None]], seconds: Callable[[], float]) -> None:
    """Call `work` for ever, with `seconds()` between calls. Exceptions go to the actor's log."""
    while True:
        await asyncio.sleep(seconds())
        try:
            await work()
        except Exception:
            traceback.print_exc()
