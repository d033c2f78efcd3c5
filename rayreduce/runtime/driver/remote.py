"""A job on Ray, as its driver sees it."""

import json
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pickle import PickleBuffer
from typing import Any

import ray

from rayreduce.errors import RayReduceError
from rayreduce.fs.threads import concurrently
from rayreduce.history.archive import Archive
from rayreduce.ray_internals import upload_folders
from rayreduce.runtime.driver.abandoning import abandon
from rayreduce.runtime.driver.tracker import NoAnswer, Tracker
from rayreduce.runtime.environment import DriverEnvironment
from rayreduce.runtime.jobtracker.actor import News
from rayreduce.runtime.request import JobRequest
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.scheduler.status import AttemptId, AttemptRecord, Checkpoint, JobStatus
from rayreduce.session import Session
from rayreduce.sizes import format_size
from rayreduce.spec import layout
from rayreduce.spec.snapshot import Snapshot
from rayreduce.spec.work import Submission
from rayreduce.terminal import printable

_CANCEL_SECONDS = 10
_POLL_SECONDS = 0.5
_PUTS_AT_ONCE = 4  # each is a copy, which one core makes slowly

_storing = threading.Lock()


class RemoteJob:
    """A job on Ray. A thread follows it to its end, and shows what it prints on stderr."""

    def __init__(
        self,
        tracker: Tracker,
        job: str,
        submission: Submission | None = None,
        references: dict[str, Any] | None = None,
    ) -> None:
        """`submission` lets it clean up the job's files if the embedded Ray dies."""
        self.id = job
        self.exception = b""
        """The user's exception, pickled, if one failed a job that this process submitted."""
        self._tracker, self._references = tracker, references
        self._submission = submission and replace(
            submission, package=layout.only(submission.package, layout.BARE)
        )
        self._outcome: Future[JobStatus] = Future()
        self._cancelled = False
        self._once = threading.Lock()

    @property
    def outcome(self) -> Future[JobStatus]:
        if self._once.acquire(blocking=False):
            threading.Thread(target=self._follow, name=f"follow-{self.id}", daemon=True).start()
        return self._outcome

    def status(self) -> JobStatus:
        if self._outcome.done():
            return self._outcome.result()
        try:
            status: JobStatus = self._tracker.call("status", self.id)
        except RayReduceError:
            if self._has_lost_its_ray() and wait([self.outcome], _CANCEL_SECONDS).done:
                return self._outcome.result()
            raise
        return status

    def attempts(self) -> list[AttemptRecord]:
        return list(self._tracker.call("attempts", self.id))

    def logs(self) -> dict[AttemptId, str]:
        return dict(self._tracker.call("logs", self.id))

    def cancel(self) -> None:
        self._cancelled = True  # sent with every `follow`, in case a tracker's restart loses it
        if self._outcome.done():
            return
        try:
            self._tracker.call("cancel", self.id, patience=_CANCEL_SECONDS)
        except NoAnswer:
            raise NoAnswer(
                f"The JobTracker has not answered the request to cancel job {self.id} within "
                f"{_CANCEL_SECONDS} s. The request stands while this process lives."
            ) from None
        except RayReduceError:
            if not self._has_lost_its_ray():  # in which case `_follow` ends the job
                raise

    def _has_lost_its_ray(self) -> bool:
        session = self._tracker.session
        return session.embedded and not session.is_open()

    def _follow(self) -> None:
        news = News("", (0, 0), None)
        # They are passed only if there are any, since an older tracker takes none.
        references, self._references = [self._references] if self._references else [], None
        try:
            if self._tracker.is_of_first_release():
                news = news._replace(final=self._poll())
            while not news.final:
                news = self._tracker.call(
                    "follow", self.id, news.cursor, self._cancelled, *references
                )
                if news.printed:
                    with suppress(OSError, ValueError):  # a closed stderr must not end the job
                        print(printable(news.printed), end="", file=sys.stderr, flush=True)
            if self._submission and news.final.state == "failed":
                with suppress(RayReduceError, AttributeError):  # an older tracker keeps none
                    self.exception = self._tracker.call("exception", self.id)
            self._outcome.set_result(news.final)
        except Exception as error:
            if self._submission and self._has_lost_its_ray():
                self._outcome.set_result(self._abandon(self._submission, error))
            else:
                self._outcome.set_exception(error)

    def _poll(self) -> JobStatus:
        """Wait for the job by polling.

        The first release's `follow` returns a class that is gone.
        """
        status: JobStatus
        while (status := self._tracker.call("status", self.id)).state == "running":
            time.sleep(_POLL_SECONDS)
        return status

    def _abandon(self, submission: Submission, error: Exception) -> JobStatus:
        if failure := self._tracker.session.failure():
            return abandon(submission, "failed", failure)
        return abandon(submission, "cancelled" if self._cancelled else "failed", str(error))


