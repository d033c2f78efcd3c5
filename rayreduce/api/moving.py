"""A job under `runner="auto"`: it begins in this process, and moves to Ray if it is not tiny."""

import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from rayreduce.api.running import Running
from rayreduce.errors import RayReduceError
from rayreduce.runtime.clock import now
from rayreduce.runtime.inline.runner import NODE
from rayreduce.runtime.inline.tiny import NotTiny, TinyJob
from rayreduce.scheduler.status import (
    AttemptId,
    AttemptRecord,
    Checkpoint,
    Ending,
    HotLine,
    JobState,
    JobStatus,
)
from rayreduce.spec.work import Submission

_CANCELLED = "The job was cancelled."


class MovingJob:
    """One thread calls `run`. Any other may ask for the status, or cancel."""

    def __init__(
        self,
        submission: Submission,
        reducers: tuple[int | None, ...],
        start_on_ray: Callable[[Checkpoint], Running],
    ) -> None:
        self.id = submission.id
        self.outcome: Future[JobStatus] = Future()
        self._submission, self._start_on_ray = submission, start_on_ray
        self._inline = TinyJob(submission, reducers)
        self._remote: Running | None = None
        self._cancelled = False
        self._moved_at = 0.0
        self._inline.outcome.add_done_callback(self._inline_ended)

    def run(self) -> None:
        """Run inline until the job ends or starts moving to Ray."""
        with suppress(NotTiny):
            self._inline.run()

    @property
    def exception(self) -> BaseException | bytes | None:
        return (
            getattr(self._remote, "exception", None) if self._moved_at else self._inline.exception
        )

    def status(self) -> JobStatus:
        if self.outcome.done():
            return self.outcome.result()
        return (self._remote or self._inline).status()

    def attempts(self) -> list[AttemptRecord]:
        attempts = self._inline.attempts()
        later = self._remote.attempts() if self._remote else []
        if self._inline.outcome.done():
            attempts = [each if each.ending else self._moved(each) for each in attempts]
        # The remote history repeats the inline attempts.
        return attempts + [each for each in later if each.node != NODE]

    def logs(self) -> dict[AttemptId, str]:
        logs = self._inline.logs()
        if self._remote is None:
            return logs
        is_over = self._remote.outcome.done()
        if is_over and self._inline.record.archive:
            return self._remote.logs()  # the history has the inline logs too
        for attempt, text in self._remote.logs().items():
            logs[attempt] = logs.get(attempt, "") + text  # the tracker reuses attempt numbers
        return logs

    def cancel(self) -> None:
        self._cancelled = True
        (self._remote or self._inline).cancel()

    def _moved(self, attempt: AttemptRecord) -> AttemptRecord:
        end = max(self._moved_at, attempt.launch_time)
        message = "The job moved to Ray."
        return replace(attempt, ending=Ending.INTERRUPTED, end_time=end, message=message)

    def _inline_ended(self, outcome: Future[JobStatus]) -> None:
        if isinstance(left := outcome.exception(), NotTiny):
            self._moved_at = now()
            name = f"move-{self.id}"
            threading.Thread(
                target=self._continue_on_ray, args=[left.checkpoint], name=name, daemon=True
            ).start()
        else:
            self.outcome.set_result(outcome.result())

    def _continue_on_ray(self, checkpoint: Checkpoint) -> None:
        # Starting Ray changes `sys.path` and the environment, which the inline job would undo.
        self._inline.has_stopped.wait()
        try:
            try:
                status = self._run_on_ray(checkpoint)
            finally:
                self._inline.let_go()
            self.outcome.set_result(status)
        except BaseException as error:
            self.outcome.set_exception(error)

    def _run_on_ray(self, checkpoint: Checkpoint) -> JobStatus:
        if self._cancelled:
            return self._abandon("cancelled", _CANCELLED)
        try:
            self._remote = remote = self._start_on_ray(checkpoint)
        except Exception as error:
            if self._cancelled:
                return self._abandon("cancelled", _CANCELLED)
            why = f'The job is too large to stay in this process without runner="inline". {error}'
            return self._abandon("failed", why)
        if self._cancelled:
            with suppress(RayReduceError):  # the request to cancel stays in force
                remote.cancel()
        status = remote.outcome.result()
        return replace(status, profile=_summed(self._inline.status().profile + status.profile))

    def _abandon(self, state: JobState, error: str) -> JobStatus:
        from rayreduce.runtime.driver.abandoning import abandon

        self._inline.let_go()
        ended = abandon(self._submission, state, error)
        return replace(self._inline.status(), state=state, error=ended.error, end_time=now())


def _summed(lines: tuple[HotLine, ...]) -> tuple[HotLine, ...]:
    """Add up the times of identical lines, and put the slowest first."""
    seconds: dict[HotLine, float] = defaultdict(float)
    for line in lines:
        seconds[line._replace(seconds=0)] += line.seconds
    summed = (line._replace(seconds=total) for line, total in seconds.items())
    return tuple(sorted(summed, key=lambda line: -line.seconds))
