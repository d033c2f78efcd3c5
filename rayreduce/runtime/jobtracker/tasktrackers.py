"""The cluster's TaskTrackers: started when a node gets work, and replaced when they fail."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from rayreduce import releases
from rayreduce.errors import RayReduceError
from rayreduce.masking.shortening import shortened
from rayreduce.runtime.actors import actor_class, ask, on_node
from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.full_nodes import FullNodes
from rayreduce.runtime.jobtracker.link import Call, Link
from rayreduce.runtime.jobtracker.nodes import SurveyedNode
from rayreduce.runtime.messages import Report, Share, TaskTrackerConfig
from rayreduce.runtime.request import PROTOCOL, TRACKER_NAME
from rayreduce.runtime.tasktracker.actor import TaskTracker
from rayreduce.scheduler import events
from rayreduce.scheduler.needs import ABORTS
from rayreduce.scheduler.policy import Policy
from rayreduce.session import NAMESPACE, actor_names
from rayreduce.spec.resources import GPU

_PREFIX = "TaskTracker-"
_REPORT_SECONDS = 0.2  # between a node's progress reports, or longer on a large cluster
REPORTS_A_SECOND = 50
"""The most progress reports from all nodes together."""
_QUIET_SECONDS = 5  # between the reports of a node that has no job
_LONGEST_BACKOFF = 30  # the longest back-off for a node whose TaskTracker does not start


class TaskTrackers:
    def __init__(
        self,
        local: bool,
        policy: Policy,
        tell: Callable[[events.Event], None],
        hear: Callable[[Link, Report], None],
    ) -> None:
        self.token = secrets.token_hex(8)
        self.nodes: dict[str, SurveyedNode] = {}
        """The nodes that the scheduler has been told of."""
        self.links: dict[str, Link] = {}
        """By node."""
        self.own: TaskTracker | None = None
        """The TaskTracker that lives in this process, on a local Ray."""
        self.has_jobs = False
        self.hear, self._tell = hear, tell
        self._local, self._policy = local, policy
        self._here = ray.get_runtime_context().get_node_id()
        self._backoffs: dict[str, tuple[float, float]] = {}  # by node: how long, and until when
        self._full = FullNodes(self._mark_full)

    def staying(self) -> dict[str, SurveyedNode]:
        """The nodes that have slots and are not draining."""
        return {name: it for name, it in self.nodes.items() if it.slots and not it.is_draining}

    def is_staying(self, link: Link) -> bool:
        return self.links.get(link.node) is link and not self.nodes[link.node].is_draining

    def link(self, node: str) -> Link:
        if node not in self.links:
            is_own = self._local and node == self._here
            name = TRACKER_NAME if is_own else f"{_PREFIX}{node[:8]}-{secrets.token_hex(4)}"
            at = self.nodes[node]
            config = TaskTrackerConfig(
                name,
                node,
                at.slots,
                at.store_size,
                GPU in at.totals,
                self.token,
                self._local,
                self._policy,
            )
            connect = self._make_own(config) if is_own else self._make_remote(config)
            self._link(name, node, connect)
        return self.links[node]

    def _link(self, name: str, node: str, connect: Awaitable[Call]) -> None:
        async def connect_and_follow() -> Call:
            self._full.follow(node, call := await connect)
            return call

        self.links[node] = Link(name, node, connect_and_follow(), self)

    async def adopt(self, jobs: Collection[str]) -> list[events.HeldOutput]:
        """Take over the TaskTrackers of an earlier JobTracker, and return their map output."""
        names = [name for name in await asyncio.to_thread(actor_names) if name.startswith(_PREFIX)]
        held = await asyncio.gather(*(self._adopt(name, jobs) for name in names))
        return [output for outputs in held for output in outputs]

    def update(self, alive: Mapping[str, SurveyedNode]) -> None:
        self._full.keep_only(alive)
        alive = self._as_offered(alive)
        for name in self.nodes.keys() - alive.keys():
            self._leave(name, "")
        self._backoffs = {
            name: backoff for name, backoff in self._backoffs.items() if name in alive
        }
        for name, node in alive.items():
            if self.nodes.get(name) != node and now() > self._backoffs.get(name, (0, 0))[1]:
                self._join(name, node)

    def _as_offered(self, alive: Mapping[str, SurveyedNode]) -> dict[str, SurveyedNode]:
        """The nodes as the scheduler should see them. A full node offers no cores.

        While no node has cores, aborts may run on a full node, or on a head that has no slots.
        """
        nodes = {name: _full(node) if name in self._full else node for name, node in alive.items()}
        if self.has_jobs and all(node.is_draining or not node.cores for node in nodes.values()):
            return {
                name: replace(it, takes_aborts=not it.is_draining) for name, it in nodes.items()
            }
        in_use = {name for name, link in self.links.items() if link.sent}
        return {name: node for name, node in nodes.items() if node.slots or name in in_use}

    def _mark_full(self, name: str) -> None:
        """Take away a full node's cores at once, or its killed attempts would go back to it."""
        if name in self.nodes:
            self._join(name, _full(self.nodes[name]))

    def _join(self, name: str, node: SurveyedNode) -> None:
        self.nodes[name] = node
        cores = 0 if node.is_draining else node.cores
        resources = node.resources | {ABORTS: 1.0} if node.takes_aborts else node.resources
        self._tell(events.NodeJoined(name, cores, node.rack, node.slots, resources))
        if node.is_draining:
            self._tell(events.NodeDraining(name))

    def patrol(self, seconds: float) -> None:
        """Send each node its share, and drop the TaskTrackers that are silent or idle.

        Silence grows by `seconds` with each call, so a pause of this process does not count.
        """
        watched = {name for name in self.staying() if name in self._full} if self.has_jobs else ()
        for name in watched:  # only a TaskTracker can tell when a full node has room again
            self.link(name)
        for link in list(self.links.values()):
            node = self.nodes[link.node]
            if (share := Share(node.resources)) != link.share:
                link.share = share
                link.send(share)
            if link.name == TRACKER_NAME:
                continue
            link.silence += seconds
            limit = self._policy.tracker_wait + (0 if link.has_answered else self._policy.patience)
            if link.silence > limit:
                self.lose(link, f"It was silent for {limit:g} s.")
            elif (link.is_idle or node.is_draining) and not (link.sent or link.node in watched):
                self._drop(link.node)

    def lose(self, link: Link, why: str) -> None:
        """Drop a node. It rejoins at the next survey, or after a back-off if it never answered."""
        if self.links.get(link.node) is not link:
            return
        backoff = self._backoffs.pop(link.node, (0.5, 0))[0]
        if not link.has_answered:
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
            self._backoffs[link.node] = backoff, now() + backoff
        self._full.note_death(link.node, why)
        what = "ended" if link.has_answered else "did not start"
        self._leave(link.node, f"its TaskTracker {what}. {_shorten_error(why)}")

    def seconds_between_reports(self) -> float:
        paced = len(self.links) / REPORTS_A_SECOND
        return max(_REPORT_SECONDS if self.has_jobs else _QUIET_SECONDS, paced)

    def _leave(self, node: str, detail: str) -> None:
        self._drop(node)
        del self.nodes[node]
        self._tell(events.NodeLeft(node, detail))

    def _drop(self, node: str) -> None:
        if link := self.links.pop(node, None):
            link.close()
            self._full.stop_following(node)
            if link.name != TRACKER_NAME:
                asyncio.get_running_loop().run_in_executor(None, _kill, link.name)

    async def _make_own(self, config: TaskTrackerConfig) -> Call:
        self.own = TaskTracker(config)
        return self.own.for_tasktracker

    async def _make_remote(self, config: TaskTrackerConfig) -> Call:
        """Start a TaskTracker. A node with another release is reported as unfit for its jobs."""
        node, name = config.node, f"the node at {self.nodes[config.node].address}"
        actor = await asyncio.to_thread(_make, config)
        once = {"max_retries": 0}  # Ray would try a task on a full node for ever
        theirs = await releases.of_new_actor(actor, on_node(node) | once)
        if mismatch := releases.mismatch(theirs, name, "the JobTracker"):
            for job in (link := self.links[node]).sent:
                self.hear(link, events.NodeUnfit(job, node, mismatch))
            raise RayReduceError(mismatch)
        return partial(_call, actor)

    async def _adopt(self, name: str, jobs: Collection[str]) -> list[events.HeldOutput]:
        with suppress(ValueError, TimeoutError, ray.exceptions.RayError):
            actor = await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
            async with asyncio.timeout(self._policy.tracker_wait):
                node, held = await ask(actor, "attach", PROTOCOL, self.token, jobs)
            if node in self.nodes and node not in self.links:
                self._link(name, node, _connected(actor))
                return list(held)
        await asyncio.to_thread(_kill, name)
        return []


def _full(node: SurveyedNode) -> SurveyedNode:
    return replace(node, cores=0, is_full=True)


def _shorten_error(text: str) -> str:
    """Keep both ends of a long error: Ray's begin with their cause, and a traceback ends with
    it."""
    return shortened(text, 1000, " ... ")


def _make(config: TaskTrackerConfig) -> Any:
    actor = actor_class(TaskTracker).options(
        name=config.name,
        namespace=NAMESPACE,
        lifetime="detached",
        max_concurrency=100_000,  # each slot has a heartbeat waiting, and any reduce may ask
        **on_node(config.node),
    )
    return actor.remote(config)


async def _connected(actor: Any) -> Call:
    return partial(_call, actor)


def _call(actor: Any, method: str, *args: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(ask(actor, method, *args).future())


def _kill(name: str) -> None:
    with suppress(ValueError):
        ray.kill(ray.get_actor(name, NAMESPACE))