def submit(
    submission: Submission, session: Session, detach: bool, checkpoint: Checkpoint | None = None
) -> RemoteJob:
    tracker = Tracker.of(session)
    tracker.start()
    if not session.embedded:
        tracker.upgrade()
    runtime_env = _uploaded(submission.runtime_env or {})
    references = _stored(submission.references, session)
    driver = ray.get_runtime_context().get_job_id()
    request = JobRequest(
        replace(submission, runtime_env=runtime_env, references={}),
        driver=None if detach or session.embedded else driver,
        owner=driver,
        environment=DriverEnvironment.here(session.environ, runtime_env)
        if session.embedded
        else None,
        paths=None if session.embedded else SharedPaths.of(submission),
        archive=Archive.here() if session.embedded else None,
        checkpoint=checkpoint,
    )
    job = RemoteJob(tracker, submission.id, submission, references)
    try:
        tracker.call("submit", request)
    except BaseException as error:
        # Ctrl-C: the tracker may still get the job, so cancel it.
        if not isinstance(error, Exception):
            with suppress(RayReduceError):
                tracker.call("submit", request)
                job.cancel()
                job.outcome.result()
        if request.paths:
            request.paths.remove_marker()
        raise
    return job


def _stored(referents: dict[str, Any], session: Session) -> dict[str, Any]:
    """An ObjectRef for each name. A broadcast's value goes into the object store only once."""
    references = {name: it for name, it in referents.items() if isinstance(it, ray.ObjectRef)}
    snapshots = {name: it for name, it in referents.items() if isinstance(it, Snapshot)}
    with _storing:
        new = [it for it in snapshots.values() if not (it.stored and it.stored[0] is session)]
        stored = concurrently(_put, new, min(len(new), _PUTS_AT_ONCE))
        for snapshot, reference in zip(new, stored, strict=True):
            snapshot.stored = session, reference
        return references | {name: it.stored[1] for name, it in snapshots.items() if it.stored}


def _put(snapshot: Snapshot) -> Any:
    try:
        return ray.put(PickleBuffer(snapshot.data))
    except ray.exceptions.RayError as error:
        size = format_size(len(snapshot.data))
        raise RayReduceError(
            f"Ray cannot hold {size} of a broadcast or an input. {error}"
        ) from None
    finally:
        snapshot.drop_pages()


def _uploaded(wanted: dict[str, Any]) -> dict[str, Any]:
    """The job's `runtime_env` merged over the driver's, with its local folders uploaded."""
    inherited = dict(ray.get_runtime_context().runtime_env)
    if not wanted:
        return inherited
    try:
        env = upload_folders(dict(ray.runtime_env.RuntimeEnv(**wanted)))
        env.pop("excludes", None)
        if variables := inherited.get("env_vars", {}) | env.get("env_vars", {}):
            env["env_vars"] = variables
        return dict(json.loads(json.dumps(inherited | env, default=dict)))
    except (ValueError, TypeError, OSError, ray.exceptions.RayError) as error:
        raise RayReduceError(f"The job's runtime_env cannot be used: {error}") from error
