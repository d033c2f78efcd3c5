"""A job that has been started."""

import os
from collections.abc import Generator
from concurrent.futures import wait
from typing import Any

from rayreduce.api import stopping
from rayreduce.api.result import JobResult
from rayreduce.api.running import Running
from rayreduce.errors import JobCancelled, JobFailed, RayReduceError
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus
from rayreduce.spec import layout
from rayreduce.spec.work import Submission
from rayreduce.tasks.exceptions import (
    shows_password,
    unpickled_exception,
    users_exception,
    users_traceback,
)
from rayreduce.tasks.package import classes_of
from rayreduce.terminal import tell

_CLEAN_UP_SECONDS = 10  # how long `cancel` waits before it leaves the job to end by itself


class JobHandle:
    """A job that has been started. Await it or call `result()`, from any thread."""

    def __init__(
        self, job: Running, submission: Submission | None = None, *, detached: bool = False
    ) -> None:
        self.id = job.id
        self._running, self._detached = job, detached
        self._package = (
            layout.only(submission.package, layout.CODE, layout.BARE) if submission else None
        )
        self._temporary = submission.references.get(job.id) if submission else None
        self._process = os.getpid()

    @property
    def _job(self) -> Running:
        if os.getpid() != self._process:
            raise RayReduceError(
                f"This process is a fork, and the handle on job {self.id} works only in its "
                "parent. Pass the job's result to the child instead."
            )
        return self._running

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    def status(self) -> JobStatus:
        """The job's current state, progress and counters."""
        return self._job.status()

    def attempts(self) -> list[AttemptRecord]:
        """Every attempt so far, in order of launch."""
        return self._job.attempts()

    def logs(self) -> dict[AttemptId, str]:
        """What each attempt printed. A long log keeps only its beginning and its end."""
        return self._job.logs()

    def done(self) -> bool:
        """Whether the job has ended, successfully or not."""
        return self._job.outcome.done()

    def result(self, timeout: float | None = None) -> JobResult:
        """Wait for the job and return its result, or raise `JobFailed` or `JobCancelled`.

        Raises TimeoutError after `timeout` seconds, and the job keeps running. Ctrl-C cancels the
        job, unless it is detached.
        """
        with stopping.on_signals():
            try:
                status = self._job.outcome.result(timeout)
            except KeyboardInterrupt:
                if not self._detached:
                    try:
                        self.cancel()
                    except RayReduceError as error:
                        tell(str(error))
                raise
        return self._result(status)

    def cancel(self) -> None:
        """Stop the job and wait for its clean-up.

        A job that has begun its final commit still succeeds. If the JobTracker does not answer,
        this raises an error, but the request to cancel stays in force.
        """
        # Starts the thread that follows the job and repeats the request.
        outcome = self._job.outcome
        self._job.cancel()
        if not wait([outcome], _CLEAN_UP_SECONDS).done:
            tell(f"Job {self.id} has not finished its clean-up after {_CLEAN_UP_SECONDS} s.")

    def __await__(self) -> Generator[Any, None, JobResult]:
        """Wait for the result. Cancelling the awaiting task does not cancel the job."""
        import asyncio

        status = yield from asyncio.shield(asyncio.wrap_future(self._job.outcome)).__await__()
        stopping.wait_if_dying()
        return self._result(status)

    def _result(self, status: JobStatus) -> JobResult:
        if status.state == "succeeded":
            return JobResult(status, self._package, self._temporary)
        if status.state == "cancelled":
            raise JobCancelled(status.error, job_id=self.id)
        failed = JobFailed(status.error, job_id=self.id)
        if (cause := self._cause()) is None:
            raise failed
        # A post-mortem debugger begins where the traceback ends.
        failed.__traceback__ = users_traceback(cause)
        raise failed from (None if shows_password(cause) else cause)

    def _cause(self) -> BaseException | None:
        exception = getattr(self._job, "exception", None)
        if isinstance(exception, BaseException):
            return users_exception(exception)
        if exception and self._package:
            return unpickled_exception(exception, classes_of(self._package))
        return None
