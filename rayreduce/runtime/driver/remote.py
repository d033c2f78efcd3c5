"""A driver's side of the JobTracker."""

import json
import logging
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from rayreduce.errors import RayReduceError
from rayreduce.history.archive import Archive
from rayreduce.runtime.actors import actor_class
from rayreduce.runtime.environment import DriverEnvironment
from rayreduce.runtime.jobtracker.actor import JobTracker, News
from rayreduce.runtime.request import TRACKER_NAME, JobRequest
from rayreduce.runtime.sharing import SharedPaths
from rayreduce.scheduler.policy import Policy
from rayreduce.scheduler.status import AttemptId, AttemptRecord, JobStatus
from rayreduce.session import NAMESPACE, ON_HEAD, Session, shared_actor
from rayreduce.spec.work import Submission
from rayreduce.terminal import printable

_RESTART_SECONDS = 120  # how long a call waits for a tracker that has died


def _make(local: bool, policy: Policy | None) -> Any:
    tracker = actor_class(JobTracker).options(
        name=TRACKER_NAME,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        max_concurrency=100_000,  # each running attempt has a heartbeat waiting
        num_cpus=0,
        resources=ON_HEAD,  # where the journal is
    )
    return tracker.remote(local, policy)


class Tracker:
    """Calls that outlast the tracker's restarts."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._actor: Any = None

    @staticmethod
    @lru_cache(1)
    def of(session: Session) -> "Tracker":
        return Tracker(session)

    def exists(self) -> bool:
        with suppress(ValueError):
            self._actor = self._actor or ray.get_actor(TRACKER_NAME, NAMESPACE)
        return self._actor is not None

    def start(self, policy: Policy | None = None) -> Any:
        """The actor, which is made if the cluster has none."""
        if self._actor is None:
            self._actor = shared_actor(TRACKER_NAME, partial(_make, self.session.embedded, policy))
        return self._actor

    def call(self, method: str, *args: Any) -> Any:
        deadline = None
        while True:
            try:
                self._check_connected()
                # Not ray.get, in which a thread would crash the process if Ray were shut down.
                answer = getattr(self.start(), method).remote(*args).future()
                while not wait([answer], timeout=0.5).done:
                    self._check_connected()
                return answer.result()
            except RayTaskError as error:
                if isinstance(error.cause, RayReduceError):
                    raise error.cause from None
                raise
            except RayActorError as error:
                deadline = deadline or time.monotonic() + _RESTART_SECONDS
                if time.monotonic() > deadline or error.actor_init_failed:
                    raise RayReduceError(f"The JobTracker does not start. {error}") from None
                self._actor = None
                time.sleep(0.1)

    def _check_connected(self) -> None:
        if not self.session.is_open():  # or Ray would start itself again, and not on loopback
            raise RayReduceError(f"This process has left the Ray at {self.session.address}.")


class RemoteJob:
    """A job on Ray. A thread follows it to its end, and shows what it prints on stderr."""

    def __init__(self, tracker: Tracker, job: str) -> None:
        self.id = job
        self._tracker = tracker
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
        status: JobStatus = self._tracker.call("status", self.id)
        return status

    def attempts(self) -> list[AttemptRecord]:
        return list(self._tracker.call("attempts", self.id))

    def logs(self) -> dict[AttemptId, str]:
        return dict(self._tracker.call("logs", self.id))

    def cancel(self) -> None:
        self._cancelled = True  # said again with each call, in case a restart loses it
        if not self._outcome.done():
            self._tracker.call("cancel", self.id)

    def _follow(self) -> None:
        news = News("", (0, 0), None)
        try:
            while not news.final:
                news = self._tracker.call("follow", self.id, news.cursor, self._cancelled)
                if news.printed:
                    with suppress(OSError, ValueError):  # a closed stderr must not end the job
                        print(printable(news.printed), end="", file=sys.stderr, flush=True)
            self._outcome.set_result(news.final)
        except Exception as error:
            self._outcome.set_exception(error)


def submit(submission: Submission, session: Session, detach: bool) -> RemoteJob:
    tracker = Tracker.of(session)
    tracker.start()
    runtime_env = _uploaded(submission.runtime_env or {})
    request = JobRequest(
        replace(submission, runtime_env=runtime_env),
        driver=None if detach or session.embedded else ray.get_runtime_context().get_job_id(),
        environment=DriverEnvironment.here(session.environ, runtime_env)
        if session.embedded
        else None,
        paths=None if session.embedded else SharedPaths.of(submission),
        archive=Archive.here() if session.embedded else None,
    )
    job = RemoteJob(tracker, submission.id)
    try:
        tracker.call("submit", request)
    except BaseException as error:
        if not isinstance(error, Exception):  # Ctrl-C: the call is on its way all the same
            with suppress(RayReduceError):
                tracker.call("submit", request)
                job.cancel()
                job.outcome.result()
        if request.paths:
            request.paths.remove_marker()
        raise
    return job


def _uploaded(wanted: dict[str, Any]) -> dict[str, Any]:
    """The job's `runtime_env` over the driver's, with its local folders sent to the cluster."""
    inherited = dict(ray.get_runtime_context().runtime_env)
    if not wanted:
        return inherited
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    quiet = logging.getLogger(__name__)
    try:
        env = dict(ray.runtime_env.RuntimeEnv(**wanted))
        with tempfile.TemporaryDirectory() as scratch:
            env = upload_py_modules_if_needed(env, True, scratch, quiet)
            env = upload_working_dir_if_needed(env, True, scratch, quiet)
        env.pop("excludes", None)
        if variables := inherited.get("env_vars", {}) | env.get("env_vars", {}):
            env["env_vars"] = variables
        return dict(json.loads(json.dumps(inherited | env, default=dict)))
    except (ValueError, TypeError, OSError, ray.exceptions.RayError) as error:
        raise RayReduceError(f"The job's runtime_env cannot be used: {error}") from error
