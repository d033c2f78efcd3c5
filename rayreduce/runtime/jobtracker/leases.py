"""Placement groups that reserve resources for running attempts, or show waiting ones as demand.

Slots take no CPU or memory in Ray, so they stay warm at no cost to others, and no attempt waits
for a reservation. Every call here blocks on Ray's head.
"""

import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from rayreduce.scheduler.needs import Need
from rayreduce.spec.resources import CPU

_PREFIX = "rayreduce-lease-"
_PIECES = 4  # placement groups for each resource, so that part can be given back
_MOST_SHOWN = 2047  # waiting tasks of one kind; the rest show when nodes have come for these


def group_ids() -> set[str]:
    """The ids of all our placement groups on the cluster."""
    return {
        group["placement_group_id"]
        for group in placement_group_table().values()
        if group["name"].startswith(_PREFIX) and group["state"] != "REMOVED"
    }


def remove_groups(identities: Iterable[str]) -> None:
    for identity in identities:
        remove_placement_group(_with_id(identity))


def drop_inherited() -> None:
    """Give back what an earlier JobTracker held."""
    remove_groups(group_ids())


def is_ours(identity: str) -> bool:
    return str(placement_group_table(_with_id(identity)).get("name")).startswith(_PREFIX)


def _with_id(identity: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(identity))


class Lease:
    """Reserves an amount of one resource on one node."""

    def __init__(self, node: str, resource: str, total: float) -> None:
        self._node, self._resource = node, resource
        self._largest = math.ceil(total / _PIECES)
        self._groups: list[tuple[Any, int]] = []

    @property
    def held(self) -> int:
        return sum(amount for _, amount in self._groups)

    def shrink(self, most: float) -> int:
        """Hold at most `most`. Returns the amount that was given back."""
        before = self.held
        while self.held > most:
            remove_placement_group(self._groups.pop()[0])
        return before - self.held

    def grow(self, more: int) -> None:
        while (amount := min(more, self._largest)) > 0:
            on_node = [{"ray.io/node-id": self._node}]
            group = _group([{self._resource: amount}], bundle_label_selector=on_node)
            self._groups.append((group, amount))
            more -= amount


class Demand:
    """Shows waiting tasks to the autoscaler, as pending placement groups.

    `request_resources` would do, but a cluster has only one such request, and the user may need it.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[Need, int], list[Any]] = defaultdict(list)

    def show(self, waiting: Mapping[Need, int]) -> None:
        wanted = Counter((need, size) for need, count in waiting.items() for size in _sizes(count))
        for need, size in {*wanted, *self._groups}:
            groups = self._groups[need, size]
            while len(groups) > wanted[need, size]:
                remove_placement_group(groups.pop())
            while len(groups) < wanted[need, size]:
                bundle = {name: float(amount) for name, amount in ((CPU, need.cores), *need.others)}
                groups.append(_group([bundle] * size))
            if not groups:
                del self._groups[need, size]

    def withdraw_placed(self) -> dict[str, dict[str, float]]:
        """Remove the groups that Ray has found room for. Return that room, by node."""
        room: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for groups in self._groups.values():
            for group in groups[:]:
                if (told := placement_group_table(group)).get("state") == "CREATED":
                    for bundle, node in told["bundles_to_node_id"].items():
                        for name, amount in told["bundles"][bundle].items():
                            room[node][name] += amount
                    groups.remove(group)
                    remove_placement_group(group)
        return room


def _sizes(count: int) -> Iterator[int]:
    """Split `count` into powers of two, from 1 up.

    An autoscaler may skip a group that is too big.
    """
    size, count = 1, min(count, _MOST_SHOWN)
    while size <= count:
        yield size
        size, count = 2 * size, count - size
    yield from (1 << bit for bit in range(count.bit_length()) if count >> bit & 1)


def _group(bundles: list[dict[str, float]], **options: Any) -> Any:
    return placement_group(bundles, name=_PREFIX + secrets.token_hex(8), **options)
