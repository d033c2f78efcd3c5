"""This process's connection to Ray: a cluster that it joins, or an embedded Ray of its own."""

import atexit
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rayreduce import local_ray, releases
from rayreduce.errors import RayReduceError
from rayreduce.masking.shortening import ending
from rayreduce.ray_internals import connecting, find_actor, temp_folder, this_node
from rayreduce.terminal import tell

NAMESPACE = "rayreduce"
"""The Ray namespace of the named actors that all drivers share."""

ON_HEAD = {"node:__internal_head__": 0.001}
"""The `resources` that place an actor or a task on the head."""

_MAKE_ACTOR_SCRIPT = """
import pickle, sys, ray, rayreduce.session
rayreduce.session.connect(sys.argv[1])
if mismatch := rayreduce.session.mismatch_with_head():
    print(mismatch)
    sys.exit(3)
ray.get(pickle.load(sys.stdin.buffer)().__ray_ready__.remote())
"""

_REFUSED = 3  # the script's exit status when it has printed a version mismatch

_VERSIONS = re.compile(r"Ray: (\S+)\s+Python: (\S+)")  # as Ray reports a mismatch
_TOKEN_ADVICE = (
    "Copy ~/.ray/auth_token from the head, or set RAY_AUTH_TOKEN. Use the same version of Ray and "
    "the same RAY_AUTH_MODE as the head: it is `token` by default only from Ray 2.61."
)
_CONNECT_SECONDS = 5
_WATCH_SECONDS = 0.5


@dataclass(eq=False)
class Session:
    """One connection to Ray. Connecting again after `ray.shutdown()` makes a new Session."""

    address: str
    embedded: bool = False
    """Whether Ray is this process's own, and ends with it."""
    ours: bool = False
    """Whether `connect` made the connection, rather than the user."""
    jobs: dict[str, Callable[[], None]] = field(default_factory=dict)
    """How to cancel each running job that ends with this connection."""
    on_leaving: list[Callable[[], None]] = field(default_factory=list)
    """Clean-up functions, called on disconnecting once those jobs have ended."""
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    """What the workers of an embedded Ray inherit."""
    _node: object = field(default=None, repr=False)
    _failure: str | None = None

    def is_open(self) -> bool:
        return self._is_connected() and not self.failure()

    def failure(self) -> str | None:
        """Why an embedded Ray has stopped by itself, if it has."""
        if self.embedded and not self._failure:
            found = local_ray.failure(self._node)
            if found and self._is_connected():  # after a shutdown, dead processes are no failure
                advice = "" if self.ours else " Call ray.shutdown() before that."
                self._failure = found + advice
        return self._failure

    def check(self) -> None:
        """Raise if the connection has ended.

        Call it before any call to Ray, which would otherwise start a new Ray, open to the network.
        """
        if _fork_of_ray_user:
            raise _forked()
        if not self.is_open():
            left = f"This process has left the Ray at {self.address}."
            raise RayReduceError(self.failure() or left)

    def _is_connected(self) -> bool:
        if _fork_of_ray_user:
            return False
        return self._node is this_node() and sys.modules["ray"].is_initialized()


_lock = threading.RLock()
_session: Session | None = None
_starts = 0
_has_used_ray = False
_fork_of_ray_user = False
"""If so, Ray is unusable: its threads do not survive a fork, and its client needs them."""
_fork_of_cluster_user = False


def current() -> Session | None:
    """The connection, if there is one. This neither imports Ray nor starts it."""
    global _session, _has_used_ray
    if _fork_of_cluster_user:  # None would send rrfs:// to this machine's own store
        raise _forked()
    if _fork_of_ray_user:
        return None
    with _lock:
        if _session and _session.ours:
            _shut_down_if_dead(_session)
        ray = sys.modules.get("ray")
        if ray is None or not ray.is_initialized():
            _session = None
        elif _session is None or _session._node is not this_node():
            node = this_node()
            if node is None:
                raise _not_on_a_node("ray://")
            address = ray.get_runtime_context().gcs_address
            _session = Session(address, embedded=node.ray_init_cluster, _node=node)
            _has_used_ray = True
            atexit.unregister(disconnect)
            atexit.register(disconnect)  # to run before Ray's own hook, which sleeps
        return _session


def connect(address: str | None = None) -> Session:
    """Join `address`, or keep the present connection, or join RAY_ADDRESS, or start Ray here."""
    global _starts
    if _fork_of_ray_user:
        raise _forked()
    with _lock:
        if session := current():
            if not address or _is_at(session, address):
                return session
            if session.jobs or not session.ours:
                raise RayReduceError(
                    f"This process is using the Ray at {session.address}, so it cannot join "
                    f"{address}. Wait for its jobs, then call ray.shutdown()."
                )
            disconnect()
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        _starts += 1
        _on_lasting_thread(local_ray.start if address == "local" else lambda: _join(address))
        session = current()
        assert session is not None
        return session


