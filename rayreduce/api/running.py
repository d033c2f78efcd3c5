"""What a handle needs of a job."""

from concurrent.futures import Future
from typing import Protocol

from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus


class Running(Protocol):
    """A job under any runner.

    One that this process started also has `exception`: what ended it, as it is or pickled.
    """

    id: str

    @property
    def outcome(self) -> Future[JobStatus]: ...
    def status(self) -> JobStatus: ...
    def attempts(self) -> list[AttemptRecord]: ...
    def logs(self) -> dict[AttemptId, str]: ...
    def cancel(self) -> None: ...
