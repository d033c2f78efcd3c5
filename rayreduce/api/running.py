"""What a handle needs of a job."""

from concurrent.futures import Future
from typing import Protocol

from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus


class Running(Protocol):
    """A started job, under any runner.

    If this process started it, it also has `exception`: the exception that ended it, either as an
    object or pickled.
    """

    id: str

    @property
    def outcome(self) -> Future[JobStatus]: ...
    def status(self) -> JobStatus: ...
    def attempts(self) -> list[AttemptRecord]: ...
    def logs(self) -> dict[AttemptId, str]: ...
    def cancel(self) -> None: ...