@contextmanager
def between_starts() -> Iterator[int]:
    """Wait until no other thread is starting or joining Ray, and let none begin in this context.

    A start changes `sys.path`, the environment and other settings of the whole process. The context
    gives the number of starts so far, failed ones included.
    """
    with _lock:
        yield _starts


def disconnect() -> None:
    """Cancel this process's jobs and undo `connect`. The user's own connection stays."""
    if _fork_of_ray_user:
        return
    with _lock:
        if session := current():
            try:
                _cancel_jobs(session)
                for clean_up in session.on_leaving:
                    clean_up()
            finally:
                if session.ours:
                    sys.modules["ray"].shutdown()
        if session and session.ours and session.embedded:
            _cancel_jobs(session)  # jobs whose tracker did not answer are now cleaned up locally


def is_on_ray(job: str) -> bool:
    """Whether a job is running on this connection. Unlike `current`, it never blocks."""
    session = _session
    return session is not None and job in session.jobs


def can_use_ray() -> bool:
    return not _fork_of_ray_user


def cluster_of_this_machine() -> str | None:
    """The address that `ray start` left here, if a head still answers at it."""
    with suppress(OSError):
        address = Path(temp_folder(), "ray", "ray_current_cluster").read_text().strip()
        return address if head_answers(address) else None
    return None


def head_answers(address: str) -> bool:
    """Whether anything listens at a head's host and port."""
    with suppress(OSError, RayReduceError):
        socket.create_connection(_parse(address), _CONNECT_SECONDS).close()
        return True
    return False


def is_embedded() -> bool:
    """Whether this process, a driver or a slot, is on a Ray that `connect` started."""
    if current() is None:
        return False
    return local_ray.LABEL in sys.modules["ray"].get_runtime_context().get_node_labels()


def rack_of(labels: Mapping[str, str]) -> str:
    """The failure domain that a node's labels name, if any."""
    return labels.get("rack") or labels.get("zone") or labels.get("ray.io/availability-zone", "")


def shared_actor(name: str, make: Callable[[], Any]) -> Any:
    """The cluster's actor of that name. If there is none, `make`, which must pickle, creates it.

    An actor and all that it starts inherit their creator's `runtime_env`, whose files Ray deletes
    when that driver exits. So a driver with a `runtime_env` calls `make` in a subprocess with none.
    """
    ray = sys.modules["ray"]
    with suppress(ValueError):
        return find_actor(name, NAMESPACE)
    if this_node().ray_init_cluster:
        return make()
    context = ray.get_runtime_context()
    if not context.runtime_env:
        if mismatch := mismatch_with_head():
            raise RayReduceError(mismatch)
        return make()
    made = subprocess.run(
        [sys.executable, "-c", _MAKE_ACTOR_SCRIPT, context.gcs_address],
        input=pickle.dumps(make),
        env={key: value for key, value in os.environ.items() if "JOB_CONFIG" not in key},
        cwd="/",
        capture_output=True,
    )
    if made.returncode == _REFUSED:
        raise RayReduceError(made.stdout.decode(errors="replace").strip())
    if made.returncode:
        raise RayReduceError(
            f"The {name} did not start. Is rayreduce installed on the head itself, and not only "
            f"in a runtime_env?\n{ending(made.stderr.decode(errors='replace'), 2000)}"
        )
    return ray.get_actor(name, NAMESPACE)


def actor_names() -> list[str]:
    """The names of the live actors in `NAMESPACE`."""
    actors = sys.modules["ray"].util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in actors if actor["namespace"] == NAMESPACE]


def mismatch_with_head() -> str | None:
    """The error message, if the head's rayreduce cannot work with this one.

    Check before creating a named actor: one that fails to load would still hold its name.
    """
    return releases.mismatch(releases.of_node({"resources": ON_HEAD}), "the head", "this process")


def _cancel_jobs(session: Session) -> None:
    for cancel in list(session.jobs.values()):
        try:
            cancel()
        except RayReduceError as error:
            tell(str(error))


def _shut_down_if_dead(session: Session) -> None:
    """Shut down an embedded Ray that has died, so that the next job starts a new one.

    If this process stayed connected, Ray would end it too.
    """
    if session.failure() and session._is_connected():
        local_ray.kill_node(session._node)
        sys.modules["ray"].shutdown()


