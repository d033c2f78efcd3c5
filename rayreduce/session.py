"""This process's connection to Ray: a cluster that it joins, or an embedded Ray of its own.

The embedded start leans on Ray's internals, which is why the package pins Ray's minor version.
"""

import atexit
import fcntl
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch
from urllib.parse import urlsplit

from rayreduce.errors import RayReduceError

NAMESPACE = "rayreduce"
"""Of the named actors that all drivers share."""

# Ray keeps a smaller result in its caller's heap, where it cannot spill. Its default is 100 KB.
INLINE_OBJECT_BYTES = 16_384

SLOT_ENVIRON = {
    "RAY_max_direct_call_object_size": str(INLINE_OBJECT_BYTES),
    "PYTHONHASHSEED": "0",  # or a partitioner that calls hash() would split a key's values
}

LEAN_CONFIG = {
    "max_direct_call_object_size": INLINE_OBJECT_BYTES,
    "worker_niceness": 0,
    "local_fs_capacity_threshold": 0.99,  # the last 5% of a large disk is room enough to spill
    "enable_pipe_based_agent_to_parent_health_check": True,  # the stand-in's stdin
    # Only a dashboard would read these.
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
}

_MAKER = """
import pickle, sys, ray, rayreduce.session
rayreduce.session.connect(sys.argv[1])
ray.get(pickle.load(sys.stdin.buffer)().__ray_ready__.remote())
"""

_CONNECT_SECONDS = 5
_CLAIM = "rayreduce.lock"
_EMBEDDED_LABEL = "rayreduce/embedded"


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
    return current() is not None and _EMBEDDED_LABEL in _ray_node().node_labels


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


def _nothing(*_: object, **__: object) -> None:
    return None


def _init(address: str, **options: Any) -> None:
    import ray

    with (
        # Under `uv run`, Ray would upload the working directory and build each worker a new venv.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would answer SIGTERM with a native stack trace.
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # It would print every lost worker and node on stdout, which belongs to the user.
        patch("ray._private.worker.listen_error_messages", _nothing),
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
    slots = os.environ.get("RAYREDUCE_SLOTS")
    if slots and not (slots.isdecimal() and int(slots) > 0):
        raise RayReduceError(f"RAYREDUCE_SLOTS must be a whole number above 0, not {slots!r}.")
    with closed_start():
        _init(
            "local",
            num_cpus=int(slots) if slots else None,
            labels={_EMBEDDED_LABEL: "true"},
            _system_config=dict(LEAN_CONFIG),
        )
    node = _ray_node()
    folder = Path(node.get_session_dir_path())
    claim = _claim(folder)

    def stop(**_: object) -> None:
        kill_node(node)
        shutil.rmtree(folder, ignore_errors=True)
        claim.close()

    node.kill_all_processes = stop  # the last step of ray.shutdown()


def _claim(folder: Path) -> IO[str]:
    """Mark Ray's folder as in use, and remove those that killed drivers left."""
    for other in folder.parent.glob(f"session_2*/{_CLAIM}"):
        with suppress(OSError), other.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other.parent)
    claim = (folder / "claiming").open("w")
    fcntl.flock(claim, fcntl.LOCK_EX)
    (folder / "claiming").rename(folder / _CLAIM)
    return claim


@contextmanager
def closed_start() -> Iterator[None]:
    """Ray nodes started inside listen on loopback only and run nothing that calls out.

    Ray's dashboard process asks the cloud's metadata service where it is, even when it is told
    to serve no dashboard. So it never starts, nor do the monitors and the dashboard's agent.
    """
    from ray._private import services
    from ray._private.node import Node

    _raylet = sys.modules["ray._raylet"]
    real_process, real_raylet = services.start_ray_process, Node.start_raylet

    def start_process(node: Any, command: list[str], *args: Any, **options: Any) -> Any:
        flags = dict(part.partition("=")[::2] for part in command)
        stand_in = [sys.executable, "-IS", str(Path(__file__).with_name("stand_in.py"))]
        port = _raylet.get_port_filename(node.node_id, _raylet.RUNTIME_ENV_AGENT_PORT_NAME)
        lazy = ["runtime_env", f"{node.get_session_dir_path()}/{port}", node.node_ip_address]
        real_agent = flags["--runtime_env_agent_command"]
        command = [  # of two flags with one name, the last counts
            *command,
            f"--dashboard_agent_command={subprocess.list2cmdline([*stand_in, 'dashboard'])}",
            f"--runtime_env_agent_command={subprocess.list2cmdline(stand_in + lazy)} {real_agent}",
        ]
        options["env_updates"] = (options["env_updates"] or {}) | SLOT_ENVIRON
        return real_process(command, *args, **options)

    def start_raylet(node: Any, *args: Any, **options: Any) -> None:
        for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            name = getattr(_raylet, f"{port}_PORT_NAME")
            _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        with patch.object(services, "start_ray_process", partial(start_process, node)):
            real_raylet(node, *args, **options)
        raylet = node.all_processes["raylet"][0].process
        while raylet.poll() is None and not any(  # Ray itself looks once a second
            known.hex() == node.node_id for known in node.get_gcs_client().get_all_node_info()
        ):
            time.sleep(0.01)

    with ExitStack() as patches:
        for target, value in {
            "ray_constants.ENABLE_RAY_CLUSTER": False,
            "accelerators.tpu._get_tpu_metadata": _nothing,
            "node.Node.start_api_server": _nothing,
            "node.Node.start_monitor": _nothing,
            "node.Node.start_log_monitor": _nothing,
            "node.Node.start_raylet": start_raylet,
            "services.ConsolePopen": partial(subprocess.Popen, start_new_session=True),
        }.items():
            patches.enter_context(patch(f"ray._private.{target}", value))
        yield


def kill_node(node: Any) -> None:
    """End a Ray node that this process started, with its workers and their children, at once."""
    import psutil

    roots = [info.process for infos in node.all_processes.values() for info in infos]
    doomed = []
    for root in roots:
        if root.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(root.pid)
                process.suspend()  # or it might start a worker after we have listed them
                doomed += [*process.children(recursive=True), process]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    for process in doomed:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)
    for root in roots:
        root.wait()
    node.all_processes.clear()
