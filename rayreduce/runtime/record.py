"""What is kept of a job: its status, its attempts and what they printed.

Each runner opens a `JobRecord` on submission, passes it all that is printed, polls it twice a
second, and closes it. The record answers from memory, and feeds the history and the metrics.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import replace
from heapq import nlargest
from itertools import islice
from typing import TYPE_CHECKING, Any

from rayreduce.history.archive import Archive
from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor, environment_secrets, url_secrets
from rayreduce.history.writer import WHOLE_LOG, Writer
from rayreduce.runtime.profiling import ProfiledReport
from rayreduce.scheduler.core import Scheduler
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Ending, HotLine, JobStatus
from rayreduce.sizes import KiB, MiB
from rayreduce.spec.work import StageSettings, Submission

if TYPE_CHECKING:
    from rayreduce.runtime.jobtracker.metrics import Metrics
    from rayreduce.runtime.request import JobRequest

POLL_SECONDS = 0.5
ATTEMPT_LOG_LIMIT = 64 * KiB  # characters kept of an attempt's output, from its start and its end
JOB_LOG_LIMIT = 16 * MiB
_SHORT_LOG_LIMIT = 2 * KiB  # all that is kept of an attempt once the job's limit is reached
_TRANSCRIPT_LIMIT = WHOLE_LOG + 4 * MiB  # how far a slow driver may fall behind
_BACKLOG_LIMIT = 32 * MiB  # how far a slow disk may fall behind
_GAP = "\n[some output is left out]\n"
_PIECE_BYTES = 64  # the memory overhead of a str
_HOT_LINES = 20
# The pause between saves, as (multiple of the last save's time, limit in seconds). The longer of
# the two pauses is used. The second is for a status so large, as with 100,000 partitions, that
# saving it every second would slow the job.
_PAUSES = (100, 1), (20, 5)


class Transcript:
    """The latest of what all attempts have printed, for drivers to show."""

    def __init__(self) -> None:
        self._pieces: deque[str] = deque()
        self._size = self._dropped = 0

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._size += len(text)
        while self._size > _TRANSCRIPT_LIMIT:
            self._size -= len(self._pieces.popleft())
            self._dropped += 1

    def since(self, cursor: int) -> tuple[str, int]:
        """What has been added since an earlier call, and the next cursor."""
        skip = cursor - self._dropped
        text = "".join(islice(self._pieces, max(skip, 0), None))
        return (_GAP if skip < 0 else "") + text, self._dropped + len(self._pieces)


class _LogEnds:
    """The start and the end of an attempt's output. One thread adds, and any may read."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[str] = []
        self._limit = self._added = 0

    def add(self, text: str, limit: int) -> None:
        self._limit, self.size = limit, min(self.size + len(text), limit)
        self._pieces.append(text)
        self._added += len(text) + _PIECE_BYTES
        if self._added > limit // 8:  # to shorten it for each write would copy it all each time
            self._pieces, self._added = [self.text()], 0

    def text(self) -> str:
        return shorten("".join(self._pieces), self._limit)


