"""The cluster as Ray sees it. Every call here blocks on Ray's head."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from rayreduce import ray_internals
from rayreduce.session import rack_of

SLOTS_LABEL = "rayreduce/slots"

_LEASE = "rayreduce-lease-"
_MEMORY = 3  # surveys: Ray's view of free CPUs lags, and a job's need has gaps
_MAX_DEMAND = 10_000  # CPUs; the autoscaler is sent a list with an entry for each


class Node(NamedTuple):
    address: str
    rack: str
    slots: int
    cores: int
    """Its slots, less the CPUs that other users of Ray hold, but one at least."""
    store_size: int


class Leases:
    """Holds as many of each node's CPUs in Ray as its slots are using, and no more.

    Slots themselves take none, so they stay warm at no cost to others, and no attempt waits for
    a reservation.
    """

    def __init__(self) -> None:
        self._groups: dict[str, list[tuple[Any, float]]] = defaultdict(list)
        self._wanted: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MEMORY))
        self._ours: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MEMORY))
        self._made = 0
        self._demand = 0

    def drop_inherited(self) -> None:
        """Give back what an earlier tracker held."""
        for group in placement_group_table().values():
            if group["name"].startswith(_LEASE) and group["state"] != "REMOVED":
                identity = ray.PlacementGroupID.from_hex(group["placement_group_id"])
                remove_placement_group(PlacementGroup(identity))

    def survey(self, running: Mapping[str, int]) -> dict[str, Node]:
        """The living nodes that have slots. Leases follow `running`, the attempts on each."""
        free = ray_internals.free_resources()
        nodes = {}
        for node in ray.nodes():
            name, cpus = node["NodeID"], node["Resources"].get("CPU", 0)
            label = node["Labels"].get(SLOTS_LABEL, "")
            slots = int(label) if label.isdecimal() else math.ceil(cpus)
            if node["Alive"] and slots:
                idle = free[name].get("CPU", 0) if name in free else cpus
                taken = max(cpus - self._follow(name, running.get(name, 0), idle), 0)
                nodes[name] = Node(
                    node["NodeManagerAddress"],
                    rack_of(node["Labels"]),
                    slots,
                    max(slots - int(taken), 1),
                    int(node["Resources"].get("object_store_memory", 0)),
                )
        for name in self._groups.keys() - nodes.keys():
            self._shrink(name, 0)
            del self._groups[name], self._wanted[name], self._ours[name]
        return nodes

    def ask_autoscaler(self, cpus: int) -> None:
        """Zero withdraws the request."""
        if (cpus := min(cpus, _MAX_DEMAND)) != self._demand:
            from ray.autoscaler.sdk import request_resources

            request_resources(num_cpus=cpus)
            self._demand = cpus

    def _follow(self, node: str, running: int, idle: float) -> float:
        """Return how many of the node's CPUs are ours or free."""
        self._wanted[node].append(running)
        self._ours[node].append(idle + self._held(node))
        self._shrink(node, max(self._wanted[node]))
        if (more := min(running - self._held(node), math.floor(idle))) >= 1:
            self._made += 1
            group = placement_group(
                [{"CPU": more}],
                name=f"{_LEASE}{id(self):x}-{self._made}",
                bundle_label_selector=[{"ray.io/node-id": node}],
            )
            self._groups[node].append((group, more))
        return max(self._ours[node])

    def _held(self, node: str) -> float:
        return sum(cpus for _, cpus in self._groups[node])

    def _shrink(self, node: str, cpus: int) -> None:
        while self._held(node) > cpus:
            remove_placement_group(self._groups[node].pop()[0])


def keep_code(runtime_env: Mapping[str, Any], seconds: int) -> None:
    for uri in (runtime_env.get("working_dir", ""), *runtime_env.get("py_modules", ())):
        if uri.startswith("gcs://"):
            ray_internals.keep_upload(uri, seconds)
