"""What is kept of a job: its status, its attempts and what they printed.

Each runner opens a `JobRecord` on submission, passes it all that is printed, and closes it.
"""

from collections import deque
from itertools import islice

from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus
from rayreduce.sizes import KiB, MiB

ATTEMPT_LOG_LIMIT = 64 * KiB  # characters: an attempt's first and last words
JOB_LOG_LIMIT = 16 * MiB
_LAST_WORDS = 2 * KiB  # all that is kept of an attempt once the job's limit is reached
_STREAM_LIMIT = 4 * MiB  # what a slow driver may fall behind
_GAP = "\n[some output is left out]\n"


class JobRecord:
    def __init__(self, job: str, scheduler: Scheduler) -> None:
        self.id = job
        self.final: JobStatus | None = None
        self.logs: dict[AttemptId, str] = {}
        self._scheduler = scheduler
        self._attempts: list[AttemptRecord] = []
        self._logged = 0
        self._stream: deque[str] = deque()
        self._streamed = self._stream_start = 0

    def status(self) -> JobStatus:
        return self.final or self._scheduler.status(self.id)

    def attempts(self) -> list[AttemptRecord]:
        return self._attempts if self.final else self._scheduler.attempts(self.id)

    def printed(self, attempt: AttemptId, text: str) -> None:
        if not text:
            return
        before = self.logs.get(attempt, "")
        limit = ATTEMPT_LOG_LIMIT if self._logged < JOB_LOG_LIMIT else _LAST_WORDS
        self.logs[attempt] = log = shorten(before + text, limit)
        self._logged += len(log) - len(before)
        self._stream.append(text)
        self._streamed += len(text)
        while self._streamed > _STREAM_LIMIT:
            self._streamed -= len(self._stream.popleft())
            self._stream_start += 1

    def printed_since(self, cursor: int) -> tuple[str, int]:
        """What all attempts have printed since an earlier call, and the next cursor."""
        skip = cursor - self._stream_start
        text = "".join(islice(self._stream, max(skip, 0), None))
        return (_GAP if skip < 0 else "") + text, self._stream_start + len(self._stream)

    def close(self, status: JobStatus) -> None:
        """The job has ended, and the record takes over from the scheduler."""
        self._attempts = self._scheduler.attempts(self.id)
        self.final = status
        self._scheduler.forget(self.id)


def shorten(text: str, limit: int) -> str:
    """`text` without as much of its middle as it takes to fit."""
    half = (limit - len(_GAP)) // 2
    return text if len(text) <= limit else text[:half] + _GAP + text[-half:]
