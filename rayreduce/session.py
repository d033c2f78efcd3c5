"""This process's connection to Ray: a cluster that it joins, or an embedded Ray of its own."""

import atexit
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from rayreduce import local_ray
from rayreduce.errors import RayReduceError

NAMESPACE = "rayreduce"
"""Of the named actors that all drivers share."""

ON_HEAD = {"node:__internal_head__": 0.001}
"""The `resources` that place an actor or a task on the head."""

_MAKER = """
import pickle, sys, ray, rayreduce.session
rayreduce.session.connect(sys.argv[1])
ray.get(pickle.load(sys.stdin.buffer)().__ray_ready__.remote())
"""

_CONNECT_SECONDS = 5


@dataclass(eq=False)
class Session:
    """One connection. After `ray.shutdown()`, the next is another object."""

    address: str
    embedded: bool = False
    """Whether Ray is this process's own, and ends with it."""
    ours: bool = False
    """Whether `connect` made the connection, rather than the user."""
    jobs: dict[str, Callable[[], None]] = field(default_factory=dict)
    """How to cancel each running job that ends with this connection."""
    environ: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    """What the workers of an embedded Ray inherit."""
    _node: object = field(default=None, repr=False)

    def is_open(self) -> bool:
        return self._node is _ray_node() and sys.modules["ray"].is_initialized()


_lock = threading.RLock()
_session: Session | None = None


def current() -> Session | None:
    """The connection, if there is one. This neither imports Ray nor starts it."""
    global _session
    with _lock:
        ray = sys.modules.get("ray")
        if ray is None or not ray.is_initialized():
            _session = None
        elif _session is None or _session._node is not _ray_node():
            node = _ray_node()
            if node is None:
                raise _not_on_a_node("ray://")
            _session = Session(node.gcs_address, embedded=node.ray_init_cluster, _node=node)
            atexit.unregister(disconnect)
            atexit.register(disconnect)  # to run before Ray's own hook, which sleeps
        return _session


def connect(address: str | None = None) -> Session:
    """Join `address`, or keep the present connection, or join RAY_ADDRESS, or start Ray here."""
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
        _on_lasting_thread(_embed if address == "local" else lambda: _join(address))
        session = current()
        assert session is not None
        return session


def disconnect() -> None:
    """Cancel this process's jobs and undo `connect`. The user's own connection stays."""
    with _lock:
        if session := current():
            try:
                for cancel in list(session.jobs.values()):
                    cancel()
            finally:
                if session.ours:
                    sys.modules["ray"].shutdown()


def cluster_of_this_machine() -> str | None:
    """The address that `ray start` left here, if a head still answers at it."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with suppress(OSError, RayReduceError):
        address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
        socket.create_connection(_parse(address), _CONNECT_SECONDS).close()
        return address
    return None


def is_embedded() -> bool:
    """Whether this process, a driver or a slot, is on a Ray that `connect` started."""
    return current() is not None and local_ray.LABEL in _ray_node().node_labels


def rack_of(labels: Mapping[str, str]) -> str:
    """The failure domain that a node's labels name, if any."""
    return labels.get("rack") or labels.get("zone") or labels.get("ray.io/availability-zone", "")


def shared_actor(name: str, make: Callable[[], Any]) -> Any:
    """The cluster's actor of that name. If there is none, `make`, which must pickle, creates it.

    An actor and all that it starts inherit their maker's `runtime_env`, whose files go when that
    driver does. So a driver that has one leaves the making to a driver that has none.
    """
    ray = sys.modules["ray"]
    with suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    if not ray.get_runtime_context().runtime_env or _ray_node().ray_init_cluster:
        return make()
    made = subprocess.run(
        [sys.executable, "-c", _MAKER, _ray_node().gcs_address],
        input=pickle.dumps(make),
        env={key: value for key, value in os.environ.items() if "JOB_CONFIG" not in key},
        cwd="/",
        capture_output=True,
    )
    if made.returncode:
        raise RayReduceError(
            f"The {name} did not start. Is rayreduce installed on the head itself, and not only "
            f"in a runtime_env?\n{made.stderr.decode(errors='replace')[-2000:]}"
        )
    return ray.get_actor(name, NAMESPACE)


def _ray_node() -> Any:
    return sys.modules["ray"]._private.worker._global_node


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
        "Log in to the head (`ray attach cluster.yaml`), or add this machine with "
        "`ray start --address=HOST:PORT --num-cpus=0`."
    )


def _on_lasting_thread(start: Callable[[], None]) -> None:
    """Linux kills Ray's processes when the *thread* that started them ends, so this one stays."""
    started: Future[None] = Future()

    def run() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="rayreduce-session", daemon=True).start()
    try:
        started.result()
    finally:
        started.exception()  # a Ctrl-C waits for the start, or it would leave half a Ray behind
        if session := current():
            session.ours = True


def _init(address: str, **options: Any) -> None:
    import ray

    with (
        # Under `uv run`, Ray would upload the working directory and build each worker a new venv.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would answer SIGTERM with a native stack trace.
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It would print every lost worker and node on stdout, which belongs to the user.
        patch("ray._private.worker.listen_error_messages", lambda *_: None),
    ):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


def _join(address: str) -> None:
    from ray._private import ray_constants, services
    from ray.exceptions import AuthenticationError

    try:
        if address == "auto":
            address = services.get_ray_address_from_environment(address, None)
        host, port = _parse(address)
        socket.create_connection((host, port), _CONNECT_SECONDS).close()  # Ray retries for minutes
        if not services.find_node_ids():
            raise _not_on_a_node(address)
        # Ray would swap a loopback address for the public one, where the head may not listen.
        public = ray_constants.ENABLE_RAY_CLUSTER and host not in ("localhost", "127.0.0.1")
        with patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=public, NUM_REDIS_GET_RETRIES=2):
            _init(address)
    except AuthenticationError as error:
        raise RayReduceError(
            f"The Ray cluster at {address} needs its token, and this process has none or a wrong "
            "one. Copy ~/.ray/auth_token from the head, or set RAY_AUTH_TOKEN."
        ) from error
    except (OSError, RuntimeError) as error:
        raise RayReduceError(
            f"No Ray cluster answers at {address} ({error}). Check the address and that the "
            "cluster is up, or give none and unset RAY_ADDRESS to run on this machine."
        ) from error


def _embed() -> None:
    options = local_ray.options()
    with local_ray.closed_start():
        _init("local", **options)
    local_ray.tidy_on_shutdown(_ray_node())
