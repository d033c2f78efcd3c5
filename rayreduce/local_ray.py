"""The embedded Ray: a node that starts quickly, stays closed to the network and leaves nothing.

It leans on Ray's internals, which is why the package pins Ray's minor version.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

from rayreduce.errors import RayReduceError

LABEL = "rayreduce/embedded"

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
    # Workers start with the raylet, and import what they will need while the driver connects.
    "enable_worker_prestart": True,
    "prestart_worker_first_driver": False,
    "preload_python_modules": ["pyarrow.compute", "ray._common.pydantic_compat"],
    # Only a dashboard would read these.
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
}

_CLAIM = "rayreduce.lock"


def options() -> dict[str, Any]:
    """For `ray.init`, which is to be called inside `closed_start`."""
    slots = os.environ.get("RAYREDUCE_SLOTS")
    if slots and not (slots.isdecimal() and int(slots) > 0):
        raise RayReduceError(f"RAYREDUCE_SLOTS must be a whole number above 0, not {slots!r}.")
    return {
        "num_cpus": int(slots) if slots else None,
        "labels": {LABEL: "true"},
        "_system_config": dict(LEAN_CONFIG),
    }


def tidy_on_shutdown(node: Any) -> None:
    """Have `ray.shutdown()` end the node at once, and remove its folder."""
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


def _nothing(*_: object, **__: object) -> None:
    return None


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
        workers = int(flags["--num_prestart_python_workers"]) + 1  # the slots and the JobTracker
        command = [  # of two flags with one name, the last counts
            *command,
            f"--num_prestart_python_workers={workers}",
            f"--maximum_startup_concurrency={int(flags['--maximum_startup_concurrency']) + 1}",
            f"--dashboard_agent_command={subprocess.list2cmdline([*stand_in, 'dashboard'])}",
            f"--runtime_env_agent_command={subprocess.list2cmdline(stand_in + lazy)} {real_agent}",
        ]
        # Ray would set this only after NumPy is preloaded, and has sized its pool of threads.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        options["env_updates"] = (options["env_updates"] or {}) | SLOT_ENVIRON | threads
        return real_process(command, *args, **options)

    def start_raylet(node: Any, *args: Any, **options: Any) -> None:
        for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            name = getattr(_raylet, f"{port}_PORT_NAME")
            _raylet.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        with (
            patch.object(services, "start_ray_process", partial(start_process, node)),
            # It would import the dashboard's libraries, to see whether they are installed.
            patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
        ):
            real_raylet(node, *args, **options)
        raylet = node.all_processes["raylet"][0].process
        while raylet.poll() is None and not any(  # Ray itself looks once a second
            known.hex() == node.node_id for known in node.get_gcs_client().get_all_node_info()
        ):
            time.sleep(0.01)

    wait_for_port = partial(_raylet.wait_for_persisted_port, poll_interval_ms=5)  # not 100
    with ExitStack() as patches:
        for target, value in {
            "ray_constants.ENABLE_RAY_CLUSTER": False,
            "accelerators.tpu._get_tpu_metadata": _nothing,
            "node.wait_for_persisted_port": wait_for_port,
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
