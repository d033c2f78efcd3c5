"""A cluster's jobs, whoever submitted them."""

import os
from typing import TYPE_CHECKING

from rayreduce import session
from rayreduce.api.handle import JobHandle
from rayreduce.errors import RayReduceError
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus, NodeStatus

if TYPE_CHECKING:
    from rayreduce.runtime.remote import Tracker


class Client:
    """Lists, inspects and cancels jobs. It never starts Ray.

    Without an `address` it uses this process's connection, or RAY_ADDRESS, or the cluster that
    this machine is a node of. If there is none, there are no jobs.
    """

    def __init__(self, address: str | None = None) -> None:
        self._address = address
        self._tracker()

    def jobs(self) -> list[JobStatus]:
        """Running jobs and the latest finished ones, oldest first."""
        tracker = self._tracker()
        jobs: list[JobStatus] = tracker.call("jobs") if tracker else []
        return sorted(jobs, key=lambda job: job.start_time)

    def nodes(self) -> list[NodeStatus]:
        tracker = self._tracker()
        return list(tracker.call("nodes")) if tracker else []

    def job(self, job_id: str) -> JobHandle:
        """A handle on the job. Ctrl-C in its `result()` leaves the job running."""
        if (tracker := self._tracker()) is None:
            raise RayReduceError(
                f"There is no job {job_id!r} here. If it runs on a cluster, give its address."
            )
        from rayreduce.runtime.remote import RemoteJob

        return JobHandle(RemoteJob(tracker, job_id), detached=True)

    def status(self, job_id: str) -> JobStatus:
        return self.job(job_id).status()

    def attempts(self, job_id: str) -> list[AttemptRecord]:
        return self.job(job_id).attempts()

    def logs(self, job_id: str) -> dict[AttemptId, str]:
        return self.job(job_id).logs()

    def cancel(self, job_id: str) -> JobStatus:
        """Stop the job, wait for its clean-up, and say how it ended."""
        handle = self.job(job_id)
        handle.cancel()
        return handle.status()

    def _tracker(self) -> "Tracker | None":
        named = self._address or session.current() or os.environ.get("RAY_ADDRESS")
        address = self._address if named else session.cluster_of_this_machine()
        if not (named or address):
            return None
        from rayreduce.runtime.remote import Tracker

        tracker = Tracker.of(session.connect(address))
        return tracker if tracker.exists() else None
