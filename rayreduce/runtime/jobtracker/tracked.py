"""The JobTracker's side of one running job: the scheduler's commands, as instructions to nodes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from pickle import PickleBuffer
from typing import Any

import ray

from rayreduce.errors import RayReduceError
from rayreduce.local_ray import INLINE_OBJECT_BYTES
from rayreduce.runtime import messages
from rayreduce.runtime.jobtracker.footprint import Footprint
from rayreduce.runtime.jobtracker.link import Link
from rayreduce.runtime.jobtracker.tasktrackers import TaskTrackers
from rayreduce.runtime.record import JobRecord
from rayreduce.runtime.request import JobRequest
from rayreduce.scheduler import commands
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.events import AttemptEnded, AttemptFailed, AttemptSucceeded
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus, Kind
from rayreduce.spec import layout
from rayreduce.spec.work import Failure

# The wait for nodes to check a job's paths; a slower one checks before its tasks.
_CHECK_SECONDS = 10
_FIRST_SLOTS = 32
_UNUSED_SECONDS = 30
_FAILURES_KEPT = 32  # more attempts may fail after the one that ends the job
_HOLDERS_BY_VALUE = 64  # a longer list of holders is sent through the object store


class TrackedJob:
    def __init__(
        self, request: JobRequest, scheduler: Scheduler, tasktrackers: TaskTrackers
    ) -> None:
        self.id, self.request = request.submission.id, request
        self.has_begun = False
        """Whether the job has been submitted to the scheduler."""
        self.disk = ThreadPoolExecutor(1, f"disk-{self.id}")
        """Writes its journal and its history, so that a slow disk stalls no other job."""
        self.record = JobRecord(self.id, scheduler, self.disk)
        self.news = asyncio.Event()
        """Set when the job prints or ends, and when a node has checked its paths."""
        self.unshared: dict[str, str | None] = {}
        """For each node that has checked the job's paths: why it cannot use them, or None."""
        self.footprint = Footprint()
        self._tasktrackers = tasktrackers
        self._held_back: deque[tuple[Link, messages.Instruction] | asyncio.Future[None]] = deque()
        self._references: dict[str, Any] | None = None
        self._failures: deque[Failure] = deque(maxlen=_FAILURES_KEPT)
        self._versions = count()
        self._inputs: tuple[AttemptId, ...] | None = None
        self._served: dict[Link, messages.Serve] = {}
        self._holders: Any = ()
        self._homes: tuple[commands.Homes, messages.Destinations] | None = None

    @cached_property
    def setup(self) -> messages.JobSetup:
        """A large package, or one with files, goes to each node once, through the object store."""
        request, submission = self.request, self.request.submission
        package = submission.package
        is_large = len(package) > INLINE_OBJECT_BYTES // 2 or layout.has_files(package)
        return messages.JobSetup(
            self.id,
            ray.put(PickleBuffer(package)) if is_large else package,
            layout.only(package, layout.BARE),
            request.owner or self.id,
            submission.runtime_env or {},
            request.environment,
            request.paths,
            submission.profile,
            min(stage.task_timeout for stage in submission.stages),
        )

    @property
    def status(self) -> JobStatus:
        return self.record.status()

    async def attempts(self) -> list[AttemptRecord]:
        return self.record.attempts()

    async def logs(self) -> dict[AttemptId, str]:
        return dict(self.record.logs)

    def open_on(self, node: str, slots: int = 0) -> Link:
        """Open the job on a node, unless it is open there, and return the node's link."""
        link = self._tasktrackers.link(node)
        if setup := link.sent.if_new(self.id, "setup", self.setup):
            if node in self.unshared and not self.unshared[node]:
                setup = replace(setup, paths=None)  # an input that has been read may be gone by now
            link.send(messages.OpenJob(setup, slots))
            self._supply(link)
        return link

    def supply(self, references: dict[str, Any]) -> None:
        """Send the job's ObjectRefs to its nodes.

        The journal cannot hold them, so the driver gives them again after a restart.
        """
        if references and self._references is None:
            self._references = references
            for link in self._links():
                self._supply(link)

    def _supply(self, link: Link) -> None:
        if self._references:
            link.send(messages.Supply(self.id, self._references))

    def close(self) -> None:
        self._held_back.clear()
        self._references = {}
        for link in self._links():
            self._close_on(link)

    def leave_unused_nodes(self) -> None:
        """Close the job on nodes with no attempt and no map output, so that they can go idle."""
        for link, seconds in self.footprint.unused(self._links()).items():
            is_due = seconds > _UNUSED_SECONDS or self._tasktrackers.nodes[link.node].is_draining
            if is_due and not self._held_back:
                self._close_on(link)

    def _links(self) -> list[Link]:
        """The links to the nodes on which the job is open."""
        return [link for link in self._tasktrackers.links.values() if self.id in link.sent]

    def _close_on(self, link: Link) -> None:
        link.sent.forget(self.id)
        link.send(messages.CloseJob(self.id))

    def hand_over(self, origin: Link) -> None:
        """Have the node that holds least take over the map output on one that is draining."""
        if not (sources := self.footprint.left_on(origin, self._tasktrackers.is_staying)):
            return
        if nodes := [node for node in self._tasktrackers.staying() if not self.unshared.get(node)]:
            roomy = [node for node in nodes if not self._tasktrackers.nodes[node].is_full]
            target = self.open_on(self.footprint.emptiest(roomy or nodes))
            self.footprint.moving.update(dict.fromkeys(sources, target))
            self._send(target, messages.TakeOver(tuple(sources), origin.name))

    def moved(self, target: Link, sources: Sequence[AttemptId]) -> tuple[AttemptId, ...]:
        """Record that `target` has copied these outputs. Returns those not released meanwhile."""
        moving = self.footprint.moving
        standing = tuple(source for source in sources if moving.get(source) is target)
        late = tuple(source for source in sources if moving.get(source) is not target)
        if late and self.id in target.sent:  # or else they went when the job was closed there
            self._send(target, commands.Release(late))
        self.footprint.note_readers(standing)
        self.release(standing)
        for source in standing:
            self.footprint.keep(source, target)
        return standing

    def write(self, write: Callable[[], None]) -> asyncio.Future[None]:
        """Write to the journal. The job's later instructions wait for that."""
        written = asyncio.wrap_future(self.disk.submit(write))
        self._held_back.append(written)
        written.add_done_callback(lambda _: self._send_what_waits())
        return written

    async def written(self) -> None:
        """Wait for all that has been given to the disk so far."""
        await self.write(lambda: None)

    def note(self, link: Link, report: messages.Report) -> None:
        """Record the parts of a node's report that the scheduler does not keep."""
        if isinstance(report, messages.Printed):
            self.record.printed(report.attempt, report.text)
            self.record.transcript.add(report.text)
            self.news.set()
        elif isinstance(report, AttemptEnded):
            self.footprint.running.pop(report.attempt, None)
        if isinstance(report, AttemptFailed) and report.failure.exception:
            self._failures.append(report.failure)
        if isinstance(report, AttemptSucceeded):
            if report.attempt.kind is Kind.MAP:
                self.footprint.keep(report.attempt, link)
            self.record.reported(report.result)

    def exception_behind(self, error: str) -> bytes:
        """The pickled exception of the attempt that `error` describes, if it raised one."""
        return next((e.exception for e in reversed(self._failures) if e.message in error), b"")

    def carry_out(self, command: commands.Command) -> None:
        """Carry out any command but `SaveCheckpoint` and `Finish`, which the JobTracker handles."""
        match command:
            case commands.Launch():
                self.launch(command)
            case commands.Kill():
                if link := self._tasktrackers.links.get(command.node):
                    self._send(link, command)
            case commands.Prefetch():
                self.prefetch(command.source, command.homes)
            case commands.Release():
                self.release(command.sources)

    async def check_paths(self) -> None:
        """Refuse the job if a node does not share its paths."""
        links = [self.open_on(node) for node in self._tasktrackers.staying()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                for link in links:
                    while not (link.node in self.unshared or link.is_closed):
                        self.news.clear()
                        with suppress(TimeoutError):
                            await asyncio.wait_for(self.news.wait(), 0.25)
        if reason := next(filter(None, self.unshared.values()), None):
            raise RayReduceError(reason)

    def warm(self) -> None:
        """Start some slots while the job is being planned."""
        wanted = _FIRST_SLOTS if not self.request.submission.stages[0].map_resources else 0
        for name, node in self._tasktrackers.staying().items():
            if wanted > 0:
                self.open_on(name, min(node.cores, wanted))
                wanted -= node.cores

    def launch(self, launch: commands.Launch) -> None:
        link, holders = self.open_on(launch.node), None
        self.footprint.running[launch.attempt] = link
        if launch.attempt.kind is Kind.REDUCE:
            if launch.inputs is not self._inputs:
                self._announce(launch.inputs)
            holders = link.sent.if_new(self.id, "holders", self._holders)
        shared = link.sent.if_new(self.id, "shared", launch.shared)
        bare, has_peers = replace(launch, shared=b"", inputs=()), len(self._tasktrackers.nodes) > 1
        self._send(link, messages.RunAttempt(bare, shared, holders, has_peers))

    def prefetch(self, source: AttemptId, homes: commands.Homes) -> None:
        if not (self._homes and self._homes[0] is homes):
            nodes = self._tasktrackers.nodes
            names = tuple(self.open_on(node).name for node in homes.nodes)
            budget = min(node.store_size for node in nodes.values()) // (2 * len(nodes))
            self._homes = homes, messages.Destinations(replace(homes, nodes=names), budget)
        link = self.footprint.outputs[source]
        destinations = link.sent.if_new(self.id, "destinations", self._homes[1])
        self._send(link, messages.SendAhead(source, destinations))

    def release(self, sources: Iterable[AttemptId]) -> None:
        for link, some in self.footprint.release(sources).items():
            self._send(link, commands.Release(tuple(some)))

    def _announce(self, inputs: tuple[AttemptId, ...]) -> None:
        """Tell each node which of its map outputs the reduces read, if that has changed.

        A reduce then needs only a list of nodes, and not a list of maps.
        """
        before, self._served, self._inputs = self._served, {}, inputs
        for link, some in self.footprint.by_link(inputs).items():
            serve = before.get(link)
            if not (serve and serve.sources == tuple(some)):
                self._send(link, serve := messages.Serve(next(self._versions), tuple(some)))
            self._served[link] = serve
        holders = tuple(
            messages.Holder(link.name, serve.version, serve.sources[0])
            for link, serve in self._served.items()
        )
        self._holders = ray.put(holders) if len(holders) > _HOLDERS_BY_VALUE else holders

    def _send(self, link: Link, instruction: messages.Instruction) -> None:
        if self._held_back:
            self._held_back.append((link, instruction))
        else:
            link.send(instruction)

    def _send_what_waits(self) -> None:
        while self._held_back:
            first = self._held_back[0]
            if isinstance(first, tuple):
                first[0].send(first[1])
            elif not first.done():
                return
            self._held_back.popleft()
