"""Takes each attempt and each merge to a slot, and brings back how it ended."""

import asyncio
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any

from ray import exceptions

from rayreduce.errors import NO_SPACE
from rayreduce.masking.shortening import beginning
from rayreduce.ray_internals.memory import is_monitors_kill
from rayreduce.runtime.clock import now
from rayreduce.runtime.messages import Assignment, JobSetup, Outcome, Printed, Report
from rayreduce.runtime.slot.actor import STORE_FULL, MapSlot, ReduceSlot, is_store_full
from rayreduce.runtime.slot.heartbeat import GRACE
from rayreduce.runtime.tasktracker import disk
from rayreduce.runtime.tasktracker.hosted import HostedJob, MissingInput
from rayreduce.runtime.tasktracker.pool import SlotHandle, SlotPool
from rayreduce.scheduler import events
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import AttemptId, Kind
from rayreduce.shuffle.segment import Segment
from rayreduce.sizes import MiB
from rayreduce.spec.work import Cause, Failure, TaskReport

_BEAT = 0.5  # seconds between heartbeats
_FORCE_AFTER = GRACE + 0.5  # a slot that has not ended by then is frozen, or holds the GIL
_MERGE_SECONDS, _MERGE_PACE = 20, 20 * MiB  # a slower merge is given up
_KILLED_AS_LARGEST = Failure(
    Cause.MEMORY, "Its node was running out of memory, and its slot was killed for having the most."
)
_FATAL = re.compile(r"Fatal Python error: .*?(?=\n\s*Extension modules|\Z)", re.DOTALL)
_RAY_FRAME = re.compile(r'\n *File "[^"]*/(ray|rayreduce)/[^\n]*')


@dataclass(eq=False)
class RunningAttempt:
    job: HostedJob
    launch: Launch
    holders: Any
    compress: bool
    received: float = field(default_factory=now)
    task: asyncio.Task[events.AttemptEnded] = field(init=False)
    slot: SlotHandle | None = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)


