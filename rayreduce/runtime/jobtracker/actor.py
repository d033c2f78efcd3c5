"""The JobTracker: one actor for the whole cluster, and a thin shell around the scheduler.

It holds references and metadata. It never reads a record, and never unpickles a user's code.
"""

import asyncio
import gc
import os
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from rayreduce.errors import RayReduceError
from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.journal import Fenced, Journal, Unfinished
from rayreduce.runtime.jobtracker.nodes import Leases, Node, has_left, keep_code
from rayreduce.runtime.jobtracker.tracked import TrackedJob
from rayreduce.runtime.record import JobRecord
from rayreduce.runtime.request import PROTOCOL, JobRequest
from rayreduce.runtime.slot.actor import MapSlot
from rayreduce.runtime.tasktracker.agent import Agents
from rayreduce.runtime.tasktracker.dispatch import Dispatcher
from rayreduce.runtime.tasktracker.pool import Pool
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Checkpoint, JobStatus, NodeStatus

_TICK = 0.25
_SURVEY_EVERY = 0.5
_FOLLOW_SECONDS = 1
_CHECK_SECONDS = 10  # a node that takes longer to look at a job's paths does so before its tasks
_PIN_SECONDS = 600
_IDLE_SECONDS = 60  # until an idle slot exits, so that the autoscaler can take its node away
_FIRST_SLOTS = 32  # started on submission, while the job is being planned
_SPARE_AFTER = 2  # a shorter job is over before a new ReduceSlot would be up
_SPARE_WHILE_BUSY_AFTER = 30  # starting one takes half a second from a core that has work
_JOBS_KEPT = 200
_MAX_RESTARTS = 8  # a job that has seen more is probably what kills the tracker


class News(NamedTuple):
    printed: str
    cursor: tuple[float, int]
    final: JobStatus | None