class JobRecord:
    def __init__(self, job: str, scheduler: Scheduler, disk: Executor | None = None) -> None:
        """With `disk`, which must have one thread, no call here waits for a file."""
        self.id = job
        self.archive: Archive | None = None
        """The archive in which the job is recorded, if any."""
        self.transcript = Transcript()
        self.final: JobStatus | None = None
        self._logs: dict[AttemptId, _LogEnds] = defaultdict(_LogEnds)
        self._scheduler = scheduler
        self._attempts: list[AttemptRecord] = []
        self._logged = 0
        self._disk = disk
        self._handed_over = self._written = 0  # characters printed
        self._last_save: Future[None] | None = None
        self._is_asked_to_stop = False
        self._settings: tuple[StageSettings, ...] = ()
        self._profile: dict[HotLine, float] = defaultdict(float)
        self._redactor = Redactor()
        self._addresses: dict[str, str] = {}
        self._writer: Writer | None = None
        self._metrics: Metrics | None = None
        self._saved: list[Ending | None] = []  # how each attempt had ended, as last saved
        self._saved_running: list[int] = []
        self._next_save = 0.0

    def open(self, submission: Submission, archive: Archive | None = None) -> None:
        """Call it before the scheduler hears of the job."""
        self._settings = submission.stages
        archive = archive or Archive.here()
        if submission.recorded and archive.size:
            variables = (submission.runtime_env or {}).get("env_vars", {})
            self._write(
                self._redactor.learn,
                environment_secrets()
                | environment_secrets(variables)
                | url_secrets(submission.output)
                | set(submission.secrets),
            )
            self.archive, self._writer = archive, Writer(archive, self.id, self._redactor)
            self._write(self._writer.open)

    def open_request(self, request: "JobRequest", archive: Archive) -> None:
        self.open(request.submission, archive)
        if request.environment:
            self._write(self._redactor.learn, environment_secrets(request.environment.environ))
        else:
            from rayreduce.runtime.jobtracker.metrics import metrics

            self._metrics = metrics()

    def add_node(self, node: str, address: str, secrets: Iterable[str]) -> None:
        """Record the address of a node that will run the job, and the secrets in its
        environment."""
        self._addresses[node] = address
        self._write(self._redactor.learn, secrets)

    def status(self) -> JobStatus:
        return self.final or self._with_details(self._scheduler.status(self.id))

    def attempts(self) -> list[AttemptRecord]:
        return self._attempts if self.final else self._scheduler.attempts(self.id)

    @property
    def logs(self) -> dict[AttemptId, str]:
        return {name: text for name, log in self._logs.copy().items() if (text := log.text())}

    def printed(self, attempt: AttemptId, text: str) -> None:
        if not text:
            return
        log = self._logs[attempt]
        before = log.size
        log.add(text, ATTEMPT_LOG_LIMIT if self._logged < JOB_LOG_LIMIT else _SHORT_LOG_LIMIT)
        self._logged += log.size - before
        if (writer := self._writer) and self._handed_over - self._written < _BACKLOG_LIMIT:
            self._handed_over += len(text)
            self._write(self._write_printed, writer, attempt, text)

    def reported(self, result: object) -> None:
        """Add the profile in a successful attempt's result, if it has one."""
        if isinstance(result, ProfiledReport):
            for line in result.profile:
                self._profile[line._replace(seconds=0)] += line.seconds

    def poll(self, *, at_once: bool = False) -> bool:
        """Save what is new, and say whether another process has asked for the job to stop."""
        if self.final or not (self._writer or self._metrics):
            return False
        if self._last_save and not self._last_save.done():
            return False
        if at_once or time.monotonic() >= self._next_save:
            began, running, seen = time.thread_time(), self._saved_running, len(self._saved)
            attempts = self._scheduler.attempts(self.id, since=seen, also=running)
            positions = [*running, *range(seen, seen + len(attempts) - len(running))]
            self._save(self.status(), dict(zip(positions, attempts, strict=True)))
            took = time.thread_time() - began
            pause = max(min(times * took, longest) for times, longest in _PAUSES)
            self._next_save = time.monotonic() + pause
        if self._writer:
            self._last_save = self._write(self._look_for_stop, self._writer)
        return self._is_asked_to_stop

    def let_go(self) -> None:
        """Another process has taken the job over, and its history too."""
        if self._writer:
            self._write(self._writer.let_go)

    def close(self, status: JobStatus) -> JobStatus:
        """The job has ended, and the record takes over from the scheduler."""
        self._attempts = self._scheduler.attempts(self.id)
        self.final = self._with_details(status)
        self._scheduler.forget(self.id)
        self._save(self.final, dict(enumerate(self._attempts)))  # a rollback changes an old ending
        self._writer, self._saved = None, []
        return self.final

    def _write(self, work: Callable[..., None], *args: Any) -> Future[None] | None:
        if self._disk:
            return self._disk.submit(work, *args)
        work(*args)
        return None

    def _write_printed(self, writer: Writer, attempt: AttemptId, text: str) -> None:
        self._written += len(text)
        writer.printed(attempt, text)

    def _look_for_stop(self, writer: Writer) -> None:
        self._is_asked_to_stop = writer.is_asked_to_stop()

    def _with_details(self, status: JobStatus) -> JobStatus:
        hottest = nlargest(_HOT_LINES, self._profile.items(), key=lambda item: item[1])
        profile = tuple(line._replace(seconds=seconds) for line, seconds in hottest)
        return replace(status, settings=self._settings, profile=profile)

    def _save(self, status: JobStatus, attempts: dict[int, AttemptRecord]) -> None:
        """`attempts` are by position: all that are new or were running, and perhaps more."""
        saved, nodes = self._saved, tuple(self._scheduler.nodes())
        saved += [None] * (max(attempts, default=-1) + 1 - len(saved))
        changed = {  # a map that had succeeded gets a message when its output is lost
            at: a
            for at, a in attempts.items()
            if not a.ending or a.ending != saved[at] or a.message
        }
        if self._writer:
            summary = Summary(status, time.time(), nodes, dict(self._addresses))
            self._write(self._writer.save, summary, list(changed.values()))
        if self._metrics:
            self._metrics.attempts_ended(
                a for at, a in changed.items() if a.ending and not saved[at]
            )
            self._metrics.update(status, nodes)
        for at, attempt in changed.items():
            saved[at] = attempt.ending
        self._saved_running = [at for at in changed if saved[at] is None]


def shorten(text: str, limit: int) -> str:
    """`text` without as much of its middle as it takes to fit.

    It may not have been masked yet, and half a secret would not be recognised. So it is cut
    between lines, or else between words.
    """
    if len(text) <= limit:
        return text
    half = (limit - len(_GAP)) // 2
    head, tail = text[:half].partition(_GAP)[0], text[-half:]
    if len(head) == half:
        head = head[: max(head.rfind("\n") if "\n" in head else head.rfind(" "), 0)]
    start = tail.find("\n", 0, -1) + 1 or tail.find(" ") + 1
    return head + _GAP + (tail[start:] if start else "")
