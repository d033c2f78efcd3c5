"""Runs a job in this process, one attempt at a time, under the same scheduler as on Ray."""

import threading
import time
from bdb import BdbQuit
from collections import deque
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import replace

from rayreduce import tasks
from rayreduce.context import TaskContext
from rayreduce.records.allocator import private_memory
from rayreduce.runtime.attempt import context_of, perform
from rayreduce.runtime.clock import now
from rayreduce.runtime.inline.log import JobLog
from rayreduce.runtime.inline.package import InlinePackage
from rayreduce.runtime.inline.process import settings_restored
from rayreduce.runtime.inline.store import SegmentStore
from rayreduce.runtime.inline.tee import listen, new_log, tee
from rayreduce.runtime.record import POLL_SECONDS, JobRecord
from rayreduce.scheduler import commands, events
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Checkpoint, JobStatus
from rayreduce.spec.work import Submission
from rayreduce.tasks.code import freeing

NODE = "inline"
_GRACE = 0.5  # seconds for a cancelled attempt to stop by itself


class InlineJob:
    """One thread calls `run`. Any other may ask for the status, or cancel."""

    def __init__(self, submission: Submission) -> None:
        self.id = submission.id
        self.outcome: Future[JobStatus] = Future()
        self.exception: BaseException | None = None
        """The exception that failed the job, with its frames, for a debugger."""
        self._package, self._profile = InlinePackage(submission), submission.profile
        self._lock = threading.RLock()
        self._scheduler = Scheduler()
        self._store = SegmentStore()
        self._launches: deque[tuple[commands.Launch, TaskContext]] = deque()
        self._listening: dict[AttemptId, ExitStack] = {}
        self._interrupt: BaseException | None = None
        self._checkpoint: Checkpoint | None = None
        self.record = JobRecord(self.id, self._scheduler)
        self.record.open(submission)
        self._tell(events.NodeJoined(NODE, cores=1))
        self._tell(events.JobSubmitted(_without_resources(submission)))
        self.record.poll()
        if submission.recorded:
            threading.Thread(target=self._watch, name=f"record-{self.id}", daemon=True).start()

    def run(self) -> JobStatus:
        """A Ctrl-C, or quitting the debugger, cancels the job and is raised after the clean-up."""
        log = new_log(self.record.printed)
        with closing(self._store), closing(self._package), settings_restored(), closing(log):
            while not self.record.final:
                if not self._launches:  # the scheduler is waiting for a delay to pass
                    time.sleep(0.01)
                    self._tell(events.Tick())
                    continue
                began = time.monotonic()
                if not self._run_next(log):
                    break
                freeing.after_attempt(time.monotonic() - began, private_memory)
        if self._interrupt:
            raise self._interrupt
        return self.outcome.result()

    def status(self) -> JobStatus:
        with self._lock:
            self._note_progress()
            return self.record.status()

    def attempts(self) -> list[AttemptRecord]:
        with self._lock:
            return self.record.attempts()

    def logs(self) -> dict[AttemptId, str]:
        return self.record.logs

    def cancel(self) -> None:
        self._tell(events.CancelRequested(self.id))

    def _watch(self) -> None:
        while not wait([self.outcome], POLL_SECONDS).done:
            with self._lock:
                self._note_progress()
                if self.record.poll():
                    self.cancel()

    def _note_progress(self) -> None:
        for launch, ctx in self._launches:
            fraction, records = ctx.meter.read()
            progress = (fraction, ctx.status, private_memory(), records)
            self._tell(events.AttemptProgressed(launch.attempt, *progress))

    def _run_next(self, log: JobLog) -> bool:
        """Run the next attempt. Returns False if another thread has taken over the job
        meanwhile."""
        launch, ctx = self._launches[0]
        attempt = launch.attempt
        ending: events.AttemptEnded
        if attempt.kind != "abort":
            self.exception = None  # the job goes on, and may need the memory that its frames hold
        try:
            self._tell(events.AttemptStarted(attempt, NODE))
            self._listening[attempt] = listen(log)
            try:
                with tee(log, attempt):
                    ending = self._perform(launch, ctx)
            finally:
                self._stop_listening(attempt)
        except (KeyboardInterrupt, BdbQuit) as interrupt:
            if self._interrupt:  # a second one does not wait for the clean-up
                raise
            self._interrupt = interrupt
            self.cancel()
            ending = events.AttemptStopped(attempt)
        except BaseException as error:
            ending = events.AttemptFailed(attempt, tasks.describe_failure(error), private_memory())
            if attempt.kind != "abort":
                self.exception = error
        return self._end(ending)

    def _end(self, ending: events.AttemptEnded) -> bool:
        with self._lock:
            if running := bool(self._launches) and self._launches[0][0].attempt == ending.attempt:
                self._launches.popleft()
                self._tell(ending)
            return running

    def _stop_listening(self, attempt: AttemptId) -> None:
        with self._lock:
            if listening := self._listening.pop(attempt, None):
                listening.close()

    def _write_off(self, attempt: AttemptId) -> None:
        """Give up on a killed attempt that has not stopped.

        A thread cannot be killed, so this timer thread takes over the job and runs its clean-up.
        """
        self._stop_listening(attempt)
        if self._end(events.AttemptStopped(attempt)):
            self.run()

    def _perform(self, launch: commands.Launch, ctx: TaskContext) -> events.AttemptSucceeded:
        attempt = launch.attempt
        with self._lock:
            ctx.tick()  # once cancelled, its inputs may be gone
            inputs = self._store.inputs(launch)
        ctx.supplies = self._package
        package = self._package.bare if attempt.kind == "abort" else self._package.ready()
        work = perform(launch, package, inputs, ctx, profile=self._profile)
        stored = []
        try:
            while True:
                stored.append(self._store.put(next(work)))
                self._mapped(attempt, stored[-1].size)
        except StopIteration as done:
            if attempt.kind == "map":
                self._store.keep(attempt, stored)
            with self._lock:
                self.record.reported(done.value)
            return events.AttemptSucceeded(attempt, done.value, private_memory())
        finally:
            work.close()

    def _mapped(self, attempt: AttemptId, size: int) -> None:
        """A hook: a map has made this many more bytes for the shuffle."""

    def _tell(self, event: events.Event) -> None:
        with self._lock:
            for command in self._scheduler.handle(event, now()):
                match command:
                    case commands.Launch():
                        self._launches.append((command, context_of(command)))
                    case commands.Kill():
                        self._launches[0][1].cancel()
                        timer = threading.Timer(_GRACE, self._write_off, [command.attempt])
                        timer.daemon = True
                        timer.start()
                    case commands.Release():
                        self._store.release(command.sources)
                    case commands.SaveCheckpoint():
                        self._checkpoint = command.checkpoint
                    case commands.Finish():
                        # First, since the process may exit once the outcome is set.
                        self._package.close()
                        self.outcome.set_result(self.record.close(command.status))


def _without_resources(submission: Submission) -> Submission:
    """Drop the job's resource needs: one attempt runs at a time, with what this process has."""
    stages = (replace(each, map_resources={}, reduce_resources={}) for each in submission.stages)
    return replace(submission, stages=tuple(stages))
