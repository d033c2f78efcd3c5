"""The embedded Ray: a node that starts quickly, listens on loopback only and leaves no files."""

import fcntl
import os
import signal
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

from rayreduce import ray_internals
from rayreduce.errors import RayReduceError
from rayreduce.ray_internals import connecting, hooks
from rayreduce.ray_internals import node as nodes
from rayreduce.ray_internals.node import kill_node as kill_node
from rayreduce.sizes import MiB

LABEL = "rayreduce/embedded"

# Ray keeps a smaller result in its caller's heap, where it cannot spill. Its default is 100 KB.
INLINE_OBJECT_BYTES = 16_384

SLOT_ENVIRON = {
    "RAY_max_direct_call_object_size": str(INLINE_OBJECT_BYTES),
    "PYTHONHASHSEED": "0",  # or a partitioner that calls hash() would split a key's values
    **connecting.KEEP_GPUS_VISIBLE,
}

LEAN_CONFIG = {
    "max_direct_call_object_size": INLINE_OBJECT_BYTES,
    "worker_niceness": 0,
    # Ray's default of 0.95 would waste the last 5% of a large disk.
    "local_fs_capacity_threshold": 0.99,
    # Lets `ray_internals.stand_in` see the raylet's exit on its stdin.
    "enable_pipe_based_agent_to_parent_health_check": True,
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

_A_MONTH_MS = 30 * 24 * 3600 * 1000
_CLAIM = "rayreduce.lock"
_LEAST_ROOM = 1 * MiB  # for Ray's logs and port files, without which it does not start


def start() -> None:
    """Start Ray and connect to it. Its processes end with the calling thread."""
    options, folder = _options(), Path(ray_internals.temp_folder())
    try:
        _check_room(folder / "ray" if (folder / "ray").exists() else folder)
        with closed_start():
            config = nodes.known_settings(LEAN_CONFIG | _monitor_config())
            connecting.start(_system_config=config, **options)
    except (ConnectionError, TimeoutError):  # which are not the folder's fault
        raise
    except OSError as error:
        variable = ray_internals.temp_variable()
        raise RayReduceError(
            f"Ray cannot keep its files in {folder}: {error}. Make room there, or set {variable} "
            "to a folder that you can write, with a short path and room for the job's shuffle."
        ) from None
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        if "ray" not in sys.modules or not hooks.is_untested():
            raise
        raise hooks.cannot_close(f"its start has changed ({error!r})") from error
    _tidy_on_shutdown(ray_internals.this_node())
    ray_internals.hide_spill_files()  # they may be set to go outside the private session folder


def _monitor_config() -> dict[str, int]:
    """Settings that keep Ray's memory monitor from ever running.

    The TaskTracker's watchdog guards this Ray's memory, and kills only slots. If another program
    filled the machine, Ray's monitor would also kill the JobTracker, and lose all map output. The
    monitor gets a very long interval, since turning it off would stop the watchdog too.
    """
    name = "memory_monitor_refresh_ms"
    return {} if f"RAY_{name}" in os.environ else {name: _A_MONTH_MS}


def closed_start() -> AbstractContextManager[None]:
    """Ray nodes started in this context listen on loopback only and make no outside calls."""
    return nodes.closed_start(SLOT_ENVIRON)


def failure(node: Any) -> str | None:
    """The error message, if the node's GCS or raylet has died."""
    if (dead := nodes.dead_process(node)) is None:
        return None
    name, status = dead
    if status == -signal.SIGKILL:
        return (
            f"The local Ray has stopped: its {name} process was killed, most likely by the kernel "
            "for lack of memory. Lower task_memory or RAYREDUCE_SLOTS, and run the job again."
        )
    how = f"on signal {-status}" if status < 0 else f"with status {status}"
    return (
        f"The local Ray has stopped: its {name} process ended {how}. Unless it was told to, check "
        f"the free memory and the room in {ray_internals.temp_folder()}. Then run the job again."
    )


def _check_room(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(4096) * (_LEAST_ROOM // 4096))


def _options() -> dict[str, Any]:
    slots = os.environ.get("RAYREDUCE_SLOTS")
    if slots and not (slots.isdecimal() and int(slots) > 0):
        raise RayReduceError(f"RAYREDUCE_SLOTS must be a whole number above 0, not {slots!r}.")
    return {"num_cpus": int(slots) if slots else None, "labels": {LABEL: "true"}}


def _tidy_on_shutdown(node: Any) -> None:
    """Have `ray.shutdown()` end the node at once, and remove its folder."""
    folder = Path(node.get_session_dir_path())
    claim = _claim(folder)

    def stop() -> None:
        kill_node(node)
        nodes.remove_session_folder(folder)
        claim.close()

    nodes.stop_with(node, stop)


def _claim(folder: Path) -> IO[str]:
    """Mark Ray's folder as in use, and remove those that killed drivers left."""
    for other in folder.parent.glob(f"session_2*/{_CLAIM}"):
        with suppress(OSError), other.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            nodes.remove_session_folder(other.parent)
    claim = (folder / "claiming").open("w")
    fcntl.flock(claim, fcntl.LOCK_EX)
    (folder / "claiming").rename(folder / _CLAIM)
    return claim
