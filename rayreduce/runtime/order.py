"""What a driver hands to the JobTracker."""

from dataclasses import dataclass

from rayreduce.history.archive import Archive
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.runtime.workplace import Workplace
from rayreduce.spec.work import Submission


@dataclass(frozen=True)
class Order:
    submission: Submission
    """Its `runtime_env` holds the driver's own too, with local folders uploaded."""
    driver: str | None = None
    """The id of the Ray job whose end cancels this one. A detached job has none."""
    workplace: Workplace | None = None
    """Only on a Ray of the driver's own."""
    paths: SharedPaths | None = None
    """Only on a cluster."""
    archive: Archive | None = None
    """The driver's, on a Ray of its own. A cluster's jobs are recorded in the head's."""
