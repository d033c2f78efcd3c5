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
        """Of the jobs that can be read. Asking for any other by its id says what is wrong."""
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
        """With what only a reader can tell of a job that was stored as running."""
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
        latest: dict[AttemptId, AttemptRecord] = {}  # a new tracker numbers attempts afresh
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
                        attempts += (_cut_short(attempt, when) for attempt in latest.values())
                        latest = {}
        end = summary.status.end_time
        attempts += (_cut_short(attempt, end) for attempt in latest.values())
        logs = {name: "".join(text) for name, text in printed.items()}
        history = History(summary, _each_once(attempts), logs)
        return first_release.updated_history(history) if first_release.wrote(summary) else history

    def printed(self, job: str, cursor: int) -> tuple[list[tuple[AttemptId, str]], int] | None:
        """What has been printed past a cursor, and the next cursor. The first is 0."""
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
        """Say whether the job is running here, and so will hear of it."""
        summary = self.summary(job)
        if running := summary is not None and summary.status.state == "running":
            try:
                Path(self.path(job, "kill")).touch()
            except OSError as error:
                raise RayReduceError(f"Job {job} cannot be stopped from here: {error}") from None
        return running

    def prune(self) -> int:
        """Delete the oldest finished jobs, as far as the limits ask. Return the bytes left."""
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
            raise RayReduceError(f"The history of job {job} cannot be read: {error}") from None
        return entries.load_summary(data, path)

    @contextmanager
    def _events(self, job: str, offset: int) -> Iterator[Iterator[tuple[list[Any], int]]]:
        path = self.path(job, "events")
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                yield entries.unpack(file)
        except OSError as error:
            raise RayReduceError(f"The history of job {job} cannot be read: {error}") from None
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


def _each_once(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """A new tracker records the maps whose output it has kept, but knows no slot or time for them.
    Where the earlier tracker got as far as a record, that stands."""
    once: list[AttemptRecord] = []
    places: dict[tuple[AttemptId, str], int] = {}
    for attempt in attempts:
        key, is_kept = (
            (attempt.id, attempt.node),
            attempt.ending is Ending.SUCCEEDED and not attempt.slot,
        )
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


def _cut_short(attempt: AttemptRecord, when: float | None) -> AttemptRecord:
    """Its scheduler stopped at `when`, if that is not None."""
    if attempt.ending or when is None:
        return attempt
    return replace(attempt, ending=Ending.INTERRUPTED, end_time=max(when, attempt.launch_time))
