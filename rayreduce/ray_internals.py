"""What rayreduce needs of Ray that Ray has no public call for. Ray must be imported already."""

import sys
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


def free_resources() -> dict[str, dict[str, float]]:
    """By node."""
    return dict(_private().state.available_resources_per_node())


def has_left(driver: str) -> bool:
    """Whether the Ray job of that id has ended."""
    jobs = _private().worker.global_worker.gcs_client.get_all_job_info(
        job_or_submission_id=driver,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
    )
    return all(job.is_dead for job in jobs.values())


def keep_upload(uri: str, seconds: int) -> None:
    """Unless it is pinned, Ray deletes an uploaded folder soon after its driver leaves."""
    sys.modules["ray"].experimental.internal_kv._pin_runtime_env_uri(uri, expiration_s=seconds)
