"""A TaskTracker's side of one job."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from rayreduce.runtime.messages import Holder, JobSetup, Peer
from rayreduce.runtime.tasktracker.outputs import StageOutput
from rayreduce.runtime.tasktracker.packages import LocalPackage
from rayreduce.runtime.tasktracker.peers import Peers
from rayreduce.runtime.tasktracker.pool import SlotPool
from rayreduce.runtime.tasktracker.slots import NodeSlots, SlotKind
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import AttemptId, Kind
from rayreduce.shuffle.segment import Segment


class MissingInput(Exception):
    def __init__(self, sources: Sequence[AttemptId]) -> None:
        self.sources = tuple(sources)


class HostedJob:
    unshared: asyncio.Future[str | None]
    """Why this node cannot use one of the job's paths or stores, or None."""

    def __init__(
        self,
        setup: JobSetup,
        package: LocalPackage,
        peers: Peers,
        slots: NodeSlots,
        new_output: Callable[[], StageOutput],
    ) -> None:
        self.setup, self.package, self._slots = setup, package, slots
        self.references: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self.shared = b""
        self.holders: Any = ()
        self.has_peers = False
        self.taking_over: list[asyncio.Future[None]] = []
        self.outputs: dict[int, StageOutput] = {}
        """By stage."""
        self._peers, self._new_output = peers, new_output
        self._looked_up: tuple[Any, asyncio.Future[tuple[Holder | None, tuple[Peer, ...]]]] | None
        self._looked_up = None

    def pool(self, resources: Mapping[str, float] | None = None) -> SlotPool:
        return self._slots.pool(SlotKind.of(self.setup, resources or {}))

    def stop_taking_over(self) -> None:
        while self.taking_over:
            self.taking_over.pop().cancel()

    def output(self, stage: int) -> StageOutput:
        if stage not in self.outputs:
            self.outputs[stage] = self._new_output()
        return self.outputs[stage]

    async def inputs(
        self, launch: Launch, holders: Any
    ) -> tuple[tuple[Peer, ...], tuple[Segment, ...]]:
        """For a reduce: the other nodes that hold its input, and this node's part of it."""
        attempt = launch.attempt
        if attempt.kind != Kind.REDUCE:
            return (), ()
        if not (self._looked_up and self._looked_up[0] is holders):
            self._looked_up = holders, asyncio.ensure_future(self._look_up(holders))
        try:
            own, peers = await asyncio.shield(self._looked_up[1])
        except Exception:
            self._looked_up = None
            raise
        if own is None:
            return peers, ()
        output = self.output(attempt.stage)
        segments, missing = await output.segments(own.version, attempt.task, launch.reducers)
        if missing:
            raise MissingInput(missing)
        return peers, tuple(segments)

    async def _look_up(self, holders: Any) -> tuple[Holder | None, tuple[Peer, ...]]:
        holders = await holders if isinstance(holders, ray.ObjectRef) else holders
        others = [holder for holder in holders if holder.name != self._peers.own_name]
        actors = await asyncio.gather(*(self._peers.find(holder.name) for holder in others))
        peers = tuple(map(Peer, others, actors))
        if dead := [peer.holder.sample for peer in peers if peer.actor is None]:
            raise MissingInput(dead)
        return next((each for each in holders if each.name == self._peers.own_name), None), peers
