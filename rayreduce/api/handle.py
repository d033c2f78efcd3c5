"""A job that has been started."""

import atexit
import os
import threading
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, Protocol

from rayreduce.api.result import JobResult
from rayreduce.errors import JobCancelled, JobFailed, RayReduceError
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus
from rayreduce.spec.work import Submission

_CLEAN_UP_SECONDS = 10  # past which the job is left to end by itself


class Running(Protocol):
    """A job under either runner."""

    id: str

    @property
    def outcome(self) -> Future[JobStatus]: ...
    def status(self) -> JobStatus: ...
    def attempts(self) -> list[AttemptRecord]: ...
    def logs(self) -> dict[AttemptId, str]: ...
    def cancel(self) -> None: ...


class JobHandle:
    """Await it, or call `result()`. Any thread may use it."""

    def __init__(
        self, job: Running, submission: Submission | None = None, *, detached: bool = False
    ) -> None:
        self.id = job.id
        self._job, self._submission, self._detached = job, submission, detached

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    def status(self) -> JobStatus:
        return self._job.status()

    def attempts(self) -> list[AttemptRecord]:
        """Every attempt so far, in order of launch."""
        return self._job.attempts()

    def logs(self) -> dict[AttemptId, str]:
        """What each attempt printed: its first and last words, if it was much."""
        return self._job.logs()

    def done(self) -> bool:
        return self._job.outcome.done()

    def result(self, timeout: float | None = None) -> JobResult:
        """Wait for the job, or raise TimeoutError. Ctrl-C cancels it, unless it is detached."""
        try:
            status = self._job.outcome.result(timeout)
        except KeyboardInterrupt:
            if not self._detached:
                self.cancel()
            raise
        return _result(status, self._submission)

    def cancel(self) -> None:
        """Stop the job and wait for its clean-up. One whose last commit has begun succeeds."""
        self._job.cancel()
        wait([self._job.outcome], _CLEAN_UP_SECONDS)

    def __await__(self) -> Generator[Any, None, JobResult]:
        """The job goes on if the awaiting task is cancelled, as it does past a `timeout`."""
        import asyncio

        status = yield from asyncio.shield(asyncio.wrap_future(self._job.outcome)).__await__()
        return _result(status, self._submission)


def start(submission: Submission, *, inline: bool, address: str | None, detach: bool) -> JobHandle:
    if inline:
        if detach:
            raise RayReduceError("An inline job runs in this process, so it cannot be detached.")
        return _start_inline(submission)
    from rayreduce import session

    named = (address or os.environ.get("RAY_ADDRESS", "local")) != "local"
    if detach and (not (named or session.current()) or session.connect(address).embedded):
        raise RayReduceError(
            "A detached job needs a cluster, because a local Ray ends with this process. Start one "
            "with `ray up cluster.yaml` or `ray start --head`, and give its address."
        )
    connection = session.connect(address)
    from rayreduce.runtime.driver.remote import submit

    job = submit(submission, connection, detach)
    handle = JobHandle(job, submission, detached=detach)
    if not detach:
        connection.jobs[job.id] = handle.cancel
        job.outcome.add_done_callback(lambda _: connection.jobs.pop(job.id))
    return handle


def run_inline(submission: Submission) -> JobResult:
    """Run the job on this thread, where a debugger and Ctrl-C reach it."""
    from rayreduce.runtime.inline.runner import InlineJob

    return _result(InlineJob(submission).run(), submission)


def _start_inline(submission: Submission) -> JobHandle:
    from rayreduce.runtime.inline.runner import InlineJob

    job = InlineJob(submission)
    handle = JobHandle(job, submission)
    atexit.register(handle.cancel)

    def run() -> None:
        try:
            job.run()
        except BaseException as error:
            with suppress(InvalidStateError):  # a task's own KeyboardInterrupt has cancelled it
                job.outcome.set_exception(error)
        finally:
            atexit.unregister(handle.cancel)

    threading.Thread(target=run, name=f"job-{job.id}", daemon=True).start()
    return handle


def _result(status: JobStatus, submission: Submission | None) -> JobResult:
    if status.state == "succeeded":
        return JobResult(status, submission)
    raise (JobCancelled if status.state == "cancelled" else JobFailed)(status.error)
