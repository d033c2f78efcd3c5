"""The actors that run attempts: each a process, with one attempt at a time on its main thread."""

import gc
import logging
import os
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, cast

import ray

from rayreduce import ray_internals
from rayreduce.context import TaskContext
from rayreduce.records.allocator import private_memory
from rayreduce.runtime.messages import Assignment, JobSetup, Outcome, Peer
from rayreduce.runtime.slot.capture import Capture, slot_folder
from rayreduce.runtime.slot.fetch import Fetcher
from rayreduce.runtime.slot.heartbeat import Heartbeat, ProgressReporter, die, kill_children
from rayreduce.runtime.slot.supplies import SlotSupplies
from rayreduce.scheduler import events
from rayreduce.scheduler.status import AttemptId
from rayreduce.shuffle.segment import Segment
from rayreduce.spec.work import Cause, Failure

STORE_FULL = Failure(
    Cause.DISK_FULL,
    "The disk that the object store spills to is full. It is that of RAY_TMPDIR, or else of "
    "TMPDIR, as they were when Ray started.",
)


@dataclass
class _KnownJob:
    """What earlier assignments have sent for a job, and later ones leave out."""

    setup: JobSetup
    shared: bytes = b""
    peers: tuple[Peer, ...] = ()


class Slot:
    def __init__(self, name: str, tasktracker: Any, local: bool, cores: int = 1) -> None:
        # The trackers import this module too, and have no use for the tasks or for Arrow.
        import pyarrow

        import rayreduce.runtime.attempt  # noqa: F401
        from rayreduce.runtime.slot.process import SlotProcess
        from rayreduce.tasks.code import freeing

        gc.set_threshold(50_000)  # the default would scan each batch of tuples or dicts many times
        pyarrow.set_cpu_count(cores)  # the node's other cores have slots of their own
        if not local:
            for folder in ray_internals.borrowed_import_paths():
                sys.path.remove(folder)
        os.environ["TMPDIR"] = tempfile.tempdir = slot_folder(name)
        os.mkdir(tempfile.tempdir, 0o700)
        # Or its object store dumps would reach users' logs.
        logging.getLogger("ray._raylet").setLevel(logging.ERROR)
        self._tasktracker = tasktracker
        self._heartbeat = Heartbeat(tasktracker, Capture(name))
        self._jobs: dict[str, _KnownJob] = {}
        self._process = SlotProcess()
        gc.freeze()
        freeing.after_attempt(0, private_memory)  # to measure growth from here

    def stream(self, assignment: Assignment) -> Iterator[Any]:
        """Run an attempt. Yield each segment's data, which becomes the TaskTracker's object, and
        then the Outcome."""
        from rayreduce.tasks.code import freeing

        if not self._process.give_to(assignment.launch.attempt.job):
            die()  # before the attempt begins, so the TaskTracker takes it to another slot
        began = time.monotonic()
        outcome = yield from self._attempt(assignment)
        if isinstance(outcome.ending, events.AttemptSucceeded):
            freeing.after_attempt(time.monotonic() - began, private_memory)
        else:
            freeing.collect()  # its traceback may be in a cycle, and keep the job's segments
        yield outcome

    def _attempt(self, assignment: Assignment) -> Generator[Any, None, Outcome]:
        from rayreduce.runtime.attempt import context_of, perform

        job = self._learn(assignment)
        launch = replace(assignment.launch, shared=job.shared)
        attempt, ctx = launch.attempt, context_of(launch)
        progress = ProgressReporter(attempt, ctx)
        ctx.supplies = SlotSupplies(progress, self._tasktracker, job.setup)
        fetcher = Fetcher(
            progress, assignment.segments, self._tasktracker, job.peers, launch.reducers
        )
        segments = []
        ending: events.AttemptEnded
        self._heartbeat.begin(progress)
        try:
            if job.setup.environment:
                job.setup.environment.enter()
            options = {"profile": job.setup.profile, "compress": assignment.compress}
            with closing(perform(launch, job.setup.package, fetcher, ctx, **options)) as work:
                while True:
                    segment = next(work)
                    segments.append(segment._replace(data=None))
                    with progress.waiting():
                        yield segment.data
                    del segment
        except StopIteration as done:
            ending = events.AttemptSucceeded(attempt, done.value, progress.peak_memory())
        except GeneratorExit:  # Ray could not store a segment, and tells the TaskTracker why
            raise
        except BaseException as error:
            kill_children(self._process.children_of_loads())
            ending = events.AttemptFailed(attempt, _describe(error), progress.peak_memory())
        finally:
            printed, ctx.supplies = self._heartbeat.end(progress), None
        return Outcome(fetcher.failure or ending, segments, printed)

    def run(self, assignment: Assignment) -> Outcome:
        """Run an attempt that makes no segments."""
        (outcome,) = self.stream(assignment)
        return cast(Outcome, outcome)

    def merge(self, attempt: AttemptId, inputs: Sequence[Segment], compress: bool) -> Iterator[Any]:
        """Yield each merged segment's data, and then a list of the segments without it. `attempt`
        is any map of that stage."""
        from rayreduce.shuffle.merging import merge

        fetcher = Fetcher(ProgressReporter(attempt, TaskContext()), inputs, self._tasktracker)
        segments = []
        for segment in merge(fetcher, compress):
            segments.append(segment._replace(data=None))
            yield segment.data
        yield segments

    def pid(self) -> int:
        return os.getpid()

    def forget(self, job: str) -> None:
        """Drop a finished job, and reset the process now, while no other job is waiting for it."""
        from rayreduce.tasks.code import freeing

        self._jobs.pop(job, None)
        if self._process.job == job and not self._process.restore():
            die()
        freeing.after_job()

    def _learn(self, assignment: Assignment) -> _KnownJob:
        name = assignment.launch.attempt.job
        if assignment.setup:
            self._jobs.setdefault(name, _KnownJob(assignment.setup)).setup = assignment.setup
        job = self._jobs[name]
        if assignment.shared is not None:
            job.shared = assignment.shared
        if assignment.peers is not None:
            job.peers = assignment.peers
        return job


class MapSlot(Slot):
    """Runs maps, and each job's plan and commit."""


class ReduceSlot(Slot):
    """Runs reduces and merges."""


def is_store_full(error: BaseException) -> bool:
    return isinstance(error, ray.exceptions.OutOfDiskError | ray.exceptions.ObjectStoreFullError)


def _describe(error: BaseException) -> Failure:
    from rayreduce import tasks

    if is_store_full(error):
        return STORE_FULL
    return replace(tasks.describe_failure(error), exception=tasks.pickled_exception(error))
