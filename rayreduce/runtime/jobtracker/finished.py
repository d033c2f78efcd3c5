"""Jobs that have ended. All but their status is in the history."""

import asyncio
from dataclasses import dataclass

from rayreduce.history.archive import Archive
from rayreduce.history.entries import History
from rayreduce.runtime.record import ATTEMPT_LOG_LIMIT, Transcript, shorten
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus

JOBS_KEPT = 200


@dataclass
class FinishedJob:
    status: JobStatus
    archives: tuple[Archive, ...]
    """The archives that may have its history."""
    transcript: Transcript | None = None
    """What it printed, kept until its driver has read the end."""
    exception: bytes = b""
    """The pickled exception of the `Failure` that ended it."""

    async def attempts(self) -> list[AttemptRecord]:
        history = await self._history()
        return history.attempts if history else []

    async def logs(self) -> dict[AttemptId, str]:
        logs = history.logs if (history := await self._history()) else {}
        return {attempt: shorten(text, ATTEMPT_LOG_LIMIT) for attempt, text in logs.items()}

    async def _history(self) -> History | None:
        for archive in self.archives:
            if found := await asyncio.to_thread(archive.history, self.status.id):
                return found
        return None
