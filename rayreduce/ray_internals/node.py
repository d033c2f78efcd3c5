"""Starting a Ray node that is closed to the network, watching it and ending it."""

import ipaddress
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rayreduce.ray_internals.hooks import cannot_close, is_untested, needed, replaced

_PRIVATE = "private_"
_HARMLESS = ("gcs_server", "raylet", "reaper")  # the kinds of process that call nothing outside
_AGENT_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN")
_RAYLET_FLAGS = (
    *("--dashboard_agent_command", "--runtime_env_agent_command"),
    *("--num_prestart_python_workers", "--maximum_startup_concurrency"),
)


def _nothing(*_: object, **__: object) -> None:
    return None


@contextmanager
def closed_start(environ: Mapping[str, str]) -> Iterator[None]:
    """Ray nodes started in this context listen on loopback only and make no outside calls.

    Ray's dashboard process calls the cloud's metadata service, even when it is told to serve no
    dashboard. So it is never started, nor are the monitors and the dashboard's agent.

    The nodes' workers get the variables in `environ`, and the session folder is private.

    If any of this does not work on the installed Ray, it raises and kills what had started.
    """
    real_process = needed("_private.services.start_ray_process")
    real_raylet = needed("_private.node.Node.start_raylet")
    persist_port, port_file = needed("_raylet.persist_port"), needed("_raylet.get_port_filename")
    agent_ports = [needed(f"_raylet.{port}_PORT_NAME") for port in _AGENT_PORTS]
    lazy_port = needed("_raylet.RUNTIME_ENV_AGENT_PORT_NAME")
    started: list[subprocess.Popen[bytes]] = []
    node: Any = None

    def start_process(command: list[str], kind: str, *args: Any, **options: Any) -> Any:
        if kind not in _HARMLESS:
            raise cannot_close(f"it would start a process {kind!r}")
        if kind == "raylet":
            port = f"{node.get_session_dir_path()}/{port_file(node.node_id, lazy_port)}"
            command = _with_stand_ins(command, port, node.node_ip_address)
            # Ray would set this only after NumPy is preloaded, and has sized its pool of threads.
            threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
            options["env_updates"] = {**(options.get("env_updates") or {}), **environ, **threads}
        info = real_process(command, kind, *args, **options)
        started.append(info.process)
        return info

    def start_raylet(starting: Any, *args: Any, **options: Any) -> None:
        nonlocal node
        node = starting
        _check_listeners(started)
        for name in agent_ports:
            persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        # It would import the dashboard's libraries, to see whether they are installed.
        with replaced({"utils.get_dashboard_dependency_error": ImportError}):
            real_raylet(node, *args, **options)
        raylet = node.all_processes["raylet"][0].process
        if raylet not in started:
            started.append(raylet)
            raise cannot_close("it starts its raylet in another way")
        while raylet.poll() is None and not any(  # Ray itself looks once a second
            known.hex() == node.node_id for known in node.get_gcs_client().get_all_node_info()
        ):
            time.sleep(0.01)
        _check_listeners([raylet])

    closing = {
        "ray_constants.ENABLE_RAY_CLUSTER": False,
        "accelerators.tpu._get_tpu_metadata": _nothing,
        "node.try_to_create_directory": _create_folder,
        "node.Node.start_api_server": _nothing,
        "node.Node.start_monitor": _nothing,
        "node.Node.start_log_monitor": _nothing,
        "node.Node.start_raylet": start_raylet,
        "services.start_ray_process": start_process,
        "services.ConsolePopen": partial(subprocess.Popen, start_new_session=True),
    }
    for name in closing:
        needed(f"_private.{name}")
    wait_for_port = partial(needed("_raylet.wait_for_persisted_port"), poll_interval_ms=5)
    faster_polling = {"node.wait_for_persisted_port": wait_for_port}  # Ray looks every 100 ms
    try:
        with replaced(closing), replaced(faster_polling):
            yield
    except Exception:
        _kill(started)
        raise


def known_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without the settings that this Ray no longer has, on which it would abort.

    The only list of its settings is in the strings of its binary.
    """
    if not is_untested():
        return dict(config)
    with (
        open(needed("_raylet.__file__"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code,
    ):
        return {name: config[name] for name in config if code.find(f"RAY_{name}\0".encode()) >= 0}


def _with_stand_ins(command: list[str], port_file: str, host: str) -> list[str]:
    """A raylet's command, with its two agents replaced."""
    flags = dict(part.partition("=")[::2] for part in command)
    if missing := [flag for flag in _RAYLET_FLAGS if flag not in flags]:
        raise cannot_close(f"its raylet has no {missing[0]}")
    if others := {flag for flag in flags if flag.endswith("agent_command")} - {*_RAYLET_FLAGS}:
        raise cannot_close(f"its raylet would run {min(others)}")
    stand_in = [sys.executable, "-IS", str(Path(__file__).with_name("stand_in.py"))]
    lazy = subprocess.list2cmdline([*stand_in, "runtime_env", port_file, host])
    workers = int(flags["--num_prestart_python_workers"]) + 1  # the slots and the JobTracker
    return [  # of two flags with one name, the last counts
        *command,
        f"--num_prestart_python_workers={workers}",
        f"--maximum_startup_concurrency={int(flags['--maximum_startup_concurrency']) + 1}",
        f"--dashboard_agent_command={subprocess.list2cmdline([*stand_in, 'dashboard'])}",
        f"--runtime_env_agent_command={lazy} {flags['--runtime_env_agent_command']}",
    ]


def _check_listeners(processes: list[subprocess.Popen[bytes]]) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            found = psutil.Process(process.pid)
            for each in found.net_connections("tcp"):
                ip = ipaddress.ip_address(each.laddr.ip)
                is_loopback = (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
                if each.status == psutil.CONN_LISTEN and not is_loopback:
                    raise cannot_close(f"its {found.name()} listened on {ip}")


def _create_folder(path: str) -> None:
    """Create one of Ray's folders, and keep the session folder private.

    Every new worker makes the session folder accessible to all users again. So the real folder is
    put inside a private one, and a symlink to it keeps the sockets' paths short.
    """
    parent, name = os.path.split(path)
    if name.startswith("session_") and not os.path.lexists(path):
        real = os.path.join(tempfile.mkdtemp(prefix=_PRIVATE, dir=parent), name)
        os.mkdir(real)
        os.symlink(os.path.abspath(real), path)
    else:
        sys.modules["ray._common.utils"].try_to_create_directory(path)


def remove_session_folder(folder: Path) -> None:
    """Remove a session folder and the private folder around it, if this user owns it."""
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
    _kill([info.process for infos in node.all_processes.values() for info in infos])
    node.all_processes.clear()


def _kill(roots: list[subprocess.Popen[bytes]]) -> None:
    import psutil

    to_kill = []
    for root in roots:
        if root.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(root.pid)
                process.suspend()  # or it might start a worker after we have listed them
                to_kill += [*process.children(recursive=True), process]
    for process in to_kill:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    for process in to_kill:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)
    for root in roots:
        root.wait()
