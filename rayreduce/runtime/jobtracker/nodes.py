"""The cluster as Ray sees it, and how much of each node is ours. Calls block on Ray's head."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray

from rayreduce import ray_internals
from rayreduce.ray_internals import autoscaler
from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.leases import Demand, Lease, is_ours
from rayreduce.scheduler.needs import Need
from rayreduce.session import ON_HEAD, rack_of
from rayreduce.spec.resources import CPU, MEMORY

SLOTS_LABEL = "rayreduce/slots"

Resources = Mapping[str, float]

_SURVEYS_KEPT = 3  # Ray's view of what is free lags, and a job's need has gaps
_NODE_ID = "ray.io/node-id"
_DEMAND_EVERY = 2  # seconds; a shorter wait is not worth a node, and new room is used by then


@dataclass(frozen=True)
class SurveyedNode:
    address: str
    rack: str
    slots: int
    cores: int
    """Its slots minus the CPUs that other users of Ray hold, but at least one."""
    store_size: int
    totals: dict[str, float] = field(default_factory=dict)
    """Its total of each resource besides CPUs."""
    resources: dict[str, float] = field(default_factory=dict)
    """How much of each of those is available to us."""
    is_draining: bool = False
    is_full: bool = False
    """Whether its memory is used up, so that it has no cores for now."""
    takes_aborts: bool = False
    """Whether it may run aborts, though it has no cores for other tasks."""

    def could_meet(self, need: Need) -> bool:
        has_others = all(amount <= self.totals.get(name, 0) for name, amount in need.others)
        return has_others and need.cores <= self.slots


class Surveyor:
    def __init__(self) -> None:
        self._shares: dict[str, _Share] = {}
        self._demand = Demand()
        self._next_demand = 0.0
        self._is_ours: dict[str, bool] = {}  # for each placement group that waits

    def survey(
        self, used: Mapping[str, Resources], devices: Mapping[str, Resources]
    ) -> dict[str, SurveyedNode]:
        """The living nodes that have slots, and the head even if it has none.

        By node, `used` is what attempts take, and `devices` what the slots themselves hold in Ray.
        """
        load, placed, nodes = autoscaler.load(), self._demand.withdraw_placed(), {}
        listed = ray.nodes()
        bundles = self._bundles_that_wait(load.groups, listed)
        theirs = [request for request in load.waiting if not _is_for_a_slot(request)]
        for node in listed:
            name, cpus = node["NodeID"], node["Resources"].get(CPU, 0)
            label = node["Labels"].get(SLOTS_LABEL, "")
            slots = int(label) if label.isdecimal() else math.ceil(cpus)
            if not node["Alive"]:
                continue
            totals = dict(node["Resources"])
            store_size = int(totals.pop("object_store_memory", 0))
            address, rack = node["NodeManagerAddress"], rack_of(node["Labels"])
            if not slots:
                if ON_HEAD.keys() <= totals.keys():
                    nodes[name] = SurveyedNode(address, rack, 0, 0, store_size)
                continue
            share = self._shares[name] = self._shares.get(name) or _Share(name, totals)
            free = _sum(load.free.get(name, totals), placed.get(name, {}))
            using = {} if name in load.draining else used.get(name, {})
            waiting = bundles + [one.resources for one in theirs if one.accepts(node["Labels"])]
            ours = share.follow(using, devices.get(name, {}), free, waiting)
            taken = totals.pop(CPU, 0) - ours.pop(CPU, 0)
            cores, is_draining = max(slots - int(taken), 1), name in load.draining
            nodes[name] = SurveyedNode(
                address, rack, slots, cores, store_size, totals, ours, is_draining
            )
        for name in self._shares.keys() - nodes.keys():
            self._shares.pop(name).give_back()
        if placed:
            self._next_demand = now() + _DEMAND_EVERY
        return nodes

    def _bundles_that_wait(
        self, groups: Mapping[str, list[dict[str, float]]], nodes: list[Any]
    ) -> list[dict[str, float]]:
        """The bundles of other users' pending placement groups that fit in half the cluster."""
        known = self._is_ours
        self._is_ours = {name: known[name] if name in known else is_ours(name) for name in groups}
        theirs = [bundles for name, bundles in groups.items() if not self._is_ours[name]]
        whole = _sum(*(node["Resources"] for node in nodes if node["Alive"])) if theirs else {}
        return [
            dict(bundle)
            for bundles in theirs
            if all(2 * amount <= whole.get(name, 0) + 1 for name, amount in _sum(*bundles).items())
            for bundle in {tuple(each.items()) for each in bundles}
        ]

    def show_demand(self, waiting: Mapping[Need, int]) -> None:
        if not waiting or now() > self._next_demand:
            self._next_demand = now() + _DEMAND_EVERY
            self._demand.show(waiting)


