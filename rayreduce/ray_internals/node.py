"""Starting a Ray node that is closed to the network, watching it and ending it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

_PRIVATE = "private_"


def _nothing(*_: object, **__: object) -> None:
    return None


@contextmanager
def closed_start(environ: Mapping[str, str]) -> Iterator[None]:
    """Ray nodes started inside listen on loopback only and run nothing that calls out.

    Ray's dashboard process asks the cloud's metadata service where it is, even when it is told
    to serve no dashboard. So it never starts, nor do the monitors and the dashboard's agent.

    Their workers get the variables in `environ`, and their session folder is private.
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
        options["env_updates"] = {**(options["env_updates"] or {}), **environ, **threads}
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
            "node.try_to_create_directory": _create_folder,
            "node.Node.start_api_server": _nothing,
            "node.Node.start_monitor": _nothing,
            "node.Node.start_log_monitor": _nothing,
            "node.Node.start_raylet": start_raylet,
            "services.ConsolePopen": partial(subprocess.Popen, start_new_session=True),
        }.items():
            patches.enter_context(patch(f"ray._private.{target}", value))
        yield


def _create_folder(path: str) -> None:
    """Every worker that starts opens the session folder to all users again. So that is a link,
    which keeps the sockets' paths short, to a folder inside a private one."""
    parent, name = os.path.split(path)
    if name.startswith("session_") and not os.path.lexists(path):
        real = os.path.join(tempfile.mkdtemp(prefix=_PRIVATE, dir=parent), name)
        os.mkdir(real)
        os.symlink(os.path.abspath(real), path)
    else:
        sys.modules["ray._common.utils"].try_to_create_directory(path)


def remove_session_folder(folder: Path) -> None:
    """Remove one of this user's, with the private folder that it is in."""
    with suppress(OSError):
        real = folder.resolve()
        is_inside = folder.is_symlink() and real.parent.name.startswith(_PRIVATE)
        if folder.lstat().st_uid == os.geteuid():
            shutil.rmtree(real.parent if is_inside else folder, ignore_errors=True)
            folder.unlink(missing_ok=True)


def dead_process(node: Any) -> tuple[str, int] | None:
    """The name and exit status of this node's GCS or raylet, if either has ended."""
    for name in ("gcs_server", "raylet"):
        for info in node.all_processes.get(name, ()):
            if (status := info.process.poll()) is not None:
                return name, status
    return None


def stop_with(node: Any, stop: Callable[[], None]) -> None:
    """Have `ray.shutdown()` call `stop` as its last step, in place of its own slow one."""
    node.kill_all_processes = lambda **_: stop()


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
