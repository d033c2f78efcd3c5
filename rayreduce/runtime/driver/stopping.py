"""Stopping rayreduce on a cluster, and leaving Ray running."""

import pickle
import time
from contextlib import suppress
from typing import NamedTuple

from ray.exceptions import RayError

from rayreduce.errors import RayReduceError
from rayreduce.runtime.driver import services
from rayreduce.runtime.driver.head import read_on_head
from rayreduce.runtime.driver.tracker import NotRunning, Tracker
from rayreduce.runtime.jobtracker import leases
from rayreduce.scheduler.status import JobStatus
from rayreduce.session import Session

_ANSWER_SECONDS = 20
_CLEAN_UP_SECONDS = 60
_HAND_OVER_SECONDS = 60
_SETTLE_SECONDS = 10  # after a job's end, for its history and for giving back its CPUs
_NO_ANSWER = RayReduceError, RayError, pickle.UnpicklingError


class Stopped(NamedTuple):
    ended: dict[str, int]
    """How many actors and placement groups were ended, by kind."""
    cancelled: tuple[str, ...] = ()
    unfinished: tuple[str, ...] | None = ()
    """The jobs left in the journal for the next JobTracker. None if the tracker did not answer."""


def stop(session: Session, force: bool) -> Stopped:
    if not force and (count := services.stores_at_risk()):
        raise RayReduceError(
            f"Nothing was stopped, since the block store runs on {count} of the workers that the "
            "autoscaler may remove. They would look idle, and go with their blocks. Empty them "
            "first, or use --force and then at once `rayreduce fs ls`, which starts it again."
        )
    if not force and not services.wait_for(services.has_handed_over, _HAND_OVER_SECONDS):
        raise RayReduceError(
            "Nothing was stopped, since a draining node has yet to hand over its blocks. Try again "
            "once it has. With --force, those that have no other replica go with the node."
        )
    tracker = Tracker.of(session)
    try:
        running = _running(_jobs(tracker))
    except _NO_ANSWER as error:
        if not force:
            raise RayReduceError(
                "Nothing was stopped, since the JobTracker does not say whether jobs are running. "
                f"To stop it all the same, use --force. {error}"
            ) from None
        return Stopped(services.end_all(), unfinished=None)
    if running and not force:
        raise _refusal(running)

    unfinished: tuple[str, ...] | None = None
    cancelled: set[str] = set()
    with suppress(*_NO_ANSWER):
        if force:
            services.wait_for(lambda: not _cancel_all(tracker, cancelled), _CLEAN_UP_SECONDS)
        _settle(_jobs(tracker))
        unfinished = _running(_jobs(tracker))
    if unfinished and not force:  # a job was submitted meanwhile
        raise _refusal(unfinished)
    return Stopped(services.end_all(), tuple(sorted(cancelled - {*(unfinished or ())})), unfinished)


def _jobs(tracker: Tracker) -> list[JobStatus]:
    with suppress(NotRunning):
        return list(tracker.call("jobs", patience=_ANSWER_SECONDS, starts=False))
    return []


def _running(jobs: list[JobStatus]) -> tuple[str, ...]:
    return tuple(job.id for job in jobs if job.state == "running")


def _cancel_all(tracker: Tracker, cancelled: set[str]) -> tuple[str, ...]:
    """Cancel the running jobs that are not in `cancelled`. Returns all that are still running."""
    running = _running(_jobs(tracker))
    for job in set(running) - cancelled:
        tracker.call("cancel", job, patience=_ANSWER_SECONDS, starts=False)
        cancelled.add(job)
    return running


def _settle(jobs: list[JobStatus]) -> None:
    """Wait for the tracker to finish with jobs that have just ended.

    It must write their history and withdraw its demand on the autoscaler. The latter is done by the
    time its leases are gone.
    """
    recent = [job.id for job in jobs if (job.end_time or 0) > time.time() - _SETTLE_SECONDS]

    def is_recorded(job: str) -> bool:
        with suppress(RayReduceError):
            summary = read_on_head("summary", job)
            return summary is None or summary.status.state != "running"
        return True

    if recent:
        services.wait_for(
            lambda: not leases.group_ids() and all(map(is_recorded, recent)), _SETTLE_SECONDS
        )


def _refusal(running: tuple[str, ...]) -> RayReduceError:
    return RayReduceError(
        f"Nothing was stopped, since jobs are running: {', '.join(running)}. Wait for them, or "
        "cancel them with --force."
    )
