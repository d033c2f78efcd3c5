"""Finding the JobTracker and calling it, through its restarts, freezes and upgrades."""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from math import inf
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from rayreduce.errors import RayReduceError
from rayreduce.runtime.actors import actor_class
from rayreduce.runtime.driver import services
from rayreduce.runtime.jobtracker.actor import JobTracker
from rayreduce.runtime.request import PROTOCOL, TRACKER_NAME
from rayreduce.scheduler.policy import Policy
from rayreduce.session import NAMESPACE, ON_HEAD, Session, shared_actor
from rayreduce.terminal import tell

_RESTART_SECONDS = 120  # how long a call waits for a tracker that has died
_STEP_SECONDS = 0.5
_WARN_SECONDS = 15  # a healthy tracker may take 10 to accept a job
_FROZEN_SECONDS = 60
_MOST_KILLS = 2  # for one call


class NoAnswer(RayReduceError):
    """The JobTracker has not answered in time. It may still act on the call."""


class NotRunning(RayReduceError):
    """The cluster has no JobTracker."""


def _make(local: bool, policy: Policy | None) -> Any:
    tracker = actor_class(JobTracker).options(
        name=TRACKER_NAME,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        max_concurrency=100_000,  # each driver has a call waiting, and each local slot
        num_cpus=0,
        resources=ON_HEAD,  # where the journal is
    )
    return tracker.remote(local, policy)


class Tracker:
    """A client of the JobTracker, whose calls are retried across its restarts."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._actor: Any = None
        self._lock = threading.Lock()
        self._silences = 0
        """Incremented at each answer and each kill. A change restarts every thread's timeout."""
        self._warned_of = -1

    @staticmethod
    @lru_cache(1)
    def of(session: Session) -> "Tracker":
        return Tracker(session)

    def exists(self) -> bool:
        self.session.check()
        return self._find() is not None

    def _find(self) -> Any:
        actor = self._actor = self._actor or services.find(TRACKER_NAME)
        return actor

    def start(self, policy: Policy | None = None) -> Any:
        """The actor, which is made if the cluster has none."""
        self.session.check()
        if (actor := self._actor) is None:
            make = partial(_make, self.session.embedded, policy)
            try:
                actor = self._actor = shared_actor(TRACKER_NAME, make)
            except GetTimeoutError:
                raise NoAnswer(
                    f"The Ray at {self.session.address} does not answer. Check its head node."
                ) from None
        return actor

    def call(self, method: str, *args: Any, patience: float = inf, starts: bool = True) -> Any:
        """Call a method of the JobTracker.

        Raises `NoAnswer` after `patience` seconds, or once restarting the tracker has not helped.
        If there is no tracker it starts one or, with `starts=False`, raises `NotRunning`.
        """
        give_up, restarted_by, kills = time.monotonic() + patience, inf, 0
        while True:
            try:
                self.session.check()
                if (actor := self.start() if starts else self._find()) is None:
                    raise NotRunning("The cluster has no JobTracker.")
                # Not ray.get, in which a thread would crash the process if Ray were shut down.
                answer = getattr(actor, method).remote(*args).future()
                while not self._is_answered(answer, give_up):
                    if kills == _MOST_KILLS:
                        raise NoAnswer(
                            "The JobTracker does not answer, and restarting it has not helped. "
                            "Check the head node's load and memory."
                        )
                    kills += 1
                    self._restart(actor)
                return answer.result()
            except RayTaskError as error:
                if isinstance(error.cause, RayReduceError):
                    raise error.cause from None
                raise
            except RayActorError as error:
                self.session.check()
                restarted_by = min(restarted_by, time.monotonic() + _RESTART_SECONDS)
                if time.monotonic() > restarted_by or error.actor_init_failed:
                    raise RayReduceError(f"The JobTracker does not start. {error}") from None
                _check_patience(give_up)
                if time.monotonic() > restarted_by - _RESTART_SECONDS + _WARN_SECONDS:
                    self._warn("Waiting for Ray to start the JobTracker again.")
                self._actor = None
                time.sleep(0.1)

    def upgrade(self) -> None:
        """Replace an idle tracker of an older release, and the block store's actors with it.

        Raises if the tracker is of a newer release, or of an older one and busy.
        """
        if self.is_of_first_release():  # known from the cached handle, whose actor may be gone
            self._actor = None
        actor = self.start()
        if (protocol := self._protocol()) < PROTOCOL:
            name_node = services.find(services.NAME_NODE)
            self._check_idle()
            # A job that has just come in is in the journal, for the next tracker. That one also
            # ends the old TaskTrackers.
            services.end({services.NAME_NODE: name_node, TRACKER_NAME: actor})
            self._actor = None
            protocol = self._protocol()
            if name_node is not None:
                _start_block_store()
        if protocol != PROTOCOL:
            age = "a newer" if protocol > PROTOCOL else "an older"
            raise RayReduceError(
                f"The versions of rayreduce differ: the cluster's JobTracker is of {age} rayreduce "
                "than this process. Install the same version here and on every node, and then run "
                "`rayreduce stop`."
            )

    def is_of_first_release(self) -> bool:
        return not hasattr(self.start(), "protocol")

    def _protocol(self) -> int:
        return 1 if self.is_of_first_release() else int(self.call("protocol"))

    def _check_idle(self) -> None:
        jobs = []
        with suppress(RayTaskError):  # it has restarted, and its release is no longer installed
            jobs = self.call("jobs")
        # A job with an error needs only its clean-up, for which the old tracker may get no slot.
        if running := [job.id for job in jobs if job.state == "running" and not job.error]:
            raise RayReduceError(
                "The cluster's JobTracker is of an older rayreduce, and is still running "
                f"{', '.join(running)}. Wait for that, or stop it with `rayreduce job kill`. "
                "The next job then replaces the tracker."
            )

    def _is_answered(self, answer: Future[Any], give_up: float) -> bool:
        """Wait for `answer`. False if no thread of this process has had one for `_FROZEN_SECONDS`.

        It adds up its waits, since the clock runs on while this process is suspended.
        """
        silence, waited = self._silences, 0.0
        while not wait([answer], _STEP_SECONDS).done:
            self.session.check()
            _check_patience(give_up)
            with self._lock:
                if silence != self._silences:
                    silence, waited = self._silences, 0.0
                waited += _STEP_SECONDS
                if waited >= _FROZEN_SECONDS:
                    self._silences += 1
                    return False
            if waited >= _WARN_SECONDS:
                self._warn(f"The JobTracker has not answered for {waited:.0f} s.")
        if not isinstance(answer.exception(), RayActorError):
            with self._lock:
                self._silences += 1
        return True

    def _warn(self, text: str) -> None:
        """Print a warning, but only one until the tracker answers or is restarted."""
        with self._lock:
            is_new, self._warned_of = self._warned_of != self._silences, self._silences
        if is_new:
            tell(text)

    def _restart(self, actor: Any) -> None:
        tell(
            f"The JobTracker has not answered for {_FROZEN_SECONDS} s, so it is being restarted. "
            "Its jobs go on from its journal."
        )
        ray.kill(actor, no_restart=False)


def _start_block_store() -> None:
    """Restart the block store, or nodes that hold blocks would look idle to the autoscaler."""
    from rayreduce.blockstore.commands import ls

    with suppress(RayReduceError):
        ls("/")


def _check_patience(give_up: float) -> None:
    if time.monotonic() > give_up:
        raise NoAnswer("The JobTracker does not answer.")
