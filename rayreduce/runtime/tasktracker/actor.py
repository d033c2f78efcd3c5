"""The TaskTracker: it runs one node's slots, and owns the map output that they make.

It outlives a restart of the JobTracker, and so does that output. On a local Ray it lives in the
JobTracker's process, so that a small job has no third process to wait for.
"""

import asyncio
import gc
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray

from rayreduce import ray_internals
from rayreduce.history.secrets import environment_secrets
from rayreduce.runtime import messages
from rayreduce.runtime.actors import prepare_tracker, repeat
from rayreduce.runtime.clock import now
from rayreduce.runtime.request import PROTOCOL
from rayreduce.runtime.slot.actor import MapSlot, ReduceSlot
from rayreduce.runtime.slot.capture import clear_node
from rayreduce.runtime.tasktracker import disk, dispatch
from rayreduce.runtime.tasktracker.handover import take_over
from rayreduce.runtime.tasktracker.hosted import HostedJob
from rayreduce.runtime.tasktracker.mailbox import Mailbox, Replaced
from rayreduce.runtime.tasktracker.outputs import HeldMap, Merging, StageOutput
from rayreduce.runtime.tasktracker.packages import LocalPackage
from rayreduce.runtime.tasktracker.peers import Peers
from rayreduce.runtime.tasktracker.pool import SlotPool
from rayreduce.runtime.tasktracker.slots import NodeSlots, SlotKind
from rayreduce.runtime.tasktracker.starter import ActorStarter
from rayreduce.runtime.tasktracker.watchdog import Watchdog
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import internal_error_message
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.segment import Segment
from rayreduce.sizes import GiB

LARGEST_MERGE = 4 * GiB

_TIDY_EVERY = 0.5
_RECENT = 2  # spare slots start only if an attempt ended here within these seconds
_ORPHAN_SECONDS = 600  # without a call from any JobTracker, after which it exits
# Starting a slot takes about a second of a core, so it is done ahead of need only in a pause.
_PAUSE_BETWEEN_JOBS = 0.5  # one driver's next job comes sooner than this, and a new driver later
_PAUSE_BETWEEN_ATTEMPTS = 2
_CORES_FOR_A_MERGE = 4  # a merge takes under a quarter of the time that its maps did


