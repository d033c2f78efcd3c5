"""What rayreduce needs of Ray that Ray has no public call for. Ray must be imported already.

The tests run all of it on the oldest Ray that is supported, and on the newest.
"""

import json
import logging
import os
import sys
import tempfile
from contextlib import suppress
from inspect import Parameter
from typing import Any


def _private() -> Any:
    return sys.modules["ray"]._private


def this_node() -> Any:
    """Ray's object for the node that this process is connected to, or None."""
    return _private().worker._global_node


def session_folder() -> str:
    """Where Ray keeps this node's logs, sockets and spill files."""
    return str(this_node().get_session_dir_path())


def borrowed_import_paths() -> list[str]:
    """The driver's folders, which Ray adds to `sys.path` in every worker of that driver's job."""
    config = _private().worker.global_worker.core_worker.get_job_config()
    return list(config.py_driver_sys_path)


def draining_nodes() -> set[str]:
    """The ids of nodes being drained, by the autoscaler, `ray drain-node` or SIGTERM."""
    return set(_private().state.state.get_draining_nodes())


def has_left(driver: str) -> bool:
    """Whether the Ray job of that id has ended."""
    jobs = _private().worker.global_worker.gcs_client.get_all_job_info(
        job_or_submission_id=driver,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
    )
    return all(job.is_dead for job in jobs.values())


def keep_upload(uri: str, seconds: int) -> None:
    """Pin an uploaded folder, which Ray would otherwise delete soon after its driver exits."""
    sys.modules["ray"].experimental.internal_kv._pin_runtime_env_uri(uri, expiration_s=seconds)


def find_actor(name: str, namespace: str) -> Any:
    """Like `ray.get_actor`, but also for another release's actor, whose class cannot be imported.

    For such an actor, Ray would log a traceback and return a handle that accepts no arguments.
    """
    logger = logging.getLogger("ray._private.function_manager")
    logger.addFilter(quiet := logging.Filter("nothing"))
    try:
        actor = sys.modules["ray"].get_actor(name, namespace)
    finally:
        logger.removeFilter(quiet)
    signatures = actor._ray_method_signatures
    if "_TemporaryActor__dummy_method" in signatures:
        for method in signatures:
            signatures[method] = [Parameter("args", Parameter.VAR_POSITIONAL)]
    return actor


def upload_folders(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """A `runtime_env` with URIs in place of its local folders, which are sent to the cluster."""
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed

    quiet = logging.getLogger(__name__)
    with tempfile.TemporaryDirectory() as scratch:
        runtime_env = upload_py_modules_if_needed(runtime_env, True, scratch, quiet)
        return upload_working_dir_if_needed(runtime_env, True, scratch, quiet)


def temp_variable() -> str:
    """The environment variable that sets `temp_folder`. On macOS, Ray ignores TMPDIR."""
    return "TMPDIR" if sys.platform == "linux" and "RAY_TMPDIR" not in os.environ else "RAY_TMPDIR"


def temp_folder() -> str:
    """Where a new node makes its folder `ray`. Ray need not be imported for this."""
    return os.environ.get(temp_variable()) or "/tmp"


def hide_spill_files() -> None:
    """Let only the user who runs this node read what it spills, now and later.

    Wherever Ray spills, it does so in a folder that is named for the node. Only that folder is
    changed. Other users lose nothing: the node's own processes restore their objects for them.
    """
    name = f"ray_spilled_objects_{this_node().node_id}"
    for place in _spill_places():
        folder = os.path.join(place, name)
        with suppress(OSError):  # it is another user's, or the place is on another node
            with suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchmod(opened, 0o700)
            finally:
                os.close(opened)


def _spill_places() -> set[str]:
    """The folders where this node may spill, from the cluster's settings and its raylet's flags."""
    import psutil

    places = {session_folder()}
    settings = _private().state.state.get_system_config()
    spilling = json.loads(settings.get("object_spilling_config") or "{}")
    paths = spilling.get("params", {}).get("directory_path", [])
    places.update([paths] if isinstance(paths, str) else paths)
    if raylet := os.environ.get("RAY_RAYLET_PID"):  # the raylet sets it for its workers
        with suppress(psutil.Error):
            flags = dict(part.partition("=")[::2] for part in psutil.Process(int(raylet)).cmdline())
            places.add(flags.get("--fallback_directory") or session_folder())
    return places
