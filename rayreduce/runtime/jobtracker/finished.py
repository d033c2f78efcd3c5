"""Jobs that have ended. All but their status is in the history."""

import asyncio
from dataclasses import dataclass

from rayreduce.history.archive import Archive
from rayreduce.history.entries import History, Summary
from rayreduce.runtime.record import ATTEMPT_LOG_LIMIT, Transcript, shorten
from rayreduce.scheduler.status import JobStatus

JOBS_KEPT = 200


@dataclass
class FinishedJob:
    status: JobStatus
    archives: tuple[Archive, ...]
    """Those that may have its history."""
    transcript: Transcript | None = None
    """Until its driver has had the last of it."""

    async def history(self) -> History:
        for archive in self.archives:
            if found := await asyncio.to_thread(archive.history, self.status.id):
                logs = {name: shorten(text, ATTEMPT_LOG_LIMIT) for name, text in found.logs.items()}
                return History(found.summary, found.attempts, logs)
        return History(Summary(self.status, 0), [], {})
