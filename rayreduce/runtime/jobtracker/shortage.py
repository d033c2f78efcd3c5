"""Warns a job that needs what no node has, and fails it unless such a node may be added."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator

from rayreduce.ray_internals.autoscaler import autoscaler
from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.nodes import SurveyedNode
from rayreduce.scheduler.needs import ONE_CORE, Need, Setting
from rayreduce.scheduler.policy import Policy
from rayreduce.spec.resources import CPU, describe

_TELL_AFTER = 5  # seconds in which none of the job's tasks could run
_FULL_PATIENCE = 600  # seconds that it waits for others to give a node's memory back


def unmet(needs: Iterable[Setting], nodes: Collection[SurveyedNode]) -> Iterator[tuple[Need, str]]:
    """Each need that none of the nodes could meet, with what to tell the user."""
    nodes = [node for node in nodes if node.slots and not node.is_draining]
    for setting, resources in needs:
        need = Need.of(resources)
        if need != ONE_CORE and not any(node.could_meet(need) for node in nodes):
            most = {name: max([0, *(_amount(node, name) for node in nodes)]) for name in resources}
            reason = (
                f"No node has what {setting} asks for: {describe(resources)}. The most that any "
                f"has of each is {describe(most)}. Ask for less, or add such a node."
            )
            yield need, reason


def _amount(node: SurveyedNode, resource: str) -> float:
    return node.slots if resource == CPU else node.totals.get(resource, 0)


class Shortage:
    """Tracks how long one job has been waiting for resources."""

    def __init__(self, policy: Policy, tell: Callable[[str], None]) -> None:
        self._policy, self._tell = policy, tell
        self._stalled_since: float | None = None
        self._unmet_since: float | None = None
        self._has_told = False
        self._full_since: float | None = None
        self._full = ""  # the addresses of the full nodes, if the job could use no other

    def note_stall(self, need: Need | None) -> None:
        """`need` is that of the job's waiting tasks, if it has no running ones."""
        if need is None:
            self._stalled_since, self._has_told = None, False
        elif self._stalled_since is None:
            self._stalled_since = now()
        elif not self._has_told and now() > self._stalled_since + _TELL_AFTER:
            self._has_told = True
            wanted = describe({CPU: float(need.cores), **{n: float(a) for n, a in need.others}})
            why = self._full and f" The memory of {self._full} is used up."
            self._tell(f"The job is waiting for a node with {wanted} to spare.{why}\n")

    async def verdict(
        self, needs: Iterable[Setting], nodes: Collection[SurveyedNode], waiting: Need | None
    ) -> str | None:
        """The error with which the job must fail now, if any.

        With an autoscaler, only the need that is `waiting` counts, since it has seen no other.
        """
        if error := self._memory_verdict(nodes, waiting):
            return error
        lacking, patience = dict(unmet(needs, nodes)), self._policy.node_patience
        if lacking and (scaler := await asyncio.to_thread(autoscaler)).exists:
            patience *= 3
            is_refused = waiting in lacking and not scaler.is_adding_nodes
            lacking = {waiting: lacking[waiting]} if waiting and is_refused else {}
        if not lacking:
            self._unmet_since = None
        elif self._unmet_since is None:
            self._unmet_since = now()
        elif now() > self._unmet_since + patience:
            return next(iter(lacking.values()))
        return None

    def _memory_verdict(self, nodes: Collection[SurveyedNode], waiting: Need | None) -> str | None:
        """The error, if every node that the job could use has been out of memory for too long.

        The wait is limited because the job's own map output may be what fills the nodes.
        """
        fit = [node for node in nodes if waiting and node.could_meet(waiting)]
        fit = [node for node in fit if not node.is_draining]
        if not waiting or not all(node.is_full for node in fit):
            self._full, self._full_since = "", None
        elif fit:  # a full node is missing for a while each time that Ray kills its TaskTracker
            self._full = ", ".join(sorted({node.address for node in fit}))
            self._full_since = self._full_since or now()
            if now() > self._full_since + _FULL_PATIENCE:
                return (
                    f"The job could run nothing for {_FULL_PATIENCE:g} s, since the memory of "
                    f"{self._full} was used up, and not by its tasks. Stop other work there, make "
                    "Ray's object store smaller, or add a node."
                )
        return None
