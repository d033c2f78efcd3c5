"""Writes one job's history. A disk that is full or read-only never fails the job."""

import fcntl
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO

from rayreduce.history import entries
from rayreduce.history.archive import Archive
from rayreduce.history.entries import Summary
from rayreduce.history.secrets import Redactor
from rayreduce.scheduler.status import AttemptId, AttemptRecord
from rayreduce.sizes import KiB, MiB

# Limits on a job's logs, in characters. Up to the first, they are kept whole. Up to the second,
# each attempt keeps only the tail of its log. Up to the third, only failed attempts do.
WHOLE_LOG, TAILS_LOG, FAILURES_LOG = 8 * MiB, 12 * MiB, 16 * MiB
LOG_TAIL = 4 * KiB
GAP = "[some output is left out]\n"

_MAX_WAITING = 1 * MiB  # of output in memory
_MAX_LINE = 64 * KiB
_PRUNE_SECONDS = 60

# Listing the folder would cost a small job more than all the rest of its recording. So a process
# prunes now and then in the background, and when its jobs have used the free space it last saw.
_next_pruning: dict[Archive, float] = {}
_free: dict[Archive, int] = {}


class Writer:
    def __init__(self, archive: Archive, job: str, redact: Redactor) -> None:
        self._archive, self._job, self._redact = archive, job, redact
        self._lock = threading.RLock()
        self._waiting: dict[AttemptId, list[str]] = defaultdict(list)
        self._cut: set[AttemptId] = set()
        self._waiting_size = self._logged = self._written = 0
        self._events: IO[bytes] | None = None
        self._intact = True

    def open(self) -> None:
        archive = self._archive
        with suppress(OSError):
            self._events = self._open()
        if time.monotonic() > _next_pruning.get(archive, 0):
            _next_pruning[archive] = time.monotonic() + _PRUNE_SECONDS
            threading.Thread(target=self._prune, daemon=True).start()

    def printed(self, attempt: AttemptId, text: str) -> None:
        with self._lock:
            self._waiting[attempt].append(text)
            self._waiting_size += len(text)
            if self._waiting_size > _MAX_WAITING:
                self._append(self._take_lines())

    def save(self, summary: Summary, attempts: Sequence[AttemptRecord]) -> None:
        """`attempts` are those that have changed. The summary is last, so it is never ahead."""
        redact = self._redact
        with self._lock:
            if self._events is None:
                return
            events = self._take_lines()
            for attempt in attempts:
                if attempt.ending and attempt.id in self._waiting:
                    events += self._take_rest(attempt.id, attempt.ending.is_failure)
            if summary.status.state != "running":
                events += b"".join(self._take_rest(name, False) for name in list(self._waiting))
            if attempts:
                rows = [entries.to_row(a, redact(a.label), redact(a.message)) for a in attempts]
                events += entries.pack(entries.ATTEMPTS, rows)
            self._append(events)
            data = entries.dump_summary(replace(summary, status=redact.status(summary.status)))
            is_saved = self._replace_summary(data)
            if summary.status.state != "running":
                if not is_saved:  # free the old one's space; it would show the job as killed
                    self._remove("json")
                    self._replace_summary(data)
                self._close(len(data))

    def let_go(self) -> None:
        """Close the events file, which releases its lock."""
        with self._lock:
            if self._events:
                self._events.close()
                self._events = None

    def is_asked_to_stop(self) -> bool:
        return os.path.exists(self._archive.path(self._job, "kill"))

    def _open(self) -> IO[bytes]:
        os.makedirs(self._archive.folder, 0o700, exist_ok=True)
        file = open(self._archive.path(self._job, "events"), "a+b", 0, opener=_private)  # noqa: SIM115
        if not file.tell():
            fcntl.flock(file, fcntl.LOCK_EX)
            return file
        for _ in range(100):  # a reader soon frees the lock, but a frozen JobTracker never does
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.001)
        file.seek(0)
        file.truncate(max((end for _, end in entries.unpack(file)), default=0))  # drop a torn event
        file.write(entries.pack(entries.RESUMED, time.time()))
        return file

    def _replace_summary(self, data: bytes) -> bool:
        new = self._archive.path(self._job, "new")
        try:
            with open(new, "wb", opener=_private) as file:
                file.write(data)
            os.replace(new, self._archive.path(self._job, "json"))
        except OSError:
            self._remove("new")
            return False
        return True

    def _remove(self, suffix: str) -> None:
        with suppress(OSError):
            os.remove(self._archive.path(self._job, suffix))

    def _close(self, summary_size: int) -> None:
        self.let_go()
        self._remove("kill")
        archive = self._archive
        _free[archive] = _free.get(archive, archive.size) - self._written - summary_size
        if _free[archive] < 0:
            self._prune()

    def _append(self, events: bytes) -> None:
        """After a partial write nothing more is appended, since it could not be read."""
        if events and self._events and self._intact:
            self._intact = False
            with suppress(OSError):
                self._intact = self._events.write(events) == len(events)
            self._written += len(events)

    def _take_lines(self) -> bytes:
        """Pack the waiting output. Only whole lines, since a secret may be printed in pieces."""
        events = []
        for attempt, pieces in list(self._waiting.items()):
            text = "".join(pieces)
            if self._logged >= WHOLE_LOG and (start := _last_lines(text)):
                self._cut.add(attempt)
                text = text[start:]
            end = text.rfind("\n") + 1
            if len(text) - end > _MAX_LINE:  # hold back the tail: a secret may continue there
                text = self._redact(text)
                lines, rest = text[:-LOG_TAIL], text[-LOG_TAIL:]
            else:
                lines, rest = self._redact(text[:end]), text[end:]
            if (room := WHOLE_LOG - self._logged) > 0 and lines:
                events.append(self._log(attempt, lines[:room]))
                lines = lines[room:]
            if len(lines) > LOG_TAIL:
                self._cut.add(attempt)
                lines = lines[-LOG_TAIL:]
            if lines or rest:
                pieces[:] = lines, rest
            else:
                del self._waiting[attempt]
        self._waiting_size = 0
        return b"".join(events)

    def _take_rest(self, attempt: AttemptId, failed: bool) -> bytes:
        text = self._redact("".join(self._waiting.pop(attempt)))
        if self._logged >= (FAILURES_LOG if failed else TAILS_LOG):
            return self._log(attempt, GAP)
        return self._log(attempt, f"\n{GAP}{text}" if attempt in self._cut else text)

    def _log(self, attempt: AttemptId, text: str) -> bytes:
        self._logged += len(text)
        return entries.pack(entries.PRINTED, attempt[1:], text)

    def _prune(self) -> None:
        with suppress(OSError):
            _free[self._archive] = self._archive.size - self._archive.prune()


def _last_lines(text: str) -> int:
    """Where the lines that may hold the log's tail begin. Earlier ones are dropped unmasked."""
    return text.rfind("\n", 0, max(len(text) - 4 * LOG_TAIL, 0)) + 1


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
