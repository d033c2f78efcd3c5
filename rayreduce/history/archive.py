"""One machine's history folder: reading it, and keeping it within its limit."""

import fcntl
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rayreduce.errors import RayReduceError
from rayreduce.history import entries, first_release
from rayreduce.history.entries import History, Summary
from rayreduce.history.secrets import Redactor
from rayreduce.home import home
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Ending
from rayreduce.sizes import MiB, parse_size

DEFAULT_SIZE = 256 * MiB
MAX_JOBS = 1000

_SETTING = "RAYREDUCE_HISTORY_SIZE"
_ID = re.compile(r"[\w-]{1,100}", re.ASCII)
_ABANDONED = (
    "The job did not finish: the process that ran it was killed, or its machine stopped. "
    "It can be run again."
)


@dataclass(frozen=True)
class Archive:
    folder: str
    size: int = DEFAULT_SIZE
    """Past this many bytes, the oldest finished jobs are deleted. With 0, none is recorded."""

    @staticmethod
    def here() -> "Archive":
        setting = os.environ.get(_SETTING) or DEFAULT_SIZE
        return Archive(
            str(home() / "history"), 0 if setting == "0" else parse_size(setting, _SETTING)
        )

    def path(self, job: str, suffix: str) -> str:
        return f"{self.folder}/{job}.{suffix}"

    def summaries(self) -> list[Summary]:
        """Every readable job's summary. `summary` raises the error of an unreadable one."""
        found = []
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if name.endswith(".json"):
                    with suppress(RayReduceError):
                        found.append(self._current(name.removesuffix(".json")))
        return [summary for summary in found if summary]

    def summary(self, job: str) -> Summary | None:
        summary = self._current(job)
        if summary and first_release.wrote(summary):
            return first_release.updated_summary(summary)
        return summary

    def _current(self, job: str) -> Summary | None:
        """The stored summary, updated if a running job is abandoned, silent or being killed."""
        summary = self._load(job)
        if summary is None or summary.status.state != "running":
            return summary
        if self._is_being_written(job):
            is_asked = os.path.exists(self.path(job, "kill"))
            return replace(summary, kill_pending=is_asked, silence=time.time() - summary.saved)
        summary = self._load(job)  # it may have ended in between
        return _abandoned(summary) if summary and summary.status.state == "running" else summary

    def history(self, job: str) -> History | None:
        if (summary := self.summary(job)) is None:
            return None
        attempts: list[AttemptRecord] = []
        latest: dict[AttemptId, AttemptRecord] = {}  # since the JobTracker last restarted
        printed = defaultdict(list)
        with self._events(job, 0) as events:
            for event, _ in events:
                match event:
                    case [entries.ATTEMPTS, rows]:
                        for row in rows:
                            attempt = entries.from_row(job, row)
                            latest[attempt.id] = attempt
                    case [entries.PRINTED, name, text]:
                        printed[entries.attempt_id(job, name)].append(text)
                    case [entries.RESUMED, when]:
                        attempts += (_interrupted(attempt, when) for attempt in latest.values())
                        latest = {}
        end = summary.status.end_time
        attempts += (_interrupted(attempt, end) for attempt in latest.values())
        logs = {name: "".join(text) for name, text in printed.items()}
        history = History(summary, _deduplicated(attempts), logs)
        return Redactor().attempts_and_logs(history) if first_release.wrote(summary) else history

    def printed(self, job: str, cursor: int) -> tuple[list[tuple[AttemptId, str]], int] | None:
        """What has been printed since `cursor`, and the next cursor. Begin with 0."""
        if (summary := self._load(job)) is None:
            return None
        found = []
        with self._events(job, cursor) as events:
            for event, end in events:
                cursor = end
                if event[0] == entries.PRINTED:
                    found.append((entries.attempt_id(job, event[1]), event[2]))
        if first_release.wrote(summary):
            redact = Redactor()
            found = [(attempt, redact(text)) for attempt, text in found]
        return found, cursor

    def ask_to_stop(self, job: str) -> bool:
        """Create the job's kill file. Return False if it is not running on this machine."""
        summary = self.summary(job)
        if running := summary is not None and summary.status.state == "running":
            try:
                Path(self.path(job, "kill")).touch()
            except OSError as error:
                raise RayReduceError(f"Job {job} cannot be stopped from here: {error}") from None
        return running

    def prune(self) -> int:
        """Delete the oldest finished jobs, until within the limits. Return the bytes in use."""
        files: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
        with os.scandir(self.folder) as found:
            for file in found:
                job, _, suffix = file.name.partition(".")
                if suffix in ("json", "events", "kill", "new"):
                    with suppress(FileNotFoundError):  # another process prunes too
                        info = file.stat()
                        files[job].append((info.st_mtime, info.st_size, file.path))
        jobs, total = len(files), sum(size for each in files.values() for _, size, _ in each)
        for job in sorted(files, key=lambda job: max(files[job]))[:-1]:  # the newest always stays
            if total <= self.size and jobs <= MAX_JOBS:
                break
            if not self._is_being_written(job):
                for _, size, path in files[job]:
                    Path(path).unlink(missing_ok=True)
                    total -= size
                jobs -= 1
        return total

    def _load(self, job: str) -> Summary | None:
        if not _ID.fullmatch(job):
            return None
        path = self.path(job, "json")
        try:
            with open(path, "rb", 0) as file:
                data = file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _unreadable(job, error) from None
        return entries.load_summary(data, path)

    @contextmanager
    def _events(self, job: str, offset: int) -> Iterator[Iterator[tuple[list[Any], int]]]:
        path = self.path(job, "events")
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                yield entries.unpack(file)
        except OSError as error:
            raise _unreadable(job, error) from None
        except (ValueError, TypeError, LookupError) as error:
            raise entries.damaged(path, error) from None

    def _is_being_written(self, job: str) -> bool:
        try:
            with open(self.path(job, "events"), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def _unreadable(job: str, error: OSError) -> RayReduceError:
    return RayReduceError(f"The history of job {job} cannot be read: {error}")


def _abandoned(summary: Summary) -> Summary:
    job = summary.status
    stages = tuple(
        replace(s, maps=replace(s.maps, running=0), reduces=replace(s.reduces, running=0))
        for s in job.stages
    )
    end = min(summary.saved, time.time())
    status = replace(
        job, state="failed", error=job.error or _ABANDONED, end_time=end, stages=stages
    )
    return replace(summary, status=status, abandoned=True)


def _deduplicated(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """Merge the two records of each map whose output outlived a restart of the JobTracker.

    The new JobTracker records such a map again, without its slot or times. Those come from the
    earlier record, if there is one.
    """
    once: list[AttemptRecord] = []
    places: dict[tuple[AttemptId, str], int] = {}
    for attempt in attempts:
        key = attempt.id, attempt.node
        is_kept = attempt.ending is Ending.SUCCEEDED and not attempt.slot
        if is_kept and key in places:
            first = once[places[key]]
            once[places[key]] = replace(
                first,
                ending=attempt.ending,
                message=attempt.message or first.message,
                fraction=1.0,
                seconds=attempt.seconds,
            )
        else:
            places[key] = len(once)
            once.append(attempt)
    return once


def _interrupted(attempt: AttemptRecord, when: float | None) -> AttemptRecord:
    """Mark a running attempt as interrupted, if its scheduler stopped at the time `when`."""
    if attempt.ending or when is None:
        return attempt
    return replace(attempt, ending=Ending.INTERRUPTED, end_time=max(when, attempt.launch_time))
