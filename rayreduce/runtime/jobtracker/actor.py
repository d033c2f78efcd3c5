"""The JobTracker: one actor for the whole cluster, and a thin shell around the scheduler.

It holds no data, and no reference to any. It never unpickles a user's code. Whatever goes wrong
in its work for a job fails that job and no other.
"""

import asyncio
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from rayreduce import ray_internals
from rayreduce.errors import RayReduceError
from rayreduce.history.archive import Archive
from rayreduce.runtime import messages
from rayreduce.runtime.actors import prepare_tracker, repeat
from rayreduce.runtime.clock import now
from rayreduce.runtime.jobtracker.finished import JOBS_KEPT, FinishedJob
from rayreduce.runtime.jobtracker.journal import Fenced, Journal, Unfinished
from rayreduce.runtime.jobtracker.leases import drop_inherited
from rayreduce.runtime.jobtracker.link import Link
from rayreduce.runtime.jobtracker.nodes import Surveyor, keep_code
from rayreduce.runtime.jobtracker.shortage import Shortage, unmet
from rayreduce.runtime.jobtracker.tasktrackers import TaskTrackers
from rayreduce.runtime.jobtracker.tracked import TrackedJob
from rayreduce.runtime.record import POLL_SECONDS
from rayreduce.runtime.request import PROTOCOL, JobRequest
from rayreduce.runtime.sharing import refusal
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler, internal_error_message
from rayreduce.scheduler.ledger import given_up
from rayreduce.scheduler.needs import needs_of
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import (
    AttemptId,
    AttemptRecord,
    Checkpoint,
    JobStatus,
    NodeStatus,
)

T = TypeVar("T")

_TICK = 0.25
_SURVEY_EVERY = 0.5
_NODES_SURVEYED_A_SECOND = 200
_FOLLOW_SECONDS = 1
_LINGER_SECONDS = 60  # how long a finished job's transcript is kept for its driver
_PIN_SECONDS = 600
_MAX_RESTARTS = 8  # a job that has seen more is probably what kills the tracker
_DRIVER_LEFT = "The job was cancelled because its driver left. To outlive it, use --detach."


class News(NamedTuple):
    printed: str
    cursor: tuple[float, int]
    final: JobStatus | None


