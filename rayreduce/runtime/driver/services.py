"""What rayreduce keeps running on a cluster between jobs, whichever release started it.

Each detached actor has a name in one namespace. Ray ends the others, such as slots, with the
actor that started them.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from rayreduce.errors import RayReduceError
from rayreduce.ray_internals import draining_nodes, find_actor
from rayreduce.ray_internals.removable import removable_workers
from rayreduce.runtime.jobtracker import leases
from rayreduce.runtime.request import TRACKER_NAME
from rayreduce.session import NAMESPACE, ON_HEAD, actor_names

NAME_NODE = "NameNode"

_KILL_SECONDS = 15


def find(name: str) -> Any:
    """The actor, or None."""
    with suppress(ValueError):
        return find_actor(name, NAMESPACE)
    return None


def end(actors: dict[str, Any]) -> None:
    """Kill these actors in order, and wait until their names are free. A None is skipped."""
    living = {name: actor for name, actor in actors.items() if actor is not None}
    for actor in living.values():
        ray.kill(actor)
    if not wait_for(lambda: all(find(name) != living[name] for name in living), _KILL_SECONDS):
        raise RayReduceError("Ray has not ended rayreduce's actors. Check the cluster's head.")


def end_all() -> Counter[str]:
    """End all our actors and placement groups. Returns how many there were of each kind."""
    names, held = set(actor_names()), leases.group_ids()
    end({name: find(name) for name in (TRACKER_NAME, NAME_NODE)})  # or they would start more
    rest, left = set(actor_names()), leases.group_ids()
    end({name: find(name) for name in rest})
    leases.remove_groups(left)
    kinds = Counter(name.partition("-")[0] for name in sorted(names | rest))
    return kinds + Counter({"placement group": len(held | left)})


def stores_at_risk() -> int:
    """How many BlockStores are on workers that an autoscaler would remove once idle."""
    if not (nodes := _nodes_with_stores()):
        return 0
    ask: Any = ray.remote(num_cpus=0, resources=ON_HEAD)(removable_workers)
    try:
        removable = ray.get(ask.remote(), timeout=_KILL_SECONDS)
    except ray.exceptions.RayError:  # as on a head that has an older rayreduce
        removable = removable_workers()
    return sum(node.startswith(nodes) for node in removable)


def has_handed_over() -> bool:
    """Whether every draining node's BlockStore has exited, as it does once its blocks are safe.

    Ray starts nothing on a draining node, so an interrupted hand-over cannot be resumed.
    """
    nodes = _nodes_with_stores()
    return not (nodes and any(node.startswith(nodes) for node in draining_nodes()))


def wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _nodes_with_stores() -> tuple[str, ...]:
    return tuple(name.split("-")[1] for name in actor_names() if name.startswith("BlockStore-"))