def _after_fork() -> None:
    """Record, in a forked child, whether the parent had used Ray.

    This must free none of Ray's objects, whose destructors would crash in the child.
    """
    global _lock, _fork_of_ray_user, _fork_of_cluster_user
    is_starting = not _lock.acquire(blocking=False)
    _lock = threading.RLock()
    ray: Any = sys.modules.get("ray")
    is_connected = hasattr(ray, "is_initialized") and ray.is_initialized()
    if is_connected or _has_used_ray or (ray and is_starting):
        _fork_of_ray_user = True
        connecting.disown()
    if is_connected:
        node = this_node()
        is_local = node and (node.ray_init_cluster or local_ray.LABEL in node.node_labels)
        _fork_of_cluster_user = not is_local


os.register_at_fork(after_in_child=_after_fork)


def _forked() -> RayReduceError:
    return RayReduceError(
        "This process is a fork of one that has used Ray, so it cannot use Ray itself. Start it "
        'with multiprocessing.get_context("spawn"), or pass runner="inline", or submit the jobs '
        "from the parent, which can run many at once."
    )


def _is_at(session: Session, address: str) -> bool:
    if address in ("local", "auto"):
        return session.embedded == (address == "local") or not session.ours
    host, port = _parse(address)
    if port != _parse(session.address)[1]:
        return False
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return host in (_parse(session.address)[0], "127.0.0.1")


def _parse(address: str) -> tuple[str, int]:
    if "://" in address:
        raise _not_on_a_node(address)
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise RayReduceError(
        f"{address!r} is not a Ray address. Give the head's host and port, such as "
        '"10.0.0.1:6379", or "auto" for the cluster that this machine belongs to.'
    )


def _not_on_a_node(address: str) -> RayReduceError:
    return RayReduceError(
        f"A driver must run on one of the cluster's nodes, so it cannot use {address} from here. "
        "Send the command there with `ray job submit` or `ray submit`, or log in to the head, or "
        "add this machine with `ray start --address=HOST:PORT --num-cpus=0`."
    )


def _on_lasting_thread(start: Callable[[], None]) -> None:
    """Call `start` on a thread that lives as long as Ray does.

    Linux kills Ray's processes when the *thread* that started them ends.
    """
    started: Future[None] = Future()

    def run() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            node = this_node()
            started.set_result(None)
            _watch(node)

    threading.Thread(target=run, name="rayreduce-session", daemon=True).start()
    try:
        started.result()
    finally:
        started.exception()  # a Ctrl-C waits for the start, or it would leave half a Ray behind
        if session := current():
            session.ours = True


def _watch(node: Any) -> None:
    """Clean up if the embedded Ray dies. Returns once Ray is shut down."""
    while this_node() is node:
        with _lock:
            if _session and _session.ours:
                _shut_down_if_dead(_session)
        time.sleep(_WATCH_SECONDS)


def _join(address: str) -> None:
    from ray.exceptions import AuthenticationError

    try:
        if address == "auto":
            address = connecting.automatic_address()
        host, port = ("", 0) if address == "auto" else _parse(address)
        if host:  # Ray retries for minutes
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise RayReduceError(
            f"No Ray cluster answers at {address} ({error}). Check the address and that the "
            "cluster is up, or give none and unset RAY_ADDRESS to run on this machine."
        ) from error
    if not connecting.has_raylet():
        raise _not_on_a_node(address)
    try:
        connecting.join(address, on_loopback=host in ("localhost", "127.0.0.1"))
    except AuthenticationError as error:
        raise RayReduceError(
            f"The Ray cluster at {address} needs its token, and this process has none or a wrong "
            f"one. {_TOKEN_ADVICE}"
        ) from error
    except (OSError, RuntimeError) as error:  # as an older Ray also reports a missing token
        raise _version_mismatch(address, error) or RayReduceError(
            f"This process cannot join the Ray at {address} ({error}). Check that this is the "
            f"head's port, 6379 as a rule. It may be that the cluster needs its token. "
            f"{_TOKEN_ADVICE}"
        ) from error


def _version_mismatch(address: str, error: BaseException | None) -> RayReduceError | None:
    """A clearer error, if `error` reports that versions of Ray or Python differ.

    Ray has no exception class for this, and may wrap it in a ConnectionError.
    """
    while error and "Version mismatch" not in str(error):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    if len(found := _VERSIONS.findall(str(error))) != 2:
        return RayReduceError(f"This process cannot join the cluster at {address}. {error}")
    (ray, python), (our_ray, our_python) = found
    differ = "Python" if ray == our_ray else "Ray" if python == our_python else "Ray and Python"
    fix = f"`pip install ray=={ray}`" if differ == "Ray" else "use the same versions here"
    return RayReduceError(
        f"The versions of {differ} differ: the cluster at {address} has Ray {ray} on Python "
        f"{python}, and this process has Ray {our_ray} on Python {our_python}. Run it in the "
        f"Python that runs the cluster's Ray, or {fix}."
    )