class _NotUnpacked(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Dispatcher:
    def __init__(self, report: Callable[[Report], None], was_short: Callable[[], bool]) -> None:
        """`was_short` says whether the node has just been short of memory."""
        self.running: dict[AttemptId, RunningAttempt] = {}
        self.last_ending = -inf
        self._report, self._was_short = report, was_short

    def launch(self, job: HostedJob, launch: Launch, compress: bool) -> None:
        running = self.running[launch.attempt] = RunningAttempt(job, launch, job.holders, compress)
        running.task = asyncio.create_task(self._run(running))
        running.task.add_done_callback(partial(self._ended, running))

    def kill(self, attempt: AttemptId) -> None:
        """The slot hears of it through its heartbeat. If it does not end, it is killed."""
        if (running := self.running.get(attempt)) and not running.stop.is_set():
            running.stop.set()
            if running.slot:
                asyncio.get_running_loop().call_later(_FORCE_AFTER, running.task.cancel)
            else:
                running.task.cancel()

    async def kill_all(self) -> None:
        for attempt in self.running:
            self.kill(attempt)
        while self.running:
            await asyncio.wait([running.task for running in self.running.values()])

    def longest_silence(self) -> float:
        """The seconds within which the JobTracker must hear of the running attempts."""
        return min((each.job.setup.task_timeout / 4 for each in self.running.values()), default=inf)

    async def heartbeat(self, attempt: AttemptId) -> bool:
        """Wait until the attempt's next beat is due, and say whether it must stop."""
        if (running := self.running.get(attempt)) is None:
            return True
        try:
            async with asyncio.timeout(min(_BEAT, running.job.setup.task_timeout / 4)):
                return await running.stop.wait()
        except TimeoutError:
            return False

    def _ended(self, running: RunningAttempt, task: asyncio.Task[events.AttemptEnded]) -> None:
        attempt = running.launch.attempt
        del self.running[attempt]
        self.last_ending = now()
        running.stop.set()
        if task.cancelled():
            self._report(events.AttemptStopped(attempt))
        elif error := task.exception():
            message = "".join(traceback.format_exception(error))
            self._report(events.AttemptFailed(attempt, Failure(Cause.ERROR, message)))
        else:
            self._report(task.result())

    async def _run(self, running: RunningAttempt) -> events.AttemptEnded:
        job, attempt = running.job, running.launch.attempt
        if unshared := await asyncio.shield(job.unshared):
            return events.AttemptStopped(attempt, f"Its node {unshared}")
        if attempt.kind == Kind.ABORT and await asyncio.to_thread(disk.is_full):
            await asyncio.sleep(1)  # Ray tries to spill until it hears that the objects can go
            await asyncio.to_thread(disk.make_room)
        try:
            peers, segments = await job.inputs(running.launch, running.holders)
        except MissingInput as missing:
            return events.FetchFailed(attempt, missing.sources)
        assignment = Assignment(running.launch, None, None, peers, segments, running.compress)
        while True:
            pool = job.pool(running.launch.resources)
            try:
                running.slot = await pool.acquire(
                    ReduceSlot if attempt.kind == Kind.REDUCE else MapSlot
                )
            except exceptions.RuntimeEnvSetupError as error:
                message = f"Ray could not set up the job's runtime_env. {error}"
                return events.AttemptFailed(attempt, Failure(Cause.HOPELESS, message))
            except (exceptions.RayError, TimeoutError) as error:
                if await asyncio.to_thread(disk.is_full):
                    return events.AttemptFailed(attempt, STORE_FULL)
                await asyncio.sleep(1)  # if the node is dying, each try should not count as a loss
                why = str(error) or "It took too long."
                return events.AttemptStopped(attempt, f"A slot could not start. {why}")
            if ending := await self._run_in(pool, running.slot, running, assignment):
                return ending
            if running.stop.is_set():
                return events.AttemptStopped(attempt)
            running.slot = None

    async def _run_in(
        self, pool: SlotPool, slot: SlotHandle, running: RunningAttempt, assignment: Assignment
    ) -> events.AttemptEnded | None:
        """Run an attempt in `slot`. Returns None if the slot had died while it was idle."""
        attempt = running.launch.attempt
        slot.is_cleaning_up = attempt.kind == Kind.ABORT
        try:
            ending = await self._perform(slot, running, assignment)
        except exceptions.RayError as error:
            discarded = pool.discard(slot)
            disk_was_full = await asyncio.to_thread(disk.is_full)  # before the slot's files go
            unread = await discarded
            if disk_was_full or is_store_full(getattr(error, "cause", None) or error):
                return events.AttemptFailed(attempt, STORE_FULL)
            if unread.attempts < slot.attempts:
                stopped = events.AttemptStopped(attempt, "Its slot died before it began.")
                return None if slot.idle_since or unread.attempts else stopped
            self._report(Printed(attempt, unread.text))
            if slot.size_when_killed:
                return events.AttemptFailed(attempt, _KILLED_AS_LARGEST, slot.size_when_killed)
            if slot.gave_way:
                return events.AttemptStopped(attempt, "other processes took its node's memory")
            return _cause_of_death(attempt, error, unread.text, self._was_short())
        except _NotUnpacked as error:
            pool.release(slot)
            return events.AttemptFailed(attempt, error.failure)
        except BaseException:
            self._report(Printed(attempt, (await pool.discard(slot)).text))
            raise
        pool.release(slot)
        return ending

    async def _perform(
        self, slot: SlotHandle, running: RunningAttempt, assignment: Assignment
    ) -> events.AttemptEnded:
        job, launch, attempt = running.job, running.launch, running.launch.attempt
        self._report(events.AttemptStarted(attempt, slot.name, now() - running.received))
        setup = await self._setup_for(running)
        if_new = partial(slot.sent.if_new, attempt.job)
        assignment = assignment._replace(
            launch=replace(launch, shared=b""),
            setup=if_new("setup", setup),
            shared=if_new("shared", launch.shared),
            peers=if_new("peers", assignment.peers),
        )
        slot.attempts += 1
        outcome: Outcome
        if attempt.kind == Kind.MAP:
            objects, outcome = await _collect(slot.actor.stream.remote(assignment))
        else:
            objects, outcome = [], await slot.actor.run.remote(assignment)
        self._report(Printed(attempt, outcome.printed))
        ending: events.AttemptEnded = outcome.ending
        if attempt.kind == Kind.MAP and isinstance(ending, events.AttemptSucceeded):
            assert isinstance(ending.result, TaskReport)
            job.output(attempt.stage).add(
                attempt, ending.result, _joined(outcome.segments, objects)
            )
            if objects and not launch.resources:
                job.pool().shuffles = True
        return ending

    async def _setup_for(self, running: RunningAttempt) -> JobSetup:
        """Wait for the job's files to be unpacked, reporting progress so as not to time out."""
        setup, attempt = running.job.setup, running.launch.attempt
        if attempt.kind == Kind.ABORT:
            return replace(setup, package=setup.bare)
        unpacking = running.job.package.for_slots(setup)
        while not unpacking.done():
            if not (await asyncio.wait([unpacking], timeout=min(_BEAT, setup.task_timeout / 4)))[0]:
                self._report(events.AttemptProgressed(attempt, status="Getting the job's files"))
        if error := unpacking.exception():
            is_full = isinstance(error, OSError) and error.errno in NO_SPACE
            why = Failure(Cause.ERROR, f"Its node could not unpack the job's files. {error}")
            raise _NotUnpacked(STORE_FULL if is_full else why)
        return unpacking.result()


async def merge(
    pool: SlotPool, attempt: AttemptId, inputs: Sequence[Segment], compress: bool
) -> list[Segment]:
    """Merge segments in a slot of `pool`. `attempt` is any map of their stage."""
    async with asyncio.timeout(_MERGE_SECONDS + sum(s.raw_size for s in inputs) / _MERGE_PACE):
        slot = await pool.acquire(ReduceSlot)
        try:
            objects, segments = await _collect(slot.actor.merge.remote(attempt, inputs, compress))
        except BaseException:
            pool.discard(slot)
            raise
    pool.release(slot)
    return _joined(segments, objects)


async def _collect(stream: Any) -> tuple[list[Any], Any]:
    """References to the objects that a slot yields, and the value of its final yield."""
    await stream.completed()  # to await a segment itself would read it into this process
    *objects, last = stream
    return objects, await last


def _joined(segments: Sequence[Segment], objects: Sequence[Any]) -> list[Segment]:
    return [segment._replace(data=data) for segment, data in zip(segments, objects, strict=True)]


def _cause_of_death(
    attempt: AttemptId, error: Exception, printed: str, was_short: bool
) -> events.AttemptEnded:
    if fatal := _FATAL.search(printed):
        return events.SlotDied(attempt, beginning(_RAY_FRAME.sub("", fatal[0]).strip(), 4000))
    if was_short or isinstance(error, exceptions.OutOfMemoryError) or is_monitors_kill(str(error)):
        message = "Its slot was killed while the node was running out of memory."
        return events.AttemptFailed(attempt, Failure(Cause.MEMORY, message))
    return events.SlotDied(attempt, "It exited or was killed, as the kernel does for memory.")