class TaskTracker:
    def __init__(self, config: messages.TaskTrackerConfig) -> None:
        prepare_tracker()
        self._config = config
        self._slots = NodeSlots(self._new_pool, config.cores, config.local)
        self._watchdog = Watchdog(self._slots)
        self._dispatcher = dispatch.Dispatcher(self._report, self._watchdog.was_short)
        self._mailbox = self._new_mailbox(config.token)
        self._peers = Peers(config.name)
        self._jobs: dict[str, HostedJob] = {}
        self._merge_turns = asyncio.Semaphore(config.cores // _CORES_FOR_A_MERGE or 1)
        self._last_open = self._last_close = self._last_sweep = self._next_sweep = now()
        clear_node(config.node)
        if not config.local:  # a local Ray's whole folder is private
            ray_internals.hide_spill_files()
        self._tidy_task = asyncio.ensure_future(repeat(self._tidy, lambda: _TIDY_EVERY))

    async def for_tasktracker(self, method: str, *args: Any) -> Any:
        """Dispatch a call by name. The JobTracker has the same method, so callers can use
        either."""
        return await getattr(self, method)(*args)

    # What the JobTracker calls.

    async def exchange(
        self,
        token: str,
        number: int,
        instructions: Sequence[messages.Instruction | messages.Share],
        seconds: float,
    ) -> messages.Reply:
        if token != self._mailbox.token:
            raise Replaced
        reports = await self._mailbox.exchange(number, instructions, seconds)
        return messages.Reply(reports, not (self._jobs or self._slots.pools), self._slots.devices())

    async def attach(
        self, protocol: int, token: str, jobs: Collection[str]
    ) -> tuple[str, list[events.HeldOutput]]:
        """Switch to a new JobTracker, which has `jobs`. Returns the node id and its map output."""
        if protocol != PROTOCOL:
            raise Replaced
        self._mailbox = self._new_mailbox("")
        await self._dispatcher.kill_all()
        self._mailbox = self._new_mailbox(token)
        node, held = self._config.node, []
        for name, job in list(self._jobs.items()):
            job.stop_taking_over()
            maps = [each for output in job.outputs.values() for each in output.maps.values()]
            if maps and name in jobs:
                held += [events.HeldOutput(attempt, node, report) for attempt, report in maps]
                for output in job.outputs.values():
                    output.forget_versions()
            else:
                self._close(name)
        return node, held

    async def wait_for_memory(self, is_full: bool) -> None:
        """Return once the node's memory is full or, if not `is_full`, once it has room."""
        await self._watchdog.wait_until(is_full)

    # What slots and other TaskTrackers call.

    async def heartbeat(
        self, attempt: AttemptId, progress: events.AttemptProgressed | None, printed: str
    ) -> bool:
        """Take a slot's report. Returns when the next is due, with whether the attempt must
        stop."""
        self._report(messages.Printed(attempt, printed))
        if progress:
            self._report(progress)
        return await self._dispatcher.heartbeat(attempt)

    async def references(self, job: str) -> dict[str, Any]:
        return await asyncio.shield(self._jobs[job].references)

    async def segments(
        self, version: int, reduce: AttemptId, reducers: int
    ) -> tuple[list[Segment], list[AttemptId]]:
        return await self._output(reduce).segments(version, reduce.task, reducers)

    async def sources_in(self, reduce: AttemptId, positions: Sequence[int]) -> list[AttemptId]:
        return self._output(reduce).sources_in(positions)

    async def export(self, sources: Sequence[AttemptId]) -> list[HeldMap]:
        return self._output(sources[0]).export(sources)

    async def copy(self, objects: list[Any]) -> None:
        self._peers.copy(objects)

    # Instructions.

    def _new_mailbox(self, token: str) -> Mailbox:
        return Mailbox(token, self._obey, self._dispatcher.longest_silence)

    def _report(self, report: messages.Report) -> None:
        self._mailbox.post(report)

    def _obey(self, instruction: messages.Instruction | messages.Share) -> None:
        """Carry out an instruction. An exception fails the instruction's job, and no other."""
        if isinstance(instruction, messages.Share):
            self._slots.share = instruction
            return
        try:
            self._carry_out(instruction)
        except Exception as error:
            self._report(
                events.JobBroke(messages.job_of(instruction), internal_error_message(error))
            )

    def _carry_out(self, instruction: messages.Instruction) -> None:
        match instruction:
            case messages.OpenJob():
                self._open(instruction.setup, instruction.slots)
            case messages.Supply(job=name):
                if not self._jobs[name].references.done():
                    self._jobs[name].references.set_result(instruction.references)
            case messages.RunAttempt():
                self._run(instruction)
            case commands.Kill():
                self._dispatcher.kill(instruction.attempt)
            case messages.Serve(sources=sources):
                self._output(sources[0]).serve(instruction.version, sources)
            case messages.SendAhead(source=source):
                self._output(source).send_ahead(source, instruction.destinations)
            case messages.TakeOver(sources=sources):
                output, node = self._output(sources[0]), self._config.node
                work = take_over(instruction, output, self._peers, node, self._report)
                self._jobs[sources[0].job].taking_over.append(asyncio.ensure_future(work))
            case commands.Release(sources=sources):
                for stage in {source.stage for source in sources}:
                    some = [source for source in sources if source.stage == stage]
                    self._output(some[0]).release(some)
            case messages.CloseJob():
                self._close(instruction.job)

    def _open(self, setup: messages.JobSetup, slots: int) -> None:
        self._last_open = now()
        if setup.id not in self._jobs:
            package = LocalPackage(self._config.node)
            job = HostedJob(setup, package, self._peers, self._slots, self._new_output)
            self._jobs[setup.id] = job
        job = self._jobs[setup.id]
        job.setup, job.unshared = setup, asyncio.ensure_future(self._check_paths(setup))
        if slots:
            job.pool().warm(MapSlot, slots)

    async def _check_paths(self, setup: messages.JobSetup) -> str | None:
        paths = setup.paths
        unshared = await asyncio.to_thread(paths.unshared, setup.runtime_env) if paths else None
        if not setup.environment:  # with one, the JobTracker knows the driver's variables
            self._report(messages.JobOpened(setup.id, frozenset(environment_secrets()), unshared))
        return unshared

    def _run(self, instruction: messages.RunAttempt) -> None:
        job = self._jobs[instruction.launch.attempt.job]
        job.has_peers = instruction.has_peers
        if instruction.shared is not None:
            job.shared = instruction.shared
        if instruction.holders is not None:
            job.holders = instruction.holders
        self._dispatcher.launch(
            job, replace(instruction.launch, shared=job.shared), self._compresses(job)
        )

    def _close(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            job.package.remove()
            job.references.cancel()
            for output in job.outputs.values():
                output.stop()
                output.forget_versions()
            job.stop_taking_over()
        for slot in self._slots:
            if name in slot.sent:
                slot.sent.forget(name)
                slot.actor.forget.remote(name)
        self._last_close = now()
        if not self._jobs and now() < self._dispatcher.last_ending + _RECENT:
            asyncio.get_running_loop().call_later(_PAUSE_BETWEEN_JOBS, self._start_spares, now())

    # Map output.

    def _output(self, attempt: AttemptId) -> StageOutput:
        return self._jobs[attempt.job].output(attempt.stage)

    def _new_output(self) -> StageOutput:
        # At this size, a merge's inputs and outputs both fit in the object store.
        size = min(self._config.store_size // 8, LARGEST_MERGE)
        return StageOutput(Merging(self._merge, size), self._peers.send)

    async def _merge(self, attempt: AttemptId, inputs: Sequence[Segment]) -> list[Segment]:
        async with self._merge_turns:
            job = self._jobs[attempt.job]
            return await dispatch.merge(job.pool(), attempt, inputs, self._compresses(job))

    def _compresses(self, job: HostedJob) -> bool:
        """Whether segments are likely to cross a network or to reach the disk."""
        outputs = (output for each in self._jobs.values() for output in each.outputs.values())
        held = sum(output.index.size for output in outputs)
        return job.has_peers or held > self._config.store_size // 3

    # Slots.

    def _new_pool(self, kind: SlotKind) -> SlotPool:
        return SlotPool(ActorStarter(self._config, ray.get_runtime_context().current_actor, kind))

    async def _tidy(self) -> None:
        if not self._config.local and now() > self._mailbox.last_call + _ORPHAN_SECONDS:
            os._exit(0)
        self._warm_reduce_slots()
        self._slots.tidy({job.setup.owner for job in self._jobs.values()})
        if self._last_close > self._last_sweep and now() > self._next_sweep:
            await self._sweep()

    def _start_spares(self, idle_since: float) -> None:
        if self._last_open <= idle_since:
            self._slots.start_spares()

    def _warm_reduce_slots(self) -> None:
        """Start ReduceSlots ahead of need. Until they are up, MapSlots run the reduces too."""
        pause = now() - max(self._last_open, self._dispatcher.last_ending)
        cores = self._config.cores
        has_spare_cores = 2 * len(self._dispatcher.running) < cores  # an attempt can use two
        if has_spare_cores and pause > _PAUSE_BETWEEN_ATTEMPTS:
            for pool in self._slots.pools.values():
                if pool.shuffles:
                    pool.warm(ReduceSlot, min(pool.count(MapSlot), cores))

    async def _sweep(self) -> None:
        """Collect garbage: a finished job's ObjectRefs may be in cycles, and pin its objects."""
        self._last_sweep = now()
        gc.collect()
        self._next_sweep = now() + 100 * (now() - self._last_sweep)
        await asyncio.to_thread(disk.make_room)