class JobTracker:
    def __init__(self, local: bool, policy: Policy | None = None) -> None:
        """`local` says that this is a driver's embedded Ray, and not a cluster."""
        prepare_tracker()
        self._local, self._began = local, now()
        folder = Path(ray_internals.session_folder())
        self._journal = Journal(folder / "rayreduce-journal")
        self._spare_archive = Archive(str(folder / "rayreduce-history"))  # if the history is off
        self._policy = policy or Policy()
        self._scheduler = Scheduler(policy)
        self._tasktrackers = TaskTrackers(local, self._policy, self._tell, self._hear)
        self._surveyor = Surveyor()
        self._jobs: dict[str, TrackedJob] = {}
        self._arriving: dict[str, asyncio.Task[None]] = {}
        self._finished: dict[str, FinishedJob] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        drop_inherited()
        self._tasktrackers.update(self._surveyor.survey({}, {}))
        self._started = self._in_background(self._start(list(self._journal.read())))

    # What drivers call. Each call may be repeated, since a restart can swallow its answer.

    async def protocol(self) -> int:
        return PROTOCOL

    async def submit(self, request: JobRequest) -> None:
        await self._started
        name = request.submission.id
        if not (name in self._jobs or name in self._finished or name in self._arriving):
            self._arriving[name] = asyncio.create_task(self._admit(request))
            self._arriving[name].add_done_callback(lambda _: self._arriving.pop(name))
        if name in self._arriving:
            await self._arriving[name]

    async def follow(
        self,
        name: str,
        cursor: tuple[float, int],
        cancel: bool,
        references: dict[str, Any] | None = None,
    ) -> News:
        """Wait a while for the job to print or end."""
        position = cursor[1] if cursor[0] == self._began else 0
        job = await self._job(name)
        if isinstance(job, TrackedJob):
            job.supply(references or {})
            if cancel:
                await self.cancel(name)
            transcript = job.record.transcript
            if not transcript.since(position)[0]:
                job.news.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(job.news.wait(), _FOLLOW_SECONDS)
            printed, position = transcript.since(position)
            job = self._finished.get(name, job)
        else:
            printed, position = job.transcript.since(position) if job.transcript else ("", 0)
        if isinstance(job, TrackedJob):
            return News(printed, (self._began, position), None)
        job.transcript = None
        return News(printed, (self._began, position), job.status)

    async def cancel(self, name: str) -> None:
        await self._job(name)
        self._tell(events.CancelRequested(name))

    async def status(self, name: str) -> JobStatus:
        return (await self._job(name)).status

    async def attempts(self, name: str) -> list[AttemptRecord]:
        return await (await self._job(name)).attempts()

    async def logs(self, name: str) -> dict[AttemptId, str]:
        return await (await self._job(name)).logs()

    async def exception(self, name: str) -> bytes:
        return self._finished[name].exception if name in self._finished else b""

    async def jobs(self) -> list[JobStatus]:
        await self._started
        finished = [job.status for job in self._finished.values()]
        return finished + [job.status for job in self._jobs.values() if job.has_begun]

    async def nodes(self) -> list[NodeStatus]:
        return self._scheduler.nodes()

    async def for_tasktracker(self, method: str, *args: Any) -> Any:
        """A call to the TaskTracker that lives here, on a local Ray."""
        if self._tasktrackers.own is None:
            raise RayReduceError("The TaskTracker that was asked for has ended.")
        return await self._tasktrackers.own.for_tasktracker(method, *args)

    async def _job(self, name: str) -> TrackedJob | FinishedJob:
        await self._started
        if name in self._arriving:
            await asyncio.wait([self._arriving[name]])
        if job := self._jobs.get(name) or self._finished.get(name):
            return job
        raise RayReduceError(f"There is no job {name!r}. `rayreduce job list` shows the jobs.")

    # Reports and events in, commands out.

    @contextmanager
    def _working_for(self, name: str) -> Iterator[None]:
        """Fail the job `name`, and no other, if the code in this context raises."""
        try:
            yield
        except Exception as error:
            broke = events.JobBroke(name, internal_error_message(error))
            asyncio.get_running_loop().call_soon(self._tell, broke)

    def _hear(self, link: Link, report: messages.Report) -> None:
        job = self._jobs.get(messages.job_of(report))
        if job is None or job.record.final:
            return
        with self._working_for(job.id):
            job.note(link, report)
        if isinstance(report, messages.JobOpened):
            with self._working_for(job.id):
                self._opened(job, link.node, report)
        elif isinstance(report, events.OutputMoved):
            with self._working_for(job.id):
                if sources := job.moved(link, report.sources):
                    self._tell(events.OutputMoved(sources, link.node))
        elif isinstance(report, events.NodeUnfit):
            self._leave_out(job, report)
        elif not isinstance(report, messages.Printed):
            self._tell(report)

    def _opened(self, job: TrackedJob, node: str, report: messages.JobOpened) -> None:
        address = self._tasktrackers.nodes[node].address
        job.record.add_node(node, address, report.secrets)
        job.unshared[node] = reason = report.unshared and refusal(report.unshared, address)
        job.news.set()
        if reason and job.has_begun:
            self._leave_out(job, events.NodeUnfit(job.id, node, reason))

    def _leave_out(self, job: TrackedJob, unfit: events.NodeUnfit) -> None:
        if job.has_begun:
            job.record.transcript.add(f"A node is left out of this job. {unfit.reason}\n")
            self._tell(unfit)
        elif job.id in self._jobs:
            asyncio.get_running_loop().call_later(_TICK, self._leave_out, job, unfit)

    def _tell(self, event: events.Event) -> None:
        try:
            answer = self._scheduler.handle(event, now())
        except Exception as error:  # the scheduler is broken, so restart from the journal
            _crash(error)
        for command in answer:
            if job := self._jobs.get(commands.job_of(command)):
                with self._working_for(job.id):
                    self._carry_out(job, command)

    def _carry_out(self, job: TrackedJob, command: commands.Command) -> None:
        match command:
            case commands.SaveCheckpoint():
                job.write(partial(self._write, job, self._journal.save, command.checkpoint))
            case commands.Finish():
                self._in_background(self._finish(job, command.status))
            case _:
                try:
                    job.carry_out(command)
                except Exception:
                    if isinstance(command, commands.Launch):  # nothing else will answer it
                        stopped = events.AttemptStopped(command.attempt)
                        asyncio.get_running_loop().call_later(_TICK, self._tell, stopped)
                    raise

    def _write(self, job: TrackedJob, write: Callable[[T], None], entry: T) -> None:
        """Write to the journal. This runs on the job's disk thread."""
        try:
            write(entry)
        except Fenced as error:
            _crash(error)
        except Exception:  # forget the job: losing it at a restart is safer than a stale entry
            traceback.print_exc()
            self._journal.forget(job.id)

    # A job's beginning and end.

    async def _admit(self, request: JobRequest) -> None:
        if self._local:  # no node can be added, so there is no point in waiting for one
            nodes = self._tasktrackers.nodes.values()
            if lacking := next(unmet(needs_of(request.submission.stages), nodes), None):
                _, reason = lacking
                raise RayReduceError(reason)
        job = self._track(request)
        try:
            job.warm()
            if request.paths:
                await job.check_paths()
            job.record.open_request(request, self._archive_for(request))
        except BaseException:
            self._untrack(job)
            raise
        job.write(partial(self._write, job, self._journal.begin, request))
        self._begin(job, request.checkpoint)
        await job.written()  # from then on, a restart keeps the job

    def _track(self, request: JobRequest) -> TrackedJob:
        job = self._jobs[request.submission.id] = TrackedJob(
            request, self._scheduler, self._tasktrackers
        )
        self._tasktrackers.has_jobs = True
        return job

    def _untrack(self, job: TrackedJob) -> None:
        del self._jobs[job.id]
        job.close()
        job.disk.shutdown(wait=False)
        self._tasktrackers.has_jobs = bool(self._jobs)

    def _archive_for(self, request: JobRequest) -> Archive:
        archive = request.archive or Archive.here()
        return archive if archive.size else self._spare_archive

    def _begin(
        self,
        job: TrackedJob,
        checkpoint: Checkpoint | None,
        outputs: Sequence[events.HeldOutput] = (),
    ) -> None:
        job.has_begun = True
        kept = []
        for output in outputs:
            link = job.open_on(output.node)
            if output.attempt in job.footprint.outputs:  # it was being handed over
                link.send(commands.Release((output.attempt,)))
            else:
                job.footprint.keep(output.attempt, link)
                kept.append(output)
        self._tell(events.JobSubmitted(job.request.submission, checkpoint, tuple(kept)))
        self._in_background(self._watch(job))

    async def _start(self, entries: list[Unfinished | JobStatus]) -> None:
        unfinished = [entry for entry in entries if isinstance(entry, Unfinished)]
        outputs = defaultdict(list)
        for output in await self._tasktrackers.adopt(
            [entry.checkpoint.job for entry in unfinished]
        ):
            if output.node in self._tasktrackers.links:
                outputs[output.attempt.job].append(output)
        for entry in entries:
            if isinstance(entry, JobStatus):
                self._finished[entry.id] = FinishedJob(entry, (Archive.here(), self._spare_archive))
            else:
                self._resume(entry, outputs[entry.checkpoint.job])
        self._in_background(repeat(self._tick, lambda: _TICK))
        self._in_background(repeat(self._survey, self._seconds_between_surveys))

    def _resume(self, entry: Unfinished, outputs: Sequence[events.HeldOutput]) -> None:
        request, checkpoint, restarts = entry
        error = (
            f"The JobTracker died {restarts} times during this job. Check the head node's "
            "memory, and the JobTracker's log in Ray's session folder."
        )
        job = self._track(request)
        if restarts > 2 * _MAX_RESTARTS:  # even its clean-up keeps killing the tracker
            for output in outputs:
                job.open_on(output.node)  # so that it is closed there
            job.record.final = given_up(request.submission, checkpoint, error, now())
            self._in_background(self._finish(job, job.record.final))
            return
        with self._working_for(job.id):
            job.record.open_request(request, self._archive_for(request))
            job.warm()
        self._begin(job, checkpoint, outputs)
        if restarts > _MAX_RESTARTS and checkpoint.outcome == "running":
            self._tell(events.JobBroke(job.id, error))

    async def _finish(self, job: TrackedJob, status: JobStatus) -> None:
        """Write the job's history and journal entry, and only then tell its driver."""
        try:
            status = job.record.final or job.record.close(status)
        except Exception:
            traceback.print_exc()
        job.write(partial(self._write, job, self._journal.finish, status))
        if job.request.paths:
            job.write(job.request.paths.remove_marker)
        await job.written()
        self._end(job, status)

    def _end(self, job: TrackedJob, status: JobStatus) -> None:
        archives = (job.record.archive,) if job.record.archive else ()
        exception = job.exception_behind(status.error or "")
        self._finished[job.id] = FinishedJob(status, archives, job.record.transcript, exception)
        loop = asyncio.get_running_loop()
        loop.call_later(_LINGER_SECONDS, self._drop_transcript, job.id)
        self._untrack(job)
        job.news.set()
        for name in list(self._finished)[:-JOBS_KEPT]:
            del self._finished[name]
            loop.run_in_executor(None, self._journal.forget, name)

    def _drop_transcript(self, name: str) -> None:
        if job := self._finished.get(name):
            job.transcript = None

    # Background work.

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a background task. If it raises, the tracker exits and is restarted."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                _crash(error)

        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(done)
        return task

    async def _tick(self) -> None:
        self._tasktrackers.patrol(_TICK)
        if self._jobs:
            self._tell(events.Tick())

    def _seconds_between_surveys(self) -> float:
        return max(_SURVEY_EVERY, len(self._tasktrackers.nodes) / _NODES_SURVEYED_A_SECOND)

    async def _survey(self) -> None:
        links = self._tasktrackers.links
        devices = {node: link.devices for node, link in links.items()}
        nodes = await asyncio.to_thread(self._surveyor.survey, self._scheduler.used(), devices)
        self._tasktrackers.update(nodes)
        if self._local:
            return
        draining = [link for node, link in links.items() if nodes[node].is_draining]
        blocks_left = await asyncio.gather(*(_has_blocks_to_move(link.node) for link in draining))
        draining = [link for link, waits in zip(draining, blocks_left, strict=True) if not waits]
        for job in self._jobs.values():
            with self._working_for(job.id):
                for link in draining:
                    job.hand_over(link)
                job.leave_unused_nodes()
        await asyncio.to_thread(self._surveyor.show_demand, self._scheduler.demand())

    async def _watch(self, job: TrackedJob) -> None:
        """A job's periodic work: save its history, and check its needs and its driver.

        A call to Ray that fails is made again in the next round.
        """
        driver, pinned = job.request.driver, -float("inf")
        shortage = Shortage(self._policy, job.record.transcript.add)
        while job.id in self._jobs and not job.record.final:
            with self._working_for(job.id):
                if job.record.poll():
                    self._tell(events.CancelRequested(job.id))
            await asyncio.sleep(POLL_SECONDS)
            with suppress(Exception):
                await self._check_needs(job, shortage)
            with suppress(Exception):
                if driver:
                    has_left = await asyncio.to_thread(ray_internals.has_left, driver)
                    if has_left:
                        self._tell(events.CancelRequested(job.id, _DRIVER_LEFT))
                if job.setup.runtime_env and now() > pinned + _PIN_SECONDS / 4:
                    await asyncio.to_thread(keep_code, job.setup.runtime_env, _PIN_SECONDS)
                    pinned = now()

    async def _check_needs(self, job: TrackedJob, shortage: Shortage) -> None:
        waiting, nodes = self._scheduler.waiting(job.id), list(self._tasktrackers.nodes.values())
        shortage.note_stall(waiting)
        if error := await shortage.verdict(self._scheduler.needs(job.id), nodes, waiting):
            self._tell(events.NeedUnmet(job.id, error))


async def _has_blocks_to_move(node: str) -> bool:
    """Whether a draining node still has blocks to copy. They go first: maps can be rerun."""

    def ask() -> bool:
        from rayreduce.blockstore.handover import has_sole_replicas

        return has_sole_replicas(node)

    return await asyncio.to_thread(ask)


def _crash(error: BaseException) -> NoReturn:
    """Ray starts another tracker, which takes the jobs up from the journal."""
    traceback.print_exception(error)
    os._exit(1)
