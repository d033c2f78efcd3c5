"""Lists and manages the jobs of this machine and its cluster, whoever submitted them."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rayreduce import session
from rayreduce.errors import RayReduceError
from rayreduce.history.archive import Archive
from rayreduce.history.entries import History, Summary
from rayreduce.history.secrets import Redactor, environment_secrets
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus, NodeStatus

if TYPE_CHECKING:
    from rayreduce.api.handle import JobHandle
    from rayreduce.runtime.driver.stopping import Stopped
    from rayreduce.runtime.driver.tracker import Tracker

_POLL_SECONDS = 0.2


class UnknownJob(RayReduceError):
    """Neither the history nor the JobTracker has a job of that id."""


class Client:
    """Lists, inspects and cancels jobs. It never starts Ray.

    It reads the job history of this machine and of one cluster. That cluster is the first of: the
    one at `address`, the one that this process is connected to, the one at RAY_ADDRESS, and the one
    that this machine is a node of.

    The history of a running job is about a second behind. Any method that takes a job id also
    accepts "last", which means the latest job.
    """

    def __init__(self, address: str | None = None) -> None:
        self._address = address
        self._archive = Archive.here()
        self._session()

    def jobs(self) -> list[JobStatus]:
        """The status of every job, running or finished, oldest first."""
        return [summary.status for summary in self.summaries()]

    def summaries(self) -> list[Summary]:
        """The history's summary of every job, oldest first."""
        found = {each.status.id: each for some in self._ask("summaries") for each in some}
        for status in self._ask_tracker("jobs") or ():
            known = found.get(status.id)
            is_unrecorded = known.abandoned if known else status.state == "running"
            if is_unrecorded:
                found[status.id] = _unrecorded(status)
        return sorted(found.values(), key=lambda summary: summary.status.start_time)

    def nodes(self) -> list[NodeStatus]:
        """The nodes of the Ray that this process is connected to. Empty until a job has run."""
        return list(self._ask_tracker("nodes") or ())

    def addresses(self) -> dict[str, str]:
        """The address of each node of the cluster, by node id. Empty if there is no cluster."""
        if not self._on_cluster():
            return {}
        from rayreduce.runtime.driver.head import addresses

        return addresses()

    def job(self, job_id: str) -> "JobHandle":
        """A handle on the job. Pressing Ctrl-C during its `result()` leaves the job running."""
        from rayreduce.api.handle import JobHandle

        job_id = self._resolve(job_id)
        if (tracker := self._tracker()) and self._tracked(job_id):
            from rayreduce.runtime.driver.remote import RemoteJob

            return JobHandle(RemoteJob(tracker, job_id), detached=True)
        return JobHandle(_ArchivedJob(self, self._archive, self.status(job_id).id), detached=True)

    def status(self, job_id: str) -> JobStatus:
        """The job's current status. Raises `UnknownJob` if there is no such job."""
        job_id = self._resolve(job_id)
        summary: Summary | None = self._first("summary", job_id)
        if (summary is None or summary.abandoned) and (status := self._tracked(job_id)):
            summary = _unrecorded(status)
        if summary is None:
            raise _unknown(job_id)
        return summary.status

    def history(self, job_id: str) -> History:
        """A snapshot of the job's status, attempts and logs."""
        job_id = self._resolve(job_id)
        history: History | None = self._first("history", job_id)
        if (history is None or history.summary.abandoned) and self._tracked(job_id):
            job, redact = self.job(job_id), Redactor(environment_secrets())
            unmasked = History(_unrecorded(job.status()), job.attempts(), job.logs())
            history = redact.attempts_and_logs(unmasked)
        if history is None:
            raise _unknown(job_id)
        return history

    def attempts(self, job_id: str) -> list[AttemptRecord]:
        """Every attempt of the job so far."""
        return self.history(job_id).attempts

    def logs(self, job_id: str) -> dict[AttemptId, str]:
        """What each attempt of the job has printed."""
        return self.history(job_id).logs

    def follow_logs(self, job_id: str) -> Iterator[tuple[AttemptId, str]]:
        """Yield what the job has printed so far, and then its new output until it ends."""
        job_id, cursor, running = self._resolve(job_id), 0, True
        while running:
            running = self.status(job_id).state == "running"
            if news := self._first("printed", job_id, cursor):
                printed, cursor = news
                yield from printed
            elif not running:
                yield from self.logs(job_id).items()
            if running:
                time.sleep(_POLL_SECONDS)

    def cancel(self, job_id: str) -> JobStatus:
        """Stop the job, wait for its clean-up, and return its final status."""
        handle = self.job(job_id)
        handle.cancel()
        return self.status(handle.id)

    def stop(self, force: bool = False) -> "Stopped | None":
        """Stop all of rayreduce's processes on the cluster. Return None if there is no cluster.

        It refuses while jobs are running, unless `force` is true, which cancels them. Stored files
        and the job history are kept.
        """
        if (connection := self._session()) is None or connection.embedded:
            return None
        from rayreduce.runtime.driver.stopping import stop

        return stop(connection, force)

    def _resolve(self, job_id: str) -> str:
        if job_id != "last":
            return job_id
        if jobs := self.jobs():
            return jobs[-1].id
        raise RayReduceError("There are no jobs here. For those of a cluster, give its address.")

    def _ask(self, method: str, *args: Any) -> Iterator[Any]:
        """Call an `Archive` method on this machine and then on the head, yielding each result."""
        yield getattr(self._archive, method)(*args)
        if self._on_cluster():
            from rayreduce.runtime.driver.head import read_on_head

            yield read_on_head(method, *args)

    def _first(self, method: str, *args: Any) -> Any:
        return next(filter(None, self._ask(method, *args)), None)

    def _tracked(self, job_id: str) -> JobStatus | None:
        if self._tracker():
            with suppress(RayReduceError):
                status: JobStatus | None = self._ask_tracker("status", job_id)
                return status
        return None

    def _ask_tracker(self, method: str, *args: Any) -> Any:
        """Call the JobTracker, or return None if it is not running.

        This never starts the JobTracker, because merely looking at jobs must not undo `stop`.
        """
        if tracker := self._tracker():
            from rayreduce.runtime.driver.tracker import NotRunning

            with suppress(NotRunning):
                return tracker.call(method, *args, starts=False)
        return None

    def _on_cluster(self) -> bool:
        connection = self._session()
        return connection is not None and not connection.embedded

    def _session(self) -> session.Session | None:
        if not self._address and (current := session.current()):
            return current
        address = self._address or os.environ.get("RAY_ADDRESS")
        if address := address or session.cluster_of_this_machine():
            return session.current() if address == "local" else session.connect(address)
        return None

    def _tracker(self) -> "Tracker | None":
        if (connection := self._session()) is None:
            return None
        from rayreduce.runtime.driver.tracker import Tracker

        tracker = Tracker.of(connection)
        return tracker if tracker.exists() else None