class _Share:
    """Our share of one node: all that is free or held by us, or half the node while others wait."""

    def __init__(self, node: str, totals: Resources) -> None:
        self._totals = dict(totals)
        self._leases = {name: Lease(node, name, totals.get(name, 0)) for name in (CPU, MEMORY)}
        self._used: deque[Resources] = deque(maxlen=_SURVEYS_KEPT)
        self._reachable: deque[Resources] = deque(maxlen=_SURVEYS_KEPT)
        self._limits: deque[Resources] = deque(maxlen=_SURVEYS_KEPT)

    def follow(
        self, used: Resources, devices: Resources, free: Resources, waiting: list[dict[str, float]]
    ) -> dict[str, float]:
        """Lease what is used, as far as it is free. Return how much of each resource is ours."""
        reachable = _sum(free, devices, {name: it.held for name, it in self._leases.items()})
        self._used.append(used)
        self._reachable.append(reachable)
        self._limits.append(self._limits_for(waiting, free, reachable))
        ours = {
            name: min(
                max(each.get(name, 0) for each in self._reachable),
                *(limits.get(name, total) for limits in self._limits),
            )
            for name, total in self._totals.items()
        }
        for name, lease in self._leases.items():
            wanted = math.ceil(used.get(name, 0))
            recent = math.ceil(max(each.get(name, 0) for each in self._used))
            if (share := ours.get(name, 0)) < lease.held:
                # Others wait. They get their CPUs at once, as an attempt may be waiting for them.
                recent = math.floor(share) if name == CPU else wanted
            idle = free.get(name, 0) + lease.shrink(recent)
            lease.grow(math.floor(min(min(wanted, share) - lease.held, idle)))
        return ours

    def give_back(self) -> None:
        for lease in self._leases.values():
            lease.shrink(0)

    def _limits_for(
        self, waiting: list[dict[str, float]], free: Resources, reachable: Resources
    ) -> Resources:
        """The most we may hold of each resource, given the requests that only our share blocks."""
        limits: dict[str, float] = {}
        for request in waiting:
            if all(amount <= reachable.get(name, 0) for name, amount in request.items()):
                for name in request.keys() & self._totals.keys():
                    if (amount := request[name]) > free.get(name, 0):
                        total = self._totals[name]
                        limits[name] = min(limits.get(name, total), total // 2, total - amount)
        return limits


def _is_for_a_slot(request: autoscaler.Request) -> bool:
    """Whether a pending request is for one of our slots, which name a node and take no CPU."""
    return CPU not in request.resources and any(key == _NODE_ID for key, *_ in request.labels)


def _sum(*resources: Resources) -> dict[str, float]:
    names = {name for each in resources for name in each}
    return {name: round(sum(each.get(name, 0) for each in resources), 4) for name in names}


def keep_code(runtime_env: Mapping[str, Any], seconds: int) -> None:
    """Pin the uploaded folders of a `runtime_env`, so that they outlast their driver."""
    for uri in (runtime_env.get("working_dir", ""), *runtime_env.get("py_modules", ())):
        if uri.startswith("gcs://"):
            ray_internals.keep_upload(uri, seconds)