class JobTracker:
    def __init__(self, local: bool, policy: Policy | None = None) -> None:
        """`local` says that Ray is one driver's own."""
        gc.freeze()
        gc.set_threshold(50_000)  # collections would take a quarter of a large job's scheduling
        self._local, self._began = local, now()
        node: Any = ray._private.worker._global_node
        self._journal = Journal(Path(node.get_session_dir_path(), "rayreduce-journal"))
        self._scheduler = Scheduler(policy)
        self._jobs: dict[str, TrackedJob] = {}
        self._records: dict[str, JobRecord] = {}
        self._last_finish = self._last_sweep = self._next_sweep = now()
        self._nodes: dict[str, Node] = {}
        self._leases = Leases()
        self._agents = Agents()
        self._pool = Pool(ray.get_runtime_context().current_actor, self._agents, local)
        self._dispatcher = Dispatcher(self._pool, self._agents, self._nodes, self._tell)
        self._leases.drop_inherited()
        self._update_nodes(self._leases.survey({}))
        for entry in self._journal.read():
            self._resume(entry)
        self._chores = asyncio.gather(self._tick(), self._watch())
        self._chores.add_done_callback(lambda chores: _crash(chores.exception()))

    # What drivers call. Each call may be repeated, since a restart can swallow its answer.

    async def protocol(self) -> int:
        return PROTOCOL

    async def submit(self, request: JobRequest) -> None:
        name = request.submission.id
        job = TrackedJob(request, JobRecord(name, self._scheduler))
        if request.paths and name not in self._records:
            await self._check_paths(job)
        if name not in self._records:
            self._journal.begin(request)
            self._begin(job, request.checkpoint)

    async def follow(self, name: str, cursor: tuple[float, int], cancel: bool) -> News:
        """Wait a while for the job to print or end."""
        record = self._record(name)
        position = cursor[1] if cursor[0] == self._began else 0
        if cancel:
            await self.cancel(name)
        if (job := self._jobs.get(name)) and not record.printed_since(position)[0]:
            job.news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(job.news.wait(), _FOLLOW_SECONDS)
        printed, position = record.printed_since(position)
        return News(printed, (self._began, position), record.final)

    async def cancel(self, name: str) -> None:
        self._tell(events.CancelRequested(self._record(name).id))

    async def status(self, name: str) -> JobStatus:
        return self._record(name).status()

    async def attempts(self, name: str) -> list[AttemptRecord]:
        return self._record(name).attempts()

    async def logs(self, name: str) -> dict[AttemptId, str]:
        return self._record(name).logs

    async def jobs(self) -> list[JobStatus]:
        return [record.status() for record in self._records.values()]

    async def nodes(self) -> list[NodeStatus]:
        return self._scheduler.nodes()

    # What slots call.

    async def heartbeat(
        self, attempt: AttemptId, progress: events.AttemptProgressed | None, printed: str
    ) -> bool:
        """Answers when the next is due, with whether the attempt must stop."""
        if job := self._jobs.get(attempt.job):
            job.printed(attempt, printed)
        if progress:
            self._tell(progress)
        return await self._dispatcher.heartbeat(attempt)

    async def written_off(self, sources: tuple[AttemptId, ...]) -> tuple[AttemptId, ...]:
        """Those of these maps whose output no longer stands."""
        job = self._jobs.get(sources[0].job)
        return tuple(each for each in sources if not job or each not in job.shuffle.outputs)

    # Events in, commands out.

    def _tell(self, event: events.Event) -> None:
        try:
            for command in self._scheduler.handle(event, now()):
                try:
                    self._carry_out(command)
                except Fenced:
                    raise
                except Exception as error:
                    self._give_up(command, error)
        except Exception as error:  # fenced, or in a state that only the journal can mend
            _crash(error)

    def _give_up(self, command: commands.Command, error: Exception) -> None:
        """A fault of ours ends the job that met it, and leaves the others running."""
        match command:
            case commands.Launch(attempt=attempt) | commands.Prefetch(source=attempt):
                name = attempt.job
            case commands.Journal(checkpoint=checkpoint):
                name = checkpoint.job
            case _:
                raise error
        told = "".join(traceback.format_exception(error))
        stop = events.CancelRequested(name, f"The JobTracker could not go on with the job.\n{told}")
        asyncio.get_running_loop().call_soon(self._tell, stop)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Launch():
                self._dispatcher.launch(self._jobs[command.attempt.job], command)
            case commands.Kill():
                self._dispatcher.kill(command.attempt)
            case commands.Prefetch():
                self._prefetch(command)
            case commands.Release():
                self._release(command.sources)
            case commands.Journal():
                self._journal.save(command.checkpoint)
            case commands.Finish():
                self._finish(command.status)

    def _prefetch(self, command: commands.Prefetch) -> None:
        """Past half of a node's store, copies would only push each other out before their use."""
        job = self._jobs[command.source.job]
        wanted = defaultdict(list)
        for segment in job.shuffle.outputs[command.source]:
            for node in command.homes.of(segment.partitions):
                if node in self._nodes and job.prefetched[node] < self._nodes[node].store_size / 2:
                    job.prefetched[node] += segment.size
                    wanted[node].append(segment.place)
        for node, objects in wanted.items():
            self._agents.prefetch(node, objects)

    def _release(self, sources: tuple[AttemptId, ...]) -> None:
        if sources and (job := self._jobs.get(name := sources[0].job)):
            job.shuffle.release(sources)
            if not job.shuffle.outputs:
                job.prefetched.clear()
                for slot in self._pool.members():
                    slot.forget(name, "inputs")

    def _finish(self, status: JobStatus) -> None:
        job = self._jobs.pop(status.id)
        self._journal.finish(job.record.close(status))
        if job.request.paths:
            job.request.paths.remove_marker()
        job.news.set()
        for slot in self._pool.members():
            slot.forget(status.id)
        self._last_finish = now()
        finished = [name for name in self._records if name not in self._jobs and name != status.id]
        for name in finished[:-_JOBS_KEPT]:
            del self._records[name]
            self._journal.forget(name)

    # A job's beginning.

    async def _check_paths(self, job: TrackedJob) -> None:
        checks = [asyncio.create_task(self._dispatcher.unshared(job, n)) for n in self._nodes]
        done, late = await asyncio.wait(checks, timeout=_CHECK_SECONDS) if checks else ((), ())
        for check in late:
            check.cancel()
        for check in done:
            if not check.exception() and (reason := check.result()):
                raise RayReduceError(reason)

    def _begin(self, job: TrackedJob, checkpoint: Checkpoint | None) -> None:
        job.record.open_request(job.request)
        self._jobs[job.record.id], self._records[job.record.id] = job, job.record
        wanted = _FIRST_SLOTS
        for name, node in self._nodes.items():
            if wanted > 0:
                self._pool.crew(name, job.runtime_env).warm(MapSlot, min(node.cores, wanted))
                wanted -= node.cores
        self._tell(events.JobSubmitted(job.request.submission, checkpoint))
        job.record.poll()

    def _resume(self, entry: Unfinished | JobStatus) -> None:
        if isinstance(entry, JobStatus):
            record = self._records[entry.id] = JobRecord(entry.id, self._scheduler)
            record.final = entry
            return
        request, checkpoint, restarts = entry
        if restarts > 2 * _MAX_RESTARTS:  # not even its clean-up gets through
            self._journal.forget(checkpoint.job)
            return
        if restarts > _MAX_RESTARTS and checkpoint.outcome == "running":
            error = (
                f"The JobTracker died {restarts} times during this job. Check the head node's "
                "memory, and the JobTracker's log in Ray's session folder."
            )
            checkpoint = replace(checkpoint, outcome="failed", error=error)
        self._begin(TrackedJob(request, JobRecord(checkpoint.job, self._scheduler)), checkpoint)

    def _record(self, name: str) -> JobRecord:
        if name not in self._records:
            raise RayReduceError(f"There is no job {name!r}. `rayreduce job list` shows the jobs.")
        return self._records[name]

    # Chores.

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self._jobs:
                self._tell(events.Tick())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_SURVEY_EVERY)
            running = {node.id: node.running for node in self._scheduler.nodes()}
            self._update_nodes(await asyncio.to_thread(self._leases.survey, running))
            await asyncio.gather(*map(self._watch_job, self._jobs.values()))
            if not self._local:
                demand = self._scheduler.demand() + sum(running.values()) if self._jobs else 0
                await asyncio.to_thread(self._leases.ask_autoscaler, demand)
            self._warm_reduce_slots(running)
            self._sweep()
            self._pool.retire(_IDLE_SECONDS)
            self._agents.keep_only(self._nodes if self._jobs else self._pool.nodes())

    def _warm_reduce_slots(self, running: dict[str, int]) -> None:
        """Until a node has them, its MapSlots run the reduces too."""
        age = now() - min((job.began for job in self._jobs.values()), default=self._last_finish)
        cores = {name: node.cores for name, node in self._nodes.items()}
        if age < _SPARE_WHILE_BUSY_AFTER:  # with its threads or its script, an attempt can use two
            cores = {name: n for name, n in cores.items() if 2 * running.get(name, 0) < n}
        if age > _SPARE_AFTER:
            self._pool.warm_reduce_slots(cores)

    def _sweep(self) -> None:
        """A finished job's references may linger in cycles, and keep its objects in the store."""
        if self._last_finish > self._last_sweep and now() > self._next_sweep:
            self._last_sweep = now()
            gc.collect()
            self._next_sweep = now() + 100 * (now() - self._last_sweep)

    async def _watch_job(self, job: TrackedJob) -> None:
        if job.record.poll():
            self._tell(events.CancelRequested(job.record.id))
        if await asyncio.to_thread(has_left, job.request.driver):
            reason = "The job was cancelled because its driver left. To outlive it, use --detach."
            self._tell(events.CancelRequested(job.record.id, reason))
        if job.runtime_env and now() > job.pinned + _PIN_SECONDS / 4:
            job.pinned = now()
            await asyncio.to_thread(keep_code, job.runtime_env, _PIN_SECONDS)

    def _update_nodes(self, alive: dict[str, Node]) -> None:
        for name in self._nodes.keys() - alive.keys():
            del self._nodes[name]
            self._pool.node_left(name)
            self._dispatcher.node_left(name)
            self._tell(events.NodeLeft(name))
        for name, node in alive.items():
            if self._nodes.get(name) != node:
                self._nodes[name] = node
                self._tell(events.NodeJoined(name, node.cores, node.rack))


def _crash(error: BaseException | None) -> None:
    """Ray starts another tracker, which takes the jobs up from the journal."""
    traceback.print_exception(error)
    os._exit(1)