class _ArchivedJob:
    """A job known only from the history: it has ended, or it is local to another process."""

    def __init__(self, client: Client, archive: Archive, job: str) -> None:
        self.id = job
        self._client, self._archive = client, archive

    @cached_property
    def outcome(self) -> Future[JobStatus]:
        outcome: Future[JobStatus] = Future()

        def follow() -> None:
            try:
                while (status := self.status()).state == "running":
                    time.sleep(_POLL_SECONDS)
                outcome.set_result(status)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=follow, name=f"follow-{self.id}", daemon=True).start()
        return outcome

    def status(self) -> JobStatus:
        return self._client.status(self.id)

    def attempts(self) -> list[AttemptRecord]:
        return self._client.attempts(self.id)

    def logs(self) -> dict[AttemptId, str]:
        return self._client.logs(self.id)

    def cancel(self) -> None:
        if not self._archive.ask_to_stop(self.id) and self.status().state == "running":
            raise RayReduceError(f"Job {self.id} is a local run on the head. Stop it from there.")


def _unrecorded(status: JobStatus) -> Summary:
    """A summary for a job that only the JobTracker knows: the history is off, or its disk full."""
    return Summary(Redactor(environment_secrets()).status(status), time.time())


def _unknown(job_id: str) -> UnknownJob:
    return UnknownJob(
        f"There is no job {job_id!r} here. `rayreduce job list` shows the jobs. If it ran on a "
        "cluster, give its address."
    )
