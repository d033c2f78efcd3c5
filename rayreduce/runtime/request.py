"""What a driver hands to the JobTracker."""

from dataclasses import dataclass

from rayreduce.history.archive import Archive
from rayreduce.runtime.environment import DriverEnvironment
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.scheduler.status import Checkpoint
from rayreduce.spec.work import Submission

TRACKER_NAME = "JobTracker"

PROTOCOL = 3
"""Raised whenever drivers, trackers and slots of two releases could not work together."""


@dataclass(frozen=True)
class JobRequest:
    submission: Submission
    """Its `runtime_env` holds the driver's own too, with local folders uploaded."""
    driver: str | None = None
    """The id of the Ray job whose end cancels this one. A detached job has none."""
    environment: DriverEnvironment | None = None
    """The driver's environment. Set only on an embedded Ray."""
    paths: SharedPaths | None = None
    """The paths and stores that each node must check. Set only on a cluster."""
    archive: Archive | None = None
    """The driver's archive, on an embedded Ray. A cluster's jobs are recorded in the head's."""
    checkpoint: Checkpoint | None = None
    """How far the job had come in the driver, if it began there."""
    owner: str = ""
    """The id of the Ray job that submitted it, detached or not."""
